"""Reading a file of JSON lines that may be torn, re-saved, or still being written."""

from __future__ import annotations

import codecs
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

from evbus._core import text
from evbus._core.warn import warn

_STRETCH_BYTES = 1 << 19

Progress = Callable[[int, int], None]  # bytes done, and in all


class Scan:
    """Each pass goes on where the last one stopped, and gives one warning for all it skipped."""

    def __init__(self, path: Path, offset: int = 0, *, warns: bool = True) -> None:
        self._path, self._warns = path, warns
        self._offset = offset
        self._inode = 0
        utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._tail = ""  # a last line that may be half written
        self._number = 1
        self._skipped = 0
        self._first_skipped = 0

    def was_replaced(self) -> bool:
        """Whether what has been read is no longer the start of the file."""
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return self._offset > 0
        return self._offset > 0 and (found.st_ino != self._inode or found.st_size < self._offset)

    def entries(
        self, *, live: bool, progress: Progress | None = None
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each new line's number and object."""
        for stretch in self._stretches(live, progress):
            for number, line in enumerate(stretch, self._number):
                if type(entry := parse(line)) is dict:
                    yield number, entry
                elif line.strip():
                    self.skip(number)
            self._number += len(stretch)
        self._report()

    def _stretches(self, live: bool, progress: Progress | None) -> Iterator[list[str]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            found = os.fstat(file.fileno())
            self._inode, start = found.st_ino, file.seek(self._offset)
            # Only up to the size that it has now, so that a live writer cannot keep the pass going.
            while self._offset < found.st_size and (data := file.read(_STRETCH_BYTES)):
                if not self._offset and is_utf16(data):
                    data = from_utf16(data + file.read())
                self._offset = file.tell()
                *whole, self._tail = (self._tail + self._decoder.decode(data)).split("\n")
                yield whole
                if progress:
                    progress(self._offset - start, found.st_size - start)
        if self._tail and (not live or type(parse(self._tail)) is dict):
            last, self._tail = self._tail, ""
            yield [last]
            self._number -= 1  # its newline may yet come

    def skip(self, number: int) -> None:
        self._first_skipped = min(self._first_skipped, number) if self._skipped else number
        self._skipped += 1

    def _report(self) -> None:
        skipped, self._skipped = self._skipped, 0
        if skipped and self._warns:
            warn(
                f"skipped {text.counted(skipped, 'torn or damaged line')} of {self._path}, "
                f"starting with line {self._first_skipped}; all other lines were read"
            )


def parse(line: str) -> Any:
    """None for a line that is no JSON."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    try:  # a line that Python's `json` rewrote, with bare NaN, or one that starts a joined file
        return json.loads(line.lstrip("\ufeff\0").encode())
    except (ValueError, RecursionError):
        return None


def is_utf16(start: bytes) -> bool:
    """As PowerShell saves files."""
    return start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def from_utf16(content: bytes) -> bytes:
    """A whole file in UTF-8. Any lines that were appended in UTF-8 follow its last zero byte."""
    end = max(content.rfind(b"\0") // 2 * 2 + 2, 2)
    return content[:end].decode("utf-16", "replace").encode() + content[end:]
