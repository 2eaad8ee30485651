# cython: boundscheck=False, wraparound=False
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
from evbus._core import notebook, text
from evbus._core.events import Alert
from evbus._subscribers import prominence
from evbus._subscribers.alerts.limit import AlertGate
from evbus._values.points import Column

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets this from the .pxd
    from evbus._values.packed import doubles

_HABIT: Final = 2  # earlier steps with one value each
_ROUNDING: Final = 1e-6  # as between a float32 and the float that it was made from


class Result:
    """A name's latest value."""

    def __init__(self, column: Column, has_cells: bool) -> None:
        is_evaluation = prominence.is_evaluation(column)
        is_score = prominence.is_score(column.series.name)
        is_averaged = column.rule.is_mean and column.rule.is_logged
        self.column = column
        self.is_watched = is_averaged and (is_evaluation or (is_score and has_cells))
        # No step has had two values. Other scores, such as episodes' returns, may rightly have.
        self.is_single = is_evaluation
        self.step, self.cell, self.value = -1, 0, 0.0
        self.steps = 0


class Averaged(Taker):
    def __init__(self, alert: AlertGate) -> None:
        self._alert = alert
        self._results: list[Result] = []  # by series; None for one that has not been here
        self._unwatched: list[Column] = []  # of the last call that had no result
        self._has_cells, self._cell = notebook.ipython() is not None, 0

    def handlers(self) -> Handlers:
        return {Logged: self, StepSet: self._set_step, CellEnded: self._end_cell}

    def take(self, event: Any) -> None:
        self._take_call(event)

    def _take_call(self, event: Logged) -> None:
        is_skipped = event.in_loop or event.is_bare or event.columns is self._unwatched
        if event.weight and not is_skipped:
            self._add(event.columns, event.values, event.step)

    def _add(self, columns: list[Column], packed: bytes, step: int) -> None:
        values = doubles(packed)
        doubled = []
        has_results = False
        for place in range(min(len(columns), len(packed) // 8)):
            result = self._find(columns[place])
            if not result.is_watched:
                continue
            has_results = True
            if result.step != step:
                result.steps += 1
            else:
                is_new = result.cell != self._cell or (result.is_single and result.steps > _HABIT)
                if is_new and _differ(values[place], result.value):
                    doubled.append(result.column.series.name)
                    result.is_watched = False
                result.is_single = False
            result.step, result.cell, result.value = step, self._cell, values[place]
        if not has_results:
            self._unwatched = columns
        if doubled:
            said = (
                f"a second value at step {step} is averaged with the first, for "
                f"{text.listed(doubled, 3)}; give another result a name of its own, or pass "
                "reduce='last' to replace the first"
            )
            self._alert(Alert(kind="mixed", step=step, text=text.one_line(said)))

    def _find(self, column: Column) -> Result:
        while column.index >= len(self._results):
            self._results.append(None)  # type: ignore[arg-type]
        result = self._results[column.index]
        if result is None or result.column is not column:
            result = self._results[column.index] = Result(column, self._has_cells)
        return result

    def _set_step(self, event: StepSet) -> None:
        for result in self._results:
            if result is not None and result.step >= event.step:
                result.step = -1

    def _end_cell(self, _: CellEnded) -> None:
        self._cell += 1


def _differ(a: float, b: float) -> bool:
    return not (math.isclose(a, b, rel_tol=_ROUNDING) or (math.isnan(a) and math.isnan(b)))
