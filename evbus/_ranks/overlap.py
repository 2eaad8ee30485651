"""The job's step time, in which no wait counts twice.

A rank that works on after a step's last collective makes the others wait in their next step. So
the longest time of each step would add up to more than has passed. A step therefore lasts no longer
than from the last rank's end of the step before until the last rank's end of this one.
"""

from __future__ import annotations

import math
from typing import Final

from evbus._values import rules
from evbus._values.points import Point
from evbus._values.rows import StepRow

_STEP_TIME: Final = rules.STEP_TIME
_ROUNDING_S: Final = 1e-6  # of Unix times
_PARTS: Final = ("time/train/data", "time/train/model")


class Overlap:
    """When the ranks ended one step. A host whose clock is ahead merely seems to be the last."""

    def __init__(self) -> None:
        self._first_end, self._last_end = math.inf, -math.inf
        self._shortest_s = math.inf
        self._end_before = -math.inf  # the last rank's, of the step before

    def add(self, row: StepRow) -> None:
        for place in range(row.size - 1, -1, -1):
            if row.columns[place].rule is _STEP_TIME and not row.is_partial:
                self._first_end = min(self._first_end, row.time)
                self._last_end = max(self._last_end, row.time)
                self._shortest_s = min(self._shortest_s, row.value(place))
                return

    def follow(self, end_before: float) -> float:
        """For each step in turn. Gives the same for the next."""
        self._end_before = end_before
        return max(self._last_end, end_before)

    def retime(self, points: list[Point]) -> None:
        """Shorten the merged step's times, and divide its amounts by what is left."""
        step_s = max([each.value for each in points if each.rule is _STEP_TIME], default=0.0)
        # A rank that was through before another had begun does not wait for it there.
        if self._end_before < self._first_end <= self._last_end:
            passed_s = max(self._last_end - self._end_before, self._shortest_s)
            step_s = passed_s if passed_s < step_s - _ROUNDING_S else step_s
        if step_s <= 0:
            return
        for point in points:
            if point.rule.is_rate and not point.rule.is_evaluation and point.weight != step_s:
                point.value, point.weight = point.value * point.weight / step_s, step_s
            elif point.rule is _STEP_TIME or point.series.name in _PARTS:
                point.value = min(point.value, step_s)
