# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Rows as the lines of `metrics.jsonl`."""

from __future__ import annotations

from typing import Any, Final

from orjson import OPT_APPEND_NEWLINE, dumps

from evbus._core.text import strict
from evbus._values.points import Column, is_finite
from evbus._values.rows import StepRow

_OPTION: Final = OPT_APPEND_NEWLINE


class LineEncoder:
    """Rows with the same names take turns in one dict, which is cheaper than a new one for each."""

    def __init__(self, attempt: int) -> None:
        self._attempt = attempt
        self._line: dict[str, Any] = {}
        self._columns: list[Column] = []  # of the last row
        self._names: list[str] = []  # of those
        self._ranks = 0

    def encode(self, rows: list[StepRow]) -> bytearray:
        lines = bytearray()
        for row in rows:
            if row.columns is not self._columns or row.ranks != self._ranks:
                self._columns, self._ranks = row.columns, row.ranks
                self._names = [column.series.name for column in row.columns]
                self._line = {"_step": 0, "_time": 0.0, "_attempt": self._attempt}
                if row.ranks:
                    self._line["_ranks"] = row.ranks
            line = self._line
            line["_step"] = row.step
            line["_time"] = (row.time * 1e6 + 0.5) // 1.0 / 1e6  # to the microsecond
            for place in range(row.size):
                value = row.block.values[row.start + place]
                is_number = row.is_finite or is_finite(value)
                line[self._names[place]] = value if is_number else strict(value)
            lines += dumps(line, None, _OPTION)
        return lines
