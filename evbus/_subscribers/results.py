"""The values of each loop, reduced over the whole loop, for `result()`."""

from __future__ import annotations

from evbus._bus.compact import BatchEnded, Logged, LoopInfo
from evbus._bus.internal import Handlers, LoopEnded
from evbus._values.points import Point


class Results:
    """The totals are kept on the loop itself, so they live as long as someone can ask for them."""

    def __init__(self) -> None:
        self._unweighed: LoopInfo | None = None  # whose newest values wait for their batch's size

    def handlers(self) -> Handlers:
        return {Logged: self.add, BatchEnded: self.weigh, LoopEnded: self._end}

    def add(self, event: Logged) -> None:
        loop = event.result_of
        if loop is None or loop.has_ended:
            return
        for point in event.points:
            if point.rule.is_logged and event.awaits_weight:
                self._unweighed = loop
                loop.totals.add_unweighed(point)
            elif point.rule.is_logged:
                loop.totals.add(point)

    def weigh(self, event: BatchEnded) -> None:
        if self._unweighed is not None:
            self._unweighed.totals.weigh(event.size if event.size == event.size else 1.0)
            self._unweighed = None

    def _end(self, event: LoopEnded) -> None:
        event.loop.has_ended = True


def totals_of(loop: LoopInfo) -> dict[str, Point]:
    """By name, without the split's prefix."""
    prefix = f"{loop.split}/"
    return {point.series.name.removeprefix(prefix): point for point in loop.totals.points()}
