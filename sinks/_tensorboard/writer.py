"""Writes rows into an `EventLog`.

A point is late if its tag has reached its step already. Other points are simply appended. To insert
a late one, everything from its step on must be written again, so late points may wait and go in
together.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from evbus._values.rows import StepRow
from evbus.sinks._base import Row
from evbus.sinks._rows import media_rows, step_rows
from evbus.sinks._tensorboard import summaries, tfevents
from evbus.sinks._tensorboard.eventlog import EventLog
from evbus.sinks._tensorboard.scalars import ScalarEncoder, Tag

# Inserting late points may rewrite this much, plus as much as was appended. Then they have to wait.
_REWRITE_BYTES = 16 * 1024 * 1024
_CHEAP_BYTES = 256 * 1024  # a point that rewrites no more than this need not wait even then
_MOST_LATE_BYTES: Final = 16 * 1024 * 1024  # when more is waiting, all of it goes in


class Writer:
    def __init__(self, directory: Path, config: Mapping[str, Any]) -> None:
        self.log = EventLog(directory)
        self.config = config
        self.shown_config: Mapping[str, Any] = {}
        # While a resume may still come, late points wait, since it may hide what makes them late.
        self.may_resume = False
        self.newest = 0.0  # the latest time of a row
        self._encoder = ScalarEncoder(self._new_tag)
        self._rewrite_allowance = _REWRITE_BYTES
        self._late: list[Any] = []  # the events that wait
        self._late_bytes = 0

    @property
    def is_up_to_date(self) -> bool:
        return not (self._late or self.may_resume)

    def write(self, batch: Sequence[Row]) -> None:
        self._write_config()
        late_before = len(self._late)
        if rows := step_rows(batch):
            self._write_scalars(rows)
        for row in media_rows(batch):
            event = summaries.event_of(row, self.log.tag)
            if all(row.step > self.log.last_step.get(v.tag, -1) for v in event.summary.value):
                self.log.append_event(event)
                self._rewrite_allowance += event.ByteSize()
            else:
                self._add_late([event])
        if self._late_bytes > _MOST_LATE_BYTES:
            self._insert(self._late, [])
        elif not self.may_resume and (self._rewrite_allowance > 0 or len(self._late) > late_before):
            self.insert_late()

    def insert_late(self) -> None:
        """Insert the late points that are affordable, so that the files at most about double."""
        now: list[Any] = []
        later: list[Any] = []
        for event in self._late:
            cost = self.log.size - self.log.offset_of(event.step)
            (now if self._rewrite_allowance > 0 or cost <= _CHEAP_BYTES else later).append(event)
        self._insert(now, later)

    def cut(self, step: int, kept: Iterable[Any], since: float = -math.inf) -> None:
        """From `step` on, show only the `kept` events, and the late ones that are not older."""
        self.update_last_steps()
        added = [event for event in self._late if event.step >= step and event.wall_time >= since]
        self.log.cut(step, kept, added)
        self._encoder = ScalarEncoder(self._new_tag)
        self._set_late([event for event in self._late if event.step < step])

    def restart(self, kept: list[Any]) -> None:
        """Set the old files aside, and `cut` at the first step in new ones."""
        self.log.set_aside()
        self._encoder, self.shown_config = ScalarEncoder(self._new_tag), {}
        self.cut(0, kept)

    def finish(self) -> None:
        self._write_config()
        self._insert(self._late, [])

    def update_last_steps(self) -> None:
        """Tell the log each tag's last step, since it does not decode the scalars that it gets."""
        tags = self._encoder.tags.values()
        self.log.last_step.update({tag.name: tag.last for tag in tags if tag.last >= 0})

    def _write_scalars(self, rows: list[StepRow]) -> None:
        late: list[StepRow] = []
        records = self._encoder.encode(rows, late)
        try:
            self.log.append(records, self._encoder.highest_step)
        except BaseException:
            self._encoder.forget_last()
            raise
        self._encoder.keep_last()
        self._rewrite_allowance += len(records)
        self.newest = max(self.newest, self._encoder.latest_time)
        if late:
            self._add_late(tfevents.parse(self._encoder.encode(late, None)))

    def _insert(self, now: list[Any], later: list[Any]) -> None:
        if now:
            size = self.log.size
            self.log.insert(now)
            self._rewrite_allowance -= self.log.size - size
            self._set_late(later)

    def _add_late(self, events: list[Any]) -> None:
        self._late += events
        self._late_bytes += sum(event.ByteSize() for event in events)

    def _set_late(self, events: list[Any]) -> None:
        self._late, self._late_bytes = [], 0
        self._add_late(events)

    def _new_tag(self, name: str) -> Tag:
        tag = self.log.tag(name, "scalar")
        return Tag(tag, self.log.last_step.get(tag, -1))

    def _write_config(self) -> None:
        """A running TensorBoard reads hyperparameters once, so they wait for the first row."""
        if self.config is not self.shown_config and self.config != self.shown_config:
            event = tfevents.hyperparameters(self.config)
            if tfevents.HPARAMS in self.log.last_step:
                self.log.put_first(event)
            else:
                self.log.append_event(event)
        self.shown_config = self.config
