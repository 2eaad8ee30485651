"""Setting the step back hides what is trained over, and nothing else."""

import json

import pytest

import evbus
from evbus.sinks import TensorBoard
from tests.tensorboard_readers import accumulator


def loop(run, count, loss, split="train"):
    for _ in run.steps(range(count), split=split):
        run.log({"loss": loss})


def batches(run, count, loss):
    for _ in range(count):
        with run.batch():
            run.log({"loss": loss})


def by_hand(run, count, loss):
    for step in range(run.step + 1, run.step + 1 + count):
        run.publish(evbus.StepStart(step=step))
        run.log({"loss": loss})
        run.publish(evbus.BatchEnd(step=step))


def load(run, step):
    run.load_state_dict({"step": step})


def assign(run, step):
    run.step = step


@pytest.mark.parametrize("has_passes", [True, False])
def test_visits_to_earlier_steps_hide_nothing(run, points, has_passes):
    for _ in range(4):
        loop(run, 10, 1)
        now = run.step
        for checkpoint in range(now - 9, now) if has_passes else [5]:
            run.step = checkpoint
            if has_passes:
                loop(run, 2, 3, "val")
        run.step = now
    loop(run, 10, 1)
    assert list(points(run)["train/loss"]) == list(range(1, 51))


def test_a_loop_that_counts_for_itself_goes_on_from_the_loaded_step(run, points):
    def train(steps, stride, loss):
        for _ in range(steps):
            run.step += stride
            run.log({"loss": loss})

    train(10, 100, 1)
    run.load_state_dict({"step": 300})
    train(2, 130, 2)
    assert points(run)["loss"] == {100: 1, 200: 1, 300: 1, 430: 2, 560: 2}


def test_a_script_that_runs_again_keeps_what_it_logs_before_training(make_run, points):
    for attempt in 1, 2:
        with make_run() as run:
            run.log({"parameters": 7})
            run.log({"samples": 8})
            loop(run, 5, attempt)
    assert points(run)["samples"] == {1: 8}


def test_loading_the_best_state_and_leaving_the_loop_hides_nothing(run, points):
    for _ in run.steps(range(100)):
        run.log({"loss": 1})
        if run.step == 10:
            run.load_state_dict({"step": 4})
            break
    assert list(points(run)["train/loss"]) == list(range(1, 11))


def test_a_step_that_is_given_up_leaves_its_time_on_no_other(clock, run, points):
    for batch in run.steps(range(1, 10)):
        clock.sleep(batch)
        if batch == 7:
            run.load_state_dict({"step": 4})
    assert points(run)["time/train/step"] == {1: 1, 2: 2, 3: 3, 4: 4, 5: 8, 6: 9}


def test_a_loop_that_numbers_each_step_from_0_keeps_its_times(clock, run, points):
    for step in run.steps(range(3)):
        run.step = step
        clock.sleep(1)
    assert points(run)["time/train/step"] == {0: 1, 1: 1, 2: 1}


def test_a_result_is_hidden_once_its_checkpoint_is_given_up(make_run, points, tmp_path):
    with make_run(sinks=[TensorBoard()]) as run:
        loop(run, 30, 1)
    run = make_run(sinks=[TensorBoard()])
    run.load_state_dict({"step": 30})
    loop(run, 2, 99, "val")
    run.load_state_dict({"step": 10})
    loop(run, 5, 2)
    loop(run, 2, 2, "val")
    found = points(run)
    assert (found["val/loss"], list(found["train/loss"])) == ({15: 2}, list(range(1, 16)))
    assert accumulator(tmp_path / "tensorboard")["val/loss"] == [(15, 2)]
    assert evbus.read(tmp_path, before_rollback=1)["val/loss"].values == [99]


@pytest.mark.parametrize("go_to", [load, assign])
@pytest.mark.parametrize("train", [loop, batches, by_hand])
@pytest.mark.parametrize("is_resumed", [True, False])
@pytest.mark.parametrize("chosen", [45, 50])
def test_training_goes_on_from_the_last_checkpoint_that_was_evaluated(
    make_run, points, go_to, train, is_resumed, chosen
):
    run = make_run()
    train(run, 50, 1)
    if is_resumed:
        run.close()
        run = make_run()
    for checkpoint in [*range(5, 51, 5), 7, chosen]:
        go_to(run, checkpoint)
        loop(run, 2, 3, "val")
    train(run, 2, 2)
    found = points(run)
    assert list(found["train/loss"].values()) == [1] * chosen + [2] * 2
    assert list(found["val/loss"]) == sorted([7, *range(5, chosen + 1, 5)])


@pytest.mark.parametrize("visits", [[20], range(10, 80, 5), range(71, 81), [50, 20, 60]])
@pytest.mark.parametrize(("has_passes", "comes_back"), [(True, True), (True, False), (False, True)])
def test_a_loop_that_numbers_its_steps_may_visit_earlier_ones(
    run, points, visits, has_passes, comes_back
):
    for step in [*range(1, 201), *range(1, 101)]:
        run.step = step
        run.log({"loss": 1})
        if step == 80:  # in each of two folds
            for run.step in visits:
                loop(run, 2, 3, "test") if has_passes else run.log({"test/loss": 3})
            if comes_back:
                run.step = step
    assert list(points(run)["loss"]) == list(range(1, 101))


def test_counting_up_to_the_step_that_was_left_is_a_rollback(run, points):
    def epoch(loss):
        for _ in range(10):
            run.step += 1
            if loss == 99 and run.step % 10 == 6:
                run.log({"overflow": 1})
        run.log({"loss": loss})

    for loss in 1, 1, 1, 99:
        epoch(loss)
    loop(run, 2, 99, "val")
    load(run, 30)
    epoch(2)
    found = points(run)
    assert found["loss"] == {10: 1, 20: 1, 30: 1, 40: 2}
    assert not {"overflow", "val/loss"} & set(found)


def test_stages_with_names_of_their_own_resume_as_any_training_does(make_run, points):
    for start, stages in (0, ["pretrain", "tune"]), (3, ["tune"]):
        with make_run() as run:
            run.load_state_dict({"step": start})
            for stage in stages:
                for _ in run.steps(range(3)):
                    run.log({f"/{stage}/loss": start})
    found = points(run)
    assert (found["pretrain/loss"], found["tune/loss"]) == ({1: 0, 2: 0, 3: 0}, {4: 3, 5: 3, 6: 3})


def test_steps_that_are_counted_before_a_batch_are_trained_over(run, points):
    def play(reward, ends_at):
        for _ in range(10):
            run.step += 1
            if run.step % 11 == ends_at:
                run.log({"return": reward})
        batches(run, 1, reward)

    for _ in range(3):
        play(1, ends_at=3)
    load(run, 11)
    play(2, ends_at=7)
    assert points(run)["return"] == {3: 1, 18: 2}


def test_a_rollback_parts_points_that_were_logged_in_the_same_microsecond(clock, run, points):
    for loss, steps in (1, 5), (2, 3):
        run.step = 0
        loop(run, steps, loss)
    assert points(run)["train/loss"] == {1: 2, 2: 2, 3: 2}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_takes_the_state_as_a_string(make_run, points, tmp_path_factory):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    folder = tmp_path_factory.mktemp("checkpoint")
    with make_run() as run:
        for index in range(5):
            run.log({"index": index})
        dcp.save({"run": json.dumps(run.state_dict())}, checkpoint_id=folder)
    run, state = make_run(), {"run": ""}
    dcp.load(state, checkpoint_id=folder)
    run.load_state_dict(json.loads(state["run"]))
    run.log({"index": 5})
    assert points(run)["index"] == {index: index for index in range(6)}
