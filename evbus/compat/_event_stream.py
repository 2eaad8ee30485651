"""The drop-in writer's events on their way to its files, from its opening to one `close`."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from tensorboard.compat.proto.event_pb2 import Event, TaggedRunMetadata
from tensorboard.compat.proto.summary_pb2 import Summary

from evbus._bus import retry
from evbus._bus.bus import print_alert
from evbus._bus.internal import Drained, Flush, Tick
from evbus._bus.worker import Job
from evbus._core import text
from evbus._core.clock import Deadline
from evbus._values.points import Column
from evbus.compat._background import Background
from evbus.compat._event_files import EventFile, RemoteEventFile, is_url
from evbus.compat._scalars import (
    Records,
    Scalar,
    Scalars,
    checked_step,
    checked_time,
    columns_of,
    new_scalar,
)
from evbus.sinks._tensorboard import tfevents

# To bound memory, a further tag or a longer one is encoded in the call, and not remembered.
_MAX_SERIES = 50_000
_MAX_TAG: Final = 1_000  # characters
_KEPT_OPEN: Final = 32  # files; any further local ones are closed after each write
_DT_FLOAT, _DT_DOUBLE = 1, 2


class EventStream(Background):
    """Scalars and finished records share one queue, so all kinds keep their order.

    Where no thread serves it, as in a late exit handler, each call writes for itself.
    """

    def __init__(self, log_dir: str, directory: str, suffix: str, flush_secs: float) -> None:
        """`directory` is where `log_dir` led when the writer was made."""
        super().__init__()
        self.writers: dict[str, FileWriter] = {}
        self.post: Callable[[Any], object] = self._write_now
        self._log_dir, self._directory = log_dir, directory
        self._suffix, self._flush_secs = suffix, flush_secs
        self._columns: dict[object, list[Column]] = {}  # by tag
        self._open_files: set[EventFile] = set()
        self._late: deque[Scalar | Records] = deque()  # added while the threads are ending
        self._write_now_lock = threading.RLock()
        self._scalars_now = Scalars(self._write_and_release)
        self._has_failed = False
        self.main = self.writer("")

    def create(self) -> None:
        """Make the main file now. A wrong path raises; a disk that may recover is retried."""
        try:
            self.main.file.append(b"")
        except OSError as error:
            if not retry.for_disks(error):
                raise

    def start(self) -> None:
        # Once the main thread has ended, no exit handler may be left to drain a thread's queue.
        if threading.main_thread().is_alive():
            handlers = Scalars(self._offer).handlers()
            if is_url(self._directory):
                handlers = {**handlers, Tick: self._ask_for_upload, Flush: self._ask_for_upload}
            self.post = self._bus._dispatcher.post
            self._start("SummaryWriter", "event", handlers)
        self.post(Records(self.main.file, b"", 0))  # so that the file exists even with no events

    def writer(self, subpath: str) -> FileWriter:
        """The writer for `log_dir + subpath`. If two threads make one at once, the first stays."""
        log_dir = self._log_dir + subpath
        return self.writers.get(log_dir) or self.writers.setdefault(
            log_dir, self.new_writer(log_dir, self._directory + subpath, self._suffix)
        )

    def new_writer(self, log_dir: str, directory: str, suffix: str = "") -> FileWriter:
        if is_url(directory):
            return FileWriter(self, log_dir, RemoteEventFile(directory, suffix, self._flush_secs))
        return FileWriter(self, log_dir, EventFile(directory, suffix))

    def add_scalar(self, writer: FileWriter, tag: Any, value: float, step: Any, at: Any) -> None:
        if (columns := self._columns.get(tag)) is None:
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])  # which checks it
            if len(self._columns) >= _MAX_SERIES or len(tag) > _MAX_TAG:
                writer.add_summary(summary, checked_step(step), checked_time(at))
                return
            columns = self._columns[tag] = columns_of(summary.value[0].tag)
        scalar = new_scalar(writer.file, columns, value, step, at)
        self.post(scalar)  # looked up last, as another thread's `close` changes it

    def add_tensor_scalar(
        self, tag: Any, value: float, step: Any, at: Any, is_double: bool
    ) -> None:
        summary = Summary()
        entry = summary.value.add(tag=tag)
        entry.metadata.plugin_data.plugin_name = "scalars"
        entry.tensor.dtype = _DT_DOUBLE if is_double else _DT_FLOAT
        (entry.tensor.double_val if is_double else entry.tensor.float_val).append(value)
        self.main.add_summary(summary, checked_step(step), checked_time(at))

    def _end(self, status: str, error: BaseException | None) -> None:
        if self.is_open:
            self.post = self._late.append
        super()._end(status, error)

    def _finish(self, deadline: Deadline) -> None:
        self._worker.offer(Job("close", self._release_files, nbytes=0))
        self._worker.finish(deadline)
        with self._write_now_lock:
            self.post = self._write_now
            while self._late and not self._worker.is_abandoned:
                self._write_now(self._late.popleft())
        if lost := self._worker.dropped + len(self._late):
            events = text.counted(lost, "event")
            print_alert("dropped", f"SummaryWriter left {events} unwritten in {self._log_dir}")

    # On the caller's thread, where there is no other.

    def _write_now(self, item: Scalar | Records) -> None:
        with self._write_now_lock:
            self._scalars_now.handlers()[type(item)](item)
            self._scalars_now.send(Drained())

    def _write_and_release(self, records: Records) -> None:
        try:
            self._write(records)
            self._release_files(None)
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                where = records.file.directory
                print_alert("sink_failed", f"SummaryWriter cannot write in {where}: {error}")

    # On the bus's thread.

    def _offer(self, records: Records) -> None:
        nbytes, patience = len(records.data) + 1, records.file.patience
        self._worker.offer(Job("write", self._write, records, records.events, nbytes, patience))

    def _ask_for_upload(self, event: Tick | Flush) -> None:
        if isinstance(event, Flush) or not self._worker.is_failing:
            self._worker.offer(Job("flush", self._sync, isinstance(event, Flush), nbytes=1))

    # On the worker's thread, if there is one.

    def _write(self, records: Records) -> None:
        file = records.file
        if len(self._open_files) < _KEPT_OPEN or isinstance(file, RemoteEventFile):
            self._open_files.add(file)
        try:
            file.append(records.data)
        finally:
            if file not in self._open_files:
                file.release()

    def _sync(self, now: bool) -> None:
        for file in self._open_files:
            file.sync(now=now)

    def _release_files(self, _: object) -> None:
        self._sync(True)
        for file in self._open_files:
            file.release()


class FileWriter:
    """torch's `writer.file_writer`, through which scripts add summaries of their own."""

    def __init__(self, stream: EventStream, log_dir: str, file: EventFile) -> None:
        self.file = file
        self._stream, self._log_dir = stream, log_dir

    def get_logdir(self) -> str:
        return self._log_dir

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        if step is not None:
            event.step = int(step)
        if not self._stream.is_copy:  # the file is the parent process's
            records = Records(self.file, tfevents.framed(event), 1)
            self._stream.post(records)

    def add_summary(
        self, summary: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self.add_event(Event(summary=summary), global_step, walltime)

    def add_graph(self, graph_profile: Any, walltime: float | None = None) -> None:
        self.add_onnx_graph(graph_profile[0], walltime)
        stats = TaggedRunMetadata(tag="step1", run_metadata=graph_profile[1].SerializeToString())
        self.add_event(Event(tagged_run_metadata=stats), None, walltime)

    def add_onnx_graph(self, graph: Any, walltime: float | None = None) -> None:
        self.add_event(Event(graph_def=graph.SerializeToString()), None, walltime)

    def flush(self) -> None:
        self._stream.flush()

    def _purge(self, step: int) -> None:
        self.add_event(Event(step=step, file_version="brain.Event:2"))
        self.add_event(tfevents.start_marker(step))
