"""An epoch's figure under a step's name gets one alert, and any other value gets none."""

import random

import pytest
import torch

import evbus


@pytest.fixture
def alerts(run, tmp_path):
    def read():
        run.close()
        found = evbus.read(tmp_path).alerts
        assert {alert.kind for alert in found} <= {"mixed"}
        return [alert.text for alert in found]

    return read


def with_steps(run):
    for _ in run.steps(range(3)):
        run.log({"loss": torch.tensor(1.0), "lr": 0.1})


def with_batch(run):
    for _ in range(3):
        with run.batch():
            run.log({"loss": 1.0})


def with_accumulation(run):
    for index in run.steps(range(6), accumulate=2):
        if index % 2 == 0:
            run.log({"loss": 1.0})


def with_an_inner_loop(run):
    for _ in run.steps(range(3)):
        for _ in run.steps(range(2)):
            run.log({"loss": 1.0})


@pytest.mark.parametrize("train", [with_steps, with_batch, with_accumulation, with_an_inner_loop])
@pytest.mark.parametrize("names_step", [False, True])
def test_a_figure_that_joins_the_last_steps_point(run, alerts, train, names_step):
    for _ in range(2):
        train(run)
        for _ in run.steps(range(2), split="val"):
            run.log({"loss": 1.0})
        figures = {"train/lr": 0.1, "val/loss": 2.0, "train/loss": 2.0}
        run.log(figures, step=run.step if names_step else None)
    assert alerts() == [
        "train/loss is logged at training's steps and outside the loop at step 3, where the two "
        "are averaged; give any other figure, such as an epoch's, a name of its own"
    ]


def test_one_alert_names_the_others_of_the_call(run, alerts):
    with_steps(run)
    run.log({"loss": 2.0, "lr": 0.2}, split="train")
    [said] = alerts()
    assert said.endswith("as for train/lr")


def test_one_alert_counts_the_names_that_it_has_no_room_for(run, alerts):
    for _ in run.steps(range(3)):
        run.log(dict.fromkeys("abcdef", 1.0))
    run.log(dict.fromkeys("abcdef", 2.0), split="train")
    [said] = alerts()
    assert said.endswith("as for train/b, train/c, train/d and 2 more")


def test_values_that_are_averaged_with_none_of_the_loops(run, alerts, points):
    for index in run.steps(range(3)):
        run.log({"loss": 1.0, **({"rare": 1.0} if index < 2 else {})})
        run.log({"lr": 1.0}, reduce="last")
    run.log({"epoch_loss": 2.0, "rare": 2.0}, split="train")
    run.log({"lr": 2.0}, split="train", reduce="last")
    run.log({"loss": 2.0}, split="train", n=0)
    run.log({"rare": 2.0}, step=2, split="train")
    for value in (2.0, 4.0):
        run.log({"loss": value}, step=4, split="train")
    found = points(run)
    assert (found["train/rare"], found["train/lr"][3]) == ({1: 1, 2: 2, 3: 2}, 2)
    assert found["train/loss"] == {1: 1, 2: 1, 3: 1, 4: 3}
    assert alerts() == []


@pytest.mark.parametrize("goes_back", [True, False])
def test_a_value_that_replaces_the_last_steps(run, alerts, points, goes_back):
    with_steps(run)
    if goes_back:
        run.load_state_dict({"step": 0})
    else:
        run.log({"other": 1.0}, step=4)
    run.log({"train/loss": 2.0}, step=3)
    assert points(run)["train/loss"][3] == 2
    assert alerts() == []


def epochs(run, name, step, every=1):
    for epoch in range(1, 5):
        for _ in run.steps(range(20)):
            run.log({"loss": 1.0})
        for _ in run.steps(range(2), split="val"):
            run.log({"loss": 1.0})
        if epoch % every == 0:
            run.log({name: 2.0}, step=step(epoch))


@pytest.mark.parametrize("name", ["train/loss", "val/loss"])
def test_an_epochs_number_as_the_step(run, alerts, name):
    run.log({"loss": 9.0}, split="val")
    epochs(run, name, lambda epoch: epoch)
    [said] = alerts()
    assert said.startswith(f"{name} is logged at training's steps and also by epoch")
    assert "step=2 after step 40" in said


@pytest.mark.parametrize("first", [0, 1])
def test_every_second_epochs_number(run, alerts, first):
    epochs(run, "train/loss", lambda epoch: epoch - 1 + first, every=2)
    [said] = alerts()
    assert f"step={3 + first} after step 80" in said


def test_an_epochs_number_in_a_program_with_no_loop(run, alerts):
    for epoch in range(4):
        for index in range(20):
            run.log({"loss": 1.0}, step=20 * epoch + index)
        run.log({"loss": 2.0}, step=epoch)
    [said] = alerts()
    assert "step=1 after step 39" in said


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("epoch_loss", lambda e: e),
        ("val/loss", lambda e: 20 * e - 20),
        ("train/loss", lambda e: 1),
        ("val/loss", lambda e: [20, 20, 20, 40][e - 1]),
    ],
    ids=["a name of its own", "a late result", "one step", "the best so far"],
)
def test_other_past_steps_between_epochs(run, alerts, points, name, step):
    epochs(run, name, step)
    assert points(run)[name][step(4)] == 2
    assert alerts() == []


def test_a_name_that_is_always_logged_by_epoch(run, alerts):
    for _ in run.steps(range(1), split="val"):
        run.log({"accuracy": 0.0})
    for epoch in range(1, 30):
        for _ in run.steps(range(20)):
            pass
        run.log({"val/accuracy": 1.0}, step=epoch)
    assert alerts() == []


def test_a_second_fold_with_no_loop(run, alerts):
    for steps in (50, 100):
        for step in range(steps):
            run.log({"loss": 1.0}, step=step)
    [said] = alerts()
    assert "again from step 0, after step 49, so its points are replaced" in said


@pytest.mark.parametrize("has_loop", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_folds_and_rollbacks_with_names_at_several_paces(run, alerts, seed, has_loop):
    rng = random.Random(seed)
    paces = {f"train/every_{pace}": pace for pace in [1, *rng.sample(range(2, 40), 3)]}
    step = 0
    for _ in range(6):
        start = rng.choice([0, rng.randint(0, step)])
        steps = range(start + 1, start + rng.randint(20, 300))
        if has_loop:
            run.load_state_dict({"step": start})
        for step in run.steps(steps) if has_loop else steps:
            for name, pace in paces.items():
                if step % pace == 0:
                    run.log({name: 1.0}, step=None if has_loop else step)
    assert alerts() == []


def test_one_alert_names_all_that_a_call_logs_by_epoch(run, alerts):
    for epoch in range(1, 5):
        for _ in run.steps(range(20)):
            run.log({"loss": 1.0, "accuracy": 1.0})
        run.log({"loss": 2.0, "accuracy": 0.5}, step=epoch, split="train")
    [said] = alerts()
    assert said.startswith("train/loss is")
    assert said.endswith("as for train/accuracy")


@pytest.mark.parametrize("second", [20, 49])
def test_two_rollbacks_that_look_like_epochs(run, alerts, second):
    for start, end in [(0, 100), (19, 300), (second, 310)]:
        for step in range(start + 1, end + 1):
            run.log({"loss": 1.0}, step=step)
    assert alerts() == []


@pytest.mark.parametrize(("first", "every"), [(0, 1), (1, 1), (10, 10)])
def test_a_counter_that_starts_again_at_each_epoch(run, alerts, first, every):
    run.log({"val/loss": 1.0}, 0)
    for _ in range(3):
        for step in range(first, 50, every):
            run.log({"loss": 1.0, "lr": 0.1}, step)
    [said] = alerts()
    assert said.startswith(f"loss is logged again from step {first}, after")


def test_a_second_training_after_a_rollback_and_results_that_are_logged_again(run, alerts):
    for _ in range(2):
        run.step = 0
        for step in range(50):
            run.log({"loss": 1.0}, step)
    for _ in range(2):
        for step in range(10, 50, 10):
            run.log({"val/loss": 1.0, "eval_loss": 1.0, "bleu": 1.0}, step)
    assert alerts() == []


def test_losses_that_are_logged_late_after_a_rollback(run, alerts):
    for _ in range(2):
        run.step = 0
        for _ in run.steps(range(20)):
            pass
        for step in range(1, 21):
            run.log({"loss": 1.0}, step)
    assert alerts() == []


def test_a_batchs_index_as_the_step_in_a_loop(run, alerts):
    for _ in range(3):
        for index in run.steps(range(5)):
            run.log({"acc": 1.0}, index)
    [said] = alerts()
    assert said.startswith("train/acc is logged again from step 0, after step 4")


def test_each_stage_counts_its_epochs_from_0(run, alerts):
    for epochs in 5, 3:
        for epoch in range(epochs):
            with_steps(run)
            run.log({"val_acc": 1.0}, epoch)
    [said] = alerts()
    assert said.startswith("val_acc is logged again from step 0, after step 4")


@pytest.mark.parametrize(("last", "count"), [(0.9, 1), (0.5, 0)])
def test_the_best_weights_are_evaluated_again_at_the_last_step(run, alerts, last, count):
    for epoch in range(3):
        run.log({"loss": 1.0, "val_acc": 0.5}, epoch)
    run.log({"val_acc": last})
    said = "a second value at step 2 is averaged with the first, for val_acc;"
    assert [each.startswith(said) for each in alerts()] == [True] * count


def test_means_over_a_validations_batches_and_over_episodes(run, alerts):
    for epoch in range(5):
        run.step = epoch
        for value in range(3):
            run.log({"val_acc": value})
        for value in range(1 + epoch // 4):
            run.log({"episodic_return": value})
    assert alerts() == []


def test_episodes_that_all_fail_at_first(run, alerts):
    for step in range(5):
        for episode in range(3):
            run.log({"eval/success": step == 4 and episode == 2}, step)
    assert alerts() == []
