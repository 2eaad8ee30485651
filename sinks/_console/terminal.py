"""The bottom lines of a terminal, kept for the live display.

They lie outside the terminal's scroll region, so `print`, logging, tqdm and child processes carry
on above them without knowing. Where those have left the cursor is unknown, so each sequence here
goes out in one write, and puts the cursor back in its line and column.
"""

from __future__ import annotations

import errno
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rich.cells import cell_len, chop_cells

from evbus._core.streams import raw_file, write_all
from evbus.sinks._console.frame import Painter, Status
from evbus.sinks._console.guardian import Guardian

if sys.platform != "win32":
    import fcntl

_MIN_COLUMNS = 30
_MIN_LINES = 10

_SAVE, _RESTORE = "\x1b7", "\x1b8"  # the cursor, and the colours in use
_DOWN = "\x1bD"  # scrolls at the bottom, like a newline, but keeps the column
_PLAIN = "\x1b[0m"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_SCROLL_ALL = f"{_SAVE}\x1b[r{_RESTORE}"  # setting a region moves the cursor
_ERASE_BELOW = f"{_SAVE}{_PLAIN}{_DOWN}\r\x1b[J{_RESTORE}"


def _make_room(lines: int) -> str:
    """Scroll just enough to have that many lines under the cursor."""
    return f"{_DOWN * lines}\x1b[{lines}A"


_REMOVE = _SCROLL_ALL + _make_room(1) + _ERASE_BELOW

# Held by the one run that draws. A forked child finds it held, and leaves the display alone.
_drawing = threading.Lock()


class Terminal:
    """One run's use of the terminal. After the constructor, it belongs to a single thread."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._painter = Painter(encoding, color=not os.environ.get("NO_COLOR"))
        self._claimed = False
        self._guardian: Guardian | None = None
        self._layout: tuple[os.terminal_size, int] | None = None  # with the display's height

    def open(self, fd: int) -> None:
        """Take a descriptor of our own, so that frames never follow a redirection of `fd`."""
        self._file = open(os.dup(fd), "wb", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self.remove()
        with suppress(OSError):
            self._file.close()

    def receives(self, stream: object) -> bool:
        """Whether what is written to `stream` comes straight here."""
        try:
            raw = raw_file(stream)
            return (
                raw is not None
                and raw.isatty()
                and os.path.sameopenfile(raw.fileno(), self._file.fileno())
            )
        except (OSError, ValueError):
            return False

    def claim(self) -> os.terminal_size | None:
        """Take or keep the display, and give the terminal's size, if this run may draw now."""
        if size := self._usable_size():
            self._claimed = self._claimed or _drawing.acquire(blocking=False)
            if self._claimed and self._lock(held=True):
                return size
        self.remove()
        return None

    def draw(self, status: Mapping[str, Any]) -> None:
        """Show the data of a `status` note, if this run may draw now."""
        size = self.claim()
        if size is None:
            return
        lines = self._painter.frame(Status.of(status), size.columns - 1, size.lines // 3)
        if self._guardian is None:
            self._guardian = Guardian(self._file.fileno(), _REMOVE)
        # Every frame reserves its lines anew: a resize, Ctrl-Z or `reset` undoes that unseen.
        parts = [_SCROLL_ALL, _make_room(len(lines))]
        if self._layout != (size, len(lines)):
            self._layout = (size, len(lines))
            parts.append(_ERASE_BELOW)
        last_scrolling = size.lines - len(lines)
        parts += [_SAVE, f"\x1b[1;{last_scrolling}r", _PLAIN, _WRAP_OFF]
        for row, line in enumerate(lines, last_scrolling + 1):
            parts.append(f"\x1b[{row};1H{line}\x1b[K")
        self._write("".join([*parts, _WRAP_ON, _RESTORE]))

    def remove(self) -> None:
        """Erase the display, and leave the terminal to whoever wants it."""
        if self._layout is not None:
            self._layout = None
            self._write(_REMOVE)
        if self._guardian is not None:
            self._guardian.dismiss()
            self._guardian = None
        if self._claimed:
            self._claimed = False
            self._lock(held=False)
            _drawing.release()

    def print(self, kind: str, text: str) -> None:
        """Insert lines above the cursor's own, which may hold a tqdm bar or half a `print`."""
        size = self._usable_size()
        parts = []
        for index, line in enumerate(self._painter.encodable(text).expandtabs().split("\n")):
            styled = line if index else self._painter.heading(kind, line)
            rows = 0 if size is None else _rows(line, size.columns)
            if size is None or rows > size.lines // 2:
                parts.append(f"{styled}\r\n")
            else:
                insert = f"{_SAVE}{_PLAIN}\x1b[{rows}L\r{styled}\r\n{_RESTORE}"
                parts.append(f"{_make_room(rows)}{insert}\x1b[{rows}B")
        self._write("".join(parts))

    def _usable_size(self) -> os.terminal_size | None:
        """The size, unless the terminal is tiny, gone, or in the hands of another job."""
        try:
            size = os.get_terminal_size(self._file.fileno())
        except OSError:
            return None
        if size.columns < _MIN_COLUMNS or size.lines < _MIN_LINES:
            return None
        if sys.platform != "win32":
            # This fails in a session of its own, where torchrun puts its workers. They may draw.
            with suppress(OSError):
                if os.tcgetpgrp(self._file.fileno()) != os.getpgrp():
                    return None
        return size

    def _lock(self, *, held: bool) -> bool:
        """Keep a sweep's processes from drawing over each other. False if another one draws."""
        if sys.platform != "win32":
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)
            except OSError as error:  # not every system can lock a terminal
                return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def _write(self, text: str) -> None:
        with suppress(OSError):  # the terminal hung up
            write_all(self._file, text.encode(self._encoding, "backslashreplace"))


def _rows(line: str, columns: int) -> int:
    """How many rows a line takes once the terminal has wrapped it."""
    return 1 if cell_len(line) <= columns else len(chop_cells(line, columns))
