"""Points, rows of points, and the one reduction that every average in evbus goes through."""

from __future__ import annotations

from typing import Final

from evbus._values.rules import Rule

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython  # type: ignore[no-redef]

EVALUATION_PREFIXES: Final = ("val/", "test/", "eval/")
RESERVED_KEYS: Final = frozenset({"_step", "_time", "_attempt", "_ranks"})  # by metrics.jsonl

# Why a row is at its step: it was the current one, the program named another, or a pass began there.
KINDS: Final = ("current", "late", "pass")

_MAX_UNWEIGHED: Final = 100_000


@cython.no_gc
@cython.cclass
class Series:
    """One full name. A run numbers its series, so a subscriber can keep their state in a list."""

    __slots__ = ("index", "is_evaluation", "name")

    def __init__(self, name: str, index: int = -1) -> None:
        self.name = name
        self.index = index
        self.is_evaluation = name.startswith(EVALUATION_PREFIXES)


@cython.no_gc
@cython.freelist(256)
@cython.cclass
class Point:
    """One value. It never changes once it is in a row, as several threads then read it."""

    __slots__ = ("rule", "series", "step", "value", "weight")

    series: Series
    rule: Rule
    value: float
    weight: float
    step: int  # set when it goes into a row

    def is_evaluation(self) -> bool:
        return self.rule.is_evaluation or self.series.is_evaluation


def new_point(series: Series, rule: Rule, value: float, weight: float, step: int = 0) -> Point:
    """A function, because compiled code calls one far more cheaply than a constructor."""
    point = Point.__new__(Point)
    point.series = series
    point.rule = rule
    point.value = value
    point.weight = weight
    point.step = step
    return point


@cython.no_gc
@cython.cclass
class StepRow:
    """One step's finished points, as they travel on the bus. A sink sees it as a `Row`."""

    __slots__ = ("is_partial", "is_provisional", "kind", "points", "ranks", "step", "time")

    def __init__(self, step: int, time: float, points: list[Point], kind: str = "current") -> None:
        self.step = step
        self.time = time  # of its last value, in Unix seconds
        self.points = points
        self.kind = kind  # one of KINDS
        self.ranks = 0  # how many ranks are in it, if some are lacking
        self.is_partial = False  # `flush` sent it in the middle of its step
        self.is_provisional = False  # `flush` sent it while it was waiting for other ranks

    def with_points(self, points: list[Point]) -> StepRow:
        row = StepRow(self.step, self.time, points, self.kind)
        row.ranks = self.ranks
        row.is_partial = self.is_partial
        row.is_provisional = self.is_provisional
        return row


def count_points(rows: list[StepRow]) -> int:
    count = 0
    for row in rows:
        count += len(row.points)
    return count


def is_finite(value: float) -> bool:
    return value - value == 0.0


def combined(how: str, a: float, a_weight: float, b: float, b_weight: float) -> float:
    """Two values as one, where `b` is the later. NaN wins a minimum and a maximum."""
    if how == "mean":
        if a_weight == 0.0 or b_weight == 0.0:  # the NaN mean of an empty batch changes nothing
            return a if a_weight else b
        weight = a_weight + b_weight
        mean = a + (b - a) * b_weight / weight  # which keeps a constant value exact
        return mean if is_finite(mean) else a * (a_weight / weight) + b * (b_weight / weight)
    if how == "sum":
        return a + b
    if how == "min":
        return a if a < b or a != a else b
    if how == "max":
        return a if a > b or a != a else b
    return a if how == "first" else b


def merged(earlier: Point, later: Point) -> Point:
    """Two points of a name as one. Weights add up, so the result can be merged again."""
    value = combined(later.rule.reduce, earlier.value, earlier.weight, later.value, later.weight)
    return new_point(later.series, later.rule, value, earlier.weight + later.weight, later.step)


def reduced(points: list[Point]) -> Point:
    total = points[0]
    for index in range(1, len(points)):
        total = merged(total, points[index])
    return total


class Totals:
    """One point for each name, into which further values of that name are merged."""

    def __init__(self) -> None:
        self._by_series: list[Point] = []  # None for a series that has no point here
        self._order: list[Series] = []
        self._unweighed: list[Point] = []

    def add(self, point: Point) -> None:
        index = point.series.index
        while index >= len(self._by_series):
            self._by_series.append(None)  # type: ignore[arg-type]
        earlier = self._by_series[index]
        if earlier is None:
            self._order.append(point.series)
            self._by_series[index] = point
        else:
            self._by_series[index] = merged(earlier, point)

    def add_unweighed(self, point: Point) -> None:
        """A published `BatchEnd` tells its size after the values that it is the weight of."""
        self._unweighed.append(point)
        if len(self._unweighed) > _MAX_UNWEIGHED:
            self.weigh(1.0)

    def weigh(self, weight: float) -> bool:
        """Add the points that were waiting for this weight, and say whether there were any."""
        if not self._unweighed:
            return False
        for point in self._unweighed:
            point.weight = weight
            self.add(point)
        self._unweighed = []
        return True

    def points(self) -> list[Point]:
        """As they stand, in the order the names came. What awaits its weight counts as 1."""
        if self._unweighed:
            return self._with_unweighed()
        return [self._by_series[series.index] for series in self._order]

    def clear(self) -> None:
        for series in self._order:
            self._by_series[series.index] = None  # type: ignore[call-overload]
        self._order = []
        if self._unweighed:
            self._unweighed = []

    def _with_unweighed(self) -> list[Point]:
        copy = Totals()
        for series in self._order:
            copy.add(self._by_series[series.index])
        for point in self._unweighed:
            copy.add(new_point(point.series, point.rule, point.value, 1.0))
        return copy.points()
