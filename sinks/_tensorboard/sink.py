"""The run's `tensorboard/` folder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from evbus.sinks._base import Note, Row, RunInfo, Sink

if TYPE_CHECKING:
    from evbus.sinks._tensorboard.folder import Folder


class TensorBoard(Sink):
    """Scalars, media and the config, as event files in the run's `tensorboard/`."""

    def __init__(self) -> None:
        self._folder: Folder | None = None
        self._new_folder: type[Folder] | None = None
        self._fault: Exception | None = None
        # Loaded here: `import evbus` stays light, and no import runs beside the training loop.
        try:
            from evbus.sinks._tensorboard import folder
        except Exception as error:  # such as protobuf's VersionError
            self._fault = error
        else:
            self._new_folder = folder.Folder

    def open(self, info: RunInfo) -> None:
        self._folder = None
        info.extra_notes.add("tick" if self._fault else "flush")  # a tick gets the fault reported
        if info.directory is not None and self._new_folder:
            self._folder = self._new_folder(info.directory, info.config, info.attempt)

    def write(self, rows: Sequence[Row]) -> None:
        if self._folder:
            self._folder.write(rows)

    def note(self, note: Note) -> None:
        if fault := self._fault:  # raised here, as an `open` that raises would be tried again
            self._fault = None
            raise ImportError(
                "no event files are written, as tensorboard cannot be imported; run `pip install "
                "-U tensorboard protobuf`, and make them later with `evbus export --to "
                f"tensorboard`. The cause is {type(fault).__name__}: {fault}"
            )
        if self._folder is None:
            return
        # A wrapper that rewords a note may have left out its data.
        if note.kind == "config" and note.data:
            self._folder.configure(note.data["config"])
        elif note.kind == "resume":
            self._folder.resume(note.step)
        elif note.kind == "rollback":
            self._folder.roll_back(note.step, note.data.get("time", math.inf))
        elif note.kind == "flush":
            self._folder.flush()

    def close(self) -> None:
        if self._folder:
            self._folder.close()

    def __getstate__(self) -> dict[str, object]:
        """A copy, as for a spawned process, opens its own files."""
        return {**vars(self), "_folder": None}
