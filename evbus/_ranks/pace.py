"""Keeping ranks abreast when all they do is log, so that the merge holds a bounded stretch."""

from __future__ import annotations

from collections import deque
from typing import Final, NamedTuple

from evbus._ranks.wire import NEVER

_LEAST_POINTS: Final = 1_000  # a smaller batch is joined with the next
_BATCHES: Final = 256  # per rank
_RECENT_S: Final = 2.0
_FLOOD_POINTS: Final = 40_000  # in that time
_LEAD_POINTS: Final = 200_000


class _Batch(NamedTuple):
    moment: int  # the last
    size: int
    time: float


class Pace:
    """Only a rank that floods sets the pace. One that is slow, or stops, holds up nobody."""

    def __init__(self) -> None:
        self.ahead: frozenset[int] = frozenset()  # read by any thread
        self._batches: dict[int, deque[_Batch]] = {}

    def take(self, rank: int, last_moment: int, points: int, now: float) -> None:
        batches = self._batches.setdefault(rank, deque(maxlen=_BATCHES))
        if batches and batches[-1].size < _LEAST_POINTS:
            points += batches.pop().size
        batches.append(_Batch(last_moment, points, now))

    def review(self, now: float) -> None:
        flooding = [
            batches[-1].moment
            for batches in self._batches.values()
            if sum(each.size for each in batches if now - each.time < _RECENT_S) > _FLOOD_POINTS
        ]
        slowest = min(flooding, default=NEVER)
        self.ahead = frozenset(
            rank
            for rank, batches in self._batches.items()
            if sum(each.size for each in batches if each.moment > slowest) > _LEAD_POINTS
        )
