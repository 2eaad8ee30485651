"""Which series share a chart: one run's splits, one run's family, or one name of several runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np

from evbus._cli import families, loading, pace
from evbus._cli.incomplete import Incomplete
from evbus._cli.report import thinning
from evbus._core.events import Alert
from evbus._core.text import is_duration, one_line, words
from evbus._rundir import many, summary
from evbus._rundir.history import History
from evbus._values import best
from evbus._values.names import ETA, timed_split

METRICS: Final = "Metrics"
SPEED: Final = "Speed"
SYSTEM: Final = "System"
COLORS: Final = 8  # `--c0` to `--c7` in page.css

_SPLITS: Final = ("train", "val", "test", "eval")
_BUCKETS_PER_PAGE: Final = 150_000  # about 5 MB
_BUCKETS_PER_LINE: Final = (50, 800)
_MOST_COLUMNS: Final = 240
_CLOCKS: Final = {"time": "step time", "span": "spans", "device": "device time"}


@dataclass
class Line:
    """A curve, or a row of a heat map."""

    name: str
    label: str
    summary: best.Summary
    first_step: int
    count: int
    nonfinite: int
    run: int = 0
    color: int = 0
    best_mark: str = ""  # if its best value is of a pass that was cut short
    points: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, label: str, curve: thinning.Curve) -> Line:
        steps, values = curve
        nonfinite = int(np.count_nonzero(~np.isfinite(values)))
        return cls(name, label, summary.of_series(*curve), int(steps[0]), len(steps), nonfinite)


@dataclass
class Chart:
    section: str
    title: str
    unit: str
    names: list[str] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    heat: dict[str, Any] | None = None
    remark: str = ""
    alerts: list[int] = field(default_factory=list)  # indices into the run's alerts

    @property
    def is_thinned(self) -> bool:
        if self.heat:
            return bool((self.heat["first"] != self.heat["last"]).any())
        return any(len(line.points["x"]) < line.count for line in self.lines)

    def data(self) -> dict[str, Any]:
        """What plots.js draws."""
        shared = {
            "title": one_line(self.title),
            "names": list(map(one_line, self.names)),
            "unit": self.unit,
            "from_zero": self.section != METRICS,
            "alerts": self.alerts,
        }
        if self.heat:
            labels = [one_line(line.label) for line in self.lines]
            return {**shared, "heat": {**self.heat, "labels": labels}}
        lines = [
            {"name": one_line(line.name), "run": line.run, "color": line.color, **line.points}
            for line in self.lines
        ]
        return {**shared, "lines": lines}


class _Place(NamedTuple):
    section: str
    title: str
    unit: str


def of_run(history: History, incomplete: Incomplete, say: Callable[[str], None]) -> list[Chart]:
    singles, found = families.split(list(history))
    splits = _splits(history)
    buckets, charts, done = _buckets(len(history)), [], 0
    for place, members in _grouped(singles, splits):
        for start in range(0, len(members), COLORS):
            charts.append(chart := Chart(*place))
            for color, (label, name) in enumerate(members[start : start + COLORS]):
                done += 1
                say(f"Thinning series {done:,} of {len(history):,}")
                steps, values, weights = pace.weighted_curve(history, name)
                line = Line.of(name, label, (steps, values))
                line.color, line.points = color, thinning.line(steps, values, weights, buckets)
                if found_best := line.summary.best(name):
                    line.best_mark = incomplete.mark(name, found_best[1])
                chart.names.append(name)
                chart.lines.append(line)
    for family in found:
        say(f"Thinning {len(family.members):,} series into a heat map")
        charts.append(chart := _for_family(family, splits))
        curves = [loading.curve(history, name) for name in family.members]
        chart.lines = list(map(Line.of, family.members, family.members.values(), curves))
        # Scores are averaged, as a score's highest value is merely its luckiest batch.
        chart.heat = thinning.cells(curves, min(buckets, _MOST_COLUMNS), are_means=_is_score(chart))
    _place_alerts(charts, history.alerts)
    return charts


class Overlay:
    """A chart for each name, with a line for each run. Runs are added one by one, and not kept."""

    def __init__(self, names: list[str], runs: int) -> None:
        singles, found = families.split(names)
        splits = _splits(names)
        self._charts = [
            Chart(section, name if section == METRICS else _titled(title, label), unit, [name])
            for (section, title, unit), members in _grouped(singles, splits)
            for label, name in members
        ]
        for family in found:
            self._charts.append(chart := _for_family(family, splits))
            which = "lowest" if _is_score(chart) else "highest"
            chart.remark = f"the {which} of {len(chart.names):,} names at each step"
        self._buckets = _buckets(len(self._charts) * runs)

    def add(self, run: int, history: History) -> None:
        for chart in self._charts:
            if not (names := [name for name in chart.names if name in history]):
                continue
            if len(chart.names) == 1:
                title = names[0]
                steps, values, weights = pace.weighted_curve(history, title)
            else:  # a family is drawn as its worst member at each step
                worst = np.minimum if _is_score(chart) else np.maximum
                steps, values = thinning.envelope([loading.curve(history, n) for n in names], worst)
                title, weights = chart.title, np.ones(len(steps))
            line = Line.of(title, "", (steps, values))
            line.run = line.color = run
            line.points = thinning.line(steps, values, weights, self._buckets)
            chart.lines.append(line)

    def charts(self) -> list[Chart]:
        return [chart for chart in self._charts if chart.lines]


def _titled(title: str, label: str) -> str:
    return title if label in ("", "step") else f"{title}: {label}"


def _is_score(chart: Chart) -> bool:
    return best.direction(chart.names[0]) == "max"


def _buckets(lines: int) -> int:
    """How many buckets each line is thinned to, on a page with this many lines."""
    fewest, most = _BUCKETS_PER_LINE
    return min(max(_BUCKETS_PER_PAGE // max(lines, 1), fewest), most)


def _for_family(family: families.Family, splits: list[str]) -> Chart:
    (section, _, unit), _ = _place(next(iter(family.members)), splits)
    return Chart(section, family.pattern, unit, list(family.members))


def _splits(names: Iterable[str]) -> list[str]:
    """The usual splits, and any other that has a step time among `names`."""
    return list(dict.fromkeys([*_SPLITS, *filter(None, map(timed_split, names))]))


def _grouped(names: list[str], splits: list[str]) -> list[tuple[_Place, list[tuple[str, str]]]]:
    """Each chart's place, with the label and the name of each of its lines, in the page's order."""
    first = {label: place for place, label in enumerate(["", *splits, "step", "model", "data"])}
    groups: dict[_Place, list[tuple[str, str]]] = defaultdict(list)
    for name in sorted(names, key=many.text_order):
        place, label = _place(name, splits)
        groups[place].append((label, name))
    for members in groups.values():
        members.sort(key=lambda member: first.get(member[0], len(first)))

    def order(item: tuple[_Place, list[tuple[str, str]]]) -> tuple[str, list[bool]]:
        (section, title, _), members = item
        if section == METRICS:
            is_result = best.direction(members[0][1]) is not None
            return section, [title != "loss", not is_result, len(members) == 1, "loss" not in title]
        is_step_time = title.endswith("step time")
        return section, [not title.startswith("train"), title == "time left", not is_step_time]

    return sorted(groups.items(), key=order)


def _place(name: str, splits: list[str]) -> tuple[_Place, str]:
    """A name's chart, and its label within it."""
    head, _, rest = name.partition("/")
    split, _, leaf = rest.partition("/")
    if name == ETA:
        return _Place(SPEED, "time left", "s"), ""
    if head == "system" and rest:
        unit = "B" if rest.endswith("_bytes") else "s" if rest.endswith("_s") else ""
        return _Place(SYSTEM, rest, unit), ""
    if head in _CLOCKS and split in splits and is_duration(name):
        return _Place(SPEED, f"{split} {_CLOCKS[head]}", "s"), leaf
    if head == "span" and rest:
        return _Place(SPEED, "other spans", "s"), rest
    if head == "rate" and split in splits and leaf:
        return _Place(SPEED, f"{split} {leaf}" + " per second" * (leaf != "mfu"), ""), ""
    unit = "B" if words(name)[-1:] == ["bytes"] else ""  # or a tick's `B` would mean billions
    if head in splits and rest:
        return _Place(METRICS, rest, unit), head
    return _Place(METRICS, name, unit), ""


def _place_alerts(charts: list[Chart], alerts: list[Alert]) -> None:
    """An alert about a value goes on that value's chart, and any other alert on all of them."""
    for index, alert in enumerate(alerts):
        marked = charts
        if alert.kind in ("nonfinite", "spike"):
            marked = _named(charts, alert.text) or charts
        for chart in marked:
            chart.alerts.append(index)
    for chart in charts:
        chart.alerts = thinning.few_marks(chart.alerts)


def _named(charts: list[Chart], text: str) -> list[Chart]:
    """The chart of the first name in `text`. The longest wins, as `loss` is also in `loss_aux`."""
    found = [(text.find(n), -len(n), c) for c in charts for n in c.names if n in text]
    return [min(found, key=lambda each: each[:2])[2]] if found else []
