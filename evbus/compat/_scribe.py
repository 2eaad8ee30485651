"""`TrainingTracker`'s background: a bus, and a worker for each place that it writes to."""

from __future__ import annotations

import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple, TextIO

from evbus._bus.bus import Bus, print_alert
from evbus._bus.internal import Drained, Handlers
from evbus._bus.worker import Job, Worker
from evbus._core import text
from evbus._core.clock import Deadline
from evbus._core.streams import write_line
from evbus._exit import endings
from evbus.sinks._files import AppendFile

_WAKE_EVERY_S: Final = 0.05  # entries that come faster wait for the bus's own tick
_ENTRY_BYTES = 1342  # so that a worker's queue holds 50,000
_ENTRY_LOAD: Final = 120
_PATIENCE_S = 30.0  # closing gives up on a destination that has not moved for this long


class Entry(NamedTuple):
    head: str  # the message, or the split of `metrics`
    metrics: dict[str, float | str] | None
    interval_s: float | None
    step: int
    time: float
    stream: TextIO | None
    log_file: Path | None
    writer: Any

    def line(self) -> str:
        if self.metrics is None:
            return text.printable(self.head)
        shown = ", ".join(f"{key}: {_shown(value)}" for key, value in self.metrics.items())
        interval = "" if self.interval_s is None else f", log interval: {self.interval_s:.2f}s"
        return text.one_line(f"[{self.head}] step {self.step}: {shown}{interval}")


_Write = Callable[[Any, Iterable[Entry]], None]


def _shown(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.6e}" if 0 < abs(value) <= 5e-7 else f"{value:.6f}"


def _to_stream(stream: TextIO, entries: Iterable[Entry]) -> None:
    write_line(stream, "\n".join(entry.line() for entry in entries))


def _to_file(path: Path, entries: Iterable[Entry]) -> None:
    file = AppendFile(Path(path), of_lines=True)
    try:
        file.append("".join(f"{entry.line()}\n" for entry in entries).encode())
    finally:
        file.close()


def _add_scalars(writer: Any, entries: Iterable[Entry]) -> None:
    takes_time = "walltime" in inspect.signature(writer.add_scalar).parameters
    for entry in entries:
        stamp = {"walltime": entry.time} if takes_time else {}
        for key, value in (entry.metrics or {}).items():
            if not isinstance(value, str):
                writer.add_scalar(f"{entry.head}/{key}", value, entry.step, **stamp)


def _to_writer(writer: Any, entries: Iterable[Entry]) -> None:
    _add_scalars(writer, entries)
    if hasattr(writer, "flush"):  # torch's own comes every two minutes
        writer.flush()


def write_now(entry: Entry) -> None:
    """Where no thread serves: after the exit handlers, and in a forked child.

    The writer is not flushed, as a child would wait for a thread that only its parent has.
    """
    writes: list[_Write] = [_to_stream, _to_file, _add_scalars]
    for write, target in zip(writes, (entry.stream, entry.log_file, entry.writer), strict=True):
        if target is not None:
            try:
                write(target, [entry])
            except Exception as error:
                _report("sink_failed", f"could not write: {text.located(error)}")


class _Destination:
    """The subscriber for one field of the entries: the file, the stream or the writer."""

    def __init__(self, field: str, write: _Write, worker: Worker) -> None:
        self._field, self._write, self._worker = field, write, worker
        self._entries: list[Entry] = []
        worker.is_always_awaited = True

    def handlers(self) -> Handlers:
        return {Entry: self._entries.append, Drained: self._send}

    def close(self) -> None:
        worker = self._worker
        worker.stop()
        while not worker.join(Deadline(_PATIENCE_S / 30)):
            if time.monotonic() - (worker.moved_at or math.inf) > _PATIENCE_S:
                worker.abandon()
                break
        if lost := worker.dropped:
            _report("dropped", f"did not write {text.counted(lost, 'call')} to its {self._field}")

    def _send(self, _: Drained) -> None:
        for target, group in itertools.groupby(self._entries, lambda e: getattr(e, self._field)):
            if target is not None:
                entries = list(group)
                nbytes = _ENTRY_BYTES * len(entries)
                self._worker.offer(Job("write", self._deliver, entries, len(entries), nbytes))
        self._entries.clear()

    def _deliver(self, entries: list[Entry]) -> None:
        self._write(getattr(entries[0], self._field), self._watched(entries))

    def _watched(self, entries: list[Entry]) -> Iterator[Entry]:
        for entry in entries:
            yield entry
            self._worker.moved_at = time.monotonic()


class Scribe:
    """Writes entries in order, until it is closed or the program ends."""

    def __init__(self) -> None:
        self.is_open = True
        self._wake_at = 0.0
        bus = self._bus = Bus._owned(print_alert)
        writes: dict[str, _Write] = {
            "log_file": _to_file,
            "stream": _to_stream,
            "writer": _to_writer,
        }
        self._destinations = [
            _Destination(field, write, bus._new_worker(f"TrainingTracker's {field}", "call"))
            for field, write in writes.items()
        ]
        for destination in self._destinations:
            bus._dispatcher.attach(destination)
        self._ending = endings.Ending(self._end, self._disown)
        bus._dispatcher.start()
        self._ending.watch()

    def post(self, entry: Entry) -> None:
        self._bus._dispatcher.post(entry, _ENTRY_LOAD)
        if (now := time.monotonic()) >= self._wake_at:  # the process may not live to the next tick
            self._wake_at = now + _WAKE_EVERY_S
            self._bus._dispatcher.wake()

    def flush(self, deadline: Deadline) -> None:
        self._bus._flush(deadline)

    def close(self) -> None:
        self._ending.close("finished")

    def _end(self, status: str, error: BaseException | None) -> None:
        self.is_open = False
        deadline = Deadline(_PATIENCE_S)
        self._bus._flush(deadline, [])
        self._bus._dispatcher.stop(deadline)
        for destination in self._destinations:
            destination.close()

    def _disown(self) -> None:
        self.is_open = False
        self._bus._disown()


def _report(kind: str, message: str) -> None:
    print_alert(kind, f"TrainingTracker {message}")
