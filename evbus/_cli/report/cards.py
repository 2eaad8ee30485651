"""The charts' cards, with their legends and tables, and the controls above them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from evbus._cli.report.charts import Chart, Line
from evbus._cli.report.markup import Html, cell, head, join, sortable, tag
from evbus._core import text
from evbus._subscribers.prominence import names_training

_THINNED = "Each stretch of steps keeps its extremes, so zooming in shows no more detail."


def controls(axes: Mapping[str, Mapping[str, Any]]) -> Html:
    def box(name: str, label: str, **state: str) -> Html:
        return tag("label", tag("input", type="checkbox", id=name, name=name, **state), label)

    options = (tag("option", axis["label"], value=key) for key, axis in axes.items())
    hint = "Filter, such as val/* or time"
    bar = tag(
        "div.controls",
        tag("label", "X-axis", tag("select", *options, id="axis", name="axis")),
        box("smooth", "Smooth", checked=""),
        box("log", "Log scale"),
        tag("button", "Reset zoom", id="reset", disabled="", autocomplete="off"),
        tag("input", type="search", id="filter", name="filter", placeholder=hint, aria_label=hint),
    )
    unmatched = "No chart's name or title matches ", tag("q"), "."
    lacking = "Not drawn, as they have no such x-axis: ", tag("span"), "."
    return join(
        [
            bar,
            tag("p.card.note", *unmatched, id="unmatched", role="status", hidden=""),
            tag("p.card.note", *lacking, id="lacking", role="status", hidden=""),
        ]
    )


def grid(charts: list[Chart], section: str, *, has_legends: bool) -> str:
    inside = [(index, chart) for index, chart in enumerate(charts) if chart.section == section]
    cards = [_card(chart, index, has_legends) for index, chart in inside]
    is_few = sum(not chart.heat for _, chart in inside) in (1, 2, 4)
    return tag("div.charts.few" if is_few else "div.charts", *cards) if cards else ""


def _card(chart: Chart, index: int, has_legend: bool) -> Html:
    remark = text.counted(len(chart.lines), "name") if chart.heat else chart.remark
    thinned, why = " thinned", _THINNED
    if chart.heat:
        kept = "mean" if chart.heat["are_means"] else "extreme"
        thinned, why = f" thinned to each stretch's {kept}", "Zooming in shows no more detail."
    title = tag(
        "h3",
        text.one_line(chart.title),
        tag("span.note", f" {remark}") if remark else "",
        tag("span.note.thinned", thinned, title=why) if chart.is_thinned else "",
    )
    plot = tag("div.plot", data_chart=str(index))
    if chart.heat:
        both = tag("div.both", plot, _members(chart.lines))
        height = f"--height:{min(max(60 + 15 * len(chart.lines), 220), 440)}px"
        return tag("figure.card.chart.family", tag("figcaption", title), both, style=height)
    legend = tag("ul", *map(_legend, chart.lines)) if has_legend else ""
    return tag("figure.card.chart", tag("figcaption", title, legend), plot)


def _legend(line: Line) -> Html:
    last, step = line.summary.last, line.summary.last_step
    return tag(
        "li",
        tag(f"span.dot.c{line.color}"),
        f"{text.one_line(line.label)} ",
        tag("b", text.value_of(line.name, last), title=f"The last value, at step {step:,}"),
        f" ({found})" if (found := best_of(line)) else "",
        tag("span.bad", f" ✕ {line.nonfinite:,} non-finite") if line.nonfinite else "",
    )


def best_of(line: Line) -> str:
    """The line's best value in words. Training has none, as that is merely its luckiest batch."""
    if names_training(line.name) or not (found := line.summary.best(line.name)):
        return ""
    return f"best {text.value_of(line.name, found[0])} at step {found[1]:,}{line.best_mark}"


def _members(lines: list[Line]) -> Html:
    def number(line: Line, value: float | None) -> Html:
        return cell("td.number", value, "" if value is None else text.value_of(line.name, value))

    is_broken = any(line.nonfinite for line in lines)
    heads = [head("th", "name"), *(head("th.number", each) for each in ("last", "min"))]
    heads.append(head("th.number", "max", first="max"))
    heads += [head("th.number", "non-finite", first="max")] * is_broken
    rows = (
        tag(
            "tr",
            cell("th", member, text.one_line(line.label)),  # which keeps the model's own order
            *(number(line, v) for v in (line.summary.last, line.summary.min, line.summary.max)),
            cell("td.number.bad", line.nonfinite, f"{line.nonfinite or ''}") if is_broken else "",
            data_member=str(member),
        )
        for member, line in enumerate(lines)
    )
    return sortable("members", heads, rows)
