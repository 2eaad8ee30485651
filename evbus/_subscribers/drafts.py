"""Keeping a long step or pass safe from a kill, without sending half a row to the sinks."""

from __future__ import annotations

from collections.abc import Callable

from evbus._bus.internal import Emit, Handlers, Tick
from evbus._subscribers.events import Draft, Ended, Ending
from evbus._values.rows import StepRow

_Source = Callable[[], list[StepRow]]


class Drafts:
    def __init__(self, emit: Emit, unfinished: _Source, overdue: _Source) -> None:
        """One gives this process's open rows, and the other the finished ones that await a rank."""
        self._emit, self._unfinished, self._overdue = emit, unfinished, overdue
        self._open: set[tuple[str, int]] = set()  # at the last tick
        self._kept = ""
        self._is_ending = False

    def handlers(self) -> Handlers:
        return {Tick: self._tick, Ending: self._stop, Ended: self._clear}

    def _tick(self, _: Tick) -> None:
        """A fast loop has an open step at every tick, but never the same one at two."""
        if self._is_ending:
            return
        unfinished, overdue = self._unfinished(), self._overdue()
        earlier, self._open = self._open, {(row.kind, row.step) for row in unfinished}
        if not overdue and earlier.isdisjoint(self._open):
            self._clear()
            return
        rows = unfinished + overdue
        content = repr([(row.step, [point.value for point in row.points]) for row in rows])
        if content != self._kept:
            self._kept = content
            self._emit(Draft(rows))

    def _stop(self, _: Ending) -> None:
        self._is_ending = True

    def _clear(self, _: object = None) -> None:
        if self._kept:
            self._kept = ""
            self._emit(Draft([]))
