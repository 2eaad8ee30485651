"""A pass that the end of the run has cut short says so, and no other does."""

import contextlib
import itertools
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

import evbus
from tests.children import programs, until

LOSSES = [1.0, 2.0, 3.0, 4.0, 5.0]
WAITS_IN_A_PASS = """
    run = train(start())
    for loss in run.steps(range(100), split="val"):
        run.log({"loss": loss})
        if loss == 2:
            ready(), idle()
"""


def validate(run, source=LOSSES, fail_at=None, split="val"):
    for loss in run.steps(source, split=split):
        run.log({"loss": loss})
        if loss == fail_at:
            raise MemoryError


def validate_in_batches(run, fail_at=None):
    for loss in LOSSES:
        with run.batch(split="val"):
            run.log({"loss": loss})
            if loss == fail_at:
                raise MemoryError


def validate_three(run):
    for loss in run.steps(LOSSES, split="val"):
        run.log({"loss": loss})
        if loss == 3:
            break


def fail(run):
    raise MemoryError


def train(run):
    for _ in run.steps(range(10)):
        run.log({"loss": 1.0})


def alerts_after(directory, *stages):
    with contextlib.suppress(MemoryError), evbus.Run(directory, sinks=[]) as run:
        for stage in stages:
            stage(run)
    history = evbus.read(directory)
    assert history.status == "failed"
    return [(alert.kind, alert.step, alert.text) for alert in history.alerts]


@pytest.mark.parametrize(
    "stages",
    [
        (train, train, lambda run: validate(run, fail_at=2)),
        (validate_three, train, train, lambda run: validate(run, fail_at=2)),
        (lambda run: validate(run, [1]), train, train, lambda run: validate(run, fail_at=2)),
        (train, validate, train, lambda run: validate(run, iter(LOSSES), fail_at=2)),
        (train, validate_in_batches, train, lambda run: validate_in_batches(run, fail_at=2)),
    ],
    ids=["a length", "after a limited one", "after a sanity check", "no length", "batch()"],
)
def test_a_crash_in_a_pass_says_how_much_its_point_covers(tmp_path, stages):
    ((kind, step, text),) = alerts_after(tmp_path, *stages)
    assert (kind, step) == ("cut_short", 20)
    assert "'val' pass at step 20 ended after 2 of 5 batches" in text
    assert evbus.read(tmp_path)["val/loss"].values[-1] == 1.5


@pytest.mark.parametrize(
    "stages",
    [
        (train, validate, fail),
        (train, validate_three, train, fail),
        (train, validate_three, train, validate_three, fail),
        (train, validate, train, lambda run: validate(run, LOSSES[:2]), fail),
        (train, validate, lambda run: validate(run, itertools.repeat(1, 2), split="test"), fail),
    ],
    ids=["whole", "earlier", "as short as usual", "a shorter loader", "another split"],
)
def test_a_crash_outside_a_pass_raises_no_alert(tmp_path, stages):
    assert alerts_after(tmp_path, *stages) == []


def test_a_break_in_a_run_that_finishes_raises_no_alert(tmp_path):
    with evbus.Run(tmp_path, sinks=[]) as run:
        for stage in train, validate, train, validate_three:
            stage(run)
    assert not evbus.read(tmp_path).alerts


@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
def test_a_signal_in_a_pass_is_said_on_the_console_and_survives_a_resume(tmp_path, number):
    with programs(tmp_path) as launch:
        program = launch(WAITS_IN_A_PASS).send(number)
        assert program.wait() == -number
    said = "the 'val' pass at step 37 ended after 3 of 100 batches"
    assert f"evbus [cut_short] {said}" in program.err
    with evbus.Run(program.folder / "run", sinks=[]) as run:
        run.load_state_dict({"step": 37})
        train(run)
    history = evbus.read(program.folder / "run")
    assert history["val/loss"].values == [1.0]
    assert [said in alert.text for alert in history.alerts] == [True]


@pytest.mark.parametrize(
    ("resumed_at", "evaluates", "is_said"),
    [(37, False, True), (37, True, False), (30, False, False)],
)
def test_a_kill_in_a_pass_is_said_for_as_long_as_its_point_stands(
    tmp_path, resumed_at, evaluates, is_said
):
    with programs(tmp_path) as launch:
        program = launch(WAITS_IN_A_PASS).until_ready()
        until((program.folder / "run" / "unfinished-1.jsonl").exists)
        program.send(SIGKILL).wait()
    [alert] = program.read().alerts
    assert (alert.kind, alert.step) == ("cut_short", 37)
    assert "'val' pass at step 37 was still open when the process was killed" in alert.text
    with evbus.Run(program.folder / "run", sinks=[]) as run:
        run.load_state_dict({"step": resumed_at})
        if evaluates:
            validate(run)
        train(run)
    assert program.read().alerts == [alert] * is_said
