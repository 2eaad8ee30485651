# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Rows as the lines of `metrics.jsonl`.

orjson prints the numbers of many rows in one call, and each is then copied behind its key. A dict
for each line would cost about half as much again.
"""

from __future__ import annotations

from typing import Final

from numpy import frombuffer
from orjson import OPT_SERIALIZE_NUMPY, dumps

from evbus._core.text import strict
from evbus._values.packed import unpack
from evbus._values.points import Column, is_finite
from evbus._values.rows import StepRow

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets these from the .pxd, with no Python call
    from evbus._values.packed import doubles, room_for

    def add_pair(lines: bytearray, key: bytes, array: bytes, start: int) -> int:
        """Add the key, and the JSON array's number at `start`. Gives the next one's start."""
        end = array.find(b",", start)  # -1 for the last, which leaves out the bracket
        lines += key + array[start:end]
        return end + 1


# For more, the allocator gives the buffers back to the system, and each batch pays for new pages.
_POINTS_AT_ONCE: Final = 2048

# An older orjson crashes if two threads give it their first array at once.
dumps(frombuffer(b""), option=OPT_SERIALIZE_NUMPY)


class LineEncoder:
    def __init__(self, attempt: int) -> None:
        self._attempt = b',"_attempt":%d' % attempt
        self._key_of: dict[str, bytes] = {}  # by name
        # The last row's columns and ranks, and the text that they give.
        self._columns: list[Column] = []
        self._ranks = 0
        self._keys: list[bytes] = []
        self._after_time = self._attempt

    def encode(self, rows: list[StepRow]) -> bytearray:
        lines, first, points = bytearray(), 0, 0
        for last in range(len(rows)):
            points += rows[last].size
            if points >= _POINTS_AT_ONCE or last + 1 == len(rows):
                self._add(lines, rows[first : last + 1])
                first, points = last + 1, 0
        return lines

    def _add(self, lines: bytearray, rows: list[StepRow]) -> None:
        steps, numbers = dumps([row.step for row in rows]), _times_and_values(rows)
        next_step = next_number = 1
        for row in rows:
            if row.columns is not self._columns or row.ranks != self._ranks:
                self._change_to(row)
            next_step = add_pair(lines, b'{"_step":', steps, next_step)
            next_number = add_pair(lines, b',"_time":', numbers, next_number)
            lines.extend(self._after_time)
            for key in self._keys:
                into = lines if key else bytearray()  # an empty key's number is left out
                next_number = add_pair(into, key, numbers, next_number)
            lines.extend(b"}\n")

    def _change_to(self, row: StepRow) -> None:
        """A name that the program logs and evbus measures is in a row twice. The later counts."""
        keys = [self._key(column.series.name) for column in row.columns]
        if len(set(keys)) < len(keys):
            last = {key: place for place, key in enumerate(keys)}
            keys = [key if last[key] == place else b"" for place, key in enumerate(keys)]
        self._columns, self._ranks, self._keys = row.columns, row.ranks, keys
        self._after_time = self._attempt + (b',"_ranks":%d' % row.ranks if row.ranks else b"")

    def _key(self, name: str) -> bytes:
        key = self._key_of.get(name)
        if key is None:
            key = self._key_of[name] = b",%b:" % dumps(name)
        return key


def _times_and_values(rows: list[StepRow]) -> bytes:
    """As one JSON array."""
    count, are_finite = 0, True
    for row in rows:
        count += 1 + row.size
        are_finite &= row.is_finite
    packed: bytes = room_for(count)
    numbers, at = doubles(packed), 0
    for row in rows:
        numbers[at] = (row.time * 1e6 + 0.5) // 1.0 / 1e6  # to the microsecond
        for place in range(row.size):
            numbers[at + 1 + place] = row.block.values[row.start + place]
        at += 1 + row.size
    if are_finite:
        return dumps(frombuffer(packed), option=OPT_SERIALIZE_NUMPY)
    return dumps([each if is_finite(each) else strict(each) for each in unpack(packed)])
