"""The few points that the page gets of a long series."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, TypeVar

import numpy as np

from evbus._core import text
from evbus._rundir.arrays import Floats, Ints

Curve = tuple[Ints, Floats]

_FEWEST_MEANS: Final = 20  # a curve that is too short for this many is not smoothed
_MOST_MEANS: Final = 80
_POINTS_PER_MEAN: Final = 4  # at least
_MARKS_PER_CHART: Final = 60
_T = TypeVar("_T")


def line(steps: Ints, values: Floats, weights: Floats, buckets: int) -> dict[str, Any]:
    """The extremes of each bucket. A noisy curve also gets its means."""
    x, y = downsample(steps, values, buckets)
    bad = np.flatnonzero(~np.isfinite(y))
    points = {
        "x": np.ascontiguousarray(x),
        "y": _compact(y),
        "nonfinite": [(int(x[i]), text.number(y[i])) for i in few_marks(bad.tolist())],
    }
    if len(values) >= _POINTS_PER_MEAN * _FEWEST_MEANS and _is_noisy(y):
        points["mean"] = _means(steps, values, weights)
    return points


def downsample(steps: Ints, values: Floats, buckets: int) -> tuple[Ints, Floats]:
    """The ends, and each bucket's minimum, maximum and first NaN, +inf and -inf, in step order."""
    count = len(values)
    if count <= 2 * buckets:
        return steps, values
    size = -(-count // buckets)
    table = np.pad(values, (0, -count % size), "edge").reshape(-1, size)
    starts, is_finite = np.arange(0, count, size), np.isfinite(table)
    kept = [np.array([0, count - 1])]
    if is_finite.all():
        kept += [starts + table.argmin(1), starts + table.argmax(1)]
    else:
        kept.append(starts + np.where(is_finite, table, np.inf).argmin(1))
        kept.append(starts + np.where(is_finite, table, -np.inf).argmax(1))
        for found in np.isnan(table), table == np.inf, table == -np.inf:
            kept.append((starts + found.argmax(1))[found.any(1)])
    index = np.sort(np.concatenate(kept))
    index = index[np.append(True, np.diff(index) > 0)]
    return steps[index], values[index]


def cells(curves: Sequence[Curve], columns: int, *, are_means: bool) -> dict[str, Any]:
    """A row for each curve. A cell has its stretch's mean, or else its value furthest from 0."""
    steps = _all_steps(curves)
    starts, ends = _stretches(len(steps), min(columns, len(steps)))
    rows, nonfinite = [], []
    for own_steps, values in curves:
        column, is_finite = steps[starts].searchsorted(own_steps, "right") - 1, np.isfinite(values)
        row, finite = np.full(len(starts), np.nan), values[is_finite]
        filled, first, counts = np.unique(column[is_finite], return_index=True, return_counts=True)
        if are_means:
            row[filled] = np.add.reduceat(finite / counts.repeat(counts), first)
        else:
            low, high = np.minimum.reduceat(finite, first), np.maximum.reduceat(finite, first)
            row[filled] = np.where(-low > high, low, high)
        rows.append(_compact(row))
        nonfinite.append(np.unique(column[~is_finite]))
    stretches = {"first": steps[starts], "last": steps[ends], "are_means": are_means}
    return {**stretches, "cells": rows, "nonfinite": nonfinite}


def envelope(curves: Sequence[Curve], pick: np.ufunc) -> Curve:
    """One curve with the lowest or highest value at each step, for `np.minimum` or `np.maximum`."""
    steps = _all_steps(curves)
    picked = np.empty(len(steps))
    places = [steps.searchsorted(own_steps) for own_steps, _ in curves]
    for place, (_, values) in zip(places, curves, strict=True):
        picked[place] = values
    for place, (_, values) in zip(places, curves, strict=True):
        picked[place] = pick(picked[place], values)
    return steps, picked


def _all_steps(curves: Sequence[Curve]) -> Ints:
    """Names that were logged together share one array of steps, which is looked at once."""
    return np.unique(np.concatenate(list({id(steps): steps for steps, _ in curves}.values())))


def _compact(values: Floats) -> Any:
    """As float32 if they all fit, which is half as long in JSON. Non-finite ones become null.

    A count of more than 2**24 does not fit, as the page prints all its digits.
    """
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    fit = not len(sizes) or (sizes.min() > 1e-37 and sizes.max() < 2**24)
    return np.ascontiguousarray(values, np.float32 if fit else np.float64)


def few_marks(marks: list[_T]) -> list[_T]:
    """As many marks as a chart has room for, evenly spread, with the first and the last."""
    if len(marks) <= _MARKS_PER_CHART:
        return marks
    return [marks[round(i)] for i in np.linspace(0, len(marks) - 1, _MARKS_PER_CHART).tolist()]


def _is_noisy(values: Floats) -> bool:
    """A schedule or a counter seldom turns round, and needs no smoothing."""
    finite = values[np.isfinite(values)]
    rises, falls = finite[1:] > finite[:-1], finite[1:] < finite[:-1]
    turns = np.count_nonzero(np.diff(rises[rises | falls]))
    return bool(turns > len(finite) / 20)


def _means(steps: Ints, values: Floats, weights: Floats) -> dict[str, Any]:
    """The mean of each stretch. It is over all points, as thinning keeps only the extremes."""
    starts, ends = _stretches(len(values), min(len(values) // _POINTS_PER_MEAN, _MOST_MEANS))
    is_finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(is_finite, values * weights, 0), starts)
        means = sums / np.add.reduceat(is_finite * weights, starts)
    return {"first": steps[starts], "last": steps[ends], "y": _compact(means)}


def _stretches(length: int, count: int) -> tuple[Ints, Ints]:
    """The first and last index of each of `count` stretches of nearly one size."""
    starts = np.arange(count) * length // count
    return starts, np.append(starts[1:], length) - 1
