"""Keeping ranks abreast when all they do is log, so that the merge holds a bounded stretch."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Final

_LEAST_POINTS: Final = 1_000  # a smaller batch is joined with the next
_BATCHES: Final = 256  # per rank
_RECENT_S: Final = 2.0
_FLOOD_POINTS: Final = 40_000  # in that time
_LEAD_POINTS: Final = 200_000


_Batch = tuple[int, int, float]  # its last moment, its points, and when it came


class Pace:
    """Only a rank that floods sets the pace. One that is slow, or stops, holds up nobody."""

    def __init__(self) -> None:
        self.ahead: frozenset[int] = frozenset()  # read by any thread
        self._batches: dict[int, deque[_Batch]] = defaultdict(lambda: deque(maxlen=_BATCHES))
        self._floods_until: dict[int, float] = {}  # by rank

    def take(self, rank: int, last_moment: int, points: int, now: float) -> None:
        batches = self._batches[rank]
        if batches and batches[-1][1] < _LEAST_POINTS:
            points += batches.pop()[1]
        batches.append((last_moment, points, now))
        if points < _LEAST_POINTS:  # too few for a flood. They count with the next batch.
            return
        recent = 0
        for _, size, time in reversed(batches):
            if now - time >= _RECENT_S:
                break
            recent += size
            if recent > _FLOOD_POINTS:
                self._floods_until[rank] = time + _RECENT_S
                break

    def review(self, now: float) -> None:
        flooding = [rank for rank, until in self._floods_until.items() if now < until]
        if not flooding:
            self.ahead = frozenset()
            return
        slowest = min(self._batches[rank][-1][0] for rank in flooding)
        self.ahead = frozenset(
            rank
            for rank, batches in self._batches.items()
            if sum(size for moment, size, _ in batches if moment > slowest) > _LEAD_POINTS
        )
