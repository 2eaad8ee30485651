"""Each name's last `window` points, and its totals over the run."""

from __future__ import annotations

from evbus._bus.internal import Handlers
from evbus._subscribers.events import MergedRows
from evbus._values.names import Names
from evbus._values.points import Point, StepRow, is_finite


def weight_of(point: Point) -> float:
    """A total or an extreme is not a mean of anything, so each such point counts alike."""
    return point.weight if point.rule.is_mean else 1.0


class Window:
    """One name's newest points, in a ring. The bus's thread writes, and any thread may read."""

    def __init__(self, first: Point, size: int) -> None:
        self.newest = first
        self.first_step = first.step
        self.count = 1
        self._ring = [first]
        self._size = size
        self._at = 0  # where the newest is
        # Over the finite points before the newest, which may yet be replaced.
        self._weight = self._total = 0.0

    def add(self, point: Point) -> None:
        earlier = self.newest
        if point.step != earlier.step:
            if is_finite(earlier.value):
                weight = weight_of(earlier)
                self._weight += weight
                self._total += earlier.value * weight
            self.count += 1
            if len(self._ring) < self._size:
                self._ring.append(point)
            self._at = self._at + 1 if self._at + 1 < self._size else 0
        self._ring[self._at] = self.newest = point

    def points(self) -> list[Point]:
        """Oldest first."""
        ring, after = self._ring[:], self._at + 1
        return ring[after:] + ring[:after]

    def totals(self) -> tuple[float, float]:
        """Over the run's finite points: the sum of value times weight, and of the weights."""
        newest = self.newest
        if not is_finite(newest.value):
            return self._total, self._weight
        return self._total + newest.value * weight_of(newest), self._weight + weight_of(newest)


class Meters:
    def __init__(self, names: Names, size: int) -> None:
        self.size = size
        self._names = names
        self._windows: list[Window] = []  # by series; None for one that has no point yet

    def handlers(self) -> Handlers:
        return {MergedRows: self._take}

    def find(self, name: str) -> Window | None:
        series = self._names.series.get(name)
        is_known = series is not None and series.index < len(self._windows)
        return self._windows[series.index] if series and is_known else None

    def windows(self) -> list[Window]:
        return [window for window in self._windows if window is not None]

    def names(self) -> list[str]:
        return [window.newest.series.name for window in self.windows()]

    def count(self, name: str) -> int:
        return window.count if (window := self.find(name)) else 0

    def total(self, name: str) -> float:
        """For a time, all the seconds spent."""
        return window.totals()[0] if (window := self.find(name)) else 0.0

    def first_step(self, name: str) -> int:
        return window.first_step if (window := self.find(name)) else 0

    def _take(self, event: MergedRows) -> None:
        if not event.is_repeat:
            self._take_rows(event.rows)

    def _take_rows(self, rows: list[StepRow]) -> None:
        for row in rows:
            for point in row.points:
                index = point.series.index
                while index >= len(self._windows):
                    self._windows.append(None)  # type: ignore[arg-type]
                window = self._windows[index]
                if window is None:
                    self._windows[index] = Window(point, self.size)
                else:
                    window.add(point)
