"""Setting the step back hides what is trained over, and nothing else."""

import pytest

import evbus
from evbus.sinks import TensorBoard
from tests.tensorboard_readers import accumulator


def loop(run, count, loss, split="train"):
    for _ in run.steps(range(count), split=split):
        run.log({"loss": loss})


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


def test_a_resumed_attempt_may_evaluate_each_checkpoint_before_it_trains(make_run, points):
    with make_run() as run:
        loop(run, 50, 1)
    run = make_run()
    for checkpoint in [*range(5, 51, 5), 7]:
        run.load_state_dict({"step": checkpoint})
        loop(run, 2, 3, "val")
    run.load_state_dict({"step": 50})
    loop(run, 5, 1)
    found = points(run)
    assert (list(found["train/loss"]), len(found["val/loss"])) == (list(range(1, 56)), 11)


def test_stages_with_names_of_their_own_resume_as_any_training_does(make_run, points):
    for start, stages in (0, ["pretrain", "tune"]), (3, ["tune"]):
        with make_run() as run:
            run.load_state_dict({"step": start})
            for stage in stages:
                for _ in run.steps(range(3)):
                    run.log({f"/{stage}/loss": start})
    found = points(run)
    assert (found["pretrain/loss"], found["tune/loss"]) == ({1: 0, 2: 0, 3: 0}, {4: 3, 5: 3, 6: 3})
