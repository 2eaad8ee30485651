"""A run's typical step time and rates, worked out from its recorded curves.

A plain median would miss a loader that stalls at every fourth batch, and a plain mean would count
one long hiccup. So a curve is cut into a few stretches, and the median of their means is typical.
"""

from __future__ import annotations

import math
import statistics
from typing import Final

import numpy as np

from evbus._cli import loading
from evbus._cli.attempts import step_s_of
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.history import History
from evbus._rundir.view import first_hidden
from evbus._values.names import STEP_TIME

_WARM_UP_SHARE: Final = 0.1  # of each attempt's steps, which is left out
_STRETCHES: Final = 5  # few, so that most of them have a stall that comes once in each epoch
_MOST_SPREAD: Final = 1.25  # the highest rate over the lowest, among stretches that agree


def typical(history: History, name: str) -> float | None:
    return _typical(history, *loading.curve(history, name)) if name in history else None


def typical_rate(history: History, name: str) -> float | None:
    """The stretches' median rate if most agree, or else the mean amount over the typical time."""
    if name not in history or STEP_TIME not in history:
        return typical(history, name)
    steps, seconds, amounts = amounts_of(history, name)
    means = _stretch_means(history, steps, amounts), _stretch_means(history, steps, seconds)
    rates = sorted(amount / time for amount, time in zip(*means, strict=False) if time)
    if (middle := rates[1:-1]) and 0 < middle[-1] <= _MOST_SPREAD * middle[0]:
        return float(statistics.median(rates))
    amounts, step_s = amounts[np.isfinite(amounts)], _typical(history, steps, seconds)
    return float(amounts.mean()) / step_s if step_s and len(amounts) else None


def latest_rate(history: History, name: str) -> float | None:
    """The rate of the latest attempt that stored a step time, so that the two figures agree."""
    if name not in history or STEP_TIME not in history:
        return typical(history, name)
    steps, _, amounts = amounts_of(history, name)
    attempts = loading.shown_attempts(history)
    ends = first_hidden(attempts)[1:]
    for attempt, end in reversed([*zip(attempts, ends, strict=False)]):
        if step_s := step_s_of(attempt):
            is_own = (attempt.get("replaces_from", 0) <= steps) & (steps < end)
            if len(own := amounts[is_own & np.isfinite(amounts)]):
                return float(own.mean()) / step_s
    return typical_rate(history, name)


def amounts_of(history: History, rate: str) -> tuple[Ints, Floats, Floats]:
    """The timed steps that have this rate, with the seconds and the amount of each."""
    rate_steps, rates = loading.curve(history, rate)
    time_steps, seconds = loading.curve(history, STEP_TIME)
    steps, i, j = np.intersect1d(rate_steps, time_steps, assume_unique=True, return_indices=True)
    return steps, seconds[j], rates[i] * seconds[j]


def weighted_curve(history: History, name: str) -> tuple[Ints, Floats, Floats]:
    """A series' steps and values, and the weight of each point in a mean.

    A rate is weighted by its step's time, so that the mean is the total amount over the total time.
    """
    steps, values = loading.curve(history, name)
    if name.startswith("rate/train/") and STEP_TIME in history:
        weights = np.interp(steps, *loading.curve(history, STEP_TIME))
        if (np.isfinite(weights) & (weights > 0)).all():
            return steps, values, weights
    return steps, values, np.broadcast_to(1.0, len(steps))


def _typical(history: History, steps: Ints, values: Floats) -> float | None:
    means = _stretch_means(history, steps, values)
    return statistics.median(means) if means else None


def _stretch_means(history: History, steps: Ints, values: Floats) -> list[float]:
    is_finite = np.isfinite(values)
    steps, values = steps[is_finite], values[is_finite]
    if not len(values):
        return []
    ends = first_hidden(loading.shown_attempts(history))[1:]
    by_attempt = np.split(values, steps.searchsorted(ends))
    values = np.concatenate([_after_warm_up(each) for each in by_attempt])
    stretches = np.array_split(values, min(_STRETCHES, len(values)))
    return [float(stretch.mean()) for stretch in stretches]


def _after_warm_up(values: Floats) -> Floats:
    return values[min(math.ceil(len(values) * _WARM_UP_SHARE), len(values) - 1) :]
