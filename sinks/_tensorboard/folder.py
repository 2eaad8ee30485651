"""A run's event files over its attempts, kept in agreement with what `evbus.read` shows.

An index holds what must be known of the files, and the time up to which they are right. Opening
them reads only what came after it. After a kill, that part is made again from `metrics.jsonl`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import orjson

from evbus.sinks import _files
from evbus.sinks._base import Row
from evbus.sinks._rows import are_as_recorded, times
from evbus.sinks._tensorboard import tfevents
from evbus.sinks._tensorboard.recorded import Recorded
from evbus.sinks._tensorboard.writer import Writer

_INDEX_EVERY_BYTES: Final = 256 * 1024
_UNDECIDED_BYTES: Final = 4 * 1024 * 1024  # an attempt that has written this is taken not to resume
_ROUNDING_S: Final = 1e-6  # of the times in `metrics.jsonl`
_BATCH_ROWS: Final = 256


class Folder:
    def __init__(self, directory: Path, config: Mapping[str, Any], attempt: int) -> None:
        self._writer = Writer(directory / "tensorboard", {})
        self._log = self._writer.log
        self._index = directory / _files.INDEX / "tensorboard.json"
        self._spacing = _files.Spacing(_INDEX_EVERY_BYTES)
        # No wrapper has thinned or changed the rows, so lost ones can come from `metrics.jsonl`.
        self._gets_all_rows = True
        self._is_wrapped = False  # one has in this attempt
        self._earlier_config: Mapping[str, Any] = {}
        self._catch_up(directory, attempt)
        self.configure(config)
        self._log.append(b"", -1)  # so that this attempt's file exists from the start
        self._save_index(self._writer.newest)
        self._writer.may_resume = attempt > 1
        self._start_offset = self._log.size
        self._first_row_time = math.inf

    def write(self, rows: Sequence[Row]) -> None:
        if self._writer.may_resume or self._first_row_time == math.inf:
            self._first_row_time = min([self._first_row_time, *times(rows)])
            self._writer.may_resume &= self._log.size - self._start_offset < _UNDECIDED_BYTES
        if not (self._is_wrapped or are_as_recorded(rows)):
            self._is_wrapped, self._gets_all_rows = True, False
            self._save_index(self._newest_at_last_save)
        self._writer.write(rows)
        if self._spacing.is_due(self._log.size) and self._writer.is_up_to_date:
            # A row can come after a newer one, so the files are sure only up to the last save.
            self._save_index(self._newest_at_last_save)

    def configure(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._writer.config = {**self._earlier_config, **config}

    def resume(self, step: int) -> None:
        """Hide what earlier attempts have from `step` on. This attempt's own points stay."""
        since_opening = self._log.shown(step, self._start_offset)
        own = (event for event in since_opening if event.wall_time >= self._first_row_time)
        if step:
            self._writer.cut(step, own)
        else:
            self._writer.restart(list(own))
            self._earlier_config, self._start_offset = {}, 0
            self._gets_all_rows = not self._is_wrapped
            self._spacing = _files.Spacing(_INDEX_EVERY_BYTES)
            self.configure(self._config)
        self._writer.may_resume = False

    def roll_back(self, step: int, time: float) -> None:
        """Hide all from `step` on that is older than `time`."""
        self._writer.cut(step, (e for e in self._log.shown(step) if e.wall_time >= time), time)

    def flush(self) -> None:
        self._writer.insert_late()

    def close(self) -> None:
        try:
            self._writer.finish()
            self._save_index(self._writer.newest)
        finally:
            self._log.close()

    def _catch_up(self, directory: Path, attempt: int) -> None:
        """Add the rows and the cuts of earlier attempts that the files lack, as after a kill."""
        writer, log = self._writer, self._log
        is_indexed = self._load_index()
        steps: list[int] = []  # from which the files may be wrong
        for event in filter(tfevents.is_scalar, log.scan()):
            if not is_indexed:
                writer.newest = max(writer.newest, event.wall_time)
            elif self._gets_all_rows and event.wall_time > writer.newest + _ROUNDING_S:
                steps.append(event.step)
        if attempt == 1:
            return
        since = writer.newest + _ROUNDING_S
        recorded = Recorded(directory, attempt, since)
        self._earlier_config, writer.config = recorded.config, writer.shown_config

        def stays(event: Any) -> bool:
            if self._gets_all_rows and event.wall_time > since and tfevents.is_scalar(event):
                return False  # it is written again below
            return recorded.shows(event.step, event.wall_time)

        steps += [step for step, _ in recorded.cuts]
        if steps:
            writer.cut(min(steps), filter(stays, log.shown(min(steps))))
        rows = recorded.rows()
        while self._gets_all_rows and (batch := list(itertools.islice(rows, _BATCH_ROWS))):
            writer.write(batch)
        writer.finish()
        writer.newest = max([writer.newest, *(time + _ROUNDING_S for _, time in recorded.cuts)])

    def _load_index(self) -> bool:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            index = orjson.loads(self._index.read_bytes())
            self._gets_all_rows = bool(index["is_whole"])
            newest, config = float(index["time"]), dict(index["config"])
            if self._log.load(index):
                self._writer.newest, self._writer.shown_config = newest, config
                return True
        return False

    def _save_index(self, right_until: float) -> None:
        writer = self._writer
        writer.update_last_steps()
        self._newest_at_last_save = writer.newest
        own = {"time": right_until, "is_whole": self._gets_all_rows, "config": writer.shown_config}
        content = orjson.dumps(self._log.index() | own, default=str)
        self._spacing.saved(self._log.size, len(content))
        with contextlib.suppress(OSError):  # it only saves time
            self._index.parent.mkdir(exist_ok=True)
            _files.replace(self._index, [content])
