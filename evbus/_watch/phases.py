"""A span that one hook begins and another ends."""

from __future__ import annotations

from collections.abc import Container

from evbus._loop.loop import current
from evbus._loop.spans import open_pause, span_event
from evbus._loop.state import RunState


class Phase:
    """Unlike a `with` block, it may end on another thread, or never if the program raises."""

    def __init__(self, state: RunState, name: str, own_spans: Container[str]) -> None:
        self.name = name
        self._state, self._own_spans = state, own_spans
        self._began: float | None = None

    def begin(self) -> None:
        loop = current(self._state)
        if self.name not in self._own_spans and (loop.in_pass or not open_pause(self._state)):
            if loop.timer is not None:
                loop.timer.enter(self)
            self._began = self._state.clock()

    def end(self) -> None:
        began, self._began = self._began, None
        if began is None or self.name in self._own_spans:
            return
        now, loop = self._state.clock(), current(self._state)
        if loop.timer is not None:
            loop.timer.leave(self)
        if (event := span_event(loop, self.name, now, now - began)) is not None:
            self._state.dispatcher.post(event)
