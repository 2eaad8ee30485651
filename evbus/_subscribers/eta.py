"""`time/eta`: the steps left at the recent pace, plus the breaks still to come."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, Final

from evbus._bus.compact import Measured
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import Break, Emit, Handlers, Idle, StepSet
from evbus._core.checks import MAX_STEP
from evbus._subscribers.events import Line
from evbus._subscribers.position import Position
from evbus._subscribers.steps import StepReached
from evbus._values import rules
from evbus._values.names import ETA, Names
from evbus.sinks._base import Note

_RULE: Final = rules.rule("last", "first")
_MAX_MARKS: Final = 512
_MAX_KINDS: Final = 64
_MAX_GAPS: Final = 8
_NEW_SCHEDULE: Final = 4  # times the longest of them


@dataclass(slots=True)
class _Recurring:
    """The breaks of one name, such as validation."""

    step: int  # of the latest
    seconds: float  # of all
    gaps: list[int]  # the steps between the latest few; none until it has recurred
    times: int = 1

    def add(self, step: int, seconds: float) -> None:
        self.seconds += seconds
        if step > self.step:
            gap = step - self.step
            if self.times == 1 or gap > _NEW_SCHEDULE * max(self.gaps):  # a guess, or outdated
                self.gaps = []
            self.gaps = [*self.gaps, gap][-_MAX_GAPS:]
            self.step, self.times = step, self.times + 1

    def ahead_s(self, step: int, total: int) -> float:
        if not self.gaps or step > self.step + 2 * max(self.gaps):  # a one-off, or it has stopped
            return 0.0
        period = sum(self.gaps) / len(self.gaps)
        to_come = (total - 1 - self.step) // period - (step - 1 - self.step) // period
        return max(to_come, 0) * self.seconds / self.times


class Eta(Taker):
    """The pace is that of the latest half of this attempt, which leaves any warm-up behind."""

    def __init__(
        self, emit: Emit, position: Position, names: Names, total_steps: int | None, window: int
    ) -> None:
        self.total_steps = total_steps
        self.pace_s: float | None = None  # per step, without breaks
        self._emit, self._position, self._names = emit, position, names
        self._window = window
        # A loop that goes on after this step shows that the program's `total_steps` is wrong.
        self._far_past = (
            MAX_STEP if total_steps is None else total_steps + max(total_steps // 4, window)
        )
        self._restart(StepSet(0, False))

    def handlers(self) -> Handlers:
        return {
            StepReached: self,
            Break: self._add,
            Idle: self._leave_out,
            StepSet: self._restart,
        }

    def left_s(self, step: int) -> float | None:
        """From the end of `step`."""
        if self.total_steps is None or self.pace_s is None:
            return None
        breaks_s = sum(kind.ahead_s(step, self.total_steps) for kind in self._breaks.values())
        return max(self.total_steps - step, 0) * self.pace_s + breaks_s

    def _restart(self, event: StepSet) -> None:
        """What came before says nothing about the steps to come."""
        self._marks: deque[tuple[int, float]] = deque()  # a step's start, on a clock without breaks
        self._breaks: dict[str, _Recurring] = {}
        self._breaks_s = 0.0
        self._seen = self._first = 0
        self._step, self._second = event.step, -1.0

    def take(self, event: Any) -> None:
        self._reach(event)

    def _reach(self, event: StepReached) -> None:
        """A point for the second and third steps, each window, each second, and the last step."""
        step, second = event.step, event.time // 1.0
        before, window = self._step, self._window * self._position.stride()
        if step <= before:
            return
        is_due = second != self._second or step // window != before // window
        self._step, self._second = step, second
        self._seen += 1
        if self._seen == 1:  # the first step is all warm-up
            return
        if not event.is_named and before >= self._far_past:
            self._say_overrun(step)
        total = self.total_steps
        is_last = total is not None and before < total <= step + 1  # it may count from 0
        if is_due or is_last or self._seen <= 3:
            self._mark(step, event.time - self._breaks_s)
            if (left_s := self.left_s(step)) is not None:
                self._emit(Measured(event.time, {self._names.add(ETA).column(_RULE): left_s}))

    def _say_overrun(self, step: int) -> None:
        said = (
            f"Step {step:,} is far past total_steps={self.total_steps}, so the ETA is wrong. Pass "
            "the value that run.step will have at the end, counted over all epochs and attempts, "
            "times any stride. If several batches of a steps() loop make one step, pass "
            "accumulate=. With no loop and no step=, each log call is a step."
        )
        self._far_past = MAX_STEP
        self._emit(Line(Note("message", step, said)))

    def _mark(self, step: int, time: float) -> None:
        marks = self._marks
        if not marks:
            self._first = step
        while len(marks) > 1 and marks[1][0] <= (self._first + step) // 2:
            marks.popleft()
        if marks and step > marks[0][0]:
            self.pace_s = max(time - marks[0][1], 0.0) / (step - marks[0][0])
        if not marks or (step - marks[-1][0]) * _MAX_MARKS >= step - marks[0][0]:
            marks.append((step, time))

    def _leave_out(self, item: Break | Idle) -> None:
        self._breaks_s += item.seconds

    def _add(self, item: Break) -> None:
        self._leave_out(item)
        if item.name in self._breaks:
            self._breaks[item.name].add(item.step, item.seconds)
        elif self._seen and len(self._breaks) < _MAX_KINDS:
            gaps = [item.period] if item.period else []
            self._breaks[item.name] = _Recurring(item.step, item.seconds, gaps)
