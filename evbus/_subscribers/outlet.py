"""One sink as a subscriber: it queues each call for the sink's own worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Final

from evbus._bus import retry
from evbus._bus.internal import Flush, Handlers, Tick
from evbus._bus.worker import Job, Worker
from evbus._core import text
from evbus._subscribers.events import MediaRows, SinkRows
from evbus._subscribers.position import Position
from evbus._values.rows import count_points
from evbus.sinks._base import Note, RunInfo, Sink, TextSink
from evbus.sinks._rows import Rows

_POINT_BYTES: Final = 56  # at worst, when a row shares its columns with no other
_ROW_BYTES: Final = 128
_JOB_BYTES: Final = 256
_AFTER_MEDIA: Final = ("resume", "rollback", "end")  # they concern all that was logged before


class Outlet:
    def __init__(
        self,
        sink: Sink,
        worker: Worker,
        info: RunInfo,
        position: Position,
        status: Callable[[], Note],
    ) -> None:
        self.worker = worker
        self.rows_patience: retry.Patience = retry.for_rows
        self.notes_patience: retry.Patience = retry.for_notes
        self._sink, self._position, self._status = sink, position, status
        self._info = dataclasses.replace(info, extra_notes=set())
        self._wanted = self._info.extra_notes  # the sink adds to it, on its own thread
        # A worker is not woken for a method that does nothing.
        self._takes_rows = getattr(sink.write, "__func__", None) is not TextSink.write
        self._takes_notes = getattr(sink.note, "__func__", sink.note) not in (Sink.note, None)
        self._unheard = 0  # rows that a sink for text was not woken for
        self._waiting: set[str] = set()  # the kinds of frequent notes that are in the queue
        self._is_open = self._is_closing = self._is_closed = False
        if sink.open is not None:
            job = Job("open", sink.open, self._info, patience=retry.always, is_required=True)
            worker.offer(job)
        worker.offer(Job("open", self._mark_open, nbytes=0))

    def handlers(self) -> Handlers:
        return {
            SinkRows: self.write if self._takes_rows else self._count_unheard,
            MediaRows: self._write_media if self._takes_rows else self._count_unheard,
            Note: self.note,
            Tick: self._tick,
            Flush: self._flush,
        }

    def write(self, event: SinkRows) -> None:
        rows = event.rows
        nbytes = _POINT_BYTES * count_points(rows) + _ROW_BYTES * len(rows) + _JOB_BYTES
        job = Job("write", self._sink.write, Rows(rows), len(rows), nbytes, self.rows_patience)
        job.joins = True
        self.worker.offer(job)

    def note(self, note: Note) -> None:
        if self._takes_notes and not self._is_closed:
            nbytes = _JOB_BYTES + len(note.text)
            job = Job("note", self._note, note, 0, nbytes, self.notes_patience)
            job.follows_media = note.kind in _AFTER_MEDIA
            self.worker.offer(job)

    def close_unless_last(self) -> None:
        """A sink that asked for the `losses` note stays open until the others have closed."""
        self._is_closing = True
        self.worker.hurry()
        self.worker.offer(Job("close", self._close, False, nbytes=0, follows_media=True))

    def close(self, losses: Note | None) -> None:
        if losses is not None:
            self._offer_extra(losses)
        self.worker.offer(Job("close", self._close, True, nbytes=0))
        self.worker.stop()

    def stats(self) -> dict[str, int]:
        worker = self.worker
        written = worker.done + self._unheard
        return {"written": written, "dropped": worker.dropped, "errors": worker.errors}

    def losses(self) -> str:
        """What the sink did not get, or an empty string."""
        label, dropped = self.worker.label, self.worker.dropped
        offered = text.counted(self.worker.offered, "row")
        lost = f"{dropped:,} of {offered} undelivered" if dropped else ""
        if self.worker.is_abandoned:
            return f"{label} did not finish in time" + (lost and f", leaving {lost}")
        return lost and f"{label} left {lost}"

    def _write_media(self, event: MediaRows) -> None:
        rows = list(event.rows)
        job = Job("write", self._sink.write, rows, len(rows), event.nbytes, self.rows_patience)
        job.is_media = True
        self.worker.offer(job)

    def _count_unheard(self, event: SinkRows | MediaRows) -> None:
        self._unheard += len(event.rows)

    def _tick(self, _: Tick) -> None:
        # A closed sink ignores notes, so its worker would report that a failing sink is back.
        if self._is_closing:
            return
        if "tick" in self._wanted and "tick" not in self._waiting:
            self._offer_extra(Note("tick", self._position.step, "Time has passed."))
        if "status" in self._wanted and "status" not in self._waiting:
            self._offer_extra(self._status())

    def _flush(self, _: Flush) -> None:
        if self._takes_notes and (not self._is_open or "flush" in self._wanted):
            note = Note("flush", self._position.step, "The program is waiting for its sinks.")
            self.worker.offer(Job("note", self._note_extra, note, patience=self.notes_patience))

    def _offer_extra(self, note: Note) -> None:
        self._waiting.add(note.kind)
        self.worker.offer(Job("note", self._note_extra, note, nbytes=0))

    # On the worker's thread, where `open` has returned, and what the sink wants is known.

    def _mark_open(self, _: None) -> None:
        self._is_open = True

    def _note(self, note: Note) -> Any:
        return None if self._is_closed else self._sink.note(note)

    def _note_extra(self, note: Note) -> Any:
        self._waiting.discard(note.kind)
        return self._note(note) if self._takes_notes and note.kind in self._wanted else None

    def _close(self, is_last: bool) -> Any:
        if self._is_closed or (not is_last and "losses" in self._wanted):
            return None
        self._is_closed = True
        return None if self._sink.close is None else self._sink.close()
