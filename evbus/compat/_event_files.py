"""The drop-in writer's event files."""

from __future__ import annotations

import itertools
import os
import socket
import time
from pathlib import Path
from typing import Any

from evbus._bus import retry
from evbus._core.clock import Deadline
from evbus.sinks._files import AppendFile
from evbus.sinks._tensorboard import tfevents

_serial = itertools.count()


def is_url(directory: str) -> bool:
    return "://" in directory


def _new_name(suffix: str) -> str:
    """torch's name, with the counter padded: readers take the files in the order of their names."""
    origin = f"{socket.gethostname()}.{os.getpid()}.{next(_serial):06d}"
    return f"events.out.tfevents.{int(time.time()):010d}.{origin}{suffix}"


class EventFile:
    def __init__(self, directory: str, suffix: str) -> None:
        self.directory = directory
        self.patience: retry.Patience = retry.for_disks
        self._file = AppendFile(Path(directory, _new_name(suffix)), of_lines=False)
        self._header = tfevents.framed(tfevents.file_header())

    def append(self, data: bytes | bytearray) -> None:
        self._file.append(self._header + data if self._header else data)
        self._header = b""

    def sync(self, *, now: bool) -> None:
        """What was appended to a local file is there already."""

    def release(self) -> None:
        """Give up the descriptor until the next `append`."""
        self._file.close()


class RemoteEventFile(EventFile):
    """A file at a URL, written through TensorBoard's file systems.

    A flush may upload the whole file again, so there is one only every `flush_secs`.
    """

    def __init__(self, directory: str, suffix: str, flush_secs: float) -> None:
        from tensorboard.compat import tf

        super().__init__(directory, suffix)
        self._gfile, self._suffix, self._flush_secs = tf.io.gfile, suffix, flush_secs
        self.patience = retry.always
        self._remote: Any = None
        self._due: Deadline | None = None

    def append(self, data: bytes | bytearray) -> None:
        # A failed write may leave half a record, so the next call then starts a new file.
        remote, self._remote = self._remote, None
        if remote is None:
            self._gfile.makedirs(self.directory)
            remote = self._gfile.GFile(f"{self.directory}/{_new_name(self._suffix)}", "wb")
            remote.write(self._header)
        remote.write(bytes(data))
        self._remote, self._due = remote, self._due or Deadline(self._flush_secs)

    def sync(self, *, now: bool) -> None:
        if self._remote is not None and self._due and (now or self._due.passed):
            self._remote.flush()
            self._due = None
