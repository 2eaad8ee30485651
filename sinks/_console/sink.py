"""The sink that people watch."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from evbus._core.streams import raw_file, write_line
from evbus._core.text import printable
from evbus.sinks import _shown
from evbus.sinks._base import Note, RunInfo, TextSink, is_for_people, tells_of_lost_data

if TYPE_CHECKING:
    from evbus.sinks._console.terminal import Terminal


class Console(TextSink):
    """Progress, messages and the closing summary on stdout, and alerts on stderr.

    On a terminal, progress is a live display on the bottom lines, and all other output scrolls
    above it. In a pipe, a file or a notebook it is plain lines, as it is while the job is in the
    background or another run has the display. `NO_COLOR` turns colour off, and `TERM=dumb` the
    display.

    Args:
        names: The values to show, each as a part of a name or a glob such as `"val/*"`.
    """

    def __init__(self, *, names: str | Iterable[str] | None = None) -> None:
        self._patterns = _shown.checked_patterns(names)
        self._prepared: Terminal | None = None
        self._terminal: Terminal | None = None  # the same, between `open` and `close`
        self._is_live = False  # the display may be drawn, which ends with the summary
        self._fd = _terminal_fd()
        if self._fd is not None:
            # rich loads here, since an import on the worker thread could race the program's
            # own imports, or a fork.
            from evbus.sinks._console import terminal

            self._prepared = terminal.Terminal(sys.stdout.encoding)

    def open(self, info: RunInfo) -> None:
        if self._prepared and self._fd is not None and not self._terminal and os.isatty(self._fd):
            self._prepared.open(self._fd)
            self._terminal, self._is_live = self._prepared, True
            info.extra_notes.add("status")

    def note(self, note: Note) -> None:
        if note.kind == "status" and self._terminal and self._is_live:
            self._terminal.draw(self._with_chosen_values(note.data))
        if note.kind == "error" or tells_of_lost_data(note) or not is_for_people(note):
            return  # Python prints a traceback itself, and the run its losses
        stream = sys.stderr if note.kind == "alert" else sys.stdout
        terminal, said = self._terminal, printable(_shown.reworded(note, self._patterns))
        if terminal and note.kind == "summary":
            self._is_live = False
            terminal.remove()
        if not (terminal and terminal.receives(stream)):
            write_line(stream, said)
        elif note.kind == "progress" and self._is_live and terminal.claim():
            return  # the display shows the progress
        else:
            terminal.print(note.kind, said)

    def close(self) -> None:
        terminal, self._terminal, self._is_live = self._terminal, None, False
        if terminal:
            terminal.close()

    def _with_chosen_values(self, status: _shown.Data) -> _shown.Data:
        if self._patterns is None or "numbers" not in status:
            return status
        return {**status, "values": _shown.pairs(status, _shown.chosen(status, self._patterns))}


def _terminal_fd() -> int | None:
    """The descriptor of stdout, if that is a terminal that obeys escape codes."""
    if os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        return None
    with suppress(OSError, ValueError):
        raw = raw_file(sys.stdout)
        if raw is not None and raw.isatty() and not _legacy_windows():
            return raw.fileno()
    return None


def _legacy_windows() -> bool:
    if os.name != "nt":
        return False
    state = random.getstate()  # this import draws a number, which would shift a seeded program's
    from rich.console import detect_legacy_windows

    random.setstate(state)
    return detect_legacy_windows()
