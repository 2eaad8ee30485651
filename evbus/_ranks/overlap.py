"""The job's step time, in which no wait counts twice.

A rank that works on after a step's last collective makes the others wait in their next step. So
the longest time of each step would add up to more than has passed. A step's time is instead how far
it moves on the rank whose steps have taken the longest so far.
"""

from __future__ import annotations

from typing import Final

from evbus._values import rules
from evbus._values.points import Point
from evbus._values.rows import ByRank, StepRow

_STEP_TIME: Final = rules.rule("mean", "max", "step_time")  # of a training step


class Overlaps:
    def __init__(self) -> None:
        self._lead_s: dict[int, float] = {}  # by rank: how much sooner than the last it is through

    def take(self, by_rank: ByRank) -> float:
        """For each step in turn: how much of its longest time the steps before it have counted."""
        timed = {}
        for rank in by_rank.ranks():
            if (seconds := _step_s(by_rank.get(rank))) >= 0:
                timed[rank] = seconds
        if not timed:
            return 0.0
        leads = [self._lead_s.get(rank, 0.0) for rank in timed]
        least = min(leads)  # which is 0, unless the last rank has no such step
        ends = [
            seconds - (lead - least) for seconds, lead in zip(timed.values(), leads, strict=True)
        ]
        step_s = max(ends)
        self._lead_s = {rank: step_s - end for rank, end in zip(timed, ends, strict=True)}
        return max(timed.values()) - step_s


def _step_s(row: StepRow | None) -> float:
    """-1 if it has none."""
    if row is not None:
        for place in range(row.size - 1, -1, -1):
            if row.columns[place].rule is _STEP_TIME:
                return row.value(place)
    return -1.0


def retime(points: list[Point], overlap_s: float) -> None:
    """Take the overlap out of a merged step's times, and divide its amounts by what is left."""
    longest = max([point.value for point in points if point.rule is _STEP_TIME], default=0.0)
    step_s = longest - overlap_s
    if step_s <= 0:
        return
    for point in points:
        if point.rule.is_rate and not point.rule.is_evaluation and point.weight != step_s:
            point.value, point.weight = point.value * point.weight / step_s, step_s
        elif point.rule is _STEP_TIME or point.series.name == "time/train/data":
            point.value = min(point.value, step_s)
        elif point.series.name == "time/train/model":
            point.value = max(point.value - overlap_s, 0.0)
