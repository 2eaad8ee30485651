"""What `show`, `compare` and `report` say about a run, before any layout."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Final

from evbus._cli import choosing, families, loading, pace, trouble
from evbus._cli.attempts import (
    Attempt,
    Verdict,
    diagnosis_of,
    latest_step_s,
    main_attempt,
    since_restart,
)
from evbus._cli.incomplete import Incomplete
from evbus._core import text
from evbus._rundir.history import History
from evbus._values.names import STEP_TIME

_BROKEN: Final = ("failed", "diverged")


class Overview:
    """`patterns` are those of `--names`. Without any, `names` has all of the run's names."""

    def __init__(self, title: str, history: History, patterns: Sequence[str]) -> None:
        self.title = title
        self.history = history
        self.patterns = patterns
        self.status = history.status
        self.last = loading.last_points(history)
        self.step = max((point.step for point in self.last.values()), default=0)
        self.names = choosing.ordered(history, patterns)
        # Names that the user has chosen are listed one by one.
        self.singles, self.families = (self.names, []) if patterns else families.split(self.names)
        self.incomplete = Incomplete(history)
        self.attempts = loading.shown_attempts(history)
        self.main_attempt = main_attempt(self.attempts)
        self.diagnosis = diagnosis_of(self.main_attempt)
        last = {name: point.value for name, point in self.last.items()}
        self.trouble = trouble.find(self.status, history.error, self.attempts, last, history.alerts)
        self.outcome = trouble.outcome(self.status, self.trouble)
        self.wall_s = self.diagnosis.wall_s or sum(self.diagnosis.parts.values())

    @cached_property
    def step_s(self) -> float | None:
        """The step time that the verdict quotes, if any, so that a page does not give two."""
        stored = latest_step_s(self.attempts)
        return pace.typical(self.history, STEP_TIME) if stored is None else stored

    @cached_property
    def verdict(self) -> Verdict:
        """The stored verdict. If that misses a failure, as an old run's may, the failure leads."""
        stored = self.diagnosis.verdict
        if self.trouble is None or self.trouble.kind not in _BROKEN or stored.kind in _BROKEN:
            return stored
        rest = "" if stored.kind == "unknown" else f"\n{stored.text}"
        return Verdict(self.trouble.kind, self.trouble.text + rest, stored.rank)

    @cached_property
    def elapsed_s(self) -> float | None:
        """How long the main attempt ran."""
        return self._elapsed_s(self.main_attempt)

    @cached_property
    def total_s(self) -> float | None:
        """How long all attempts since the last restart ran. Lost work counts, and waits do not."""
        each = [self._elapsed_s(attempt) for attempt in since_restart(self.attempts)]
        return sum(filter(None, each)) or None

    def _elapsed_s(self, attempt: Attempt) -> float | None:
        if "ended" not in attempt and attempt is not self.attempts[-1]:
            return self._until_killed_s(attempt)
        newest = max((p.time for p in self.last.values() if math.isfinite(p.time)), default=None)
        started, ended = attempt.get("started"), attempt.get("ended", newest)
        if started and "ended" not in attempt:  # it may have hung after its newest point
            return max((ended or 0) - started, diagnosis_of(attempt).wall_s) or None
        return float(ended - started) if started and ended and started <= ended else None

    def _until_killed_s(self, attempt: Attempt) -> float:
        """How long a killed attempt ran, which stored no end.

        Its last diagnosis may be half a minute older than the kill, so its last point counts too.
        """
        started, seconds = attempt.get("started", math.inf), diagnosis_of(attempt).wall_s
        starts = (each.get("started", 0) for each in self.attempts)
        end = min((start for start in starts if start > started), default=math.inf)
        names = [STEP_TIME] if STEP_TIME in self.history else list(self.history)
        for name in names[: choosing.MOST_NAMES]:
            times = loading.arrays(self.history, name)[1]
            seconds = max(seconds, times[times < end].max(initial=0) - started)
        return float(seconds)

    @cached_property
    def json(self) -> str:
        described = {
            "status": self.status,
            **({"error": self.history.error} if self.history.error else {}),
            "step": self.step,
            "last": {name: text.strict(self.last[name].value) for name in self.names},
            "alerts": [
                {"kind": a.kind, "step": a.step, "text": a.text} for a in self.history.alerts
            ],
            # A program gets the kind that was stored.
            "verdict": self.verdict._replace(kind=self.diagnosis.verdict.kind)._asdict(),
        }
        return json.dumps(described, allow_nan=False)
