"""Rows into an `EventLog`: appended while they come in order, and worked in when they are late."""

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

# Late points wait once they have cost this much, plus as much as was written in order.
_REWRITE_BYTES = 16 * 1024 * 1024
_CHEAP_BYTES = 256 * 1024  # what they may cost without waiting even then
_HELD_BYTES: Final = 16 * 1024 * 1024


class Writer:
    def __init__(self, directory: Path, config: Mapping[str, Any]) -> None:
        self.log = EventLog(directory)
        self.config = config
        self.shown_config: Mapping[str, Any] = {}
        self.may_resume = False  # then late points wait, as they may not be late afterwards
        self.newest = 0.0  # the latest time of a row
        self._encoder = ScalarEncoder(self._new_tag)
        self._allowance = _REWRITE_BYTES
        self._held: list[Any] = []  # late events
        self._held_bytes = 0

    @property
    def is_settled(self) -> bool:
        return not (self._held or self.may_resume)

    def write(self, batch: Sequence[Row]) -> None:
        self._write_config()
        held = len(self._held)
        if rows := step_rows(batch):
            self._write_scalars(rows)
        for row in media_rows(batch):
            event = summaries.event_of(row, self.log.tag)
            if all(row.step > self.log.last_step.get(v.tag, -1) for v in event.summary.value):
                self.log.append_event(event)
                self._allowance += event.ByteSize()
            else:
                self._hold([event])
        if self._held_bytes > _HELD_BYTES:
            self._insert(self._held, [])
        elif not self.may_resume and (self._allowance > 0 or len(self._held) > held):
            self.settle()

    def settle(self) -> None:
        """Work in the late points, as far as that keeps the whole cost within about twice."""
        now: list[Any] = []
        later: list[Any] = []
        for event in self._held:
            cost = self.log.size - self.log.offset_of(event.step)
            (now if self._allowance > 0 or cost <= _CHEAP_BYTES else later).append(event)
        self._insert(now, later)

    def cut(self, step: int, kept: Iterable[Any], since: float = -math.inf) -> None:
        """From `step` on, show only the `kept` events, and the late ones that are not older."""
        self.share_steps()
        added = [event for event in self._held if event.step >= step and event.wall_time >= since]
        self.log.cut(step, kept, added)
        self._encoder = ScalarEncoder(self._new_tag)
        self._keep([event for event in self._held if event.step < step])

    def restart(self, kept: list[Any]) -> None:
        """Likewise from the first step, in files of their own."""
        self.log.set_aside()
        self._encoder, self.shown_config = ScalarEncoder(self._new_tag), {}
        self.cut(0, kept)

    def finish(self) -> None:
        self._write_config()
        self._insert(self._held, [])

    def share_steps(self) -> None:
        """The log does not look inside what it is given to append."""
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
        self._allowance += len(records)
        self.newest = max(self.newest, self._encoder.latest_time)
        if late:
            self._hold(tfevents.parse(self._encoder.encode(late, None)))

    def _insert(self, now: list[Any], later: list[Any]) -> None:
        if now:
            size = self.log.size
            self.log.insert(now)
            self._allowance -= self.log.size - size
            self._keep(later)

    def _hold(self, events: list[Any]) -> None:
        self._held += events
        self._held_bytes += sum(event.ByteSize() for event in events)

    def _keep(self, events: list[Any]) -> None:
        self._held, self._held_bytes = [], 0
        self._hold(events)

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
