"""What the sinks for experiment trackers share. A subclass checks arguments and makes a client."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Final

from evbus._bus.retry import Backoff
from evbus._bus.worker import LeftOut
from evbus._core.clock import Deadline
from evbus._exit.endings import impatient
from evbus.sinks._base import Note, Row, RunInfo, Sink
from evbus.sinks._config import flatten
from evbus.sinks._throttle.throttle import Throttle
from evbus.sinks._trackers import memory
from evbus.sinks._trackers.child import Child
from evbus.sinks._trackers.client import Client, Died, Start, TrackerError
from evbus.sinks._trackers.outbox import Outbox

_BURST_GAP_S: Final = 0.5  # an SDK may pass nothing on until its queue has been quiet
_THROTTLE_SHARE: Final = 0.8  # of a limit; the rest is for the points that always get through
_LAST_TRIES_S = 20.0  # within a run's usual time for closing, so that the loss can be told


class Tracker(Sink):
    """Throttles, sends in bursts, and keeps the remote run's id in `<_NAME>.json` for a resume.

    Once it is open, `write` never raises. Rows wait out an outage in the outbox, where they are
    already thinned, and each tick raises for as long as the outage lasts.
    """

    _NAME: ClassVar[str]
    _PER_MINUTE: ClassVar[int]  # values
    _PER_NAME: ClassVar[int | None] = None
    _ENDS_BEFORE_ATEXIT: ClassVar[bool] = True  # the SDK does, with a run that the program started
    _JOINING_CHANGES_RUN: ClassVar[bool] = False  # so an attempt that starts again must not join

    def __init__(
        self,
        client: Client,
        *,
        is_given: bool,
        is_limited: bool,
        doubt_s: float,
        place: Sequence[str | None] | None,
        every_steps: int | None,
        every_samples: int | None,
        every_s: float | None,
    ) -> None:
        """The client runs in a child process, unless the remote run `is_given` by the program.

        If that child dies, the values of its last `doubt_s` seconds are sent again. A resume
        rejoins only in the same `place`, such as a project, and never with None. If a service
        `is_limited` to `_PER_MINUTE`, that also holds for a backlog and a replay.
        """
        self._client, self._is_given, self._is_limited = client, is_given, is_limited
        self._doubt_s = 0.0 if is_given else doubt_s
        self._place = list(place or ())
        self._thinning = partial(
            Throttle, every_steps=every_steps, every_samples=every_samples, every_s=every_s
        )
        self._thinning()  # which checks them now
        self._link: Client | Child | None = None  # while it is connected
        self._is_replay = False
        self._started: float | None = None
        self._ended: float | None = None
        self._refusal: str | None = None  # to connect: asking again would only fill the terminal
        self._ask_to_close_early()

    def open(self, info: RunInfo) -> None:
        self._ask_to_close_early()
        info.extra_notes.update(("tick", "flush"))
        self._info, self._config, self._status = info, info.config, "finished"
        self._started = self._started or time.time()  # of the first try
        self._folder: str | None = None  # that relative paths start from, also in a later child
        with suppress(OSError):
            self._folder = os.getcwd()
        self._row_time = 0.0
        self._throttle = self._new_throttle()
        self._outbox = Outbox(self._PER_MINUTE if self._is_limited else None, self._doubt_s)
        self._next_burst, self._backoff = Deadline(0), Backoff()
        self._outage: str | None = None
        self._untold: Exception | None = None  # the first fault since the last tick
        self._id = self._recall()
        self._is_rejoined = self._id is not None  # and it may yet prove to train from the start
        self._has_left_step_0 = False
        if not (self._is_rejoined and self._JOINING_CHANGES_RUN):
            self._join()

    def write(self, rows: Sequence[Row]) -> None:
        if self._is_replay:
            for second in _by_second(rows):
                self._row_time = max(self._row_time, second[-1].time)
                self._outbox.add(self._throttle.take(second))
            self._send_all(ends=False)
        else:
            self._has_left_step_0 = self._has_left_step_0 or any(r.step and r.values for r in rows)
            self._outbox.add(self._throttle.take(rows))
            self._burst()

    def note(self, note: Note) -> None:
        # A wrapper that rewords a note may have left out its data.
        if note.kind == "config" and note.data:
            self._config = note.data["config"]
            self._throttle.total_steps = note.data["total_steps"]
        elif note.kind in ("resume", "rollback"):
            self._go_back(note)
        elif note.kind == "end" and note.data:
            self._status = note.data["status"]
        elif note.kind in ("tick", "flush"):
            # Only what is due: a loop that flushes at every step would otherwise not be thinned.
            self._outbox.add(self._throttle.due())
            if note.kind == "flush" and not (self._is_limited or self._outage):
                self._next_burst = Deadline(0)
            self._burst()
            if note.kind == "tick":
                self._tell()

    def close(self) -> None:
        self._is_rejoined = False
        try:
            self._outbox.add(self._throttle.drain())
            self._send_all(ends=True)
        except (ConnectionError, TrackerError) as error:
            if (lost := self._outbox.unsent() + self._outbox.take_lost()) and not self._is_replay:
                raise LeftOut(lost, f"{error}; `evbus export` can send the run later") from None
            raise TrackerError(str(error)) from None
        finally:
            self._unlink()
            self._started = None
            impatient.discard(self)
        self._outage = None
        if not isinstance(self._untold, TrackerError):  # an outage that is over cost nothing
            self._untold = None
        self._tell()

    def _replay(self, started: float | None = None, ended: float | None = None) -> None:
        """Before `open`: the rows are a stored run's, and go to a remote run of their own.

        They are thinned by their own times, and `write` waits for the service's rate limit.
        """
        self._is_replay, self._started, self._ended = True, started, ended

    def _ask_to_close_early(self) -> None:
        if self._is_given and self._ENDS_BEFORE_ATEXIT:
            impatient.add(self)

    def _must_close_early(self) -> bool:
        return True

    def _go_back(self, note: Note) -> None:
        was_rejoined, self._is_rejoined = self._is_rejoined, False
        if note.kind == "rollback":
            self._throttle.cut(note.step)
        elif was_rejoined and note.step == 0:
            # Training starts again. A tracker cannot hide the old curves, so they keep their page.
            with suppress(ConnectionError):
                self._call("disconnect", None, time.time())
            self._unlink()
            self._id = None

    def _new_throttle(self) -> Throttle:
        throttle = self._thinning(
            per_minute=None if self._is_replay else int(self._PER_MINUTE * _THROTTLE_SHARE),
            per_name=self._PER_NAME,
            clock=(lambda: self._row_time) if self._is_replay else time.monotonic,
        )
        throttle.total_steps = self._info.total_steps
        return throttle

    def _join(self) -> None:
        """Each try has a new child, as an SDK that has failed to start leaves threads behind."""
        if self._refusal:
            raise TrackerError(self._refusal)
        directory = self._info.directory and self._info.directory.resolve()
        name, started = directory.name if directory else None, self._started or time.time()
        start = Start(self._id, started, name, None if self._is_replay else directory)
        self._link = self._client if self._is_given else Child(self._client, self._folder)
        try:
            self._id = self._link.call("connect", start)
        except BaseException as error:
            self._unlink()
            self._refusal = str(error) if isinstance(error, TrackerError) else None
            raise
        self._sent_config: Mapping[str, Any] = {}
        if (path := self._memory()) and self._id:
            memory.remember(path, self._place, self._id, self._info.attempt)

    def _unlink(self) -> None:
        link, self._link = self._link, None
        if isinstance(link, Child):
            link.stop()

    def _call(self, method: str, *arguments: object) -> None:
        """What the tracker refuses is lost, and what follows must still go."""
        try:
            if self._link:
                self._link.call(method, *arguments)
        except TrackerError as error:
            if not isinstance(self._untold, TrackerError):
                self._untold = error
        except Died:
            self._unlink()
            raise

    def _burst(self) -> None:
        if not self._next_burst.passed:
            return
        try:
            self._send(is_last=False)
            self._call("check")
        except (ConnectionError, TrackerError) as error:
            self._outage, self._untold = str(error), self._untold or error
            self._backoff.wait_longer(error)
            self._next_burst = self._backoff.due
        else:
            self._outbox.confirm()
            self._outage, self._backoff = None, Backoff()
            self._next_burst = Deadline(_BURST_GAP_S)

    def _send_all(self, *, ends: bool) -> None:
        patience = None
        while True:
            try:
                self._send(is_last=not self._is_replay)
                if not self._outbox.rows:
                    if ends:
                        self._call("disconnect", self._status, self._ended or time.time())
                    return
                patience = None
            except ConnectionError:
                patience = patience or Deadline(_LAST_TRIES_S)
                if patience.passed:
                    raise
            time.sleep(_BURST_GAP_S)

    def _send(self, *, is_last: bool) -> None:
        """What the limit allows. After a `ConnectionError`, what did not go is still waiting."""
        outbox = self._outbox
        # Until a later attempt shows what it does, its config and its baseline at step 0 may belong
        # to a new remote run.
        if self._is_rejoined and not self._has_left_step_0:
            return
        if self._link is None:
            outbox.resend()
            self._join()
        if self._config is not self._sent_config and not self._is_rejoined:
            sent, entries = dict(flatten(self._sent_config)), dict(flatten(self._config))
            if changed := {k: v for k, v in entries.items() if k not in sent or sent[k] != v}:
                self._call("send_config", changed)
            self._sent_config = self._config
        while batch := outbox.batch(is_last=is_last):
            try:
                self._call("send_values", batch)
            except ConnectionError:
                outbox.put_back(batch)
                raise
            outbox.sent(batch)
        while outbox.media:
            try:
                self._call("send_media", *outbox.media[0])
            except Died:  # perhaps of this item, as when memory runs out
                outbox.drop_first_media()
                raise
            outbox.drop_first_media()

    def _tell(self) -> None:
        if lost := self._outbox.take_lost():
            raise LeftOut(lost, f"too much is waiting for {self._client.TITLE}")
        untold, self._untold = self._untold, None
        if untold or self._outage:
            raise untold or ConnectionError(self._outage)

    def _memory(self) -> Path | None:
        directory = self._info.directory
        if directory is None or not self._place or self._is_replay:
            return None
        return directory / f"{self._NAME}.json"

    def _recall(self) -> str | None:
        path, attempt = self._memory(), self._info.attempt
        return memory.recall(path, self._place, attempt) if path and attempt > 1 else None


def _by_second(rows: Sequence[Row]) -> Iterator[list[Row]]:
    second: list[Row] = []
    for row in rows:
        if second and abs(row.time - second[0].time) >= 1:
            yield second
            second = []
        second.append(row)
    if second:
        yield second
