"""Names, points, and the one reduction that every average in evbus goes through."""

from __future__ import annotations

from typing import Final

from evbus._values.rules import ACROSS, Rule

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

EVALUATION_PREFIXES: Final = ("val/", "test/", "eval/")
RESERVED_KEYS: Final = frozenset({"_step", "_time", "_attempt", "_ranks"})  # by metrics.jsonl

_MEAN: Final = ACROSS.index("mean")
_SUM: Final = ACROSS.index("sum")
_MIN: Final = ACROSS.index("min")
_MAX: Final = ACROSS.index("max")
_FIRST: Final = ACROSS.index("first")


class Series:
    """One full name. A run numbers its series, so a subscriber can keep their state in a list."""

    def __init__(self, name: str, index: int = -1) -> None:
        self.name = name
        self.index = index
        self.is_evaluation = name.startswith(EVALUATION_PREFIXES)
        self._columns: list[Column] = []

    def column(self, rule: Rule) -> Column:
        for column in self._columns:
            if column.rule is rule:
                return column
        column = Column(self, rule)
        self._columns.append(column)
        return column


class Column:
    """A series under one rule: what a number in an event or a row stands for."""

    def __init__(self, series: Series, rule: Rule) -> None:
        self.series = series
        self.rule = rule
        self.index = series.index
        self.is_evaluation = rule.is_evaluation or series.is_evaluation


@cython.no_gc
@cython.freelist(256)
@cython.cclass
class Point:
    """One value of a row as an object, for code that does not run at every step."""

    __slots__ = ("rule", "series", "step", "value", "weight")

    series: Series
    rule: Rule
    value: float
    weight: float
    step: int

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


def is_finite(value: float) -> bool:
    return value - value == 0.0


def combined(how: int, a: float, a_weight: float, b: float, b_weight: float) -> float:
    """Two values as one, by a rule's reducer. `b` is the later, and NaN wins a min or a max."""
    if how == _MEAN:
        if a_weight == 0.0 or b_weight == 0.0:  # the NaN mean of an empty batch changes nothing
            return a if a_weight else b
        weight = a_weight + b_weight
        mean = a + (b - a) * b_weight / weight  # which keeps a constant value exact
        return mean if is_finite(mean) else a * (a_weight / weight) + b * (b_weight / weight)
    if how == _SUM:
        return a + b
    if how == _MIN:
        return a if a < b or a != a else b
    if how == _MAX:
        return a if a > b or a != a else b
    return a if how == _FIRST else b


def merge_into(point: Point, later: Point) -> None:
    """Make one of two points of a name. Weights add up, so the result can be merged again."""
    point.value = combined(later.rule.reducer, point.value, point.weight, later.value, later.weight)
    point.weight += later.weight
    point.rule = later.rule
    point.step = later.step


def merged(earlier: Point, later: Point) -> Point:
    point = new_point(later.series, earlier.rule, earlier.value, earlier.weight)
    merge_into(point, later)
    return point


def reduced(points: list[Point]) -> Point:
    if len(points) == 1:
        return points[0]
    total = merged(points[0], points[1])
    for index in range(2, len(points)):
        merge_into(total, points[index])
    if len(points) > 2 and total.rule.is_mean and total.weight:
        # With one division, not one for each point, round numbers have a round mean.
        base, excess = 0.0, 0.0
        for point in points:
            if point.weight:  # one that does not count may be far off
                base = point.value
                break
        for point in points:
            excess += (point.value - base) * point.weight
        if is_finite(excess):
            total.value = base + excess / total.weight
    return total
