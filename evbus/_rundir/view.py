"""Which of the recorded points are part of the run's one clean curve."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evbus._rundir.arrays import Floats, Mask

_TIME_ROUNDING_S = 1e-6


class View:
    """All attempts, each up to where a later one took over; or `only` one, whole."""

    def __init__(self, attempts: Sequence[Mapping[str, Any]], only: int | None) -> None:
        self._only = only
        cuts = [float(each.get("replaces_from", math.inf)) for each in attempts]
        # By attempt, the first step that is hidden. The last entry is for one that has just begun.
        self._limits = np.minimum.accumulate([math.inf, math.inf, *reversed(cuts)])[::-1]
        self._rollbacks = [
            (number, float(rollback["step"]), rollback["time"] - _TIME_ROUNDING_S)
            for number, each in enumerate(attempts, 1)
            for rollback in each.get("rollbacks", [])
        ]

    def shows(self, attempt: Floats, step: Floats, time: Floats) -> Mask:
        if self._only is None:
            known = np.fmax(attempt, 0).clip(0, len(self._limits) - 1).astype(int)
            shown = step < self._limits[known]
        else:
            shown = attempt == self._only
        for number, first_step, until in self._rollbacks:
            shown &= ~((attempt == number) & (step >= first_step) & (time < until))
        return np.asarray(shown)
