"""The sections that are tables: the time, the alerts and the config."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from evbus._cli.attempts import Diagnosis, RankTimes
from evbus._cli.report.charts import COLORS
from evbus._cli.report.markup import Html, table, tag
from evbus._core import text
from evbus._core.breakdown import longest_first
from evbus._core.events import Alert

_GRAVE: Final = ("nonfinite", "stall", "rank_lost", "sink_failed")
_ALERTS_LISTED: Final = 1000


def time(diagnosis: Diagnosis) -> str:
    wall_s, parts, spans = diagnosis.wall_s, diagnosis.parts, diagnosis.spans
    whole = max(wall_s, sum(parts.values()))
    cards = []
    if parts and whole:
        ordered = _colored(parts)
        pieces = [
            tag(f"i.c{c}", style=f"flex:{s / whole * 100:.2f}", title=n) for c, n, s in ordered
        ]
        overhead_s = diagnosis.overhead_s
        own = f"evbus itself used {text.duration(overhead_s)} of CPU ({overhead_s / whole:.1%})."
        rows = (
            [tag("th", tag(f"span.dot.c{color}"), text.one_line(name)), *_share(seconds, whole)]
            for color, name, seconds in ordered
        )
        body = tag("div.stack", *pieces), table("times", rows), tag("p.note", own)
        cards.append(tag("div.card", tag("h3", "Where the time went"), *body))
    if spans and whole:
        rows = (
            [tag("th", text.one_line(name)), _bar("td", s, whole, "c0"), *_share(s, whole)]
            for _, name, s in _colored(spans)
        )
        why = "Each is its slowest rank's" if diagnosis.ranks else "Spans may nest"
        note = tag("p.note", f"Shares of wall time. {why}, so they need not add up.")
        cards.append(tag("div.card", tag("h3", "Spans"), table("times", rows), note))
    if len(diagnosis.ranks) > 1:
        cards.append(_ranks(diagnosis.ranks, diagnosis.verdict.rank))
    return tag("div.row", *cards) if cards else ""


def _colored(times: Mapping[str, float]) -> list[tuple[int, str, float]]:
    names = longest_first(times)
    return [(min(place, COLORS - 1), name, times[name]) for place, name in enumerate(names)]


def _share(seconds: float, whole: float) -> list[Html]:
    share = f"{seconds / whole:.1%}"
    return [tag("td.number", text.duration(seconds)), tag("td.number.share", share)]


def _bar(element: str, value: float, whole: float, tone: str) -> Html:
    width = min(value / whole, 1) if whole else 0
    return tag(f"{element}.bar", tag(f"i.{tone}", style=f"width:{width:.1%}"))


def _ranks(ranks: list[RankTimes], blamed: int | None) -> Html:
    columns: dict[str, list[float]] = {}
    for each in ranks:
        for phase, seconds in each.phases.items():
            columns.setdefault(phase, []).append(seconds)
    scales = {phase: (statistics.median(all_), max(all_)) for phase, all_ in columns.items()}

    def cells(rank: int, phases: Mapping[str, float]) -> Iterator[Html]:
        flag = tag("span.pill.warn", "straggler") if rank == blamed else ""
        yield tag("th", f"rank {rank} ", flag)
        for phase, (median, longest) in scales.items():
            if (seconds := phases.get(phase)) is None:
                yield tag("td.share", "none")
            else:
                tone = "warn" if rank == blamed and seconds > 1.1 * median else "c0"
                yield tag("td", text.duration(seconds), _bar("div", seconds, longest, tone))

    # The straggler comes first, where it shows without scrolling through hundreds of ranks.
    ordered = sorted(ranks, key=lambda each: (each.rank != blamed, each.rank))
    rows = (list(cells(each.rank, each.phases)) for each in ordered)
    return tag(
        "div.card",
        tag("h3", "Ranks side by side"),
        table("ranks", rows, ["", *map(text.one_line, columns)]),
        tag("p.note", "A typical step. A phase with a collective includes waiting for others."),
        id="ranks",
        style=f"flex-basis:{max(340, 100 + 80 * len(columns))}px",
    )


def alerts(raised: Sequence[tuple[str, Alert]]) -> Html:
    """Each comes with its run's label, which is empty on the page of one run."""
    if not raised:
        return tag("p.card.note", "No alerts were raised.")
    half, left_out = _ALERTS_LISTED // 2, len(raised) - _ALERTS_LISTED
    rows = (
        [
            *([tag("td.whose", run)] if run else []),
            tag("td", tag("span.pill.bad" if a.kind in _GRAVE else "span.pill.warn", a.kind)),
            tag("td.number.share", f"step {int(a.step):,}"),
            tag("td", a.text),
        ]
        for run, a in ([*raised[:half], *raised[-half:]] if left_out > 0 else raised)
    )
    note = f"These are the first and last {half}; alerts.jsonl has the {left_out:,} between them."
    return tag("div.card", table("alerts", rows), tag("p.note", note) if left_out > 0 else "")


def config(pairs: Iterable[tuple[str, object]], title: str = "") -> str:
    rows = [[tag("th", text.one_line(key)), tag("td", _worded(value))] for key, value in pairs]
    return tag("div.card", title and tag("h3", title), table("pairs", rows)) if rows else ""


def _worded(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
