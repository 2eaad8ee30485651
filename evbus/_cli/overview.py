"""What `show`, `compare` and `ls` say about a run, before any layout."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Final

import numpy as np

from evbus._cli import families, loading, trouble
from evbus._cli.attempts import (
    Attempt,
    Verdict,
    diagnosis_of,
    latest_step_s,
    main_attempt,
    since_restart,
    step_s_of,
)
from evbus._cli.errors import CommandError
from evbus._cli.incomplete import Incomplete
from evbus._core import text
from evbus._core.styles import BOLD, CYAN, GREEN, RED, YELLOW, Piece
from evbus._rundir import many, summary
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.history import History
from evbus._rundir.view import first_hidden
from evbus._values import best
from evbus._values.names import STEP_TIME

MOST_NAMES: Final = 30  # unless the user has chosen some

_OURS: Final = ("rate", "time", "span", "device", "system", "layers")
_STATUS_COLORS: Final = {"running": CYAN, "finished": GREEN, "interrupted": YELLOW}
_BROKEN: Final = ("failed", "diverged")
_EVALUATED: Final = ("val", "eval", "test")
_AMOUNT: Final = re.compile(
    r"(run)?time|(second|step|epoch|episode|token|sample)s?|n|num|size|len(gth)?|lr"
)
_AGREEING: Final = 1.25
_WARM_UP_SHARE: Final = 0.1
_STRETCHES: Final = 5  # few, so that most of them have a stall that comes once in each epoch


class Overview:
    def __init__(self, title: str, history: History, patterns: Sequence[str]) -> None:
        self.title = title
        self.history = history
        self.patterns = patterns
        self.status = history.status
        self.last = loading.last_points(history)
        self.step = max((point.step for point in self.last.values()), default=0)
        self.names = ordered(
            name for name in history if not patterns or text.matches(name, patterns)
        )
        # Names that the user has chosen are listed one by one.
        self.singles, self.families = (self.names, []) if patterns else apart(self.names)
        self.incomplete = Incomplete(history)
        self.attempts = loading.shown_attempts(history)
        self.main_attempt = main_attempt(self.attempts)
        self.diagnosis = diagnosis_of(self.main_attempt)
        last = {name: point.value for name, point in self.last.items()}
        self.trouble = trouble.find(self.status, history.error, self.attempts, last, history.alerts)
        self.outcome = trouble.outcome(self.status, self.trouble)
        self.wall_s = self.diagnosis.wall_s or sum(self.diagnosis.parts.values())

    def curve(self, name: str) -> tuple[Ints, Floats]:
        steps, _, values = loading.arrays(self.history, name)
        return steps, values

    def weighed_curve(self, name: str) -> tuple[Ints, Floats, Floats]:
        return *self.curve(name), weights_of(self.history, name)

    def best(self, name: str) -> tuple[float, int] | None:
        return summary.of_series(*self.curve(name)).best(name) if best.direction(name) else None

    def typical(self, name: str) -> float | None:
        return typical(self.history, name)

    def typical_rate(self, name: str) -> float | None:
        """That of most stretches if they agree, or else the mean amount over the typical time."""
        if name not in self.history or STEP_TIME not in self.history:
            return self.typical(name)
        steps, seconds, amounts = amounts_of(self.history, name)
        totals = [_stretches(self.history, steps, each) for each in (amounts, seconds)]
        rates = sorted(amount / time for amount, time in zip(*totals, strict=False) if time)
        if (middle := rates[1:-1]) and 0 < middle[-1] <= _AGREEING * middle[0]:
            return float(statistics.median(rates))
        amounts, step_s = amounts[np.isfinite(amounts)], _typical(self.history, steps, seconds)
        return float(amounts.mean()) / step_s if step_s and len(amounts) else None

    def latest_rate(self, name: str) -> float | None:
        """The one that goes with `step_s`, and so of the same attempt."""
        ends = first_hidden(self.attempts)[1:]
        for attempt, end in [*zip(self.attempts, ends, strict=False)][::-1]:
            step_s = step_s_of(attempt)
            if step_s and name in self.history and STEP_TIME in self.history:
                steps, _, amounts = amounts_of(self.history, name)
                is_own = (attempt.get("replaces_from", 0) <= steps) & (steps < end)
                amounts = amounts[is_own & np.isfinite(amounts)]
                if len(amounts):
                    return float(amounts.mean()) / step_s
        return self.typical_rate(name)

    @cached_property
    def step_s(self) -> float | None:
        """The verdict's figure, so that the page gives one step time."""
        stored = latest_step_s(self.attempts)
        return self.typical(STEP_TIME) if stored is None else stored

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
        """Of the attempt that the diagnosis is of."""
        return self._elapsed_s(self.main_attempt)

    @cached_property
    def total_s(self) -> float | None:
        """Of the attempts that have led here, with any work that was lost, and no wait between."""
        each = [self._elapsed_s(attempt) for attempt in since_restart(self.attempts)]
        return sum(filter(None, each)) or None

    def _elapsed_s(self, attempt: Attempt) -> float | None:
        if "ended" not in attempt and self.attempts and attempt is not self.attempts[-1]:
            return self._until_killed_s(attempt)
        newest = max((p.time for p in self.last.values() if math.isfinite(p.time)), default=None)
        started, ended = attempt.get("started"), attempt.get("ended", newest)
        return float(ended - started) if started and ended and started <= ended else None

    def _until_killed_s(self, attempt: Attempt) -> float:
        """By its last diagnosis, which may be half a minute old, or by its last point."""
        started, seconds = attempt.get("started", math.inf), diagnosis_of(attempt).wall_s
        starts = (each.get("started", 0) for each in self.attempts)
        end = min((start for start in starts if start > started), default=math.inf)
        for name in [STEP_TIME] if STEP_TIME in self.history else list(self.history)[:MOST_NAMES]:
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


def styled(status: str) -> Piece:
    return status, f"{BOLD};{_STATUS_COLORS.get(status, RED)}"


def require_match(patterns: Sequence[str], known: list[str]) -> None:
    for pattern in patterns:
        if not any(text.matches(name, [pattern]) for name in known):
            hint = text.suggest(pattern, known)
            hint = hint if hint.endswith("?") else "; list them all with --names '*'"
            raise CommandError(f"no name matches {pattern!r}{hint}")


def is_ours(name: str) -> bool:
    """Whether evbus measured it."""
    return "/" in name and name.partition("/")[0] in _OURS


def ordered(names: Iterable[str]) -> list[str]:
    """The user's losses, their other names by split, then evbus's. Else as they were logged."""

    def place(name: str) -> tuple[int, bool, bool]:
        group = name.partition("/")[0]
        if is_ours(name):
            return 1 + _OURS.index(group), False, "/train/" not in name
        return 0, name.rpartition("/")[2].lower() != "loss", group == "train"

    return sorted(names, key=place)


def apart(names: list[str]) -> tuple[list[str], list[families.Family]]:
    """The names that are in no family, and the families."""
    found = families.find(names)
    members = {name for family in found for name in family.members}
    return [name for name in names if name not in members], found


def key_results(names: list[str]) -> list[str]:
    """Losses and scores, with those of evaluation first. Else whatever the program logged."""
    singles, found = apart([name for name in names if not is_ours(name)])
    judged = [name for name in singles if best.direction(name)]
    judged.sort(key=lambda name: not name.startswith(_EVALUATED))
    if judged and not judged[0].startswith(_EVALUATED):  # one of the rest may be the real result
        others = [*(next(iter(family.members)) for family in found), *singles]
        judged[1:1] = [*filter(_may_be_result, others)][:1]
    return judged or [*singles, *(name for family in found for name in family.members)]


def _may_be_result(name: str) -> bool:
    return name.startswith(_EVALUATED) and not any(map(_AMOUNT.fullmatch, text.words(name)))


def results_to_compare(names: list[str], runs: list[many.Entry], most: int) -> list[str]:
    """The first few key results. One run with names of its own must not take every place."""
    held = Counter(name for run in runs for name in run.summaries)
    results = key_results(sorted(names, key=held.__getitem__, reverse=True))
    commonest = max(results, key=held.__getitem__, default="")
    return [*results[: most - 1], commonest] if commonest in results[most:] else results[:most]


def amounts_of(history: History, rate: str) -> tuple[Ints, Floats, Floats]:
    """The timed steps that have this rate, with the time and the amount of each."""
    rate_steps, _, rates = loading.arrays(history, rate)
    time_steps, _, seconds = loading.arrays(history, STEP_TIME)
    steps, i, j = np.intersect1d(rate_steps, time_steps, True, return_indices=True)
    return steps, seconds[j], rates[i] * seconds[j]


def weights_of(history: History, name: str) -> Floats:
    """Of its points in a mean. A rate's is its step's time, which gives amount over time."""
    steps = loading.arrays(history, name)[0]
    if name.startswith("rate/train/") and STEP_TIME in history:
        time_steps, _, seconds = loading.arrays(history, STEP_TIME)
        weights = np.interp(steps, time_steps, seconds)
        if (np.isfinite(weights) & (weights > 0)).all():
            return weights
    return np.broadcast_to(1.0, len(steps))


def typical(history: History, name: str) -> float | None:
    if name not in history:
        return None
    steps, _, values = loading.arrays(history, name)
    return _typical(history, steps, values)


def _typical(history: History, steps: Ints, values: Floats) -> float | None:
    """The median of the means of several stretches, after each attempt's warm-up.

    A plain median would miss a loader that stalls at every fourth batch, and a plain mean would
    count one long hiccup.
    """
    means = _stretches(history, steps, values)
    return statistics.median(means) if means else None


def _stretches(history: History, steps: Ints, values: Floats) -> list[float]:
    is_finite = np.isfinite(values)
    steps, values = steps[is_finite], values[is_finite]
    if not len(values):
        return []
    by_attempt = np.split(
        values, steps.searchsorted(first_hidden(loading.shown_attempts(history))[1:])
    )
    values = np.concatenate([_after_warm_up(each) for each in by_attempt])
    stretches = np.array_split(values, min(_STRETCHES, len(values)))
    return [float(stretch.mean()) for stretch in stretches]


def _after_warm_up(values: Floats) -> Floats:
    return values[min(math.ceil(len(values) * _WARM_UP_SHARE), len(values) - 1) :]
