"""`train.log`."""

from __future__ import annotations

import time
from collections.abc import Iterable

from evbus._core import text
from evbus.sinks import _shown
from evbus.sinks._base import Note, RunInfo, TextSink, is_for_people
from evbus.sinks._files import AppendFile


class LogFile(TextSink):
    """Progress lines, messages, alerts and the closing summary, in the run's `train.log`.

    Args:
        names: The values to show, as for `Console`.
    """

    # Set here too, for a subclass whose `__init__` does not call ours.
    _file: AppendFile | None = None
    _patterns: list[str] | None = None

    def __init__(self, *, names: str | Iterable[str] | None = None) -> None:
        self._patterns = _shown.checked_patterns(names)

    def open(self, info: RunInfo) -> None:
        info.extra_notes.add("losses")
        folder = info.directory
        self._file = AppendFile(folder / "train.log", of_lines=True) if folder else None
        self._line(f"Attempt {info.attempt} started")

    def note(self, note: Note) -> None:
        if is_for_people(note):
            self._line(_shown.reworded(note, self._patterns))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def __getstate__(self) -> dict[str, object]:
        """A copy, as for a spawned process, opens its own file."""
        return {**vars(self), "_file": None}

    def _line(self, line: str) -> None:
        if self._file:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S  ")
            # Indenting further lines keeps users' text from passing for an entry of its own.
            body = text.printable(line).replace("\n", "\n" + " " * len(stamp))
            self._file.append(f"{stamp}{body}\n".encode())
