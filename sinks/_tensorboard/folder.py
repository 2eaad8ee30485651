"""A run's event files over its attempts, kept level with what `evbus.read` shows.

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
        self._is_whole = True  # no wrapper has changed the rows, so the record can stand in
        self._earlier_config: Mapping[str, Any] = {}
        self._catch_up(directory, attempt)
        self.configure(config)
        self._log.append(b"", -1)
        self._save_index(self._writer.newest)
        self._writer.may_resume = attempt > 1
        self._opened_at = self._log.size
        self._began = math.inf  # the time of this attempt's first row

    def write(self, rows: Sequence[Row]) -> None:
        if self._writer.may_resume or self._began == math.inf:
            self._began = min([self._began, *times(rows)])
            self._writer.may_resume &= self._log.size - self._opened_at < _UNDECIDED_BYTES
        if self._is_whole and not are_as_recorded(rows):
            self._is_whole = False
            self._save_index(self._newest_indexed)
        self._writer.write(rows)
        if self._spacing.is_due(self._log.size) and self._writer.is_settled:
            self._save_index(self._newest_indexed)  # as a row can come after a newer one

    def configure(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._writer.config = {**self._earlier_config, **config}

    def resume(self, step: int) -> None:
        """Hide what earlier attempts have from `step` on. This attempt's own points stay."""
        own = (e for e in self._log.shown(step, self._opened_at) if e.wall_time >= self._began)
        if step:
            self._writer.cut(step, own)
        else:
            self._writer.restart(list(own))
            self._earlier_config, self._opened_at = {}, 0
            self._spacing = _files.Spacing(_INDEX_EVERY_BYTES)
            self.configure(self._config)
        self._writer.may_resume = False

    def roll_back(self, step: int, time: float) -> None:
        """Hide all from `step` on that is older than `time`."""
        self._writer.cut(step, (e for e in self._log.shown(step) if e.wall_time >= time), time)

    def flush(self) -> None:
        self._writer.settle()

    def close(self) -> None:
        try:
            self._writer.finish()
            self._save_index(self._writer.newest)
        finally:
            self._log.close()

    def _catch_up(self, directory: Path, attempt: int) -> None:
        writer, log = self._writer, self._log
        is_indexed = self._load_index()
        steps: list[int] = []  # from which the files may be wrong
        for event in filter(tfevents.is_scalar, log.scan()):
            if not is_indexed:
                writer.newest = max(writer.newest, event.wall_time)
            elif self._is_whole and event.wall_time > writer.newest + _ROUNDING_S:
                steps = [min([event.step, *steps])]
        if attempt == 1:
            return
        since = writer.newest + _ROUNDING_S
        recorded = Recorded(directory, attempt, since)
        self._earlier_config, writer.config = recorded.config, writer.shown_config

        def stays(event: Any) -> bool:
            comes_again = self._is_whole and event.wall_time > since and tfevents.is_scalar(event)
            return recorded.shows(event.step, event.wall_time) and not comes_again

        if steps := steps + [step for step, _ in recorded.cuts]:
            writer.cut(min(steps), filter(stays, log.shown(min(steps))))
        rows = recorded.rows()
        while self._is_whole and (batch := list(itertools.islice(rows, _BATCH_ROWS))):
            writer.write(batch)
        writer.finish()
        writer.newest = max([writer.newest, *(time + _ROUNDING_S for _, time in recorded.cuts)])

    def _load_index(self) -> bool:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            index = orjson.loads(self._index.read_bytes())
            self._is_whole = bool(index["is_whole"])
            newest, config = float(index["time"]), dict(index["config"])
            if self._log.load(index):
                self._writer.newest, self._writer.shown_config = newest, config
                return True
        return False

    def _save_index(self, right_until: float) -> None:
        writer = self._writer
        writer.share_steps()
        self._newest_indexed = writer.newest
        own = {"time": right_until, "is_whole": self._is_whole, "config": writer.shown_config}
        content = orjson.dumps(self._log.index() | own, default=str)
        self._spacing.saved(self._log.size, len(content))
        with contextlib.suppress(OSError):  # it only saves time
            self._index.parent.mkdir(exist_ok=True)
            _files.replace(self._index, [content])
