"""The `system/` points: from the sampler straight to the sinks.

They pass by the steps, the merge, the meters and the alerts. So they cannot move a step, hold up a
row, or be taken for progress or for a curve.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence

from evbus._bus.internal import Emit, Handlers, Tick
from evbus._subscribers.events import Ending, Opened, SinkRows
from evbus._subscribers.position import Position
from evbus._subscribers.system.sampler import RULES, Sampler, across_ranks
from evbus._values import rules
from evbus._values.points import Point, Series, merged, new_point
from evbus._values.rows import row_of
from evbus.sinks._base import Note


class SystemRows:
    """Samples are held until the step moves on: revising a point makes TensorBoard rewrite."""

    def __init__(
        self,
        emit: Emit,
        sampler: Sampler,
        position: Position,
        would_stay: Callable[[], bool],
        exchange: Callable[[Mapping[str, float]], Sequence[Mapping[str, float]]],
    ) -> None:
        """`would_stay` is false while a resume may yet hide what is written.

        `exchange` takes this process's sample, and on rank 0 gives the other ranks' newest.
        """
        self._emit, self._sampler, self._position = emit, sampler, position
        self._would_stay, self._exchange = would_stay, exchange
        self._series = functools.cache(Series)
        self._seen = sampler.latest
        self._held: dict[str, Point] = {}
        self._sent: dict[str, Point] = {}  # the last row
        self._step = -1  # its step
        self._is_open = False

    def handlers(self) -> Handlers:
        return {Tick: self._tick, Note: self._go_back, Opened: self._open, Ending: self._end}

    def _open(self, _: Opened) -> None:
        self._is_open = True

    def _end(self, _: Ending) -> None:
        """What is held may be the peak of memory that has ended the run."""
        if self._position.step == self._step:
            for name in self._held.keys() & self._sent.keys():
                self._held[name] = merged(self._sent[name], self._held[name])
        if self._position.step >= self._step:
            self._send(self._position.step)
        self._is_open = False

    def _go_back(self, note: Note) -> None:
        if note.kind in ("resume", "rollback"):
            self._step, self._sent = min(self._step, note.step - 1), {}

    def _tick(self, _: Tick) -> None:
        if (sample := self._sampler.latest) is self._seen:
            return
        self._seen, step = sample, self._position.step
        for name, value in across_ranks([sample, *self._exchange(sample)]).items():
            point = new_point(self._series(name), rules.rule(*RULES[name]), value, 1.0, step)
            self._held[name] = merged(self._held[name], point) if name in self._held else point
        if step > self._step:
            self._send(step)

    def _send(self, step: int) -> None:
        if self._is_open and self._held and self._would_stay():
            self._emit(SinkRows([row_of(step, time.time(), [*self._held.values()], "late")]))
            self._sent, self._held, self._step = self._held, {}, step
