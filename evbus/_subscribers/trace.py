"""The newest steps and spans, for `trace-<attempt>.json`."""

from __future__ import annotations

from collections import deque
from typing import Any

from evbus._bus.compact import BatchEnded, SpanEnded, StepBegan
from evbus._bus.internal import Emit, Handlers, Tick
from evbus._core.clock import Clock, Deadline
from evbus._subscribers.events import Ended, Traced

_MAX_EVENTS = 10_000
_FIRST_SAVE_S = 10.0
_SAVE_S = 60.0


class Trace:
    def __init__(self, emit: Emit, clock: Clock) -> None:
        self._emit, self._clock = emit, clock
        self._events: deque[Any] = deque(maxlen=_MAX_EVENTS)
        self._saved: object = None  # the newest event that has been
        self._next_save = Deadline(_FIRST_SAVE_S)

    def handlers(self) -> Handlers:
        keep = self._events.append
        return {
            StepBegan: keep,
            BatchEnded: keep,
            SpanEnded: keep,
            Tick: self._tick,
            Ended: self._end,
        }

    def _tick(self, _: Tick) -> None:
        if self._next_save.passed:
            self._save()

    def _end(self, _: Ended) -> None:
        self._save()
        self._events.clear()

    def _save(self) -> None:
        if self._events and self._events[-1] is not self._saved:
            self._saved, self._next_save = self._events[-1], Deadline(_SAVE_S)
            self._emit(Traced(list(self._events), self._clock()))
