"""`cut_short`: a crash or a signal has ended the run, or a notebook's cell, during a pass."""

from __future__ import annotations

from collections.abc import Container
from typing import Final

from evbus._bus.internal import CellEnded, Handlers, LoopStarted
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import Ending
from evbus._subscribers.position import PassProgress, Position

_MAX_SPLITS: Final = 32


class CutShort:
    """An exception leaves a pass just as `break` does, so only the run's status tells them apart.

    A pass that is as long as the one before it is whole, as a program may always stop there.
    """

    def __init__(self, alert: AlertGate, position: Position) -> None:
        self._alert, self._position = alert, position
        # By split: its latest pass, and the batches of the one before.
        self._latest: dict[str, tuple[PassProgress, int | None]] = {}
        self._judged: set[str] = set()  # the splits whose latest pass ended in an earlier cell

    def handlers(self) -> Handlers:
        return {LoopStarted: self._start, CellEnded: self._end_cell, Ending: self._end}

    def _start(self, event: LoopStarted) -> None:
        if (progress := self._position.passes.get(event.loop)) is not None:
            self._judged.discard(event.loop.split)
            earlier = self._latest.pop(event.loop.split, None)
            self._latest[event.loop.split] = progress, earlier[0].done if earlier else None
            if len(self._latest) > _MAX_SPLITS:
                del self._latest[next(iter(self._latest))]

    def _end_cell(self, event: CellEnded) -> None:
        ended = self._latest.keys() - {loop.split for loop in self._position.passes}
        if event.has_failed:
            self._judge(ended)
        self._judged = ended

    def _end(self, event: Ending) -> None:
        if event.status != "finished":
            self._judge(self._latest)

    def _judge(self, splits: Container[str]) -> None:
        for split, (progress, before) in self._latest.items():
            if split in self._judged or split not in splits:
                continue
            loop = progress.loop
            is_last = loop.step == self._position.step or loop in self._position.passes
            whole = loop.total or before or 0
            if is_last and progress.done < whole and progress.done != before:
                words = (
                    f"{text.pass_at(loop.split, loop.step)} ended after {progress.done:,} of "
                    f"{whole:,} batches, and its values cover only those; evaluate that step again "
                    "before you compare it with others"
                )
                self._alert(Alert(kind="cut_short", step=loop.step, text=words))
