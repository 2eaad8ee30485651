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
        lines[at : at + end - start] = text[start:end]
        return at + end - start


_COMMA: Final = ord(",")
_START: Final = b'{"_step":'
_TIME: Final = b',"_time":'
_END: Final = b"}\n"

# An older orjson crashes if two threads give it their first array at once.
dumps(frombuffer(b""), option=OPT_SERIALIZE_NUMPY)


class Keys:
    """What stands between the numbers of a line: first after its time, then before each value."""

    def __init__(self, row: StepRow, after_time: bytes, texts: list[bytes]) -> None:
        self.columns, self.ranks = row.columns, row.ranks
        self.after_time, self.texts = after_time, texts
        self.length = len(_START) + len(_TIME) + len(after_time) + len(_END)
        for text in self.texts:
            self.length += len(text)


class Items:
    """A JSON array of numbers, which are taken one after another."""

    def __init__(self, array: bytes) -> None:
        self._array = array
        self.text = array  # compiled, a pointer into it
        self.start, self.end = 1, len(array) - 1  # of those that are left


class Lines:
    """Text that is written into enough room. Compiled, nothing checks that there is."""

    def __init__(self, room: int) -> None:
        self._buffer = bytearray(room)
        self._text = self._buffer  # compiled, a pointer into it
        self._size = 0

    def add(self, text: bytes) -> None:
        self._size = put(self._text, self._size, text, 0, len(text))

    def add_next(self, items: Items) -> None:
        comma = find(items.text, _COMMA, items.start, items.end)
        end = items.end if comma < 0 else comma
        self._size = put(self._text, self._size, items.text, items.start, end)
        items.start = end + 1

    def finish(self) -> bytearray:
        del self._buffer[self._size :]
        return self._buffer


class LineEncoder:
    def __init__(self, attempt: int) -> None:
        self._attempt = b',"_attempt":%d' % attempt
        self._texts: dict[str, bytes] = {}  # by name
        self._keys: Keys | None = None  # of the last row

    def encode(self, rows: list[StepRow]) -> bytearray:
        steps, numbers = Items(dumps([row.step for row in rows])), Items(_times_and_values(rows))
        all_keys = [self._keys_of(row) for row in rows]
        room = steps.end + numbers.end
        for keys in all_keys:
            room += keys.length
        lines = Lines(room)
        for keys in all_keys:
            lines.add(_START)
            lines.add_next(steps)
            lines.add(_TIME)
            lines.add_next(numbers)
            lines.add(keys.after_time)
            for text in keys.texts:
                lines.add(text)
                lines.add_next(numbers)
            lines.add(_END)
        return lines.finish()

    def _keys_of(self, row: StepRow) -> Keys:
        keys = self._keys
        if keys is None or row.columns is not keys.columns or row.ranks != keys.ranks:
            after_time = self._attempt + (b',"_ranks":%d' % row.ranks if row.ranks else b"")
            texts = [self._text_of(column.series.name) for column in row.columns]
            keys = self._keys = Keys(row, after_time, texts)
        return keys

    def _text_of(self, name: str) -> bytes:
        text = self._texts.get(name)
        if text is None:
            text = self._texts[name] = b",%b:" % dumps(name)
        return text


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
