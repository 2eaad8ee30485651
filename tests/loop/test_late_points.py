import pytest
from tensorboard_readers import accumulator, server

import evbus
from evbus.sinks import TensorBoard
from evbus.sinks._tensorboard import eventlog, writer

LOSS = {step: float(step) for step in range(1, 101)}
EXPECTED = {
    "train/loss": {**LOSS, 10: -1.0, 100: -2.0},
    "train/lr": dict.fromkeys(LOSS, 0.5),
    "train/delayed": dict.fromkeys(range(1, 100), 1.0),
    "val/acc": {5: 5.0, 20: 2.0, 40: 4.0, 60: 7.0, 80: 8.0},
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("late")
    with evbus.Run(directory, sinks=[TensorBoard()], config={"lr": 0.5}) as run:
        for step in run.steps(LOSS):
            run.log({"loss": step, "lr": 0.5})
            if step > 1:
                run.log({"delayed": 1}, step - 1)
            if step % 20 == 0:
                run.flush()
        for step in 80, 20, 60, 40:  # results of checkpoints, as other machines finish them
            run.log({"val/acc": step / 10}, step)
            run.flush()
        run.log({"train/loss": -1}, 10)
        run.log({"val/acc": 7}, 60)
    with evbus.Run(directory, sinks=[TensorBoard()]) as run:
        run.log({"val/acc": 5}, 5)
        run.step = 101
        run.log({"train/loss": -2}, 100)
    return directory


@pytest.mark.parametrize("reader", ["read", "accumulator", "python", "rust"])
def test_a_late_point_takes_its_place_and_erases_nothing(directory, reader):
    if reader == "read":
        history = evbus.read(directory)
        found = {name: list(zip(s.steps, s.values, strict=True)) for name, s in history.items()}
    elif reader == "accumulator":
        found = accumulator(directory / "tensorboard")
    else:
        found = server(directory / "tensorboard", rust=reader == "rust")["."]
    assert {name: found[name] for name in EXPECTED} == {
        name: sorted(points.items()) for name, points in EXPECTED.items()
    }
    assert [step for step, _ in found["time/train/step"]] == list(LOSS)


@pytest.mark.parametrize("epochs", [2, 4])
def test_a_loop_that_names_the_same_steps_again_replaces_the_last_one_too(run, points, epochs):
    for fold in (1, 2, 6):
        for epoch in range(epochs):
            run.log({"val/acc": fold}, step=epoch)
        run.log({"test/acc": fold})
    found = points(run)
    assert found["val/acc"] == dict.fromkeys(range(epochs), 6)
    assert found["test/acc"] == {epochs - 1: 6}


def test_calls_in_a_row_for_a_past_step_are_reduced_whatever_else_they_name(run, points):
    run.log({"c": 0}, step=2)
    run.log({"a": 9}, step=5)
    run.log({"b": 1}, step=2)
    run.log({"a": 4, "b": 3}, step=2)
    assert points(run) == {"a": {2: 4, 5: 9}, "b": {2: 2}, "c": {2: 0}}


def test_episodes_that_are_reported_out_of_order_lose_no_amount(run, points):
    for step, value in [(10, 0), (20, 1), (16, 5), (20, 3)]:
        run.log({"return": value}, step=step)
        run.log({"episodes": 1}, reduce="sum")
    assert points(run) == {"return": {10: 0, 16: 5, 20: 2}, "episodes": {10: 1, 20: 3}}


def test_another_name_at_a_past_step_leaves_the_current_step_open(run, points):
    for value in (1, 2):
        run.log({"loss": value}, step=5)
        run.log({"val/acc": value}, step=value)
    assert points(run)["loss"] == {5: 1.5}


def test_a_revised_point_is_shown_once_after_a_large_batch(make_run, tmp_path):
    run = make_run(sinks=[TensorBoard()])
    names = {f"layer/{index:0200}": 1 for index in range(100)}
    for step in range(1, 31):
        run.log({**names, "loss": 1}, step)
    run.flush()
    run.log({"loss": 3}, 30)
    run.close()
    assert accumulator(tmp_path / "tensorboard")["loss"][-2:] == [(29, 1), (30, 2)]


@pytest.mark.parametrize("at_once_bytes", [100, 10**6], ids=["own file", "appended"])
def test_past_the_budget_late_points_wait_and_none_is_lost(
    make_run, tmp_path, monkeypatch, at_once_bytes
):
    monkeypatch.setattr(writer, "_REWRITE_BYTES", 0)
    monkeypatch.setattr(writer, "_CHEAP_BYTES", 0)
    monkeypatch.setattr(eventlog, "_AT_ONCE_BYTES", at_once_bytes)
    run = make_run(sinks=[TensorBoard()])
    for step in range(1, 101):
        run.log({"loss": 1}, step)
    run.flush()
    in_order = event_bytes(tmp_path)
    for step in range(1, 41):
        run.log({"loss": 2}, step)
        run.flush()
    run.close()
    assert accumulator(tmp_path / "tensorboard")["loss"] == list(enumerate([2] * 40 + [1] * 60, 1))
    assert run.stats()["sinks"]["TensorBoard"] == {"written": 140, "dropped": 0, "errors": 0}
    assert event_bytes(tmp_path) < 4 * in_order


def event_bytes(directory):
    return sum(path.stat().st_size for path in (directory / "tensorboard").iterdir())


def test_old_steps_are_found_after_the_index_has_been_thinned(make_run, tmp_path):
    for first, last in (1, 100), (31, 60), (51, 90):
        with make_run(sinks=[TensorBoard()]) as run:
            for step in range(first, last + 1):
                run.log({"loss": first}, step)
                run.flush()
            run.log({"loss": 0}, first + 1)
    values = [1, 0, *[1] * 28, 31, 0, *[31] * 18, 51, 0, *[51] * 38]
    assert accumulator(tmp_path / "tensorboard")["loss"] == list(enumerate(values, 1))
