"""Which of the recorded points are part of the run's one clean curve."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evbus._rundir.arrays import Floats, Mask

_TIME_ROUNDING_S = 1e-6


def first_hidden(attempts: Sequence[Mapping[str, Any]]) -> Floats:
    """For each attempt, the step from which a later attempt hides its points.

    The index is the attempt's number, which counts from 1. There is one more entry at the end, for
    an attempt that began after the manifest was read.
    """
    cuts = [float(each.get("replaces_from", math.inf)) for each in attempts]
    return np.minimum.accumulate([math.inf, math.inf, *reversed(cuts)])[::-1]


class View:
    """Shows all attempts, each up to the step where a later one took over.

    With `only`, it shows that attempt alone, and with `before_rollback` too, as it stood before
    that rollback. In each case, what an attempt's own rollbacks have undone is hidden.
    """

    def __init__(
        self,
        attempts: Sequence[Mapping[str, Any]],
        only: int | None,
        before_rollback: int | None = None,
    ) -> None:
        self._only = only
        self._limits = first_hidden(attempts)
        self._until = math.inf
        # By attempt: the times of its rollbacks, and for each the first step that it or a later one
        # hides.
        self._rollbacks: dict[int, tuple[Floats, Floats]] = {}
        for number, each in enumerate(attempts, 1):
            rollbacks = each.get("rollbacks", [])
            if number == only and before_rollback:
                self._until = rollbacks[before_rollback - 1]["time"] - _TIME_ROUNDING_S
                rollbacks = rollbacks[: before_rollback - 1]
            if rollbacks:
                rollbacks = sorted(rollbacks, key=lambda rollback: rollback["time"])
                times = np.array([rollback["time"] for rollback in rollbacks]) - _TIME_ROUNDING_S
                steps = [math.inf, *(float(rollback["step"]) for rollback in reversed(rollbacks))]
                self._rollbacks[number] = times, np.minimum.accumulate(steps)[::-1]

    def shows(self, attempt: Floats, step: Floats, time: Floats) -> Mask:
        if self._only is None:
            known = np.fmax(attempt, 0).clip(0, len(self._limits) - 1).astype(int)
            shown = step < self._limits[known]
        else:
            shown = (attempt == self._only) & ~(time >= self._until)
        for number, (times, limits) in self._rollbacks.items():
            shown &= (attempt != number) | (step < limits[times.searchsorted(time, "right")])
        return np.asarray(shown)
