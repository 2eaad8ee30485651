"""The run's `tensorboard/` folder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from evbus.sinks._base import Note, Row, RunInfo, Sink

if TYPE_CHECKING:
    from evbus.sinks._tensorboard.folder import Folder


class TensorBoard(Sink):
    """Scalars, media and the config, as event files in the run's `tensorboard/`."""

    def __init__(self) -> None:
        # Loaded here: `import evbus` stays light, and no import runs beside the training loop.
        from evbus.sinks._tensorboard.folder import Folder

        self._new_folder = Folder
        self._folder: Folder | None = None

    def open(self, info: RunInfo) -> None:
        self._folder = None
        info.extra_notes.add("flush")
        if info.directory is not None:
            self._folder = self._new_folder(info.directory, info.config, info.attempt)

    def write(self, rows: Sequence[Row]) -> None:
        if self._folder:
            self._folder.write(rows)

    def note(self, note: Note) -> None:
        if self._folder is None:
            return
        if note.kind == "config":
            self._folder.configure(note.data["config"])
        elif note.kind == "resume":
            self._folder.resume(note.step)
        elif note.kind == "rollback":
            self._folder.roll_back(note.step, note.data["time"])
        elif note.kind == "flush":
            self._folder.flush()

    def close(self) -> None:
        if self._folder:
            self._folder.close()
