"""Rows as the lines of `metrics.jsonl`."""

from __future__ import annotations

from typing import Any, Final

import orjson

from evbus._values.points import Column, is_finite
from evbus._values.rows import StepRow

_LINE_START: Final = b'}\n{"_step":'


class LineEncoder:
    """orjson prints the numbers of many rows in one call, and another puts in the keys."""

    def __init__(self, attempt: int) -> None:
        self._attempt = attempt
        self._by_name: dict[str, bytes] = {}
        # What comes before each number of the last row.
        self._keys: list[bytes] = []
        self._columns: list[Column] = []
        self._ranks = 0

    def encode(self, rows: list[StepRow]) -> bytes:
        numbers: list[Any] = []
        keys: list[bytes] = []
        for row in rows:
            if row.columns is not self._columns or row.ranks != self._ranks:
                self._find_keys(row)
            keys += self._keys
            numbers.append(row.step)
            numbers.append((row.time * 1e6 + 0.5) // 1.0 / 1e6)  # to the microsecond
            for place in range(row.size):
                value = row.value(place)
                numbers.append(value if row.is_finite or is_finite(value) else _word(value))
        if not keys:
            return b""
        keys[0] = _LINE_START[2:]
        template = b"%b" + orjson.dumps(numbers)[1:-1].replace(b",", b"%b") + b"}\n"
        return template % tuple(keys)

    def _find_keys(self, row: StepRow) -> None:
        keys = [_LINE_START, b',"_time":']
        for column in row.columns:
            name = column.series.name
            key = self._by_name.get(name)
            if key is None:
                key = self._by_name[name] = b",%b:" % orjson.dumps(name)
            keys.append(key)
        ranks = b',"_ranks":%d' % row.ranks if row.ranks else b""
        keys[2] = b',"_attempt":%d%b%b' % (self._attempt, ranks, keys[2])
        self._keys, self._columns, self._ranks = keys, row.columns, row.ranks


def _word(value: float) -> str:
    """Strict JSON has no number for these."""
    return "Infinity" if value > 0 else "-Infinity" if value < 0 else "NaN"
