"""A wrong argument raises at once, and names the value and the fix."""

import math
import re
from pathlib import Path

import pytest
import torch

import evbus


def check(call, argument, value):
    """The message reads `argument=value ...; the fix`."""
    with pytest.raises(
        (TypeError, ValueError), match=rf"{argument}={re.escape(repr(value))}.*; \w"
    ):
        call(**{argument: value})


def cases(**wrong):
    pairs = [(argument, value) for argument, values in wrong.items() for value in values]
    return pytest.mark.parametrize(("argument", "value"), pairs, ids=repr)


@cases(
    directory=[3, "", "s3://bucket/run", Path("memory://x")],
    sinks=["console", 3],
    total_steps=[-1, 2.5, "100"],
    window=[0, -1, 1.5, None, True, 10**9],
    ranks=["all", [], 0],
    stall_after_s=[0, -1, "60", math.nan],
    close_timeout_s=[-1, "30"],
)
def test_run(make_run, tmp_path, argument, value):
    check(make_run, argument, value)
    assert not list(tmp_path.iterdir())


def test_a_directory_that_is_a_file(make_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(NotADirectoryError, match=r"notes\.txt.*pass a folder"):
        make_run(tmp_path / "notes.txt")


@pytest.mark.parametrize(
    ("sinks", "fix"),
    [
        ([evbus.sinks.Console], r"pass Console\(\)"),
        ([print], "subclass evbus.Sink"),
        ([evbus.sinks.LogFile()] * 2, "pass it once"),
    ],
)
def test_sinks(make_run, sinks, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        make_run(sinks=sinks)


@cases(
    split=["", None, 1],
    accumulate=[0, -1, 1.5, None, True],
    size=[-1, 2.5, "8"],
    total=[-1, 2.5, "10"],
)
def test_steps_before_any_iteration(run, argument, value):
    check(lambda **wrong: run.steps(range(3), **wrong), argument, value)


def test_steps_of_a_number(run):
    with pytest.raises(TypeError, match=r"100.*range\(n\)"):
        run.steps(100)


def test_a_size_function_that_returns_no_size(run):
    with pytest.raises(TypeError, match=r"size\(item\)='a'"):
        list(run.steps("a", size=str))
    assert [run.step for _ in run.steps("a")] == [1]


@cases(split=["", None], size=[-1, 2.5, "8"])
def test_batch(run, argument, value):
    check(run.batch, argument, value)


@cases(
    values=[0.5, "loss", [("x", 1.0)], None],
    step=[-1, 1.5, "3", True, 2**63],
    n=[-1.0, math.nan, math.inf, "8", [8]],
    reduce=["avg", "first", None, ["mean"]],
    across=["all", True],
    split=["", 1],
)
@pytest.mark.parametrize("is_first", [True, False], ids=["first call", "later call"])
def test_log_keeps_nothing_of_a_wrong_call(run, points, argument, value, is_first):
    good = [] if is_first else [1.0]
    for number in good:
        run.log({"x": number})
    check(lambda **wrong: run.log(**{"values": {"x": 9.0}, **wrong}), argument, value)
    run.log({"x": 2.0})
    assert points(run) == {"x": dict(enumerate([*good, 2.0]))}


def test_log_called_like_add_scalar(run):
    with pytest.raises(TypeError, match=r"'loss' is not a dict"):
        run.log("loss", 0.5)


def test_a_weight_of_many_elements(run):
    with pytest.raises(TypeError, match=r"n=.*shape \(3,\)"):
        run.log({"x": 1}, n=torch.ones(3))


@cases(values=[100, "tokens"], across=["all", 1])
def test_count(run, argument, value):
    check(lambda **wrong: run.count(**{"values": {"tokens": 1}, **wrong}), argument, value)


@cases(name=["", "/", 3, ["forward"]])
def test_span_paused_and_timed(run, argument, value):
    for call in (run.span, run.paused, evbus.span, evbus.timed):
        check(call, argument, value)


@cases(timeout_s=[-1, "5", math.nan])
def test_flush_and_result(run, argument, value):
    steps = run.steps(range(1))
    list(steps)
    check(run.flush, argument, value)
    check(steps.result, argument, value)


def test_result_before_the_loop(run):
    with pytest.raises(RuntimeError, match="before the loop"):
        run.steps(range(3), split="val").result()


@cases(step=[-1, 1.5, "3", None])
def test_setting_the_step(run, argument, value):
    check(lambda step: setattr(run, "step", step), argument, value)
    assert run.step == 0


@pytest.mark.parametrize(
    "state", [{}, {"model": 1}, None, 50, {"step": -1}, {"step": "3"}], ids=str
)
def test_load_state_dict(run, state):
    with pytest.raises((TypeError, ValueError), match=r"'step'.*; pass"):
        run.load_state_dict(state)


@cases(status=["done", 0])
def test_close_leaves_the_run_open(run, points, argument, value):
    check(run.close, argument, value)
    run.log({"x": 1})
    assert points(run) == {"x": {0: 1}}


@cases(q=[-0.1, 95, math.nan, "median", None])
def test_quantile(run, argument, value):
    run.log({"x": 1})
    run.flush()
    check(run.meters["x"].quantile, argument, value)


def test_a_generator_cannot_be_a_batch(run):
    def batches():
        yield

    with pytest.raises(TypeError, match=r"batches.*generator.*`with` block"):
        run.batch()(batches)
