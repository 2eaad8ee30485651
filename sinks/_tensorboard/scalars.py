"""Scalars as the records of an event file, a row to an event.

A record is put together from bytes that are made once for each tag, with a blank where the number
goes. Protobuf lets a varint be padded, and every part is padded to a multiple of four bytes. So
the whole buffer can be seen as an array of float32, and a number goes in with one store.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Final

from google_crc32c import value as crc32c
from tensorboard.compat.proto.summary_pb2 import Summary

from evbus._values.points import Point, StepRow
from evbus.sinks._tensorboard.tfevents import length_crc

# All of a record before its values: the length and its checksum, then the step, the time and the
# summary's length, each after its key. An empty summary, to which the real one adds, is the padding.
_pack_head: Final = struct.Struct("<QI" "BQH" "Bd" "II").pack  # fmt: skip
_STEP_KEY, _TIME_KEY, _EMPTY_SUMMARY_AND_KEY = 0x10, 0x09, 0x2A00802A
_FRAME_BYTES: Final = 12
_HEAD_BYTES: Final = 40
_NO_CRC: Final = bytes(4)
_CRC_MASK: Final = 0xA282EAD8
_WORD: Final = 0xFFFFFFFF


class Tag:
    """One scalar's blank, and the first and last steps at which it was written in order."""

    def __init__(self, name: str, last: int = -1) -> None:
        value: bytes = Summary.Value(tag=name, simple_value=0.0).SerializeToString()
        width = 2 + (-len(value) - 3) % 4
        length = _padded(len(value), width).to_bytes(width, "little")
        self.name = name
        self.blank = b"\x0a" + length + value
        self.first = 2**63 - 1
        self.last = self.kept = last


def _padded(number: int, width: int) -> int:
    """A varint of `width` bytes, as a little-endian integer: seven bits in each, and "more"."""
    varint = 0
    for index in range(width):
        byte = (number >> 7 * index) & 0x7F | (0x80 if index < width - 1 else 0)
        varint |= byte << 8 * index
    return varint


class ScalarEncoder:
    def __init__(self, new_tag: Callable[[str], Tag] = Tag) -> None:
        self.tags: dict[str, Tag] = {}
        self.highest_step = -1  # in the latest `encode`
        self._new_tag = new_tag

    def tag(self, name: str) -> Tag:
        tag = self.tags.get(name)
        if tag is None:
            tag = self.tags[name] = self._new_tag(name)
        return tag

    def encode(self, rows: list[StepRow], late: list[StepRow] | None) -> bytearray:
        """Given a list as `late`, the points that are not ahead of their tag's last go there."""
        pieces: list[bytes] = []
        points: list[Point | None] = []  # by piece
        self.highest_step = -1
        for row in rows:
            self._lay_out(row, pieces, points, late)
        buffer = bytearray().join(pieces)
        if buffer:
            _fill(buffer, pieces, points)
        return buffer

    def keep_last(self) -> None:
        """The latest records were written."""
        for tag in self.tags.values():
            tag.kept = tag.last

    def forget_last(self) -> None:
        """They were not, so their points are not late when they come again."""
        for tag in self.tags.values():
            tag.last = tag.kept

    def _lay_out(
        self,
        row: StepRow,
        pieces: list[bytes],
        points: list[Point | None],
        late: list[StepRow] | None,
    ) -> None:
        head, size, behind = len(pieces), 0, None
        pieces.append(b"")
        points.append(None)
        for point in row.points:
            tag = self.tag(point.series.name)
            if late is not None and row.step <= tag.last:
                if behind is None:
                    behind = row.with_points([])
                    late.append(behind)
                behind.points.append(point)
                continue
            if late is not None:
                tag.first = min(tag.first, row.step)
                tag.last = row.step
            pieces.append(tag.blank)
            points.append(point)
            size += len(tag.blank)
        if size:
            pieces[head] = _head(row.step, row.time, size)
            pieces.append(_NO_CRC)
            points.append(None)
            self.highest_step = max(self.highest_step, row.step)


def _head(step: int, time: float, summary_bytes: int) -> bytes:
    length = _HEAD_BYTES - _FRAME_BYTES + summary_bytes
    low = _padded(step, 8)
    more = 0x80
    low |= more << 56
    high = (step >> 56) & 0x7F | 0x80 | ((step >> 63) & 1) << 8
    summary = _padded(summary_bytes, 4)
    return _pack_head(
        length, length_crc(length), _STEP_KEY, low, high, _TIME_KEY, time, _EMPTY_SUMMARY_AND_KEY, summary
    )  # fmt: skip


def _fill(buffer: bytearray, pieces: list[bytes], points: list[Point | None]) -> None:
    """Each value is the last word of its piece, and each record ends with its checksum."""
    floats, words = memoryview(buffer).cast("f"), memoryview(buffer).cast("I")
    start = end = 0
    for index, piece in enumerate(pieces):
        end += len(piece)
        point = points[index]
        if point is not None:
            floats[end // 4 - 1] = point.value
        elif piece is _NO_CRC:
            crc = crc32c(buffer[start + _FRAME_BYTES : end - 4])
            words[end // 4 - 1] = ((crc >> 15 | crc << 17) + _CRC_MASK) & _WORD
            start = end
