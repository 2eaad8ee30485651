"""Programs that invent names, or key sets, without end."""

import gc
import itertools
import tracemalloc

import pytest

from evbus._bus import dispatcher
from evbus._subscribers import trace
from evbus._subscribers.diagnosis import diagnoser, lineup
from evbus._values import names


def new_value(run, n):
    run.log({f"x{n}": 1})


def new_counter(run, n):
    run.count({f"x{n}": 1})


def new_span(run, n):
    with run.span(f"x{n}"):
        pass


def new_pause(run, n):
    with run.paused(f"x{n}"):
        pass


def new_prefix(run, n):
    run.log({"x": 1}, split=f"x{n}")


def new_split(run, n):
    for _ in run.steps([0], split=f"x{n}"):
        run.log({"x": 1})


def test_the_stated_limit_holds_with_one_warning_and_old_names_go_on(run, points, capsys):
    with pytest.warns(RuntimeWarning, match="limit of 20,000 names.*keep steps and ids") as said:  # noqa: PT031
        for step in range(21):
            run.log({"loss": step} | {f"x{step}/{n}": n for n in range(1000)}, step)
    assert [warning.filename for warning in said] == [__file__]
    found = points(run)
    assert found["loss"] == {step: step for step in range(21)}
    assert len(found) == 20_000 - 1  # one is kept for the ETA
    assert len(found) - 1 + run.stats()["rejected"] == 21_000
    assert "1,002 values could not be logged" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:evbus.*limit of")
@pytest.mark.parametrize(
    "invent", [new_value, new_counter, new_span, new_pause, new_prefix, new_split]
)
def test_memory_is_flat_past_the_limit(make_run, points, monkeypatch, invent):
    monkeypatch.setattr(names, "MAX_NAMES", 50)
    monkeypatch.setattr(names, "_MAX_PREFIXES", 20)
    # The trace and the verdict have limits of their own, which must be reached too.
    monkeypatch.setattr(trace, "_MAX_EVENTS", 100)
    monkeypatch.setattr(diagnoser, "_MAX_BREAK_NAMES", 20)
    monkeypatch.setattr(lineup, "_ROOM", 0)
    monkeypatch.setattr(lineup, "_ROOM_PER_RANK", 50)
    # Work that is due by real time, such as saving the trace, could be under way at a reading.
    monkeypatch.setattr(dispatcher, "_TICK_S", 3600.0)
    run = make_run(window=50)

    def retained_after(numbers):
        for n in run.steps(numbers):
            run.log({"loss": run.step})
            invent(run, n)
        run.flush()
        for _ in run.steps(range(50)):  # the latest batch is kept, so let it be a small one
            run.log({"loss": run.step})
        run.flush()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    retained_after(range(1100))  # which fills the caches
    tracemalloc.start()
    try:
        before = retained_after(range(1100, 1200))
        after = retained_after(range(1200, 2200))
    finally:
        tracemalloc.stop()
    assert after - before < 50 * 1000
    assert run.stats()["rejected"] > 2000
    assert run.stats()["dropped"] == 0
    assert list(points(run)["train/loss"].values()) == list(range(1, 2351))


@pytest.mark.filterwarnings("ignore:evbus.*limit of")
def test_a_loop_that_starts_after_the_names_ran_out_still_runs(run, points, monkeypatch):
    monkeypatch.setattr(names, "MAX_NAMES", 3)
    run.log({"train/loss": 0, "val/loss": 0, "extra": 0}, 0)
    for _ in run.steps(range(3)):
        run.log({"loss": run.step})
    val = run.steps([1, 3], split="val")
    for loss in val:
        run.log({"loss": loss})
    assert val.result() == {"loss": 2}
    assert points(run) == {"train/loss": {0: 0, 1: 1, 2: 2, 3: 3}, "val/loss": {0: 0, 3: 2}}


def test_strict_raises_at_the_limit(make_run, monkeypatch):
    monkeypatch.setattr(names, "MAX_NAMES", 2)
    run = make_run(strict=True)
    run.log({"a": 1})
    with pytest.raises(ValueError, match=r"cannot log 'b'.*limit of 2 names"):
        run.log({"b": 1})


def test_a_name_that_is_too_long_is_rejected_alone(run, points):
    with pytest.warns(RuntimeWarning, match="over 1,000 characters"):
        run.log({"x" * 1001: 1, "y" * 1000: 2})
    assert points(run) == {"y" * 1000: {0: 2}}


def test_endless_key_sets_lose_nothing_and_stop_taking_memory(run, points):
    key_sets = list(itertools.permutations("abcdefgh", 3))
    for step, keys in enumerate(key_sets):
        run.log({key: step + ord(key) for key in keys}, step)
    assert len(run._state.names.prefix(None).recent) < 40
    assert points(run) == {
        key: {step: step + ord(key) for step, keys in enumerate(key_sets) if key in keys}
        for key in "abcdefgh"
    }
