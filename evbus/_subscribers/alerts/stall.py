"""`stall`: the training thread has stood still for `stall_after_s`."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable
from typing import Final, NamedTuple

from evbus._bus.internal import Emit, Flush, Handlers, Tick
from evbus._core import text
from evbus._core.clock import Clock
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import Ending, Traceback

STACK: Final = "Stack of the training thread"

_FRAMES: Final = 100
_CHARACTERS: Final = 30_000  # so that a letter to rank 0 takes it whole


class Whereabouts(NamedTuple):
    step: int
    since: float  # its last progress, on the run's clock
    where: str
    thread: int


class Stall:
    """It looks at the training thread, not at its events, which a device may be holding up."""

    def __init__(
        self,
        emit: Emit,
        alert: AlertGate,
        clock: Clock,
        after_s: float,
        find: Callable[[], Whereabouts | None],
    ) -> None:
        self._emit, self._alert, self._clock = emit, alert, clock
        self._after_s, self._find = after_s, find
        self._due = clock() + after_s  # no stall can be complete before
        self._reported = -math.inf

    def handlers(self) -> Handlers:
        return {Tick: self._check, Flush: self._check, Ending: self._stop}

    def _stop(self, _: Ending) -> None:
        self._due = math.inf

    def _check(self, _: object) -> None:
        now = self._clock()
        if now < self._due or (found := self._find()) is None:
            return
        step, since, where, thread = found
        self._due = since + self._after_s
        if now < self._due or since <= self._reported:
            return
        self._reported = since
        if (frame := sys._current_frames().get(thread)) is None:  # the thread has ended
            return
        stack = "".join(traceback.format_stack(frame, _FRAMES)).rstrip()[-_CHARACTERS:]
        words = f"no progress for {text.duration(now - since)} at step {step}, {where}"
        if self._alert(Alert(kind="stall", step=step, text=text.one_line(words))):
            self._emit(Traceback(step, f"{STACK} at step {step} (most recent call last):\n{stack}"))
