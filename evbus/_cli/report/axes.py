"""The x-axes besides the step: how much time, samples or tokens a run had used by each step."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

import numpy as np

from evbus._cli import choosing, loading, pace
from evbus._cli.report.thinning import Curve
from evbus._core.text import one_line, words
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.history import History
from evbus._values import best
from evbus._values.names import STEP_TIME

_BUILT_IN: Final[dict[str, dict[str, Any]]] = {
    "step": {"label": "step", "unit": "", "whole": True},
    "time": {"label": "wall time", "unit": "s"},
    "samples": {"label": "samples", "unit": "", "whole": True},
}
_EPOCH: Final = re.compile(r"\bepochs?( idx| index| num)?$")
_SAMPLE_RATE: Final = "rate/train/samples"
_LEVELS: Final = 250  # so a point is off by 0.4% of its axis at most
_MOST_LOGGED: Final = 12  # of the names that merely look like totals


def of_run(history: History) -> dict[str, dict[str, Any]]:
    """Each axis by its key, as `amounts` at some `steps`. The page joins them by straight lines."""
    with np.errstate(all="ignore"):
        found = dict(_totals(history))
    return {
        key: _corners(steps, amounts)
        for key, (steps, amounts) in found.items()
        if len(steps) > 1 and 0 < amounts[-1] - amounts[0] < 1e300
    }


def described(keys: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The label and unit of the step and of these axes, in the order of the page's menu."""
    present = dict.fromkeys(["step", *keys])
    logged = {key: {"label": key[1:], "unit": ""} for key in present if key not in _BUILT_IN}
    return {key: axis for key, axis in _BUILT_IN.items() if key in present} | logged


def _totals(history: History) -> Iterator[tuple[str, Curve]]:
    """The key and the running total of each axis.

    A logged name's key starts with a slash, since a program may log `time` or `step` too.
    """
    names = [name for name in history if not name.startswith("system/")]
    if names:
        yield "time", _wall_time(history, names)
    if _SAMPLE_RATE in history and STEP_TIME in history:
        steps, _, samples = pace.amounts_of(history, _SAMPLE_RATE)
        yield "samples", _summed(steps, np.round(samples))
    logged = 0
    for name in names:
        if choosing.is_measured(name):
            continue
        steps, values = loading.curve(history, name)
        if _is_counted(history, name):
            yield f"/{one_line(name)}", _summed(steps, values)
        elif logged < _MOST_LOGGED and _is_total(name, values):
            logged += 1
            spread = _epochs if _EPOCH.search(" ".join(words(name))) else _from_zero
            yield f"/{one_line(name)}", spread(steps, values)


def _is_counted(history: History, name: str) -> bool:
    """`run.count` in a training loop records each step's amount, and a rate beside it."""
    rate = "rate/train/samples_counted" if name == "train/samples" else f"rate/{name}"
    return name.startswith("train/") and rate in history


def _is_total(name: str, values: Floats) -> bool:
    """Whether it counts up, as an epoch or `tokens_seen` does. A rising score or rate does not."""
    if not ((values[1:] >= values[:-1]).all() and values[-1] > values[0]):
        return False
    is_whole = bool((values == values.round()).all())
    return (is_whole or "epoch" in name.lower()) and not best.direction(name)


def _from_zero(steps: Ints, values: Floats) -> Curve:
    """Add a 0 at step 0 if the total seems to begin there, as an epoch logged at its end does."""
    if steps[0] > 0 and 0 < values[0] <= 2 * (values[1] - values[0]):
        return np.append(0, steps), np.append(0.0, values)
    return steps, values


def _epochs(steps: Ints, values: Floats) -> Curve:
    """Spread each epoch over its steps, so that the first and the last have a width too.

    The program may log an epoch's number at its start, at its end or at every step.
    """
    is_new = np.append(True, values[1:] > values[:-1])
    if is_new.all() and [*values[:2]] == [0, 1] and 2 * steps[0] >= steps[1] - steps[0] > 1:
        return np.append(0, steps), np.append(-1.0, values)  # epoch 0 was logged at its end
    last_step, steps, values = steps[-1], steps[is_new], values[is_new]
    if last_step > steps[-1]:
        share = min((last_step - steps[-1]) / (steps[-1] - steps[-2]), 1.0)
        values = np.append(values, values[-1] + share * (values[-1] - values[-2]))
        steps = np.append(steps, last_step)
    return _from_zero(steps, values)


def _summed(steps: Ints, amounts: Floats) -> Curve:
    """The running total of each step's amount, from 0 just before the first step."""
    totals = np.where(np.isfinite(amounts) & (amounts > 0), amounts, 0).cumsum()
    stride = max(min(steps[0], steps[1] - steps[0]), 1) if len(steps) > 1 else 1
    return np.append(steps[:1] - stride, steps), np.append(np.zeros(len(steps[:1])), totals)


def _wall_time(history: History, names: list[str]) -> Curve:
    """Seconds since the run began, without the time between one attempt and the next."""
    # Names that were logged together share their arrays of steps and times, which are taken once.
    shared = {id(each[0]): each[:2] for each in (loading.arrays(history, n) for n in names)}
    steps, times = (np.concatenate(each) for each in zip(*shared.values(), strict=True))
    steps, times = steps[np.isfinite(times)], times[np.isfinite(times)]
    order = steps.argsort(kind="stable")
    # A point that was logged late, for a past step, must not turn the clock back after it.
    steps, first = np.unique(steps[order], return_index=True)
    times = np.minimum.accumulate(times[order][::-1])[::-1][first]
    started = (attempt.get("started", -np.inf) for attempt in loading.all_attempts(history))
    starts = np.sort([-np.inf, *started])
    # Each step counts from the step before, or from its attempt's start if that is later.
    since = np.maximum(
        starts[starts.searchsorted(times, "right") - 1], np.append(-np.inf, times)[:-1]
    )
    return steps, np.where(np.isfinite(since), times - since, 0).cumsum()


def _corners(steps: Ints, amounts: Floats) -> dict[str, Any]:
    """A few points whose straight lines stay close to the curve.

    The axis is cut into equal levels. Both ends of each step that crosses one are kept, so that a
    long pause stays where it was.
    """
    if len(steps) > 2 * _LEVELS:
        crossing = amounts.searchsorted(np.linspace(amounts[0], amounts[-1], _LEVELS + 1)[1:])
        kept = np.unique(np.concatenate([[0, len(steps) - 1], crossing - 1, crossing]).clip(0))
        steps, amounts = steps[kept], amounts[kept]
    slopes = np.diff(amounts) / np.diff(steps)
    is_bend = np.concatenate([[True], slopes[1:] != slopes[:-1], [True]])
    return {"steps": steps[is_bend], "amounts": amounts[is_bend].round(6)}
