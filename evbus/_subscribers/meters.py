# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Each name's last `window` points, and its totals over the run."""

from __future__ import annotations

import math
from array import array
from typing import Final

from evbus._bus.internal import Handlers
from evbus._subscribers.events import MergedRows
from evbus._values.names import Names
from evbus._values.points import Column, Point, is_finite, new_point
from evbus._values.rows import StepRow
from evbus.sinks._base import Note

_FIRST_SIZE: Final = 64  # a ring grows to `window` points only as they come


class Window:
    """One name's newest points, in a ring. The bus's thread writes, and any thread may read."""

    def __init__(self, column: Column, first_step: int, size: int) -> None:
        self.column = column
        self.first_step = first_step
        self.first_value = 0.0  # the first that is finite, once there is one
        self.count = 0
        self.time = 0.0  # of the newest point, or NaN once a rollback has hidden that
        self.was_late = False  # some point was for a step that the run had passed
        self._size = size
        self._ring = array("d", bytes(24 * min(size, _FIRST_SIZE)))  # value, weight and step
        self._at = 0  # where the newest begins
        # Over the finite points before the newest, which may yet be replaced.
        self._weight = self._total = 0.0
        self._bad_since = -1  # the step from which none of them is finite
        self._bad_value = 0.0  # at that step

    def add(self, column: Column, step: int, value: float, weight: float) -> None:
        at = self._at
        if not self.count:
            self.count = 1
            self.first_value = value
        elif step != self._ring[at + 2]:
            before = self._ring[at]
            if before - before == 0.0:  # it is finite
                counted = self._ring[at + 1] if self.column.rule.is_mean else 1.0
                self._weight += counted
                self._total += before * counted
                self._bad_since = -1
            else:
                if self._bad_since < 0:
                    self._bad_since, self._bad_value = int(self._ring[at + 2]), before
                if not is_finite(self.first_value):
                    self.first_value = value
            at = 0 if at + 3 == 3 * self._size else at + 3
            if at == len(self._ring):
                self._grow()
            self.count += 1
        if column is not self.column:
            self.column = column
        self._ring[at] = value
        self._ring[at + 1] = weight
        self._ring[at + 2] = step
        self._at = at

    def last(self) -> float:
        return self._ring[self._at]

    def last_step(self) -> int:
        return int(self._ring[self._at + 2])

    def roll_back(self, step: int, time: float) -> None:
        if self._ring[self._at + 2] >= step and self.time < time:
            self.time = math.nan

    def nonfinite_since(self) -> tuple[int, float] | None:
        """The step from which no point is finite, however long ago that was, and its value."""
        if is_finite(self.last()):
            return None
        if self._bad_since < 0:
            return self.last_step(), self.last()
        return self._bad_since, self._bad_value

    def points(self) -> list[Point]:
        """Oldest first."""
        ring, after = list(self._ring), self._at + 3
        cells = (ring[after:] if self.count >= self._size else []) + ring[:after]
        series, rule = self.column.series, self.column.rule
        return [
            new_point(series, rule, cells[at], cells[at + 1], int(cells[at + 2]))
            for at in range(0, len(cells), 3)
        ]

    def totals(self) -> tuple[float, float]:
        """Over the run's finite points: the sum of value times weight, and of the weights."""
        value, weight = self._ring[self._at], self._ring[self._at + 1]
        if not is_finite(value):
            return self._total, self._weight
        counted = weight if self.column.rule.is_mean else 1.0
        return self._total + value * counted, self._weight + counted

    def _grow(self) -> None:
        more = min(len(self._ring), 3 * self._size - len(self._ring))
        self._ring = array("d", list(self._ring) + [0.0] * more)


def weight_of(point: Point) -> float:
    """A total or an extreme is not a mean of anything, so each such point counts alike."""
    return point.weight if point.rule.is_mean else 1.0


class Meters:
    def __init__(self, names: Names, size: int) -> None:
        self.size = size
        self._names = names
        self._windows: list[Window] = []  # by series; None for one that has no point yet

    def handlers(self) -> Handlers:
        return {MergedRows: self._take, Note: self._roll_back}

    def find(self, name: str) -> Window | None:
        series = self._names.series.get(name)
        is_known = series is not None and series.index < len(self._windows)
        return self._windows[series.index] if series and is_known else None

    def windows(self) -> list[Window]:
        return [window for window in self._windows if window is not None]

    def names(self) -> list[str]:
        return [window.column.series.name for window in self.windows()]

    def count(self, name: str) -> int:
        return window.count if (window := self.find(name)) else 0

    def total(self, name: str) -> float:
        """For a time, all the seconds spent."""
        return window.totals()[0] if (window := self.find(name)) else 0.0

    def first_step(self, name: str) -> int:
        return window.first_step if (window := self.find(name)) else 0

    def _roll_back(self, note: Note) -> None:
        if note.kind == "rollback":
            for window in self.windows():
                window.roll_back(note.step, note.data["time"])

    def _take(self, event: MergedRows) -> None:
        if not event.is_repeat:
            self._take_rows(event.rows)

    def _take_rows(self, rows: list[StepRow]) -> None:
        windows = self._windows
        for row in rows:
            is_late = row.kind == "late"
            for place in range(row.size):
                column = row.columns[place]
                value = row.block.values[row.start + place]
                weight = row.block.weights[row.start + place]
                while column.index >= len(windows):
                    windows.append(None)  # type: ignore[arg-type]
                window = windows[column.index]
                if window is None:  # other threads must not see it before it has a point
                    window = Window(column, row.step, self.size)
                    window.add(column, row.step, value, weight)
                    windows[column.index] = window
                else:
                    window.add(column, row.step, value, weight)
                window.time = row.time
                window.was_late |= is_late
