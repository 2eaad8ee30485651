"""The page of several runs: which is best, which went wrong, and what differs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

from evbus._cli import choosing, configs, loading, overview
from evbus._cli.errors import CommandError
from evbus._cli.report import axes, cards, charts, page, sections
from evbus._cli.report.charts import METRICS, SPEED, SYSTEM
from evbus._cli.report.markup import Html, cell, head, join, sortable, table, tag
from evbus._cli.results import best_run, best_value, results_to_compare
from evbus._core import text
from evbus._core.events import Alert
from evbus._rundir import many
from evbus._subscribers.prominence import main_loss, names_training
from evbus._values import best
from evbus.sinks._config import flatten

_RESULTS: Final = 3
_KEYS_IN_TABLE: Final = 12  # the section Config has all


@dataclass
class _Run:
    """What the page keeps of a run. It keeps no history, as hundreds may not fit in memory."""

    index: int  # which is also its colour
    name: str
    entry: many.Entry
    drawn: page.Drawn
    outcome: str  # its status, `diverged` or `damaged`
    problem: str = ""
    step_s: float | None = None
    wall_s: float | None = None
    alerts: list[Alert] = field(default_factory=list)
    # By name and step, the `cut short` marks of its results' last and extreme values.
    marks: dict[tuple[str, int], str] = field(default_factory=dict)

    def label(self) -> Html:
        return join([tag(f"span.dot.c{self.index}"), text.one_line(self.name)])

    def mark(self, name: str, step: int) -> str:
        return self.marks.get((name, step), "")


class _Column(NamedTuple):
    head: Html
    cells: list[Html]


def build(paths: list[tuple[str, Path]], name: str, say: Callable[[str], None]) -> page.Page:
    say(f"Listing {len(paths):,} runs")
    with loading.explained(name):
        entries = [many.entry(path) for _, path in paths]
    names = choosing.names_of(entries)
    results = results_to_compare(choosing.ordered(names), entries, _RESULTS)
    overlay = charts.Overlay(names, len(entries))
    runs = []
    for index, ((title, _), entry) in enumerate(zip(paths, entries, strict=True)):
        say(f"Reading run {index + 1:,} of {len(entries):,}")
        runs.append(_read(index, title, entry, results, overlay))
    curves = overlay.charts()
    # A damaged run has no config, and would make every key differ.
    readable = [run for run in runs if run.outcome != "damaged"]
    differences = configs.differences(run.entry.config for run in readable)
    raised = [(run.label(), alert) for run in runs for alert in run.alerts]
    grids = {each: cards.grid(curves, each, has_legends=False) for each in (METRICS, SPEED, SYSTEM)}
    kinds = Counter(run.outcome for run in runs).most_common()
    return page.Page(
        name=name,
        pills=join(page.pill(kind, f"{count:,} {kind}") for kind, count in kinds),
        about=text.counted(len(runs), "run"),
        figures=list(_bests(runs, results)),
        lead=_problems(runs),
        before={"Runs": _table(runs, results, readable, differences[:_KEYS_IN_TABLE])},
        after={
            METRICS: grids[METRICS] or tag("p.card.note", "The runs have logged no values."),
            "Config": _config(readable, differences),
            "Alerts": sections.alerts(raised),
            SPEED: grids[SPEED],
            SYSTEM: grids[SYSTEM],
        },
        runs=[run.drawn for run in runs],
        charts=curves,
        marks=[],
        alert_count=len(raised),
    )


def _read(
    index: int, name: str, entry: many.Entry, results: list[str], overlay: charts.Overlay
) -> _Run:
    """Read one run whole, and add its curves to `overlay`."""
    try:
        if entry.damage:
            raise CommandError(entry.damage)
        history = loading.load(entry.path)
    except CommandError as error:
        said = str(error).replace(str(entry.path), name)  # the page names no path
        return _Run(index, name, entry, page.Drawn(name, {}), "damaged", said)
    overlay.add(index, history)
    run = overview.Overview(name, history, [])
    has_diverged = run.trouble is not None and "diverged" in run.trouble.kinds
    sound_until = _lowest_loss_at(entry) if has_diverged else None
    summaries = {each: entry.summaries[each] for each in results if each in entry.summaries}
    points = [(each, step) for each, summary in summaries.items() for step, _ in summary.points()]
    return _Run(
        index,
        name,
        entry,
        drawn=page.Drawn(name, axes.of_run(history), sound_until),
        outcome=run.outcome,
        problem=run.trouble.text if run.trouble else "",
        step_s=run.step_s,
        wall_s=run.total_s,
        alerts=history.alerts,
        marks={point: run.incomplete.mark(*point) for point in points},
    )


def _lowest_loss_at(entry: many.Entry) -> int:
    loss = entry.summaries.get(main_loss(entry.summaries) or "")
    return (loss and loss.min_step) or 0


def _bests(runs: list[_Run], results: list[str]) -> Iterator[page.Figure]:
    for name in filter(_has_best, results):
        if found := best_run(name, [run.entry for run in runs]):
            index, value, step = found
            whose = join([runs[index].label(), f", at step {step:,}{runs[index].mark(name, step)}"])
            yield page.Figure(f"best {name}", text.value_of(name, value), whose)


def _has_best(name: str) -> bool:
    """The best point of a training curve is merely its luckiest batch, so it is not shown."""
    return not names_training(name)


def _problems(runs: list[_Run]) -> str:
    rows = [
        [tag("td.whose", run.label()), tag("td", tag("div.message", run.problem))]
        for run in runs
        if run.problem
    ]
    title = tag("div", tag("p.note", "Went wrong"), tag("h2", text.counted(len(rows), "run")))
    card = tag("section.card.verdict.bad", title, table("alerts", rows), id="outcome")
    return card if rows else ""


def _table(
    runs: list[_Run],
    results: list[str],
    readable: list[_Run],
    differences: list[configs.Difference],
) -> Html:
    def box(label: str, **attributes: str) -> Html:
        return tag("input", type="checkbox", checked="", aria_label=label, **attributes)

    def named(run: _Run) -> Html:
        shows = box(f"Show {run.name}", name=f"run{run.index}", data_run=str(run.index))
        return tag("th", tag("label", shows, run.label()), scope="row")

    columns = [
        _Column(head("th", "run", before=box("Show all", id="every")), list(map(named, runs))),
        _Column(head("th", "status"), [tag("td", page.pill(run.outcome)) for run in runs]),
        *(column for name in results for column in _results(runs, name)),
        *(_setting(runs, readable, difference) for difference in differences),
        _numbers("step", [run.entry.step for run in runs], "{:,}".format),
        _numbers("wall time", [run.wall_s for run in runs], text.duration),
        _numbers("typical step", [run.step_s for run in runs], text.duration),
    ]
    rows = (tag("tr", *cells) for cells in zip(*(c.cells for c in columns), strict=True))
    return tag("div.card", sortable("runs", (column.head for column in columns), rows))


def _numbers(title: str, values: list[float | None], worded: Callable[[float], str]) -> _Column:
    cells = [cell("td.number", value, "" if value is None else worded(value)) for value in values]
    return _Column(head("th.number", title), cells)


def _results(runs: list[_Run], name: str) -> Iterator[_Column]:
    lasts = [(s.last, None) if (s := run.entry.summaries.get(name)) else None for run in runs]
    bests = [run.entry.best(name) if _has_best(name) else None for run in runs]
    for which, points in ("last", lasts), ("best", bests):
        if not any(points):
            continue
        top = best_value(name, (point[0] for point in points if point))
        title = tag("span.which", f"{which} "), text.one_line(name)
        pairs = zip(runs, points, strict=True)
        cells = [_result(run, name, point, top) if point else tag("td") for run, point in pairs]
        yield _Column(head("th.number", *title, first=best.direction(name)), cells)


def _result(run: _Run, name: str, point: tuple[float, int | None], top: float | None) -> Html:
    value, step = point
    kind = ".top" if value == top else "" if math.isfinite(value) else ".bad"
    when = "" if step is None else f" at {step:,}"
    when += run.mark(name, run.entry.summaries[name].last_step if step is None else step)
    return cell(
        f"td.number{kind}", value, text.value_of(name, value), when and tag("span.when", when)
    )


def _setting(runs: list[_Run], readable: list[_Run], difference: configs.Difference) -> _Column:
    words = _worded(difference)
    cells = [tag("td")] * len(runs)
    for run, value, word in zip(readable, difference.values, words, strict=True):
        shown = tag("div", word, title=word)
        if type(value) in (int, float) and abs(value) < 1e308:
            cells[run.index] = cell("td.setting", value, shown)
        elif value is not configs.MISSING:
            cells[run.index] = tag("td.setting", shown)
    return _Column(head("th", tag("span.which", "config "), text.one_line(difference.key)), cells)


def _worded(difference: configs.Difference) -> list[str]:
    return ["not set" if word is None else word for word in difference.worded()]


def _config(runs: list[_Run], differences: list[configs.Difference]) -> str:
    rows = []
    for difference in differences:
        having: dict[str, list[_Run]] = defaultdict(list)
        for run, word in zip(runs, _worded(difference), strict=True):
            having[word].append(run)
        for place, word in enumerate(sorted(having, key=many.text_order)):
            key = tag("th", "" if place else text.one_line(difference.key))
            labels = (tag("span.whose", run.label()) for run in having[word])
            rows.append([key, tag("td", word), tag("td.having", *labels)])
    differing = {difference.key for difference in differences}
    same = [
        each for run in runs[:1] for each in flatten(run.entry.config) if each[0] not in differing
    ]
    both = [
        tag("div.card.wide", tag("h3", "What differs"), table("pairs", rows)) if rows else "",
        sections.config(same, "The same in all"),
    ]
    return tag("div.row", *both) if any(both) else ""
