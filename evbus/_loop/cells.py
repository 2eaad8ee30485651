"""In a notebook, a loop ends with its cell, and the time between cells is not the training's."""

from __future__ import annotations

from collections.abc import Callable

from evbus._bus.internal import Idle
from evbus._loop.loop import Loop, Scope, current
from evbus._loop.state import RunState


class Cells:
    def __init__(self, state: RunState, flush: Callable[[], object]) -> None:
        self._state, self._flush = state, flush
        self._timeline = current(state).timeline
        self._left_at: tuple[int, int] | None = None
        self._left_s = 0.0

    def end(self) -> None:
        """A global or a traceback may keep an iterator over `steps` that the cell has left."""
        scope = current(self._state)
        timeline = self._timeline = scope.timeline
        _end_iterations(scope)
        _end_iterations(timeline.scope)  # a cell that awaits has had a context of its own
        self._left_at, self._left_s = self._progress(), timeline.training_time()
        self._flush()

    def begin(self) -> None:
        state, timeline = self._state, self._timeline
        is_in_batch = timeline.edges % 2
        if state.driver is timeline and self._left_at == self._progress() and not is_in_batch:
            seconds = timeline.training_time() - self._left_s
            timeline.breaks_s += seconds
            state.dispatcher.post(Idle(seconds))
        self._left_at = None

    def _progress(self) -> tuple[int, int]:
        """It changes if a task trains on between the cells."""
        return self._state.step, self._timeline.edges


def _end_iterations(scope: Scope | None) -> None:
    while isinstance(scope, Loop):
        if scope.result_of is scope.info and not scope.goes_on_elsewhere():
            scope.close()
        scope = scope.parent
