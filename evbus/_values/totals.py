# cython: boundscheck=False, wraparound=False
"""Running totals, one for each name: of a step, or of a whole pass."""

from __future__ import annotations

import math
from typing import Final

from evbus._values.points import Column, Point, combined, new_point

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets this from the .pxd
    from evbus._values.packed import doubles

_MAX_UNWEIGHED: Final = 10_000  # calls
_MAX_RATES: Final = 64  # each has a point at every step, which a counter per file or shard must not


class Total:
    def __init__(self, column: Column) -> None:
        self.column = column
        self.value = self.weight = 0.0
        self.is_used = False
        self.is_sent = False  # the sinks have it as it is now


class Totals:
    """`clear` keeps the `Total`s for the next step, so that adding a value allocates nothing."""

    def __init__(self) -> None:
        self.order: list[Total] = []  # a place for each; the first `size` are in use, as they came
        self.size = 0
        self.rates: list[Total] = []  # of the counters that have been here
        self._by_series: list[Total] = []  # None for a series that has never been here
        self._unweighed: list[tuple[list[Column], bytes]] = []

    def add(self, column: Column, value: float, weight: float) -> None:
        """A logged value is reduced by its rule. Times and amounts are summed."""
        total = self._known(column)
        if total is None:
            total = self._new_total(column)
        if total.column is not column:
            total.column = column
        if not total.is_used:
            if self.order[self.size] is not total:
                self.order[self.size] = total
            self.size += 1
            total.is_used = True
            total.value = value
            total.weight = weight
        elif column.rule.is_logged:
            total.value = combined(column.rule.reducer, total.value, total.weight, value, weight)
            total.weight += weight
        else:
            total.value += value
        total.is_sent = False

    def add_all(self, columns: list[Column], packed: bytes, weight: float) -> None:
        values = doubles(packed)
        for place in range(min(len(columns), len(packed) // 8)):
            self.add(columns[place], values[place], weight)

    def add_unweighed(self, columns: list[Column], packed: bytes) -> None:
        """A published `BatchEnd` tells its size after the values that it is the weight of."""
        self._unweighed.append((columns, packed))
        if len(self._unweighed) > _MAX_UNWEIGHED:
            self.weigh(1.0)

    def weigh(self, weight: float) -> bool:
        """Add the values that were waiting for this weight, and say whether there were any."""
        if not self._unweighed:
            return False
        for columns, packed in self._unweighed:
            self.add_all(columns, packed, weight)
        del self._unweighed[:]
        return True

    def weighed(self) -> Totals:
        """These totals as they stand, with a weight of 1 for the values that still await theirs."""
        if not self._unweighed:
            return self
        copy = Totals()
        for index in range(self.size):
            total = self.order[index]
            copy.add(total.column, total.value, total.weight)
            copy.order[index].is_sent = total.is_sent
        copy._unweighed = self._unweighed[:]
        copy.weigh(1.0)
        return copy

    def points(self) -> list[Point]:
        totals = self.weighed()
        return [
            new_point(total.column.series, total.column.rule, total.value, total.weight)
            for total in totals.order[: totals.size]
        ]

    def overlaps(self, other: Totals) -> bool:
        names = {point.series for point in self.points()}
        return not names.isdisjoint([point.series for point in other.points()])

    def has_any(self, columns: list[Column]) -> bool:
        for column in columns:
            total = self._known(column)
            if total is not None and total.is_used:
                return True
        return False

    def are_finite(self) -> bool:
        return all(math.isfinite(point.value) for point in self.points())

    def mark_sent(self) -> None:
        for index in range(self.size):
            self.order[index].is_sent = True

    def clear(self) -> None:
        for index in range(self.size):
            self.order[index].is_used = False
        self.size = 0
        if self._unweighed:
            self._unweighed = []

    def _known(self, column: Column) -> Total | None:
        if 0 <= column.index < len(self._by_series):
            return self._by_series[column.index]
        return None

    def _new_total(self, column: Column) -> Total:
        if column.index < 0:
            raise ValueError(f"{column.series.name!r} is no series of a run")
        while column.index >= len(self._by_series):
            self._by_series.append(None)  # type: ignore[arg-type]
        total = self._by_series[column.index] = Total(column)
        self.order.append(total)
        if column.rule.is_rate and len(self.rates) < _MAX_RATES:
            self.rates.append(total)
        return total
