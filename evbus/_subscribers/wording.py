"""Values as progress lines and the live display word them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from evbus._core import text
from evbus._subscribers.meters import Meters
from evbus._values.names import ETA
from evbus._values.points import Column, Point, is_finite, reduced
from evbus._values.rows import StepRow

_MAX_SHOWN: Final = 24


class Stretch:
    """Some points of one name, as one number: the finite ones by the name's own rule."""

    def __init__(self, points: list[Point]) -> None:
        last = points[-1]
        self.name = last.series.name
        self.role = last.rule.role
        finite = _finite(points)
        self.value = reduced(finite).value if finite else last.value
        self._remark = ""
        if len(finite) < len(points) > 1:
            bad = [point.step for point in points if not is_finite(point.value)]
            self._remark = f" ({len(bad)} non-finite, first at step {bad[0]})"

    def worded(self) -> str:
        return text.number(self.value) + self._remark


def _finite(points: list[Point]) -> list[Point]:
    return [point for point in points if is_finite(point.value)]


def _is_shown(column: Column) -> bool:
    """Users' values, step times and rates. Other times are for the summary."""
    name = column.series.name
    return column.rule.role != "duration" and name != ETA and not name.startswith("system/gpu/")


def of_rows(rows: list[StepRow], skip: tuple[str, ...] = ()) -> tuple[list[Stretch], int]:
    """Those that fit on a line, and how many more names there are. `skip` are prefixes."""
    columns: dict[int, Column] = {}
    last_columns = None
    for row in rows:
        if row.columns is not last_columns:
            last_columns = row.columns
            columns.update({column.index: column for column in row.columns})
    by_series: dict[int, list[Point]] = {}
    logged = 0
    for index in sorted(columns):
        column = columns[index]
        if _is_shown(column) and not column.series.name.startswith(skip):
            logged += column.rule.is_logged
            if logged <= _MAX_SHOWN or not column.rule.is_logged:
                by_series[index] = []
    for row in rows:
        for place in range(row.size):
            points = by_series.get(row.columns[place].index)
            if points is not None:
                points.append(row.point(place))
    stretches = [Stretch(_one_per_step(points)) for points in by_series.values()]
    return stretches, max(logged - _MAX_SHOWN, 0)


def _one_per_step(points: list[Point]) -> list[Point]:
    for index in range(1, len(points)):
        if points[index].step <= points[index - 1].step:  # a later point replaces an earlier one
            by_step = {point.step: point for point in points}
            return [by_step[step] for step in sorted(by_step)]
    return points


def latest(meters: Meters) -> list[Stretch]:
    """For each name that is shown, its points within a window of steps from its newest."""
    stretches, logged = [], 0
    for window in meters.windows():
        is_logged = window.column.rule.is_logged
        if _is_shown(window.column) and not (is_logged and logged >= _MAX_SHOWN):
            logged += is_logged
            points = window.points()
            reach = 1 if points[-1].is_evaluation() else meters.size
            stretches.append(Stretch([p for p in points if abs(p.step - points[-1].step) < reach]))
    return stretches


def values(stretches: Iterable[Stretch], split: str = "") -> list[tuple[str, str]]:
    """The users' own values, without the prefix of `split`."""
    logged = [stretch for stretch in stretches if stretch.role == "logged"]
    return [(text.one_line(s.name.removeprefix(f"{split}/")), s.worded()) for s in logged]


def pace(stretches: Iterable[Stretch], split: str) -> str:
    """Such as `12.3 ms/step  2,601 samples/s`."""
    parts = []
    for stretch in sorted(stretches, key=lambda stretch: stretch.role == "rate"):
        if stretch.name == f"time/{split}/step":
            unit = "step" if split == "train" else "batch"
            parts.append(f"{text.duration(stretch.value)}/{unit}")
        elif stretch.name == f"rate/{split}/mfu":
            parts.append(f"{stretch.value:.1%} MFU")
        elif stretch.name.startswith(prefix := f"rate/{split}/"):
            unit = text.one_line(stretch.name.removeprefix(prefix))
            parts.append(f"{text.number(stretch.value)} {unit}/s")
    return "  ".join(parts)


def line(
    head: str, stretches: list[Stretch], split: str, eta_s: float | None = None, *, more: int = 0
) -> str:
    pairs = [f"{name} {value}" for name, value in values(stretches, split)]
    if more:
        pairs.append(f"(+{more:,} more)")
    left = "" if eta_s is None else f"eta {text.duration(eta_s)}"
    return "  ".join(filter(None, [head, *pairs, pace(stretches, split), left]))


def fraction(done: int, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,}/{total:,}"
