"""The drop-in writer's scalars: an event each, encoded on the bus's thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from evbus._bus.internal import Drained, Handlers
from evbus._values import rules
from evbus._values.points import Column, Series
from evbus._values.rows import RowWriter
from evbus._values.scalars import brief
from evbus.sinks._tensorboard.scalars import ScalarEncoder

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

_RULE: Final = rules.rule("last", "last")
_LOWEST_STEP: Final = -(2**63)
_HIGHEST_STEP: Final = 2**63 - 1


@cython.no_gc
@cython.cclass
class Scalar:
    __slots__ = ("columns", "file", "step", "time", "value")

    file: Any
    columns: list[Column]  # the tag's only column, in the list that a row needs
    value: float
    step: int
    time: float


def new_scalar(file: Any, columns: list[Column], value: float, step: Any, walltime: Any) -> Scalar:
    scalar = Scalar.__new__(Scalar)
    scalar.file = file
    scalar.columns = columns
    scalar.value = value
    scalar.step = checked_step(step)
    scalar.time = checked_time(walltime)
    return scalar


def columns_of(tag: str) -> list[Column]:
    return [Series(tag).column(_RULE)]


def checked_step(step: Any) -> int:
    whole = 0 if step is None else int(step)
    if not _LOWEST_STEP <= whole <= _HIGHEST_STEP:
        raise ValueError(f"global_step={whole} does not fit an event; pass a signed 64-bit number")
    return whole


def checked_time(walltime: Any) -> float:
    if walltime is None:
        return time.time()
    if not hasattr(walltime, "__float__"):
        raise TypeError(f"walltime={brief(walltime)} is no time; pass seconds since 1970")
    return float(walltime)


class Records(NamedTuple):
    """Finished records for one file."""

    file: Any
    data: bytes | bytearray
    events: int


class Scalars:
    """Collects scalars, and encodes them after each stretch of events, or before other records."""

    def __init__(self, write: Callable[[Records], None]) -> None:
        self._write = write
        self._writer = RowWriter()
        self._encoder = ScalarEncoder()
        self._rows: dict[Any, list[Any]] = {}  # by file

    def handlers(self) -> Handlers:
        return {Scalar: self.add, Records: self._pass_on, Drained: self.send}

    def add(self, scalar: Scalar) -> None:
        rows = self._rows.get(scalar.file)
        if rows is None:
            rows = self._rows[scalar.file] = []
        self._writer.begin(1)
        self._writer.expect(scalar.columns)
        self._writer.add(scalar.columns[0], scalar.value, 1.0)
        rows.append(self._writer.end(scalar.step, scalar.time, "current"))

    def send(self, _: object) -> None:
        by_file, self._rows = self._rows, {}
        for file, rows in by_file.items():
            self._write(Records(file, self._encoder.encode(rows, None), len(rows)))

    def _pass_on(self, records: Records) -> None:
        self.send(records)
        self._write(records)
