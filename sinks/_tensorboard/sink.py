"""The run's `tensorboard/` folder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from evbus.sinks._base import Note, Row, RunInfo, Sink

if TYPE_CHECKING:
    from evbus.sinks._tensorboard.writer import Writer


class TensorBoard(Sink):
    """Scalars, media and the config, as event files in the run's `tensorboard/`."""

    def __init__(self) -> None:
        # Loaded here: `import evbus` stays light, and no import runs beside the training loop.
        from evbus.sinks._tensorboard.writer import Writer

        self._new_writer = Writer
        self._writer: Writer | None = None

    def open(self, info: RunInfo) -> None:
        self._writer = None
        info.extra_notes.add("flush")
        if info.directory is not None:
            folder = info.directory / "tensorboard"
            self._writer = self._new_writer(folder, info.config, may_resume=info.attempt > 1)

    def write(self, rows: Sequence[Row]) -> None:
        if self._writer:
            self._writer.write(rows)

    def note(self, note: Note) -> None:
        if self._writer is None:
            return
        if note.kind == "config":
            self._writer.config = note.data["config"]
        elif note.kind == "resume":
            self._writer.resume(note.step)
        elif note.kind == "rollback":
            self._writer.roll_back(note.step, note.data["time"])
        elif note.kind == "flush":
            self._writer.settle()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
