"""The one number that stands for each name in a progress line, the live display and the summary."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Final

from evbus._core import text
from evbus._subscribers import prominence
from evbus._subscribers.meters import Meters
from evbus._values.names import ETA, STEP_TIME
from evbus._values.points import Column, Point, is_finite, reduced
from evbus._values.rows import StepRow
from evbus.sinks import _shown
from evbus.sinks._base import Note

MOST_SHOWN: Final = 24
_MOST_REDUCED: Final = 64  # further names have their last value, which costs next to nothing


class Values:
    """By full name, with the most prominent first."""

    def __init__(self) -> None:
        self.numbers: dict[str, float] = {}
        self.worded: dict[str, str] = {}  # where there is more to say than the number
        self.usual: list[str] = []  # the names for a sink that has not chosen
        self.paces: dict[str, float] = {}  # step times and rates
        self.has_logged = False

    def add_last(self, column: Column, value: float) -> None:
        name = column.series.name
        self.numbers[name] = value
        self.has_logged |= column.rule.is_logged
        if not column.rule.is_logged:
            self.worded[name] = text.value_of(name, value)
        elif not name.startswith(prominence.HIDDEN_PREFIXES):
            self.usual.append(name)
            if _is_amount(column):
                self.worded[name] = f"{text.number(value)}/step"

    def add(self, column: Column, points: list[Point], steps: int) -> None:
        """`points` are all that the name has in a stretch of so many `steps`."""
        name, finite = column.series.name, _finite(points)
        if _is_pace(column):
            self.paces[name] = reduced(finite or points).value
            return
        is_regular = 3 * len(points) >= 2 * steps
        if not (finite and is_regular) or _shows_last_value(column, finite):
            value = points[-1].value
        elif column.rule.reduce == "sum":
            value = reduced(finite).value / len(finite)
        else:
            value = reduced(finite).value
        self.add_last(column, value)
        if _is_amount(column) and not is_regular:
            self.date(points[-1])
        if len(finite) < len(points) > 1:
            bad = [point.step for point in points if not is_finite(point.value)]
            said = self.worded.get(name) or text.number(value)
            self.worded[name] = f"{said} ({len(bad)} non-finite, first at step {bad[0]:,})"

    def date(self, point: Point) -> None:
        self.worded[point.series.name] = f"{text.number(point.value)} (step {point.step:,})"

    def data(self, split: str) -> dict[str, Any]:
        return {"split": split, "numbers": self.numbers, "worded": self.worded}


def _finite(points: list[Point]) -> list[Point]:
    return [point for point in points if is_finite(point.value)]


def _is_pace(column: Column) -> bool:
    return column.rule.is_rate or column.rule.role == "step_time"


def _is_amount(column: Column) -> bool:
    """Such as tokens. One step's amount, with nothing said, would pass for the run's total."""
    is_sum = column.rule.is_logged and column.rule.reduce == "sum"
    return is_sum and not (column.is_evaluation or prominence.is_result(column.series.name))


def _shows_last_value(column: Column, points: list[Point]) -> bool:
    """Whether a mean would be a value that means nothing: of evaluations, counters or schedules."""
    name = column.series.name
    if prominence.is_evaluation(column):
        return True
    is_measured = prominence.is_result(name) and "best" not in name.lower()
    if not (column.rule.is_mean and column.rule.is_logged) or is_measured:
        return False
    return prominence.is_scheduled(name) or _goes_one_way(points)


def _goes_one_way(points: list[Point]) -> bool:
    rises = falls = False
    for index in range(1, len(points)):
        rises |= points[index].value > points[index - 1].value
        falls |= points[index].value < points[index - 1].value
    return not (rises and falls)


def _in_order(columns: list[Column]) -> tuple[list[Column], list[Column]]:
    """Those whose points are worth reducing, and the rest."""
    logged = {column.series.name: column for column in columns if column.rule.is_logged}
    logged.pop(ETA, None)
    evaluations = frozenset([name for name in logged if logged[name].rule.is_evaluation])
    own = [logged[name] for name in prominence.ordered(tuple(logged), evaluations)]
    measured = [c for c in columns if not c.rule.is_logged and c.series.name != ETA]
    paces = [column for column in measured if _is_pace(column)]
    times = [column for column in measured if not _is_pace(column)]
    most = _MOST_REDUCED
    return own[:most] + times[:most] + paces, own[most:] + times[most:]


def of_rows(
    rows: list[StepRow], skip: tuple[str, ...] = (), earlier: Iterable[Point] = ()
) -> Values:
    """`skip` are prefixes. `earlier` are last points from before the rows that no line has had."""
    dated = {point.series.index: point for point in earlier}
    columns = {index: point.series.column(point.rule) for index, point in dated.items()}
    last: dict[int, float] = {}
    last_columns = None
    for row in rows[::-1]:
        if row.columns is not last_columns:
            last_columns = row.columns
            for place in range(row.size):
                column = row.columns[place]
                if column.index not in last:
                    last[column.index], columns[column.index] = row.value(place), column
    known = [columns[index] for index in sorted(columns)]
    first, rest = _in_order([each for each in known if not each.series.name.startswith(skip)])
    by_series: dict[int, list[Point]] = {column.index: [] for column in first}
    _collect(rows, by_series)
    stretches = {column: _one_per_step(by_series[column.index]) for column in first}
    values, steps = Values(), _count_steps(stretches)
    for column in first + rest:
        if column.index not in last:
            values.add_last(column, dated[column.index].value)
            values.date(dated[column.index])
        elif column in stretches:
            values.add(column, stretches[column], steps)
        else:
            values.add_last(column, last[column.index])
    return values


def _collect(rows: list[StepRow], by_series: dict[int, list[Point]]) -> None:
    """Add the points of these series. Rows may have thousands of others, which cost nothing."""
    columns = None
    places: list[int] = []
    for row in rows:
        if row.columns is not columns:
            columns = row.columns
            places = [at for at in range(row.size) if row.columns[at].index in by_series]
        for place in places:
            by_series[row.columns[place].index].append(row.point(place))


def _one_per_step(points: list[Point]) -> list[Point]:
    for index in range(1, len(points)):
        if points[index].step <= points[index - 1].step:  # a later point replaces an earlier one
            by_step = {point.step: point for point in points}
            return [by_step[step] for step in sorted(by_step)]
    return points


def _count_steps(stretches: dict[Column, list[Point]]) -> int:
    """Those that were timed, as a stride skips numbers. With no loop, all from first to last."""
    longest = 1
    for column, points in stretches.items():
        if points and column.series.name == STEP_TIME:
            return len(points)
        if points:
            longest = max(longest, points[-1].step - points[0].step + 1)
    return longest


def latest(meters: Meters) -> Values:
    """For each name, of its points within a window of steps from its newest, unless hidden."""
    windows = {window.column: window for window in meters.windows() if is_finite(window.time)}
    first, rest = _in_order(list(windows))
    timed = times.points() if (times := meters.find(STEP_TIME)) else []
    stride = max(timed[-1].step - timed[-2].step, 1) if len(timed) > 1 else 1
    reached = timed[-1].step if timed else math.inf
    stretches = {}
    for column in first:
        reach = 1 if column.is_evaluation else meters.size * stride
        stretches[column] = _near_newest(windows[column].points(), reach, reached)
    values, steps = Values(), _count_steps(stretches)
    for column in first:
        values.add(column, stretches[column], steps)
    for column in rest:
        values.add_last(column, windows[column].last())
    return values


def _near_newest(points: list[Point], reach: int, reached: float) -> list[Point]:
    """After going back, an earlier training's points are replaced, or lie beyond `reached`."""
    newest = points[-1]
    highest = max(reached, newest.step)
    near = [p for p in points if 0 < abs(p.step - newest.step) < reach and p.step <= highest]
    return [*_one_per_step(near), newest]


def pace(paces: Mapping[str, float], split: str) -> str:
    """Such as `12.3 ms/step  2,601 samples/s`."""
    parts, prefix = [], f"rate/{split}/"
    if (step_s := paces.get(f"time/{split}/step")) is not None:
        parts.append(f"{text.duration(step_s)}/{'step' if split == 'train' else 'batch'}")
    for name, value in paces.items():
        if name == f"{prefix}mfu":
            parts.append(f"{value:.1%} MFU")
        elif name.startswith(prefix):
            parts.append(f"{text.number(value)} {text.one_line(name.removeprefix(prefix))}/s")
    return "  ".join(parts)


def progress(step: int, head: str, values: Values, split: str, eta_s: float | None = None) -> Note:
    left = "" if eta_s is None else f"eta {text.duration(eta_s)}"
    tail = "  ".join(filter(None, [pace(values.paces, split), left]))
    data = {**values.data(split), "head": head, "tail": tail}
    return Note("progress", step, _shown.line(data, values.usual, MOST_SHOWN), data)


def fraction(done: int, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,}/{total:,}"
