# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Finished rows, as they travel on the bus. A sink sees each as a `Row`.

A row keeps its numbers in an array that it shares with its neighbours, and its list of columns with
the row before it, if they are the same. An object for each value would cost several times as much.
"""

from __future__ import annotations

from array import array
from typing import Any, Final

from evbus._core.checks import MAX_STEP
from evbus._values.points import Column, Point

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

# Why a row is at its step: it was current, the program named that step, or a pass began there.
KINDS: Final = ("current", "late", "pass")

_STEP_BITS: Final = MAX_STEP  # while ranks merge, a row's step has the rollbacks in its higher bits
_BLOCK_POINTS: Final = 1024
_ZERO: Final = array("d", [0.0])


class Block:
    """The values and weights of several rows, one row after another."""

    def __init__(self, points: int) -> None:
        self.values = _ZERO * points
        self.weights = _ZERO * points
        self.capacity = points
        self.used = 0


@cython.no_gc
@cython.cclass
class StepRow:
    """One step's points. They never change, as several threads read them."""

    __slots__ = (
        *("block", "columns", "is_finite", "is_partial", "is_pass", "is_provisional"),
        *("kind", "ranks", "size", "start", "step", "time"),
    )

    step: int
    time: float  # of its step's end, or else of its last value, in Unix seconds
    kind: str  # one of KINDS
    is_pass: bool
    columns: list[Column]
    size: int
    block: Block
    start: int  # of its points, in the block
    is_finite: bool  # all its values are
    ranks: int  # how many ranks are in it if some are lacking, else 0
    is_partial: bool  # `flush` sent it in the middle of its step
    is_provisional: bool  # `flush` sent it while it was waiting for other ranks

    def value(self, place: int) -> float:
        return self.block.values[self.start + place]

    def weight(self, place: int) -> float:
        return self.block.weights[self.start + place]

    def point(self, place: int) -> Point:
        point = Point.__new__(Point)
        self.read(place, point)
        return point

    def read(self, place: int, into: Point) -> None:
        column = self.columns[place]
        into.series = column.series
        into.rule = column.rule
        into.value = self.value(place)
        into.weight = self.weight(place)
        into.step = self.step & _STEP_BITS

    @property
    def points(self) -> list[Point]:
        return [self.point(place) for place in range(self.size)]

    def with_points(self, points: list[Point]) -> StepRow:
        row = row_of(self.step, self.time, points, self.kind)
        row.ranks = self.ranks
        row.is_partial = self.is_partial
        row.is_provisional = self.is_provisional
        return row


class RowWriter:
    """Makes one row after another: `begin`, an `add` for each point, and `end`."""

    def __init__(self, block_points: int = _BLOCK_POINTS) -> None:
        self._block_points = block_points
        self._block: Any = None
        self._columns: list[Column] = []  # the last row's, until this one differs
        self._are_columns_new = False
        self._size = 0
        self._is_finite = True

    def begin(self, most: int) -> None:
        if self._block is None or self._block.used + most > self._block.capacity:
            self._block = Block(max(most, self._block_points))
        self._size = 0
        self._is_finite = True

    def expect(self, columns: list[Column]) -> None:
        """After `begin`: the row shares this list if it turns out to have these columns."""
        self._columns = columns

    def add(self, column: Column, value: float, weight: float) -> None:
        at = self._block.used + self._size
        if at >= self._block.capacity:
            raise IndexError("a row has more points than were announced")
        if self._size == len(self._columns) or self._columns[self._size] is not column:
            self._add_column(column)
        self._block.values[at] = value
        self._block.weights[at] = weight
        self._size += 1
        if value - value != 0.0:
            self._is_finite = False

    def add_pairs(self, columns: list[Column | None], numbers: Any, start: int) -> None:
        """A value and a weight for each column. None, or a negative weight, leaves a pair out."""
        for place in range(len(columns)):
            column, weight = columns[place], numbers[start + 2 * place + 1]
            if column is not None and weight >= 0:
                self.add(column, numbers[start + 2 * place], weight)

    def end(self, step: int, time: float, kind: str) -> StepRow | None:
        """None for a row with no points."""
        return self._end(step, time, kind) if self._size else None

    def _add_column(self, column: Column) -> None:
        if not self._are_columns_new:
            self._columns = self._columns[: self._size]
            self._are_columns_new = True
        self._columns.append(column)

    def _end(self, step: int, time: float, kind: str) -> StepRow:
        if self._size < len(self._columns):
            self._columns = self._columns[: self._size]
        self._are_columns_new = False
        row = StepRow.__new__(StepRow)
        row.step = step
        row.time = time
        row.kind = kind
        row.is_pass = kind == "pass"
        row.columns = self._columns
        row.size = self._size
        row.block = self._block
        row.start = self._block.used
        row.is_finite = self._is_finite
        row.ranks = 0
        row.is_partial = row.is_provisional = False
        self._block.used += self._size
        return row


def row_of(step: int, time: float, points: list[Point], kind: str = "current") -> StepRow:
    writer = RowWriter(1)
    writer.begin(len(points))
    for point in points:
        writer.add(point.series.column(point.rule), point.value, point.weight)
    return writer._end(step, time, kind)


def count_points(rows: list[StepRow]) -> int:
    count = 0
    for row in rows:
        count += row.size
    return count


def last_step(rows: list[StepRow]) -> int:
    last = -1
    for row in rows:
        last = max(last, row.step)
    return last


class ByRank:
    """The ranks' rows of one step. For a thousand ranks, a dict costs much more."""

    def __init__(self) -> None:
        self._rows: list[StepRow] = []  # None for a rank that has none
        self.count = self.points = 0

    def get(self, rank: int) -> StepRow | None:
        return self._rows[rank] if rank < len(self._rows) else None

    def put(self, rank: int, row: StepRow) -> None:
        while rank >= len(self._rows):
            self._rows.append(None)  # type: ignore[arg-type]
        earlier = self._rows[rank]
        self._rows[rank] = row
        self.count += earlier is None
        self.points += row.size - (0 if earlier is None else earlier.size)

    def rows(self) -> list[StepRow]:
        """In the order of their ranks."""
        if self.count == len(self._rows):
            return self._rows
        return [row for row in self._rows if row is not None]

    def ranks(self) -> list[int]:
        return [rank for rank in range(len(self._rows)) if self._rows[rank] is not None]

    def has_all(self, ranks: list[int]) -> bool:
        """Of these ranks, which are in order."""
        if self.count < len(ranks):
            return False
        if self.count == len(self._rows):
            return not ranks or ranks[len(ranks) - 1] < self.count
        return None not in [self.get(rank) for rank in ranks]

    def gaps(self) -> int:
        """The lower ranks that have no row. Each takes eight bytes too."""
        return len(self._rows) - self.count
