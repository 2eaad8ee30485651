# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Rows as the lines of `metrics.jsonl`.

orjson prints the numbers of many rows in one call, and each is then copied behind its key. A dict
for each line would cost nearly twice as much.
"""

from __future__ import annotations

from typing import Final

from numpy import frombuffer
from orjson import OPT_SERIALIZE_NUMPY, dumps

from evbus._core.text import strict
from evbus._values.packed import unpack
from evbus._values.points import is_finite
from evbus._values.rows import StepRow

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets these from the .pxd, with no Python call
    from evbus._values.packed import doubles, room_for

    find = bytes.find

    def put(lines: bytearray, at: int, text: bytes, start: int, end: int) -> int:
        after = at + end - start
        if after > len(lines):  # compiled code would not notice
            raise IndexError("the lines have too little room")
        lines[at:after] = text[start:end]
        return after


_COMMA: Final = ord(",")
_START: Final = b'{"_step":'
_TIME: Final = b',"_time":'
_END: Final = b"}\n"

# An older orjson crashes if two threads give it their first array at once.
dumps(frombuffer(b""), option=OPT_SERIALIZE_NUMPY)


class Blank:
    """A line without its numbers. It has a key for each column, and so for each value."""

    def __init__(self, row: StepRow, after_time: bytes, keys: list[bytes]) -> None:
        self.columns, self.ranks = row.columns, row.ranks
        self.after_time, self.keys = after_time, keys
        self.length = len(_START) + len(_TIME) + len(after_time) + len(_END)
        for key in self.keys:
            self.length += len(key)


class Numbers:
    """A JSON array, in which `start` and `end` move from one number to the next."""

    def __init__(self, array: bytes) -> None:
        self._array = array
        self.text = array  # compiled, a pointer into it
        self.length = len(array)
        self.start = self.end = 0

    def move_on(self) -> None:
        self.start = self.end + 1
        comma = find(self.text, _COMMA, self.start, self.length)
        self.end = self.length - 1 if comma < 0 else comma


class Lines:
    """Text that is written into room of a given size, which must be enough."""

    def __init__(self, room: int) -> None:
        self._buffer = bytearray(room)
        self._text = self._buffer  # compiled, a pointer into it
        self._size = 0

    def add(self, text: bytes) -> None:
        self._size = put(self._text, self._size, text, 0, len(text))

    def add_next(self, key: bytes, numbers: Numbers) -> None:
        """An empty key leaves its number out."""
        numbers.move_on()
        if key:
            at = put(self._text, self._size, key, 0, len(key))
            self._size = put(self._text, at, numbers.text, numbers.start, numbers.end)

    def finish(self) -> bytearray:
        del self._buffer[self._size :]
        return self._buffer


class LineEncoder:
    def __init__(self, attempt: int) -> None:
        self._attempt = b',"_attempt":%d' % attempt
        self._keys: dict[str, bytes] = {}  # by name
        self._blank: Blank | None = None  # of the last row

    def encode(self, rows: list[StepRow]) -> bytearray:
        steps = Numbers(dumps([row.step for row in rows]))
        numbers = Numbers(_times_and_values(rows))
        blanks = [self._blank_for(row) for row in rows]
        room = steps.length + numbers.length
        for blank in blanks:
            room += blank.length
        lines = Lines(room)
        for blank in blanks:
            lines.add_next(_START, steps)
            lines.add_next(_TIME, numbers)
            lines.add(blank.after_time)
            for key in blank.keys:
                lines.add_next(key, numbers)
            lines.add(_END)
        return lines.finish()

    def _blank_for(self, row: StepRow) -> Blank:
        blank = self._blank
        if blank is None or row.columns is not blank.columns or row.ranks != blank.ranks:
            after_time = self._attempt + (b',"_ranks":%d' % row.ranks if row.ranks else b"")
            keys = [self._key(column.series.name) for column in row.columns]
            if len(set(keys)) < len(keys):  # the program has logged a name that evbus measures
                last = {key: place for place, key in enumerate(keys)}
                keys = [key if last[key] == place else b"" for place, key in enumerate(keys)]
            blank = self._blank = Blank(row, after_time, keys)
        return blank

    def _key(self, name: str) -> bytes:
        key = self._keys.get(name)
        if key is None:
            key = self._keys[name] = b",%b:" % dumps(name)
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
