"""What `show` and `compare` say about a run, before any layout."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Final

import numpy as np

from evbus._cli import loading
from evbus._cli.errors import CommandError
from evbus._cli.screen import BOLD, CYAN, GREEN, RED, YELLOW, Piece
from evbus._core import text
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.history import History

STEP_TIME: Final = "time/train/step"
MOST_NAMES: Final = 30  # unless the user has chosen some

_OURS: Final = ("rate", "time", "span", "device", "system")
_STATUS_COLORS: Final = {"running": CYAN, "finished": GREEN, "interrupted": YELLOW}
_WARM_UP_SHARE: Final = 0.1
_STRETCHES: Final = (5, 25)
_STRETCH_STEPS: Final = 8


class Overview:
    def __init__(self, title: str, history: History, patterns: Sequence[str]) -> None:
        self.title = title
        self.history = history
        self.patterns = patterns
        self.status = str(history.status)
        self.last = loading.last_points(history)
        self.step = max((point.step for point in self.last.values()), default=0)
        self.names = ordered(name for name in history if _matches(name, patterns))
        self.diagnosis = loading.diagnosis(history)
        self.verdict: dict[str, Any] = self.diagnosis["verdict"]
        self.wall_s: float = self.diagnosis["wall_s"] or sum(self.diagnosis["parts"].values())

    def curve(self, name: str) -> tuple[Ints, Floats]:
        steps, _, values = loading.arrays(self.history, name)
        return steps, values

    def typical(self, name: str) -> float | None:
        return _typical(self.curve(name)[1]) if name in self.history else None

    def typical_rate(self, name: str) -> float | None:
        """By the time per item, as a mean of rates would favour the quick steps."""
        rates = self.curve(name)[1] if name in self.history else np.empty(0)
        seconds = _typical(1 / rates[rates > 1e-300])
        return 1 / seconds if seconds else None

    @cached_property
    def attempts(self) -> list[Mapping[str, Any]]:
        """Those that are shown."""
        shown = self.history._shown
        return list(shown["attempts"] if shown is self.history._manifest else [shown])

    @cached_property
    def elapsed_s(self) -> float | None:
        """Of the latest attempt that is shown, as the diagnosis is."""
        newest = max((p.time for p in self.last.values() if math.isfinite(p.time)), default=None)
        started, ended = self.attempts[-1].get("started"), self.attempts[-1].get("ended", newest)
        if isinstance(started, float) and isinstance(ended, float) and started <= ended < math.inf:
            return ended - started
        return None

    def styled_status(self) -> Piece:
        return self.status, f"{BOLD};{_STATUS_COLORS.get(self.status, RED)}"

    def json(self) -> str:
        summary = {
            "status": self.status,
            "step": self.step,
            "last": {name: _strict(self.last[name].value) for name in self.names},
            "alerts": [
                {"kind": a.kind, "step": a.step, "text": a.text} for a in self.history.alerts
            ],
            "verdict": self.verdict,
        }
        return json.dumps(summary, allow_nan=False)


def require_match(*runs: Overview) -> None:
    known = [name for run in runs for name in run.history]
    for pattern in runs[0].patterns:
        if not any(_matches(name, [pattern]) for name in known):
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


def formatted(name: str, value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if is_ours(name) and name.startswith(("time/", "span/", "device/")) and value >= 0:
        return f"{value * 1e9:.3g} ns" if 0 < value < 0.9995e-6 else text.duration(value)
    if is_ours(name) and name.endswith("_bytes"):
        return f"{value / 2**30:.3g} GiB" if value >= 999.5 * 2**20 else f"{value / 2**20:.3g} MiB"
    return text.number(value)


def _typical(values: Floats) -> float | None:
    """The median of the means of several stretches, after the warm-up.

    A plain median would miss a loader that stalls at every fourth batch, and a plain mean would
    count one long hiccup.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    values = values[min(math.ceil(len(values) * _WARM_UP_SHARE), len(values) - 1) :]
    count = min(max(len(values) // _STRETCH_STEPS, _STRETCHES[0]), _STRETCHES[1], len(values))
    means = sorted(float(stretch.mean()) for stretch in np.array_split(values, count))
    return (means[count // 2] + means[(count - 1) // 2]) / 2


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(each in name or fnmatchcase(name, each) for each in patterns)


def _strict(value: float) -> float | str:
    """Non-finite values are spelled as in `metrics.jsonl`."""
    return value if math.isfinite(value) else json.dumps(value)
