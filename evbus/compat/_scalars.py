"""The drop-in writer's scalars: an event each, encoded on the bus's thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from evbus._bus.internal import Drained, Handlers
from evbus._values import rules
from evbus._values.points import Series
from evbus._values.rows import RowWriter
from evbus.sinks._tensorboard.scalars import ScalarEncoder

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

_RULE: Final = rules.rule("last", "last")


@cython.no_gc
@cython.cclass
class Scalar:
    __slots__ = ("file", "series", "step", "time", "value")

    def __init__(self, file: Any, series: Series, value: float, step: int, time: float) -> None:
        self.file = file
        self.series = series
        self.value = value
        self.step = step
        self.time = time


class Records(NamedTuple):
    """Finished records for one file."""

    file: Any
    data: bytes | bytearray
    events: int


class Scalars:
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
        self._writer.add(scalar.series.column(_RULE), scalar.value, 1.0)
        rows.append(self._writer.end(scalar.step, scalar.time, "current"))

    def send(self, _: object) -> None:
        by_file, self._rows = self._rows, {}
        for file, rows in by_file.items():
            self._write(Records(file, self._encoder.encode(rows, None), len(rows)))

    def _pass_on(self, records: Records) -> None:
        self.send(records)
        self._write(records)
