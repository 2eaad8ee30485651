"""Rows into an `EventLog`: in order as they come, and by rewriting when they are not."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from evbus._bus.worker import LeftOut
from evbus._core.media import weigh
from evbus._values.points import Point
from evbus._values.rows import StepRow, count_points, row_of
from evbus.sinks._base import Row
from evbus.sinks._rows import media_rows, step_rows
from evbus.sinks._tensorboard import summaries, tfevents
from evbus.sinks._tensorboard.eventlog import EventLog
from evbus.sinks._tensorboard.scalars import ScalarEncoder, Tag

# Rewriting may write this much, plus as much again as went in order: at most double the cost.
_REWRITE_BYTES = 16 * 1024 * 1024
_REVISION_BYTES: Final = 256 * 1024  # what a name's newest point may still cost after that
_MAX_EARLY: Final = 50_000  # points
_EARLY_MEDIA_BYTES: Final = 64 * 1024 * 1024


class Writer:
    def __init__(self, directory: Path, config: Mapping[str, Any], *, may_resume: bool) -> None:
        self.log = EventLog(directory)
        self.config = config
        self._encoder = ScalarEncoder(self._new_tag)
        self._allowance = self._media_allowance = _REWRITE_BYTES
        # Until it is known whether this attempt supersedes another: its rows, and the late ones.
        self._early: list[StepRow] | None = [] if may_resume else None
        self._early_points = 0
        self._early_media: list[Row] = []
        self._early_room = _EARLY_MEDIA_BYTES if may_resume else 0
        self._held: list[StepRow] = []
        self.log.scan()
        self.log.append(b"", -1)

    def write(self, batch: Sequence[Row]) -> None:
        try:
            self._write_scalars(step_rows(batch))
        except LeftOut as error:
            self._write_media(media_rows(batch), error.count)
            raise
        self._write_media(media_rows(batch))

    def _write_scalars(self, rows: list[StepRow]) -> None:
        """Write the points that are ahead of their name's newest, and work in the others."""
        if not rows:
            return
        self._write_config()
        late: list[StepRow] = []
        self._append(rows, late)
        self._held += late
        if self._early is not None:
            self._early += rows
            self._early_points += count_points(rows)
            if self._early_points > _MAX_EARLY:
                self._early = None
        if self._early is None:
            self.settle()

    def _write_media(self, rows: Sequence[Row], lost: int = 0) -> None:
        """Late media is paid for by media alone, and all media earns the scalars their rewrites."""
        log, lost_before = self.log, lost
        for row in rows:
            if self._early_room > 0:
                self._early_room -= sum(map(weigh, row.media.values()))
                self._early_media.append(row)
            event = summaries.event_of(row, log.tag)
            last = max(log.last_step.get(value.tag, -1) for value in event.summary.value)
            cost = log.bytes_since(row.step) if row.step <= last else 0
            if 0 < cost <= self._media_allowance:
                self._share_steps()
                log.rewrite(row.step, bool, [event])
                self._media_allowance -= cost
                self._allowance += cost
            elif row.step >= last:
                log.append_events([event])
                self._media_allowance += event.ByteSize()
            else:
                lost += 1
                continue
            self._allowance += event.ByteSize()
        if lost > lost_before:
            raise LeftOut(lost, "media for long-past steps cannot be worked in")

    def settle(self) -> None:
        """Work in the late points."""
        if not self._held:
            return
        self._share_steps()
        rewritten, appended, lost, cost = [], [], 0, 0
        for row in _by_step(self._held):
            size = self.log.bytes_since(row.step)
            revisions = [p for p in row.points if self._encoder.tag(p.series.name).last == row.step]
            if size > self._allowance:
                lost += len(revisions) < row.size
                row = row.with_points(revisions)
            if row.points and size <= max(self._allowance, _REVISION_BYTES):
                rewritten.append(row)
                cost = max(cost, size)
            elif row.points:  # then the new value just follows the old one
                appended.append(row)
        if appended:
            self._append(appended, None)
        if rewritten:
            events = tfevents.parse(self._encoder.encode(rewritten, None))
            self.log.rewrite(rewritten[0].step, bool, events)
            self._allowance -= cost
        self._held = []
        if lost:
            raise LeftOut(lost, "points for long-past steps are only in metrics.jsonl")

    def resume(self, step: int) -> None:
        """Hide what earlier attempts have from `step` on. This attempt's own points stay."""
        early, media = _by_step(self._early or []), self._early_media
        self._cut(step, lambda event: False, sets_aside=not step)
        self._held = [row for row in self._held if row.step < step]
        self._write_scalars([row for row in early if row.step >= step])
        self._write_media([row for row in media if row.step >= step])
        self.settle()

    def roll_back(self, step: int, time: float) -> None:
        """Hide all from `step` on that is older than `time`."""
        self._cut(step, lambda event: event.wall_time >= time, sets_aside=False)
        self.settle()

    def _cut(self, step: int, spare: Callable[[Any], bool], *, sets_aside: bool) -> None:
        self._share_steps()
        if sets_aside:
            self.log.set_aside()
        else:
            self.log.cut(step, spare, _REWRITE_BYTES)
        self._encoder = ScalarEncoder(self._new_tag)
        self._early, self._early_media, self._early_room = None, [], 0

    def close(self) -> None:
        try:
            self._write_config()
            self.settle()
        finally:
            self.log.close()

    def _append(self, rows: list[StepRow], late: list[StepRow] | None) -> None:
        records = self._encoder.encode(rows, late)
        try:
            if records:
                self.log.append(records, self._encoder.highest_step)
        except BaseException:
            self._encoder.forget_last()
            raise
        self._encoder.keep_last()
        self._allowance += len(records)

    def _share_steps(self) -> None:
        """The log does not look inside what `_append` gives it."""
        for tag in self._encoder.tags.values():
            if tag.first <= tag.last:
                self.log.saw(tag.name, tag.first, tag.last)

    def _new_tag(self, name: str) -> Tag:
        tag = self.log.tag(name, "scalar")
        return Tag(tag, self.log.last_step.get(tag, -1))

    def _write_config(self) -> None:
        """TensorBoard reads a run's hyperparameters once, so they wait for the first row."""
        if self.config and tfevents.HPARAMS not in self.log.last_step:
            self.log.append_events([tfevents.hyperparameters(self.config)])


def _by_step(rows: list[StepRow]) -> list[StepRow]:
    """One row to a step, with each name's last value."""
    points: dict[int, dict[str, Point]] = {}
    times: dict[int, float] = {}
    for row in rows:
        points.setdefault(row.step, {}).update({point.series.name: point for point in row.points})
        times[row.step] = max(row.time, times.get(row.step, row.time))
    return [row_of(step, times[step], [*points[step].values()]) for step in sorted(points)]
