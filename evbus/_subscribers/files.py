"""The run's own files as a subscriber: a sink, which also keeps what only `evbus.read` needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Final

from evbus._bus import retry
from evbus._bus.internal import Handlers
from evbus._bus.worker import Job
from evbus._rundir.record import Record
from evbus._subscribers.events import Curves, Diagnosed, Draft, Ended, SinkRows, Traced
from evbus._subscribers.outlet import Outlet
from evbus._values.best import Summary
from evbus._values.rows import count_points
from evbus.sinks._base import Note

_ITEM_BYTES: Final = 64


class Files:
    def __init__(self, record: Record, outlet: Outlet) -> None:
        self._record, self._outlet, self._worker = record, outlet, outlet.worker
        self.summaries: Mapping[str, Summary] = {}  # once the last rows are written
        outlet.rows_patience = outlet.notes_patience = retry.for_files

    def handlers(self) -> Handlers:
        return {
            SinkRows: self._outlet.write,
            Note: self._note,
            Curves: self._keep_curves,
            Diagnosed: self._keep_diagnosis,
            Draft: self._keep_draft,
            Traced: self._keep_trace,
            Ended: self._keep_status,
        }

    def _note(self, note: Note) -> None:
        if note.kind in Record.NOTES:
            self._outlet.note(note)

    def _keep_curves(self, event: Curves) -> None:
        self._offer(self._record.describe_training, event.curves)

    def _keep_diagnosis(self, event: Diagnosed) -> None:
        self._record.diagnose(event.diagnosis)
        if not (event.is_last or self._worker.is_failing):  # the last is saved with the status
            self._offer(self._record.save)

    def _keep_draft(self, event: Draft) -> None:
        if not (event.rows and self._worker.is_failing):
            self._offer(self._record.draft, event.rows, count_points(event.rows))

    def _keep_trace(self, event: Traced) -> None:
        if not self._worker.is_failing:
            self._offer(self._record.trace, event.encode, event.events)

    def _keep_status(self, event: Ended) -> None:
        self._record.finish(event.status, event.cause)
        self._offer(self._record.save)
        self._offer(self._sum_up)

    def _sum_up(self, _: None) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.summaries = self._record.summaries()

    def _offer(
        self, method: Callable[[Any], None], argument: object = None, items: int = 1
    ) -> None:
        nbytes = _ITEM_BYTES * (items + 4)
        self._worker.offer(Job(method.__name__, method, argument, 0, nbytes, retry.for_files))
