"""The values of each loop, reduced over the whole loop, for `result()`."""

from __future__ import annotations

from typing import Any

from evbus._bus.compact import BatchEnded, Logged, LoopInfo
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import Handlers, LoopEnded
from evbus._values.points import Point


class Results(Taker):
    """The totals are kept on the loop itself, so they live as long as someone can ask for them."""

    def __init__(self) -> None:
        self._unweighed: LoopInfo | None = None  # whose newest values wait for their batch's size

    def handlers(self) -> Handlers:
        return {Logged: self, BatchEnded: self, LoopEnded: self._end}

    def take(self, event: Any) -> None:
        if type(event) is Logged:
            self._add(event)
        else:
            self._weigh(event)

    def _weigh(self, event: BatchEnded) -> None:
        if self._unweighed is not None:
            self._unweighed.totals.weigh(event.size if event.size == event.size else 1.0)
            self._unweighed = None

    def _add(self, event: Logged) -> None:
        loop = event.result_of
        if loop is None or loop.has_ended:
            return
        if event.awaits_weight:
            self._unweighed = loop
            loop.totals.add_unweighed(event.columns, event.values)
        else:
            loop.totals.add_all(event.columns, event.values, event.weight)

    def _end(self, event: LoopEnded) -> None:
        event.loop.has_ended = True


def totals_of(loop: LoopInfo) -> dict[str, Point]:
    """By name, without the split's prefix. Beside `val/loss`, `/loss` keeps its slash."""
    prefix = f"{loop.split}/"
    points = {point.series.name: point for point in loop.totals.points() if point.rule.is_logged}

    def key(name: str) -> str:
        if name.startswith(prefix):
            return name[len(prefix) :]
        return f"/{name}" if prefix + name in points else name

    return {key(name): point for name, point in points.items()}
