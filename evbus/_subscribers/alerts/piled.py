"""`no_step`, for a whole training that has landed on one step.

Calls count as steps only until the program names one, as with `log(constants, step=0)` or
`run.step = 100`. Whether it ever names another is known only at the end.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Final

from evbus._bus.compact import Compact, Logged, StepBegan
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import Handlers
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers import prominence
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import Ending
from evbus._values.points import Column

_MANY_CALLS: Final = 20
_HELD_OUT: Final = frozenset({"dev", "holdout", "heldout"})


class Piled(Taker):
    def __init__(self, alert: AlertGate) -> None:
        self._alert = alert
        self._step = -1
        self._is_settled = False
        self._calls: Counter[Column] = Counter()

    def handlers(self) -> Handlers:
        return {Logged: self, StepBegan: self, Alert: self._hear, Ending: self._judge}

    def take(self, event: Any) -> None:
        if not self._is_settled:
            self._look(event)

    def _look(self, event: Compact) -> None:
        if event.in_pass is not None or event.is_bare:
            return
        self._is_settled = type(event) is StepBegan or self._step not in (-1, event.step)
        self._step = event.step
        if type(event) is Logged:
            self._count(event)

    def _count(self, event: Logged) -> None:
        if not event.moves_step and event.weight == 1.0:  # with `step=` or `n=`, a mean is meant
            self._calls.update(event.columns)

    def _hear(self, alert: Alert) -> None:
        self._is_settled |= alert.kind == "no_step"

    def _judge(self, _: Ending) -> None:
        if self._is_settled:
            return
        for column, calls in self._calls.items():
            is_held_out = not _HELD_OUT.isdisjoint(text.words(column.series.name))
            if calls >= _MANY_CALLS and prominence.is_training_loss(column) and not is_held_out:
                said = (
                    f"all {calls:,} values of {column.series.name} are one point, as calls stopped "
                    f"counting as steps once step {self._step} was named or set; name the step in "
                    "all calls or in none, and resume with load_state_dict()"
                )
                self._alert(Alert(kind="no_step", step=self._step, text=text.one_line(said)))
                return
