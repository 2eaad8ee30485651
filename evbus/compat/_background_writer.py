"""`TrainingTracker`'s scalars, on their way to a writer that may be slow."""

from __future__ import annotations

import inspect
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

from evbus._bus.bus import print_alert
from evbus._bus.internal import Drained
from evbus._bus.worker import Job
from evbus._core import text
from evbus._core.clock import Deadline
from evbus.compat._background import Background, close_abandoned

_WAKE_EVERY_S: Final = 0.05  # entries that come faster wait for the bus's own tick
_ENTRY_BYTES: Final = 1342  # so that a worker's queue holds 50,000
_ENTRY_LOAD: Final = 120  # what an entry counts for towards the limit of the bus's own queue
_PATIENCE_S = 30.0  # closing gives up on a writer that has not moved for this long


class Entry(NamedTuple):
    """One call of `log_metrics`."""

    writer: Any
    scalars: dict[str, float]  # by tag
    step: int
    time: float


def add_scalars(writer: Any, entries: Iterable[Entry]) -> None:
    takes_time = "walltime" in inspect.signature(writer.add_scalar).parameters
    for entry in entries:
        stamp = {"walltime": entry.time} if takes_time else {}
        for tag, value in entry.scalars.items():
            writer.add_scalar(tag, value, entry.step, **stamp)


class BackgroundWriter(Background):
    """Writes entries in order, until it is closed or the program ends."""

    def __init__(self) -> None:
        close_abandoned()
        super().__init__()
        self._wake_at = 0.0
        self._entries: list[Entry] = []
        handlers = {Entry: self._entries.append, Drained: self._send}
        self._start("TrainingTracker's writer", "call", handlers)
        self._worker.is_always_awaited = True

    def post(self, entry: Entry) -> None:
        self._bus._dispatcher.post(entry, _ENTRY_LOAD)
        if (now := time.monotonic()) >= self._wake_at:  # the process may not live to the next tick
            self._wake_at = now + _WAKE_EVERY_S
            self._bus._dispatcher.wake()

    def _send(self, _: Drained) -> None:
        for _writer, group in itertools.groupby(self._entries, lambda entry: entry.writer):
            entries = list(group)
            nbytes = _ENTRY_BYTES * len(entries)
            self._worker.offer(Job("write", self._deliver, entries, len(entries), nbytes))
        self._entries.clear()

    def _deliver(self, entries: list[Entry]) -> None:
        writer = entries[0].writer
        add_scalars(writer, self._noting_progress(entries))
        if hasattr(writer, "flush"):  # by itself, torch's writer flushes only every two minutes
            writer.flush()

    def _noting_progress(self, entries: list[Entry]) -> Iterator[Entry]:
        """So that a slow writer with a long backlog is not taken for one that hangs."""
        for entry in entries:
            yield entry
            self._worker.moved_at = time.monotonic()

    def _finish(self, deadline: Deadline) -> None:
        """A writer that is moving is waited for, even past the deadline."""
        worker = self._worker
        worker.stop()
        while not worker.join(Deadline(_PATIENCE_S / 30)):
            if worker.stuck_s() > _PATIENCE_S:
                worker.abandon()
                break
        if worker.dropped:
            lost = text.counted(worker.dropped, "call")
            print_alert("dropped", f"TrainingTracker did not write {lost} to its writer")
