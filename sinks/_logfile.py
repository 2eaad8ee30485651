"""`train.log`."""

from __future__ import annotations

import time

from evbus._core import text
from evbus.sinks._base import Note, RunInfo, TextSink, is_for_people
from evbus.sinks._files import AppendFile


class LogFile(TextSink):
    """Progress lines, messages, alerts and the closing summary, in the run's `train.log`."""

    _file: AppendFile | None = None

    def open(self, info: RunInfo) -> None:
        info.extra_notes.add("losses")
        folder = info.directory
        self._file = AppendFile(folder / "train.log", of_lines=True) if folder else None
        self._line(f"Attempt {info.attempt} started")

    def note(self, note: Note) -> None:
        if is_for_people(note):
            self._line(note.text)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _line(self, line: str) -> None:
        if self._file:
            stamp = time.strftime("%Y-%m-%d %H:%M:%S  ")
            # Indenting further lines keeps users' text from passing for an entry of its own.
            body = text.printable(line).replace("\n", "\n" + " " * len(stamp))
            self._file.append(f"{stamp}{body}\n".encode())
