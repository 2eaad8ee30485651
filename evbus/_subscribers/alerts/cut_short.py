"""`cut_short`: a crash or a signal has ended the run during a pass."""

from __future__ import annotations

from typing import Final

from evbus._bus.internal import Handlers, LoopStarted
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import Raise
from evbus._subscribers.events import Ending
from evbus._subscribers.position import PassProgress, Position

_MAX_SPLITS: Final = 32


class CutShort:
    """An exception leaves a pass just as `break` does, so only the run's status tells them apart.

    A pass that is as long as the one before it is whole, as a program may always stop there.
    """

    def __init__(self, alert: Raise, position: Position) -> None:
        self._alert, self._position = alert, position
        # By split: its latest pass, and the batches of the one before.
        self._latest: dict[str, tuple[PassProgress, int | None]] = {}

    def handlers(self) -> Handlers:
        return {LoopStarted: self._start, Ending: self._judge}

    def _start(self, event: LoopStarted) -> None:
        if (progress := self._position.passes.get(event.loop)) is not None:
            earlier = self._latest.pop(event.loop.split, None)
            self._latest[event.loop.split] = progress, earlier[0].done if earlier else None
            if len(self._latest) > _MAX_SPLITS:
                del self._latest[next(iter(self._latest))]

    def _judge(self, event: Ending) -> None:
        if event.status == "finished":
            return
        for progress, before in self._latest.values():
            loop = progress.loop
            is_last = loop.step == self._position.step or loop in self._position.passes
            whole = loop.total or before or 0
            if is_last and progress.done < whole and progress.done != before:
                words = (
                    f"the {loop.split!r} pass at step {loop.step} ended after {progress.done:,} of "
                    f"{whole:,} batches, and its values cover only those; evaluate that step again "
                    "before you compare it with others"
                )
                self._alert(Alert(kind="cut_short", step=loop.step, text=words))
