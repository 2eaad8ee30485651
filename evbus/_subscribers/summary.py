"""The closing summary: recent values, where the time went, what evbus cost, and the verdict."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from evbus._core import text
from evbus._core.breakdown import MOST_LISTED, longest_first
from evbus._subscribers import wording
from evbus._subscribers.diagnosis.diagnoser import Diagnosis
from evbus._subscribers.meters import Meters

_WIDTH: Final = 80
_JOINER: Final = "\N{NO-BREAK SPACE}"  # keeps a name with its value while wrapping


def summarise(
    meters: Meters, diagnosis: Diagnosis, *, status: str, step: int, directory: Path | None
) -> str:
    wall_s, overhead_s, _, parts, spans, _, verdict = diagnosis
    stretches = wording.latest(meters)
    is_timed = any(seconds for name, seconds in parts.items() if name != "other")
    sections = {
        "recent": [f"{name} {value}" for name, value in wording.values(stretches)],
        "pace": wording.pace(stretches, "train").split("  "),
        "time": _shares(parts, wall_s) if is_timed else [],
        "spans": _shares(spans, wall_s),
        "evbus": [f"{text.duration(overhead_s)} of CPU{_percent(overhead_s, wall_s)}"],
    }
    lines = [f"Run {status} at step {step:,} after {text.duration(wall_s)}"]
    lines += [_wrapped(label, items) for label, items in sections.items() if any(items)]
    if directory is not None:
        lines.append(f"  files  {text.one_line(str(directory))}")
    if is_timed:
        lines += textwrap.wrap(
            f"Verdict: {verdict.kind}. {verdict.text}",
            _WIDTH,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _shares(seconds: dict[str, float], wall_s: float) -> list[str]:
    return [
        f"{text.one_line(name)} {text.duration(spent)}{_percent(spent, wall_s)}"
        for name in longest_first(seconds)[:MOST_LISTED]
        if (spent := seconds[name]) > 0
    ]


def _percent(part: float, whole: float) -> str:
    return f" ({text.percent(part, whole)})" if whole > 0 else ""


def _wrapped(label: str, items: Iterable[str]) -> str:
    joined = ",  ".join(item.replace(" ", _JOINER) for item in items)
    lines = textwrap.wrap(
        joined,
        _WIDTH,
        initial_indent=f"  {label:<7}",
        subsequent_indent=" " * 9,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(lines).replace(_JOINER, " ").replace(",  ", ", ")
