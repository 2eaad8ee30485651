"""A notebook's cells, which can leave a loop behind. The time between them is not training's."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from evbus._bus.internal import CellEnded, Idle
from evbus._loop import owner
from evbus._loop.loop import Loop, Scope, current
from evbus._loop.state import RunState, Timeline


class Cells:
    def __init__(self, state: RunState, flush: Callable[[], object]) -> None:
        self._state, self._flush = state, flush
        self._depth = 1  # a cell can run another
        self._began = state.clock()
        self._idle_since: tuple[Timeline, int, float] | None = None  # with its edges and its time

    def begin(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._began = self._state.clock()
        if self._idle_since is None:
            return
        timeline, edges, since = self._idle_since
        if timeline.edges == edges and self._is_only_trainer(timeline):
            seconds = timeline.training_time() - since
            timeline.breaks_s += seconds
            self._state.dispatcher.post(Idle(seconds))

    def end(self, has_failed: bool) -> None:
        if self._depth == 1:
            self._leave(has_failed)
        self._depth = max(self._depth - 1, 0)  # an empty cell ends without having begun
        self._flush()

    def _leave(self, has_failed: bool) -> None:
        """A global or a traceback may keep an iterator over `steps` that the cell has left."""
        scope = current(self._state)
        timeline = scope.timeline
        was_cut_short = has_failed and timeline.progress_at >= self._began
        # A cell that awaits has had a context of its own, which only the timeline remembers.
        for loop in [*_iterations(scope), *_iterations(timeline.scope)]:
            loop.is_left = True
            if was_cut_short:
                loop.close()
        if scope.open_pass is not None and scope.open_pass.result_of is None:  # of `batch()`
            scope.open_pass.close_if_own()
        driver = self._state.driver or timeline
        if not owner.is_at_work_elsewhere(driver.trainer):
            driver.left_at = self._state.clock()
            self._state.dispatcher.post(CellEnded(has_failed))
        is_idle = self._is_only_trainer(timeline)
        self._idle_since = (timeline, timeline.edges, timeline.training_time()) if is_idle else None

    def _is_only_trainer(self, timeline: Timeline) -> bool:
        """The cells have run a training loop, and no task or thread trains on between them."""
        has_trained = self._state.driver is timeline and timeline.edges > 0
        return has_trained and not owner.is_at_work_elsewhere(timeline.trainer)


def _iterations(scope: Scope | None) -> Iterator[Loop]:
    while isinstance(scope, Loop):
        if scope.result_of is scope.info and not scope.goes_on_elsewhere():
            yield scope
        scope = scope.parent
