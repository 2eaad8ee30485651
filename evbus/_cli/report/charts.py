"""Which series share a chart, and the points that the page gets for each."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np

from evbus._cli import loading
from evbus._core.events import Alert
from evbus._core.text import one_line
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.history import History

METRICS: Final = "Metrics"
SPEED: Final = "Speed"
SYSTEM: Final = "System"
COLORS: Final = 8  # `--c0` to `--c7` in page.css

_SPLITS: Final = ("train", "val", "test", "eval")
_BUCKETS_PER_PAGE: Final = 150_000  # about 5 MB
_BUCKETS_PER_LINE: Final = (150, 800)
_MEANS: Final = 80
_MARKS_PER_CHART: Final = 60
_CLOCKS: Final = {"time": "step time", "span": "spans", "device": "device time"}


@dataclass
class Line:
    name: str
    label: str
    color: int
    last: float
    last_step: int
    nonfinite: int
    points: dict[str, Any]


@dataclass
class Chart:
    section: str
    title: str
    unit: str
    lines: list[Line] = field(default_factory=list)
    alerts: list[int] = field(default_factory=list)  # indices into the run's alerts

    def data(self) -> dict[str, Any]:
        """What page.js draws."""
        return {
            "unit": self.unit,
            "from_zero": self.section != METRICS,
            "alerts": self.alerts,
            "lines": [
                {"name": one_line(line.name), "color": line.color, **line.points}
                for line in self.lines
            ],
        }


def build(history: History, say: Callable[[str], None]) -> list[Chart]:
    fewest, most = _BUCKETS_PER_LINE
    buckets = min(max(_BUCKETS_PER_PAGE // max(len(history), 1), fewest), most)
    charts, done = [], 0
    for (section, title, unit), members in _grouped(history):
        for start in range(0, len(members), COLORS):
            charts.append(chart := Chart(section, title, unit))
            for color, (label, name) in enumerate(members[start : start + COLORS]):
                say(f"Thinning series {(done := done + 1):,} of {len(history):,}")
                steps, _, values = loading.arrays(history, name)
                last, bad = float(values[-1]), int(np.count_nonzero(~np.isfinite(values)))
                points = _points(steps, values, buckets)
                chart.lines.append(Line(name, label, color, last, int(steps[-1]), bad, points))
    _mark(charts, history.alerts)
    return charts


def _grouped(history: History) -> list[tuple[tuple[str, str, str], list[tuple[str, str]]]]:
    """Each chart's section, title and unit, with its labels and names."""
    timed = (re.fullmatch("time/(.+)/step", name) for name in history)
    splits = list(dict.fromkeys([*_SPLITS, *(match[1] for match in timed if match)]))
    first = {label: place for place, label in enumerate(["", *splits, "step", "model", "data"])}
    groups: dict[tuple[str, str, str], list[tuple[str, str]]] = defaultdict(list)
    for name in sorted(history, key=_naturally):
        section, title, unit, label = _place(name, splits)
        groups[section, title, unit].append((label, name))
    for members in groups.values():
        members.sort(key=lambda member: first.get(member[0], len(first)))

    def order(item: tuple[tuple[str, str, str], list[tuple[str, str]]]) -> tuple[str, list[bool]]:
        (section, title, _), members = item
        if section == METRICS:
            return section, [title != "loss", len(members) == 1, "loss" not in title]
        is_step_time = title.endswith("step time")
        return section, [not title.startswith("train"), title == "time left", not is_step_time]

    return sorted(groups.items(), key=order)


def _place(name: str, splits: list[str]) -> tuple[str, str, str, str]:
    """A name's section, chart title, unit, and label within the chart."""
    head, _, rest = name.partition("/")
    split, _, leaf = rest.partition("/")
    if name == "time/eta":
        return SPEED, "time left", "s", ""
    if head == "system" and rest:
        unit = "B" if rest.endswith("bytes") else "s" if rest.endswith("_s") else ""
        return SYSTEM, rest, unit, ""
    if head in _CLOCKS and split in splits and leaf:
        return SPEED, f"{split} {_CLOCKS[head]}", "s", leaf
    if head == "span" and rest:
        return SPEED, "other spans", "s", rest
    if head == "rate" and split in splits and leaf:
        return SPEED, f"{split} {leaf} per second", "", ""
    if head in splits and rest:
        return METRICS, rest, "", head
    return METRICS, name, "", ""


def _naturally(name: str) -> list[str]:
    """Puts `layer2` before `layer10`."""
    return [part.zfill(20) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _points(steps: Ints, values: Floats, buckets: int) -> dict[str, Any]:
    x, y = loading.downsample(steps, values, buckets)
    bad = np.flatnonzero(~np.isfinite(y))
    points = {
        "x": x.tolist(),
        "y": _rounded(y.tolist()),
        "nonfinite": [(int(x[i]), str(y[i])) for i in _some(bad.tolist())],
    }
    if len(values) >= 3 * _MEANS and _is_noisy(y):
        points["mean"] = _means(steps, values)
    return points


def _is_noisy(values: Floats) -> bool:
    """A schedule or a counter seldom turns round, and needs no smoothing."""
    finite = values[np.isfinite(values)]
    rises, falls = finite[1:] > finite[:-1], finite[1:] < finite[:-1]
    turns = np.count_nonzero(np.diff(rises[rises | falls]))
    return bool(turns > len(finite) / 20)


def _means(steps: Ints, values: Floats) -> dict[str, Any]:
    """Taken over every point, since those that downsampling keeps are the extremes."""
    starts = np.linspace(0, len(values), _MEANS, endpoint=False).astype(np.int64)
    is_finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(is_finite, values, 0), starts)
        means = sums / np.add.reduceat(is_finite.astype(np.int64), starts)
    middles = (starts + np.append(starts[1:], len(values))) // 2
    return {"x": steps[middles].tolist(), "y": _rounded(means.tolist())}


def _rounded(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]


def _mark(charts: list[Chart], alerts: list[Alert]) -> None:
    """An alert about a value goes on that value's chart, and any other alert on all of them."""
    for index, alert in enumerate(alerts):
        marked = charts
        if alert.kind in ("nonfinite", "spike"):
            marked = _named(charts, str(alert.text)) or charts
        for chart in marked:
            chart.alerts.append(index)
    for chart in charts:
        chart.alerts = _some(chart.alerts)


def _named(charts: list[Chart], text: str) -> list[Chart]:
    """The chart of the longest name in `text`: `train/loss` is also in `train/loss_aux`."""
    found = [(len(line.name), c) for c in charts for line in c.lines if line.name in text]
    return [max(found, key=lambda each: each[0])[1]] if found else []


def _some(marks: list[int]) -> list[int]:
    """No more than a chart has room for, with the first and the last."""
    if len(marks) <= _MARKS_PER_CHART:
        return marks
    return [marks[round(i)] for i in np.linspace(0, len(marks) - 1, _MARKS_PER_CHART).tolist()]
