# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Scalars as the records of an event file, a row to an event.

A record is put together from bytes that are made once for each tag, with a blank where the number
goes. Protobuf lets a varint be padded, and every part is padded to a multiple of four bytes. So
the whole buffer can be seen as an array of float32, and a number goes in with one store.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from typing import Final

from google_crc32c import value as crc32c
from tensorboard.compat.proto.summary_pb2 import Summary

from evbus._values.points import Column, Point
from evbus._values.rows import StepRow
from evbus.sinks._tensorboard.tfevents import length_crc

# Before a record's values come ten words: the length (two) and its checksum, the step between its
# key and the time's (three), the time (two), an empty summary as padding and the real one's key,
# and that one's length.
_HEAD: Final = struct.Struct("<QI20x4sI")
_PADDING_AND_KEY: Final = b"\x2a\x80\x00\x2a"
_FRAME_WORDS: Final = 3
_CRC_MASK: Final = 0xA282EAD8
_WORD: Final = 0xFFFFFFFF
_MORE: Final = 0x80808080  # in each byte of a varint, the bit that says that another follows
_MAX_BLANKS: Final = 1_000_000  # words


class Tag:
    """One scalar's blank, and the last step at which it was written in order."""

    def __init__(self, name: str, last: int = -1) -> None:
        value: bytes = Summary.Value(tag=name, simple_value=0.0).SerializeToString()
        width = 2 + (-len(value) - 3) % 4
        length = _padded(len(value), width).to_bytes(width, "little")
        self.name = name
        self.blank = b"\x0a" + length + value
        self.words = len(self.blank) // 4
        self.last = self.kept = last


def _padded(number: int, width: int) -> int:
    """A varint of two to five bytes, as a little-endian integer: seven bits in each, and "more"."""
    return _spread(number) | _MORE >> 8 * (5 - width)


def _spread(bits: int) -> int:
    """The lowest 28 bits, seven to a byte."""
    return bits & 0x7F | bits << 1 & 0x7F00 | bits << 2 & 0x7F0000 | bits << 3 & 0x7F000000


class Blank:
    """The record for rows with these tags, without its numbers."""

    def __init__(self, columns: list[Column], tags: list[Tag]) -> None:
        summary = b"".join([tag.blank for tag in tags])
        length = _HEAD.size - 4 * _FRAME_WORDS + len(summary)
        head = _HEAD.pack(length, length_crc(length), _PADDING_AND_KEY, _padded(len(summary), 4))
        self.columns = columns
        self.tags = tags
        self.record = head + summary + bytes(4)


class ScalarEncoder:
    def __init__(self, new_tag: Callable[[str], Tag] = Tag) -> None:
        self.tags: dict[str, Tag] = {}
        self.highest_step = -1  # in the latest `encode`
        self.latest_time = 0.0
        self._new_tag = new_tag
        self._blanks: dict[tuple[Column, ...], Blank] = {}
        self._blank_words = 0
        self._blank = Blank([], [])  # the last that was used

    def tag(self, name: str) -> Tag:
        tag = self.tags.get(name)
        if tag is None:
            tag = self.tags[name] = self._new_tag(name)
        return tag

    def encode(self, rows: list[StepRow], late: list[StepRow] | None) -> bytearray:
        """Given a list as `late`, the points that are not ahead of their tag's last go there."""
        kept: list[StepRow] = []
        blanks: list[Blank] = []
        self.highest_step = -1
        for row in rows:
            self.latest_time = max(self.latest_time, row.time)
            if late is not None and not self._move_on(row):
                row = self._without_late(row, late)
            if row.size:
                kept.append(row)
                blanks.append(self._blank_for(row))
                self.highest_step = max(self.highest_step, row.step)
        buffer = bytearray().join([blank.record for blank in blanks])
        if buffer:
            _fill(buffer, kept, blanks)
        return buffer

    def keep_last(self) -> None:
        """The latest records were written."""
        for tag in self.tags.values():
            tag.kept = tag.last

    def forget_last(self) -> None:
        """They were not, so their points are not late when they come again."""
        for tag in self.tags.values():
            tag.last = tag.kept

    def _blank_for(self, row: StepRow) -> Blank:
        if row.columns is self._blank.columns:
            return self._blank
        blank = self._blanks.get(key := tuple(row.columns))
        if blank is None:
            if self._blank_words > _MAX_BLANKS:
                self._blanks, self._blank_words = {}, 0
            tags = [self.tag(column.series.name) for column in row.columns]
            blank = self._blanks[key] = Blank(row.columns, tags)
            self._blank_words += len(blank.record) // 4 + 4 * len(tags) + 64
        blank.columns = row.columns
        self._blank = blank
        return blank

    def _move_on(self, row: StepRow) -> bool:
        """Make the row's step the last of its tags, unless it is late for one of them."""
        tags = self._blank_for(row).tags
        for place in range(row.size):
            if row.step <= tags[place].last:
                return False
        for place in range(row.size):
            tags[place].last = row.step
        return True

    def _without_late(self, row: StepRow, late: list[StepRow]) -> StepRow:
        ahead: list[Point] = []
        behind: list[Point] = []
        for point in row.points:
            (ahead if row.step > self.tag(point.series.name).last else behind).append(point)
        late.append(row.with_points(behind))
        row = row.with_points(ahead)
        self._move_on(row)
        return row


def _fill(buffer: bytearray, rows: list[StepRow], blanks: list[Blank]) -> None:
    """Each value is the last word of its tag's blank, and each record ends with its checksum."""
    floats = memoryview(buffer).cast("f")
    words = memoryview(buffer).cast("I")
    time = array("d", [0.0])
    time_words = memoryview(time).cast("B").cast("I")
    at = 0
    for index in range(len(rows)):
        row, blank = rows[index], blanks[index]
        step = row.step  # as a varint of ten bytes, between its key and the time's
        words[at + 3] = (_spread(step & 0x1FFFFF) | _MORE) << 8 & _WORD | 0x10
        words[at + 4] = _spread(step >> 21) | _MORE
        words[at + 5] = _spread(step >> 49 & 0x7FFF) | 0x09008080
        time[0] = row.time
        words[at + 6] = time_words[0]
        words[at + 7] = time_words[1]
        at += 10
        for place in range(row.size):
            at += blank.tags[place].words
            floats[at - 1] = row.block.values[row.start + place]
        at += 1
    content = bytes(buffer)  # crc32c takes nothing else in its older versions
    filled, at = content, 0  # compiled, a pointer, which is sliced with no Python call
    for blank in blanks:
        start, at = at + _FRAME_WORDS, at + len(blank.record) // 4
        crc = crc32c(filled[4 * start : 4 * (at - 1)])
        words[at - 1] = ((crc >> 15 | crc << 17) + _CRC_MASK) & _WORD
