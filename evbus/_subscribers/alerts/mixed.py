# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""`mixed`: an epoch's figure is logged under a name that the steps have too.

It is then averaged with the last step's value, or with `step=epoch` it replaces an early one.
A counter that starts again, at each epoch or stage, replaces points too.
"""

from __future__ import annotations

from array import array
from typing import Any, Final

from evbus._bus.compact import Logged, StepBegan
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import Handlers, StepSet
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers import prominence
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.position import Position
from evbus._values.packed import unpack
from evbus._values.points import Column, Series

_NAMED: Final = 3
_NEAR_STEPS: Final = 8
_MAX_CALLS: Final = 64  # of a step
_ROUNDING: Final = 1e-6  # as between a float32 and the float that it was made from
_FIX: Final = "give any other figure, such as an epoch's, a name of its own"


class Mixed(Taker):
    def __init__(self, alert: AlertGate, position: Position) -> None:
        self._alert, self._position = alert, position
        self._calls: list[Logged] = []  # that a training loop has made for its latest step
        self._highest = array("q", [-1])  # step, by series
        self._first: dict[Series, int] = {}  # step
        # For one that is back at that step: its highest step then, and the run's.
        self._at_first: dict[Series, tuple[int, int]] = {}
        self._went_back: dict[Series, tuple[int, int]] = {}  # last, from which step to which
        self._reported: set[Series] = set()

    def handlers(self) -> Handlers:
        return {Logged: self, StepBegan: self, StepSet: self}

    def take(self, event: Any) -> None:
        if type(event) is Logged:
            self._take_call(event)
        elif type(event) is StepBegan:
            self._begin_step(event)
        else:
            self._set_step(event.step)

    def _set_step(self, step: int) -> None:
        del self._calls[:]
        for series in self._first:
            if self._highest[series.index] > step:  # a rollback
                self._highest[series.index] = step - 1
                self._went_back.pop(series, None)

    def _begin_step(self, event: StepBegan) -> None:
        if event.in_pass is None:
            del self._calls[:]

    def _take_call(self, event: Logged) -> None:
        if event.in_pass is None:
            self._follow_calls(event)
        has_gone_back = False
        for column in event.columns:
            if column.index >= len(self._highest):
                known = [self._highest[index] for index in range(len(self._highest))]
                self._highest = array("q", known + [-1] * (column.index + 1))
            if event.step > self._highest[column.index]:
                if self._highest[column.index] < 0:
                    self._first[column.series] = event.step
                self._highest[column.index] = event.step
            elif event.step < self._highest[column.index]:
                has_gone_back = True
        if has_gone_back:
            self._go_back(event)

    def _go_back(self, event: Logged) -> None:
        names = [each.series for each in event.columns if self._starts_over(each, event)]
        if names:
            said = (
                f"again from step {self._first[names[0]]}, after step "
                f"{self._highest[names[0].index]}, so its points are replaced one by one; count "
                "on across epochs, or give each fold or stage names or a directory of its own"
            )
            self._report(names, self._position.step, said)
        names = [each.series for each in event.columns if self._is_epoch(each.series, event.step)]
        if names:
            highest = self._highest[names[0].index]
            said = (
                f"at training's steps and also by epoch, such as step={event.step} after step "
                f"{highest}, so one curve has two axes and may lose early points; leave out "
                f"step=, and {_FIX}"
            )
            self._report(names, highest, said)

    def _starts_over(self, column: Column, event: Logged) -> bool:
        """It goes on from its first step in a training, unlike checkpoints that are scored anew."""
        series, now = column.series, self._position.step
        first, highest = self._first[series], self._highest[series.index]
        if event.step == first < highest:
            self._at_first[series] = highest, now
            return False
        was_highest, then = self._at_first.pop(series, (-1, now))
        if not first < event.step < highest == was_highest or series in self._reported:
            return False
        return now > then or event.in_loop or prominence.is_training_loss(column)

    def _is_epoch(self, series: Series, step: int) -> bool:
        """A late result goes back too, but an epoch's number rises by one, or in proportion."""
        highest = self._highest[series.index]
        if step >= highest or series in self._reported:
            return False
        last_highest, last_step = self._went_back.pop(series, (highest, step))
        epochs, steps = step - last_step, highest - last_highest
        if epochs > 0 and steps == 0:  # it goes on from there, as after a rollback
            self._highest[series.index] = step
            return False
        self._went_back[series] = highest, step
        is_far = _is_far(last_step, last_highest) and _is_far(step, highest)
        is_in_proportion = abs(highest * epochs - step * steps) <= steps
        return is_far and 0 < epochs < steps and (epochs == 1 or is_in_proportion)

    def _follow_calls(self, event: Logged) -> None:
        if event.in_loop:
            if len(self._calls) < _MAX_CALLS:
                self._calls.append(event)
        elif self._calls:
            if event.moves_step and event.step > self._calls[0].step:
                del self._calls[:]
            elif event.weight:
                self._compare(event)

    def _compare(self, event: Logged) -> None:
        of_step = {}
        for call in self._calls:
            if call.step == event.step:
                for column, value in zip(call.columns, unpack(call.values), strict=True):
                    of_step[column.series] = value
        differing = []
        for column, value in zip(event.columns, unpack(event.values), strict=True):
            is_watched = column.rule.is_mean and column.rule.is_logged
            differs = abs(of_step.get(column.series, value) - value) > _ROUNDING * abs(value)
            if is_watched and differs and column.series not in self._reported:
                differing.append(column.series)
        if differing:
            said = (
                f"at training's steps and outside the loop at step {event.step}, where the two "
                f"are averaged; {_FIX}"
            )
            self._report(differing, event.step, said)

    def _report(self, names: list[Series], step: int, said: str) -> None:
        self._reported.update(names)
        words = f"{names[0].name} is logged {said}"
        if len(names) > 1:
            words += f", as for {text.listed([each.name for each in names[1:]], _NAMED)}"
        self._alert(Alert(kind="mixed", step=step, text=text.one_line(words)))


def _is_far(step: int, highest: int) -> bool:
    return step < min(highest // 2, highest - _NEAR_STEPS)
