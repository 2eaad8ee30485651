"""`nonfinite`: a value that the program logged has turned NaN or infinite."""

from __future__ import annotations

import math
from collections import deque
from typing import Final, NamedTuple

from evbus._bus.internal import Handlers
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import OwnRows
from evbus._values.points import Point, Series, is_finite
from evbus._values.rows import StepRow

_NAMED: Final = 3
_ORIGINS_KEPT: Final = 1_000  # they come ahead of the rows
_UNREPORTED: Final = ("system/", "layers/")  # a watched model's totals speak for its layers


class Origin(NamedTuple):
    """From `step` on, where a watched model first had a value that is not finite, if it has any."""

    step: int
    words: str | None


class Nonfinite:
    """One alert for the names whose stretches begin at one step."""

    def __init__(self, alert: AlertGate) -> None:
        self._alert = alert
        self._bad: set[Series] = set()  # whose latest value is not finite
        self._reported: set[str] = set()
        self._origins: deque[Origin] = deque(maxlen=_ORIGINS_KEPT)

    def handlers(self) -> Handlers:
        return {OwnRows: self._take, Origin: self._origins.append}

    def _take(self, event: OwnRows) -> None:
        for step, values in sorted(self._newly_bad(event.rows).items()):
            words = text.one_line(_words(step, values) + self._origin_at(step))
            alert = Alert(kind="nonfinite", step=step, text=words, time=event.rows[-1].time)
            self._alert(alert, was_reported=self._reported.issuperset(values))
            self._reported.update(values)

    def _origin_at(self, step: int) -> str:
        origin = next((each for each in reversed(self._origins) if each.step <= step), None)
        if origin is None or origin.words is None:
            return ""
        when = "" if origin.step == step else f"at step {origin.step}, "
        return f"; {when}{origin.words}"

    def _newly_bad(self, rows: list[StepRow]) -> dict[int, dict[str, float]]:
        by_step: dict[int, dict[str, float]] = {}
        for row in rows:
            if self._bad or not row.is_finite:
                for point in row.points:
                    if self._turns_bad(point):
                        by_step.setdefault(row.step, {})[point.series.name] = point.value
        return by_step

    def _turns_bad(self, point: Point) -> bool:
        if not point.rule.is_logged or point.weight == 0.0:  # an empty batch's NaN is no fault
            return False
        if is_finite(point.value):
            self._bad.discard(point.series)
            return False
        is_new = point.series not in self._bad
        self._bad.add(point.series)
        return is_new and not point.series.name.startswith(_UNREPORTED)


def _words(step: int, values: dict[str, float]) -> str:
    first, *others = sorted(values, key=lambda name: ("loss" not in name, "train" not in name))
    value = "NaN" if math.isnan(values[first]) else f"{values[first]}inity"
    words = f"{first} became {value} at step {step}"
    if others:
        words += f"; also not finite: {', '.join(others[:_NAMED])}"
    if len(others) > _NAMED:
        words += f" and {text.counted(len(others) - _NAMED, 'more name')}"
    return words
