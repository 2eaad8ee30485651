"""The drop-in writer's bus and worker, from its opening to one `close`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, Final

from tensorboard.compat.proto.event_pb2 import Event, TaggedRunMetadata
from tensorboard.compat.proto.summary_pb2 import Summary

from evbus._bus import retry
from evbus._bus.bus import Bus, print_alert
from evbus._bus.internal import Drained, Flush, Tick
from evbus._bus.worker import Job, Worker
from evbus._core import text
from evbus._core.clock import Deadline
from evbus._exit import endings
from evbus._values.points import Column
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

_TIMEOUT_S: Final = 30.0
# To bound memory, a further tag or a longer one is encoded in the call, and not remembered.
_MAX_SERIES = 50_000
_MAX_TAG: Final = 1_000  # characters
_KEPT_OPEN: Final = 32  # files; any further local ones are closed after each write
_DT_FLOAT, _DT_DOUBLE = 1, 2


class EventStream:
    """Scalars and finished records share one queue, so all kinds keep their order.

    Where no thread serves it, as in a late exit handler, each call writes for itself.
    """

    def __init__(self, log_dir: str, directory: str, suffix: str, flush_secs: float) -> None:
        """`directory` is where `log_dir` led when the writer was made."""
        self.is_copy = False  # in a forked child, which must not write to the parent's files
        self.writers: dict[str, FileWriter] = {}
        self.post: Callable[[Any], object] = self._write_now
        self._log_dir, self._directory = log_dir, directory
        self._suffix, self._flush_secs = suffix, flush_secs
        self._columns: dict[object, list[Column]] = {}  # by tag
        self._scalars = Scalars(self._offer)
        self._bus = Bus._owned(print_alert)
        self._worker: Worker | None = None
        self._open_files: set[EventFile] = set()
        self._write_now_lock = threading.RLock()
        self._has_failed = False
        self._ending = endings.Ending(self._end, self._disown)
        self.main = self.writer("")

    @property
    def is_failing(self) -> bool:
        return self._worker is not None and self._worker.is_failing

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
            dispatcher = self._bus._dispatcher
            worker = self._bus._new_worker("SummaryWriter", "event")
            dispatcher.attach(self._scalars)
            if is_url(self._directory):
                dispatcher.subscribe(Tick, self._ask_for_upload)
                dispatcher.subscribe(Flush, self._ask_for_upload)
            try:
                dispatcher.start()
            except BaseException:
                worker.stop()
                raise
            self._worker, self.post = worker, dispatcher.post
            self._ending.watch()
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
        self.post(new_scalar(writer.file, columns, value, step, at))

    def add_tensor_scalar(
        self, tag: Any, value: float, step: Any, at: Any, is_double: bool
    ) -> None:
        summary = Summary()
        entry = summary.value.add(tag=tag)
        entry.metadata.plugin_data.plugin_name = "scalars"
        entry.tensor.dtype = _DT_DOUBLE if is_double else _DT_FLOAT
        (entry.tensor.double_val if is_double else entry.tensor.float_val).append(value)
        self.main.add_summary(summary, checked_step(step), checked_time(at))

    def flush(self) -> None:
        if self._worker:
            self._bus._flush(Deadline(_TIMEOUT_S))

    def close(self) -> None:
        self._ending.close("finished")

    def _offer(self, records: Records) -> None:
        """Queue the records for the worker, or write them at once if there is none."""
        if worker := self._worker:
            nbytes = len(records.data) + 1
            worker.offer(
                Job("write", self._write, records, records.events, nbytes, records.file.patience)
            )
            return
        try:
            self._write(records)
            self._release_files(None)
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                where = records.file.directory
                print_alert("sink_failed", f"SummaryWriter cannot write in {where}: {error}")

    def _write_now(self, item: Scalar | Records) -> None:
        with self._write_now_lock:
            self._scalars.handlers()[type(item)](item)
            self._scalars.send(Drained())

    def _ask_for_upload(self, event: Tick | Flush) -> None:
        if self._worker and (isinstance(event, Flush) or not self._worker.is_failing):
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

    def _end(self, status: str, error: BaseException | None) -> None:
        if (worker := self._worker) is None:
            return
        deadline, dispatcher = Deadline(_TIMEOUT_S), self._bus._dispatcher
        self._bus._flush(deadline, [])
        dispatcher.stop(deadline)
        worker.offer(Job("close", self._release_files, nbytes=0))
        worker.finish(deadline)
        self._worker, self.post = None, self._write_now
        if lost := worker.dropped + dispatcher.discarded:
            events = text.counted(lost, "event")
            print_alert("dropped", f"SummaryWriter left {events} unwritten in {self._log_dir}")

    def _disown(self) -> None:
        self.is_copy, self._worker = True, None
        self._bus._disown()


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
            self._stream.post(Records(self.file, tfevents.framed(event), 1))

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
