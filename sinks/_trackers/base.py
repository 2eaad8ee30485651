"""What the sinks for experiment trackers share. A subclass only talks to its SDK."""

from __future__ import annotations

import json
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Final

from evbus._core import checks
from evbus._core.clock import Deadline
from evbus._exit.endings import impatient
from evbus.sinks._base import Note, Row, RunInfo, Sink
from evbus.sinks._config import flatten
from evbus.sinks._throttle.throttle import Throttle

STATUS: Final = "evbus/status"

_BURST_GAP_S: Final = 0.5  # an SDK may pass nothing on until its queue has been quiet
_THROTTLE_SHARE: Final = 0.8  # of a limit; the rest is for the points that always get through
_BACKLOG_MINUTES: Final = 10


class TrackerError(Exception):
    """Not an `OSError`, for which the run would offer the same rows again."""


class Tracker(Sink):
    """Throttles, sends in bursts, and keeps the experiment's id in `<_NAME>.json` for a resume."""

    _NAME: ClassVar[str]
    _PER_MINUTE: int | None = None  # the service's limits, in values
    _PER_NAME: ClassVar[int | None] = None

    def __init__(
        self,
        *,
        place: Sequence[str | None] | None,
        every_steps: int | None,
        every_samples: int | None,
        every_s: float | None,
    ) -> None:
        """A resume rejoins only in the same `place`, such as a project, and never with None."""
        self._place = None if place is None else list(place)
        self._every_steps = checks.optional_whole("every_steps", every_steps, least=1)
        self._every_samples = checks.optional_whole("every_samples", every_samples, least=1)
        self._every_s = None if every_s is None else checks.seconds("every_s", every_s, zero=False)
        self._is_replay = self._is_connected = self._is_rejoined = False
        self._status: str | None = None
        self._refusal: str | None = None  # to connect: asking again would only fill the terminal
        self._complaint: str | None = None  # for `_trouble` to tell
        impatient.add(self)

    # A subclass's part. All of it runs on the sink's thread.

    def _connect(self, info: RunInfo, earlier_id: str | None) -> str:
        """Start an experiment or rejoin that one, and give its id. It is retried if it raises."""
        raise NotImplementedError

    def _send_config(self, config: Mapping[str, Any]) -> None:
        """Take the flattened entries that are new or changed."""
        raise NotImplementedError

    def _send_values(self, row: Row) -> None:
        raise NotImplementedError

    def _send_media(self, name: str, media: Any, step: int) -> None:
        raise NotImplementedError

    def _disconnect(self, status: str | None) -> None:
        """End the experiment. With None, leave its status as it was."""
        raise NotImplementedError

    def _trouble(self) -> str | None:
        """A failure that the SDK did not raise, and that has not been told yet."""
        complaint, self._complaint = self._complaint, None
        return complaint

    # The run's part.

    def open(self, info: RunInfo) -> None:
        impatient.add(self)
        info.extra_notes.update(("tick", "flush"))
        self._info, self._config = info, info.config
        self._row_time = 0.0
        self._throttle = self._new_throttle()
        self._outbox: deque[Row] = deque()
        self._allowance = _Allowance(self._PER_MINUTE)
        self._next_burst = Deadline(0)
        self._join(self._recall())

    def write(self, rows: Sequence[Row]) -> None:
        if not self._is_connected:
            self._join(None)
        if not self._is_replay:
            self._outbox.extend(self._throttle.take(rows))
        else:
            for second in _by_second(rows):
                self._row_time = max(self._row_time, second[-1].time)
                self._outbox.extend(self._throttle.take(second))
        if self._next_burst.passed or self._is_replay:
            self._burst()

    def note(self, note: Note) -> None:
        if note.kind == "config":
            self._config = note.data["config"]
            self._throttle.total_steps = note.data["total_steps"]
        elif note.kind in ("resume", "rollback"):
            self._go_back(note)
        elif note.kind == "end":
            self._status = note.data["status"]
        elif note.kind in ("tick", "flush") and self._is_connected:
            # Only what is due: a loop that flushes at every step would otherwise not be thinned.
            self._outbox.extend(self._throttle.due())
            if self._next_burst.passed:
                self._burst()
            if note.kind == "tick" and (trouble := self._trouble()):
                raise TrackerError(trouble)

    def close(self) -> None:
        status, self._status = self._status or "finished", None
        try:
            if not self._is_connected:
                self._join(None)
            try:
                self._outbox.extend(self._throttle.drain())
                self._burst(is_last=True)
            finally:
                self._is_connected = False
                self._disconnect(status)
        finally:
            impatient.discard(self)

    def _replay(self) -> None:
        """Before `open`: the rows are a stored run's, and go to an experiment of their own.

        They are thinned by their own times, and `write` waits for the service's rate limit.
        """
        self._is_replay = True

    def _must_close_early(self) -> bool:
        """Whether `atexit` is too late. From Python 3.12, an SDK can start no thread by then."""
        return sys.version_info >= (3, 12) and (self._is_rejoined or not self._is_connected)

    def _go_back(self, note: Note) -> None:
        was_rejoined, self._is_rejoined = self._is_rejoined, False
        if note.kind == "rollback":
            self._throttle.cut(note.step)
        elif was_rejoined and note.step == 0:
            # Training starts again. A tracker cannot hide the old curves, so they keep their page.
            self._is_connected = False
            self._disconnect(None)

    def _new_throttle(self) -> Throttle:
        per_minute = None if self._is_replay else self._PER_MINUTE
        throttle = Throttle(
            every_steps=self._every_steps,
            every_samples=self._every_samples,
            every_s=self._every_s,
            per_minute=per_minute and int(per_minute * _THROTTLE_SHARE),
            per_name=self._PER_NAME,
            clock=(lambda: self._row_time) if self._is_replay else time.monotonic,
        )
        throttle.total_steps = self._info.total_steps
        return throttle

    def _join(self, earlier_id: str | None) -> None:
        if self._refusal:
            raise TrackerError(self._refusal)
        experiment_id = self._connect(self._info, earlier_id)
        self._is_connected, self._is_rejoined = True, earlier_id is not None
        self._sent_config: Mapping[str, Any] | None = None
        self._remember(experiment_id)

    def _burst(self, *, is_last: bool = False) -> None:
        # Until a rejoined run shows what it does, its config may belong to a new experiment.
        has_config = self._config is not self._sent_config and (is_last or not self._is_rejoined)
        if not (has_config or self._outbox):
            return
        try:
            if has_config:
                sent, self._sent_config = dict(flatten(self._sent_config or {})), self._config
                entries = flatten(self._config)
                self._send_config({k: v for k, v in entries if k not in sent or sent[k] != v})
            self._send_outbox(is_last=is_last and not self._is_replay)
        except OSError as error:
            raise TrackerError(str(error)) from None
        finally:
            self._next_burst = Deadline(_BURST_GAP_S)

    def _send_outbox(self, *, is_last: bool) -> None:
        """What the limit allows. The last points go in any case, as no later minute will come."""
        outbox = self._outbox
        while outbox:
            room = sys.maxsize if is_last else self._allowance.left()
            if not room:
                if not self._is_replay:
                    self._bound_outbox()
                    return
                time.sleep(_BURST_GAP_S)
                continue
            row = outbox.popleft()
            if len(row.values) > room:
                values = list(row.values.items())
                outbox.appendleft(Row(row.step, row.time, dict(values[room:])))
                row = replace(row, values=dict(values[:room]))
            self._allowance.spend(len(row.values))
            self._send_values(row)
            for name, media in row.media.items():
                self._send_media(name, media, row.step)

    def _bound_outbox(self) -> None:
        """Media is not what the limit counts, and is too large to wait."""
        outbox, held = self._outbox, 0
        for index, row in enumerate(list(outbox)):
            held += len(row.values)
            if row.media:
                outbox[index] = replace(row, media={})
                for name, media in row.media.items():
                    self._send_media(name, media, row.step)
        most = _BACKLOG_MINUTES * (self._PER_MINUTE or 0)
        if held > most:
            while held > most:
                held -= len(outbox.popleft().values)
            raise TrackerError("more values wait than the rate limit allows; the oldest are lost")

    def _memory(self) -> Path | None:
        directory = self._info.directory
        if directory is None or self._place is None or self._is_replay:
            return None
        return directory / f"{self._NAME}.json"

    def _recall(self) -> str | None:
        if (path := self._memory()) and self._info.attempt > 1:
            with suppress(OSError, ValueError, KeyError, TypeError):
                memory = json.loads(path.read_bytes())
                if memory["place"] == self._place and isinstance(memory["id"], str):
                    return memory["id"]
        return None

    def _remember(self, experiment_id: str) -> None:
        if path := self._memory():
            with suppress(OSError):  # the run's own files report a disk that fails
                temporary = path.with_name(f".{path.name}.tmp")
                temporary.write_text(json.dumps({"id": experiment_id, "place": self._place}))
                temporary.replace(path)


class _Allowance:
    """How many more values fit in the last minute."""

    _WINDOW_S: Final = 65.0  # the SDK's batching can move values a few seconds closer together

    def __init__(self, per_minute: int | None) -> None:
        self._left = per_minute or sys.maxsize
        self._spent: deque[tuple[float, int]] = deque()

    def left(self) -> int:
        while self._spent and self._spent[0][0] <= time.monotonic() - self._WINDOW_S:
            self._left += self._spent.popleft()[1]
        return max(self._left, 0)

    def spend(self, values: int) -> None:
        self._left -= values
        self._spent.append((time.monotonic(), values))


def _by_second(rows: Sequence[Row]) -> Iterator[list[Row]]:
    second: list[Row] = []
    for row in rows:
        if second and abs(row.time - second[0].time) >= 1:
            yield second
            second = []
        second.append(row)
    if second:
        yield second
