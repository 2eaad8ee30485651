"""`mixed`, for a result that gets a second value at its step, and so becomes a mean of the two.

That is meant if a validation logs each batch. It is not if the result has had one value at each
step so far, or if the first value is from an earlier cell of a notebook.
"""

from __future__ import annotations

import math
from typing import Any, Final

from evbus._bus.compact import Logged
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import CellEnded, Handlers, StepSet
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers import prominence
from evbus._subscribers.alerts.limit import Raise
from evbus._values.packed import unpack
from evbus._values.points import Column

_HABIT: Final = 2  # earlier steps with one value each
_ROUNDING: Final = 1e-6  # as between a float32 and the float that it was made from


class Result:
    """A name's latest value."""

    def __init__(self, name: str, is_evaluation: bool) -> None:
        self.name = name
        self.step, self.cell, self.value = -1, 0, 0.0
        self.is_single = is_evaluation  # as an episode's return, say, is not at every step
        self.steps = 0
        self.is_reported = False


class Averaged(Taker):
    def __init__(self, alert: Raise) -> None:
        self._alert = alert
        self._results: dict[Column, Result | None] = {}
        self._others: list[Column] = []  # of the last call that had no result
        self._cell = 0

    def handlers(self) -> Handlers:
        return {Logged: self, StepSet: self._set_step, CellEnded: self._end_cell}

    def take(self, event: Any) -> None:
        self._take_call(event)

    def _take_call(self, event: Logged) -> None:
        if event.in_loop or event.is_bare or event.columns is self._others:
            return
        for column in event.columns:
            if self._find(column) is not None:
                self._look(event)
                return
        self._others = event.columns

    def _find(self, column: Column) -> Result | None:
        if column not in self._results:
            self._results[column] = _result_of(column)
        return self._results[column]

    def _look(self, event: Logged) -> None:
        if not event.weight:  # which moves no mean
            return
        doubled = []
        for column, value in zip(event.columns, unpack(event.values), strict=True):
            if (result := self._find(column)) is None:
                continue
            if result.step != event.step:
                result.steps += 1
            else:
                is_new = result.cell != self._cell or (result.is_single and result.steps > _HABIT)
                if is_new and not result.is_reported and _differ(value, result.value):
                    doubled.append(result.name)
                    result.is_reported = True
                result.is_single = False
            result.step, result.cell, result.value = event.step, self._cell, value
        if doubled:
            said = (
                f"a second value at step {event.step} is averaged with the first, for "
                f"{text.listed(doubled, 3)}; give another result a name of its own, or pass "
                "reduce='last' to replace the first"
            )
            self._alert(Alert(kind="mixed", step=event.step, text=text.one_line(said)))

    def _set_step(self, event: StepSet) -> None:
        for result in self._results.values():
            if result is not None and result.step >= event.step:
                result.step = -1

    def _end_cell(self, _: CellEnded) -> None:
        self._cell += 1


def _differ(a: float, b: float) -> bool:
    return not (math.isclose(a, b, rel_tol=_ROUNDING) or (math.isnan(a) and math.isnan(b)))


def _result_of(column: Column) -> Result | None:
    name = column.series.name
    is_evaluation = prominence.is_evaluation(column)
    is_score = prominence.is_result(name) and not prominence.is_loss(name)
    is_averaged = column.rule.is_mean and column.rule.is_logged
    return Result(name, is_evaluation) if is_averaged and (is_evaluation or is_score) else None
