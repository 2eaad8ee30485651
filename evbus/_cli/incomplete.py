"""Results of passes that were cut short, or that lack a rank. They look like any other value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Final

from evbus._cli import loading
from evbus._core import text
from evbus._core.events import Alert
from evbus._rundir.history import History
from evbus._values.points import EVALUATION_PREFIXES

MARK: Final = "cut short"


class Incomplete:
    """It keeps no history, as a page of many runs has one of these for each."""

    def __init__(self, history: History) -> None:
        alerts = [alert for alert in history.alerts if alert.kind == "cut_short"]
        cuts = [(alert, _stands_until(history, alert)) for alert in alerts]
        self._cut = {(name, step) for name in history for step in _steps(history, name, cuts)}
        self._lacking = {
            name: history._series.partial(name)
            for name in history
            if name.startswith(EVALUATION_PREFIXES)
        }

    def has(self, name: str, step: int) -> bool:
        return (name, step) in self._cut or step in self._lacking.get(name, ())

    def mark(self, name: str, step: int) -> str:
        """To put after a value or its name."""
        return f" ({MARK})" if self.has(name, step) else ""


def _stands_until(history: History, alert: Alert) -> float:
    """A later point is of a new pass. Other ranks may go on after the alert of a run's end."""
    starts = (attempt.get("started", 0) for attempt in loading.all_attempts(history))
    has_gone_on = history.status in ("finished", "running")  # as a notebook does
    later = [start for start in starts if start > alert.time]
    return float(min(later, default=alert.time if has_gone_on else math.inf))


def _split_of(history: History, name: str) -> str:
    """The longest that it begins with, as `val/coco` may stand beside `val`."""
    starts = [name[:end] for end, character in enumerate(name) if character == "/"]
    return next(
        (each for each in starts[::-1] if f"time/{each}/step" in history), name.partition("/")[0]
    )


def _steps(history: History, name: str, cuts: list[tuple[Alert, float]]) -> Iterator[int]:
    for alert, until in cuts:
        if f"{text.pass_at(_split_of(history, name), alert.step)} " in alert.text:
            steps, times, _ = loading.arrays(history, name)
            if (times[steps == alert.step] <= until).any():
                yield alert.step
