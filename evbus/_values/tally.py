# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Each name's last, lowest and highest value, kept up as rows pass."""

from __future__ import annotations

import math
from collections.abc import Mapping

from evbus._values.best import Summary
from evbus._values.points import Column, is_finite
from evbus._values.rows import StepRow


class Extremes:
    """The last point joins the others only when a newer one comes, as it is often replaced."""

    def __init__(self) -> None:
        self.last, self.low, self.high = math.nan, math.inf, -math.inf
        self.last_step = self.low_step = self.high_step = -1

    def add(self, step: int, value: float) -> bool:
        """False if this replaces the lowest or highest point, and the next best is not known."""
        if step == self.low_step or step == self.high_step:  # noqa: SIM109, RUF100
            return False
        if step < self.last_step:
            self.consider(step, value)
            return True
        if step > self.last_step:
            self.consider(self.last_step, self.last)
        self.last_step, self.last = step, value
        return True

    def consider(self, step: int, value: float) -> None:
        if self.low < value < self.high or not is_finite(value):
            return
        if value < self.low or (value == self.low and step < self.low_step):
            self.low, self.low_step = value, step
        if value > self.high or (value == self.high and step < self.high_step):
            self.high, self.high_step = value, step

    def summary(self) -> Summary:
        whole = Extremes()
        whole.consider(self.low_step, self.low)
        whole.consider(self.high_step, self.high)
        whole.consider(self.last_step, self.last)
        if whole.low_step < 0:
            return Summary(self.last, self.last_step, None, None, None, None)
        found = whole.low, whole.low_step, whole.high, whole.high_step
        return Summary(self.last, self.last_step, *found)


class Tally:
    def __init__(self, earlier: Mapping[str, Summary]) -> None:
        self.is_exact = True
        self._names: dict[str, Extremes] = {}
        self._columns: list[Column] = []  # of the last row
        self._of_columns: list[Extremes] = []
        for name, summary in earlier.items():
            extremes = self._extremes(name)
            for step, value in summary.points():
                extremes.add(step, value)
            extremes.consider(summary.last_step, summary.last)  # what it once beat is not known

    def add(self, rows: list[StepRow]) -> None:
        for row in rows:
            if row.columns is not self._columns:
                self._columns = row.columns
                self._of_columns = [self._extremes(column.series.name) for column in row.columns]
            for place in range(row.size):
                if not self._of_columns[place].add(row.step, row.block.values[row.start + place]):
                    self.is_exact = False

    def summaries(self) -> dict[str, Summary]:
        return {name: extremes.summary() for name, extremes in self._names.items()}

    def _extremes(self, name: str) -> Extremes:
        extremes = self._names.get(name)
        if extremes is None:
            extremes = self._names[name] = Extremes()
        return extremes
