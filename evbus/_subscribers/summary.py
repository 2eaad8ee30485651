"""The closing summary: recent values, where the time went, what evbus cost, and the verdict."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from evbus._core import text
from evbus._core.breakdown import MOST_LISTED, longest_first
from evbus._subscribers import prominence, wording
from evbus._subscribers.diagnosis.diagnoser import Diagnosis
from evbus._subscribers.meters import Meters
from evbus._values.best import Summary
from evbus._values.names import STEP_TIME
from evbus.sinks import _shown
from evbus.sinks._base import Note


def summary_note(
    meters: Meters,
    diagnosis: Diagnosis,
    summaries: Mapping[str, Summary],
    *,
    status: str,
    step: int,
    directory: Path | None,
) -> Note:
    wall_s, overhead_s, step_s, parts, spans, _, verdict = diagnosis
    # A framework's finished results are logged in a pass that has no batch, and times nothing.
    has_clock = any(name.startswith(("time/", "span/")) for name in meters.names())
    is_timed = has_clock and any(seconds for name, seconds in parts.items() if name != "other")
    sections = {
        "pace": wording.pace(_usual_paces(meters, step_s), "train").split("  "),
        "time": _shares(parts, wall_s) if is_timed else [],
        "spans": _shares(spans, wall_s),
        "evbus": [f"{text.duration(overhead_s)} of CPU{_percent(overhead_s, wall_s)}"],
    }
    lines = [_shown.section(label, items) for label, items in sections.items() if any(items)]
    if directory is not None:
        lines.append(f"  files  {text.one_line(str(directory))}")
    if is_timed or verdict.kind != "unknown":
        lines.append(_shown.wrapped(f"Verdict: {verdict.kind}. {verdict.text}", "", "  "))
    values = wording.latest(meters)
    _add_last_results(values, meters)
    head = f"Run {status} at step {step:,} after {text.duration(wall_s)}"
    best = _best(summaries)
    results = list(filter(prominence.names_an_evaluation, best)) or best
    data = {**values.data(""), "head": head, "best": best, "tail": "\n".join(lines)}
    said = _shown.summary(data, values.usual, wording.MOST_SHOWN, results)
    return Note("summary", step, said, data)


def _add_last_results(values: wording.Values, meters: Meters) -> None:
    """A recent mean would pass for the final value, and is far from it if each step is an epoch."""
    for name in values.usual:
        if name not in values.worded and (window := meters.find(name)):
            shown, last = text.number(values.numbers[name]), text.number(window.last())
            if shown != last and prominence.is_result(name):
                values.worded[name] = f"{shown} (last {last})"


def _best(summaries: Mapping[str, Summary]) -> dict[str, str]:
    return {
        name: f"{text.one_line(name)} {text.number(best[0])} at step {best[1]:,}"
        for name, each in summaries.items()
        if (best := each.best(name))
    }


def _usual_paces(meters: Meters, step_s: float | None) -> dict[str, float]:
    """The verdict's step time, and each rate as a step's mean amount over that time."""
    if not step_s:
        return {}
    paces = {STEP_TIME: step_s}
    for window in meters.windows():
        if window.column.rule.is_rate:  # whose weight is its step's time, so the total is an amount
            paces[window.column.series.name] = window.totals()[0] / window.count / step_s
    return paces


def _shares(seconds: dict[str, float], wall_s: float) -> list[str]:
    return [
        f"{text.one_line(name)} {text.duration(spent)}{_percent(spent, wall_s)}"
        for name in longest_first(seconds)[:MOST_LISTED]
        if (spent := seconds[name]) > 0
    ]


def _percent(part: float, whole: float) -> str:
    return f" ({text.percent(part, whole)})" if whole > 0 else ""
