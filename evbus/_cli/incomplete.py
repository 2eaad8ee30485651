"""Which values come from a pass that was cut short, or that lacks a rank.

In `metrics.jsonl` the value of a cut pass looks like any other. Only a `cut_short` alert tells of
it, and names the pass in its text. This is the one place that reads those words.
"""

from __future__ import annotations

import math
from collections import defaultdict
from pathlib import Path
from typing import Final

from evbus._cli import loading
from evbus._core import text
from evbus._core.events import Alert
from evbus._core.scan import Scan
from evbus._rundir import lines
from evbus._rundir.history import History
from evbus._subscribers.prominence import names_an_evaluation
from evbus._values.points import EVALUATION_PREFIXES

MARK: Final = "cut short"


class Incomplete:
    """A value is looked into only when it is asked about, as a page shows few of them."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._alerts: dict[int, list[Alert]] = defaultdict(list)  # by step
        for alert in history.alerts:
            if alert.kind == "cut_short":
                self._alerts[alert.step].append(alert)

    def has(self, name: str, step: int) -> bool:
        history = self._history
        if name not in history:
            return False
        split = _split_of(history, name)
        if split == "train" or (split is None and not names_an_evaluation(name)):
            return False
        if step in history._columns.partial(name):
            return True
        return any(_is_about(alert, history, name, split) for alert in self._alerts.get(step, ()))

    def mark(self, name: str, step: int) -> str:
        """The words to put after a value or its name. They are empty for a complete value."""
        return f" ({MARK})" if self.has(name, step) else ""


def may_have(directory: Path, step: int) -> bool:
    """Whether there is an alert or an unfinished row at that step. It reads only small files."""
    paths = [directory / lines.ALERTS, *directory.glob(lines.draft_name("*"))]
    entries = (each for path in paths for _, each in Scan(path, warns=False).entries(live=True))
    return any(each.get("step", each.get("_step")) == step for each in entries)


def _is_about(alert: Alert, history: History, name: str, split: str | None) -> bool:
    """Whether the name's point at the alert's step comes from the pass that the alert names.

    A name of no pass's split, such as `val_loss`, may come from any pass.
    """
    if split is not None and f"{text.pass_at(split, alert.step)} " not in alert.text:
        return False
    steps, times, _ = loading.arrays(history, name)
    return bool((times[steps == alert.step] <= _end_of_pass(history, alert)).any())


def _split_of(history: History, name: str) -> str | None:
    """The longest timed split that the name begins with, as `val/coco` may stand beside `val`."""
    prefixes = [name[:end] for end, character in enumerate(name) if character == "/"]
    timed = [prefix for prefix in prefixes if f"time/{prefix}/step" in history]
    if timed:
        return timed[-1]
    return prefixes[0] if name.startswith(EVALUATION_PREFIXES) else None


def _end_of_pass(history: History, alert: Alert) -> float:
    """The time after which a point at the alert's step comes from a new pass.

    When a run ends, other ranks may still add points after the alert, so the cut pass lasts until
    the next attempt starts. But a run that went on, as in a notebook, may have made the pass again.
    """
    starts = (attempt.get("started", 0) for attempt in loading.all_attempts(history))
    has_gone_on = history.status in ("finished", "running")
    later = [start for start in starts if start > alert.time]
    return float(min(later, default=alert.time if has_gone_on else math.inf))
