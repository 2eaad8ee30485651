"""`no_step`: `log(step=)` moves the step, and other calls that belong to it come first.

A span, a count or a `log` that names no step lands on the last step that was named. That is right
if the program names each step before its work, and one step early if it does so afterwards. The
first steps show which it is.
"""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from typing import Any, Final

from evbus._bus.compact import Compact, Logged, SpanEnded, StepBegan
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import Handlers, StepSet
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers import prominence
from evbus._subscribers.alerts.limit import AlertGate
from evbus._values.names import MAX_NAMES
from evbus._values.points import Series

_STEPS: Final = 3  # that are looked at, and the repeats that an early name needs in them
_FIRST_CALLS: Final = 64  # whose names are kept
_MANY_CALLS: Final = 500  # of a loss, on the only step that has been named
_AROUND_TRAINING: Final = re.compile(r"eval.*|val|valid.*|test|checkpoint|ckpt|save")


class NoStep(Taker):
    def __init__(self, alert: AlertGate) -> None:
        self._alert = alert
        self._is_settled = False
        self._named: list[int] = []  # steps
        self._first_calls = 0
        self._early: set[Series] = set()  # came before any step was named
        self._repeats: Counter[Series] = Counter()  # since then

    def handlers(self) -> Handlers:
        return {Compact: self, StepSet: self._set_step}

    def take(self, event: Any) -> None:
        if not self._is_settled:
            self._look(event)

    def _look(self, event: Compact) -> None:
        if event.in_pass is not None:
            return
        if type(event) is StepBegan or type(event) is Compact:  # a loop, or `run.step`, moves it
            self._is_settled = True
        elif type(event) is Logged and event.moves_step and not event.is_bare:
            if event.step not in self._named:
                self._named.append(event.step)
                is_baseline = len(self._named) == 1 and not _names(event)
                self._is_settled = len(self._named) > _STEPS or not (self._early or is_baseline)
        elif self._named:
            self._count(_names(event), event.step)
        elif self._first_calls < _FIRST_CALLS:
            self._first_calls += 1
            self._early.update(_names(event))

    def _set_step(self, event: StepSet) -> None:
        if event.is_declared:
            self._early.clear()
            self._is_settled |= bool(self._named)

    def _count(self, names: list[Series], step: int) -> None:
        if step != self._named[-1]:  # it names a past one
            return
        for series in names:
            self._repeats[series] += 1
            if self._is_misplaced(series):
                self._is_settled = True
                said = (
                    f"{series.name} names no step, so it lands on the last one that log(step=) has "
                    "named before it; set run.step at the top of each iteration, loop over "
                    "run.steps(), or give a trainer its EvbusCallback"
                )
                self._alert(Alert(kind="no_step", step=step, text=text.one_line(said)))
                return

    def _is_misplaced(self, series: Series) -> bool:
        # By the second step, `run.step` has shown if it is what moves them.
        if series in self._early and len(self._named) > 1:
            return self._repeats[series] >= _STEPS
        return self._repeats[series] >= _MANY_CALLS and prominence.is_loss(series.name)


def _names(event: Any) -> list[Series]:
    """An evaluation rightly comes before training, and again after a step."""
    found = []
    if type(event) is SpanEnded:
        found = [event.series]
    elif type(event) is Logged:
        found = [column.series for column in event.columns if not column.is_evaluation]
    return [series for series in found if not _is_around_training(series.name)]


@lru_cache(maxsize=MAX_NAMES)
def _is_around_training(name: str) -> bool:
    name = name.removeprefix("span/")
    return prominence.is_score(name) or any(map(_AROUND_TRAINING.fullmatch, text.words(name)))
