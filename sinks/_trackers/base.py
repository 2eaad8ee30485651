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

# Values go in bursts with pauses between, as an SDK may send nothing until its queue is quiet.
_BURST_GAP_S: Final = 0.5
# The throttle gets this share of a limit. The rest is for the points that it always lets through.
_THROTTLE_SHARE: Final = 0.8
# How long `close` keeps trying. A run usually waits longer, so there is time to report the loss.
_LAST_TRIES_S = 20.0


class Tracker(Sink):
    """Throttles, sends in bursts, and keeps the remote run's id in `<_NAME>.json` for a resume.

    Rows go through the throttle into the outbox, and from there to the client. Once the sink is
    open, `write` never raises. During an outage the thinned rows wait in the outbox, and each
    `tick` note raises instead, which is how the run learns of the outage and of its end.
    """

    _NAME: ClassVar[str]
    _PER_MINUTE: ClassVar[int]  # the most values in a minute
    _PER_NAME: ClassVar[int | None] = None  # the most points of one name
    # Whether the SDK ends a remote run that the program started before `atexit` handlers run.
    _ENDS_BEFORE_ATEXIT: ClassVar[bool] = True

    def __init__(
        self,
        client: Client,
        *,
        is_limited: bool,
        resend_s: float,
        place: Sequence[str | None] | None,
        every_steps: int | None,
        every_samples: int | None,
        every_s: float | None,
    ) -> None:
        """
        Args:
            is_limited: The service enforces `_PER_MINUTE`, so even a backlog or a replay must
                keep to it.
            resend_s: If the child dies, the values of this many last seconds are sent again.
            place: Where the remote run is, such as a workspace and a project. A resume rejoins
                only in the same place, and never with None.
        """
        self._client, self._is_limited = client, is_limited
        self._resend_s = 0.0 if client.is_given else resend_s
        self._place = list(place or ())
        self._make_throttle = partial(
            Throttle, every_steps=every_steps, every_samples=every_samples, every_s=every_s
        )
        self._make_throttle()  # so that a wrong argument raises now
        self._connection: Client | Child | None = None  # None while not connected
        self._is_replay = False
        self._started: float | None = None
        self._ended: float | None = None
        # Why the tracker refused to connect. Asking again would only fill the terminal.
        self._refusal_text: str | None = None
        self._ask_to_close_early()

    def open(self, info: RunInfo) -> None:
        self._ask_to_close_early()
        info.extra_notes.update(("tick", "flush"))
        self._info, self._config, self._status = info, info.config, "finished"
        self._started = self._started or time.time()  # a failed `open` is called again
        self._folder: str | None = None  # every child resolves relative paths from here
        with suppress(OSError):
            self._folder = os.getcwd()
        self._replay_time = 0.0  # of the newest row, which is a replay's clock
        self._throttle = self._new_throttle()
        self._outbox = Outbox(self._PER_MINUTE if self._is_limited else None, self._resend_s)
        self._next_burst, self._backoff = Deadline(0), Backoff()
        self._outage_text: str | None = None
        self._unreported: Exception | None = None  # the first fault since the last tick
        self._remote_id = self._earlier_id()
        # There is a remote run to rejoin, but only training shows whether this attempt resumes.
        # Merely connecting would change that run, which a new training must leave alone.
        self._may_start_again = self._remote_id is not None
        self._has_left_step_0 = False
        if not self._may_start_again:
            self._connect()

    def write(self, rows: Sequence[Row]) -> None:
        if self._is_replay:
            for second in _by_second(rows):
                self._replay_time = max(self._replay_time, second[-1].time)
                self._outbox.add(self._throttle.take(second))
            self._send_all(ends=False)
        else:
            self._has_left_step_0 = self._has_left_step_0 or any(r.step and r.values for r in rows)
            self._outbox.add(self._throttle.take(rows))
            self._send_if_due()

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
            # A flush too sends only what is due, or a loop that flushes often would not be thinned.
            self._outbox.add(self._throttle.due())
            if note.kind == "flush" and not (self._is_limited or self._outage_text):
                self._next_burst = Deadline(0)
            self._send_if_due()
            if note.kind == "tick":
                self._report_faults()

    def close(self) -> None:
        self._may_start_again = False
        try:
            self._outbox.add(self._throttle.drain())
            self._send_all(ends=True)
        except (ConnectionError, TrackerError) as error:
            lost = self._outbox.unsent() + self._outbox.take_lost()
            if lost and not self._is_replay:
                raise LeftOut(lost, f"{error}; `evbus export` can send the run later") from None
            raise TrackerError(str(error)) from None
        finally:
            self._drop_connection()
            self._started = None
            impatient.discard(self)
        self._outage_text = None
        if not isinstance(self._unreported, TrackerError):  # an outage that is over cost nothing
            self._unreported = None
        self._report_faults()

    def _replay(self, started: float | None = None, ended: float | None = None) -> None:
        """Call this before `open` to send a stored run, which gets a remote run of its own.

        The rows are thinned by their own times, and `write` waits for the service's rate limit.
        """
        self._is_replay, self._started, self._ended = True, started, ended

    def _ask_to_close_early(self) -> None:
        """At exit, evbus's run must close while the SDK's is still there to take the last rows."""
        if self._client.is_given and self._ENDS_BEFORE_ATEXIT:
            impatient.add(self)

    def _go_back(self, note: Note) -> None:
        """Take a `resume` or a `rollback` note."""
        might_start_again, self._may_start_again = self._may_start_again, False
        if note.kind == "rollback":
            self._throttle.cut(note.step)
        elif might_start_again and note.step == 0:
            # A tracker cannot hide the old curves, so the new training gets a new remote run.
            with suppress(ConnectionError):
                self._call("disconnect", None, time.time())
            self._drop_connection()
            self._remote_id = None

    def _new_throttle(self) -> Throttle:
        throttle = self._make_throttle(
            per_minute=None if self._is_replay else int(self._PER_MINUTE * _THROTTLE_SHARE),
            per_name=self._PER_NAME,
            clock=(lambda: self._replay_time) if self._is_replay else time.monotonic,
        )
        throttle.total_steps = self._info.total_steps
        return throttle

    def _connect(self) -> None:
        """Each try has a new child, as an SDK that has failed to start leaves threads behind."""
        if self._refusal_text:
            raise TrackerError(self._refusal_text)
        directory = self._info.directory and self._info.directory.resolve()
        start = Start(
            earlier_id=self._remote_id,
            time=self._started or time.time(),
            name=directory.name if directory else None,
            directory=None if self._is_replay else directory,
        )
        client = self._client
        self._connection = client if client.is_given else Child(client, self._folder)
        try:
            self._remote_id = self._connection.call("connect", start)
        except BaseException as error:
            self._drop_connection()
            self._refusal_text = str(error) if isinstance(error, TrackerError) else None
            raise
        self._sent_config: Mapping[str, Any] = {}
        if (path := self._id_file()) and self._remote_id:
            memory.remember(path, self._place, self._remote_id, self._info.attempt)

    def _drop_connection(self) -> None:
        connection, self._connection = self._connection, None
        if isinstance(connection, Child):
            connection.stop()

    def _call(self, method: str, *arguments: object) -> None:
        """Call the client. If the tracker refuses, that call is lost, but later ones must still go.

        So a `TrackerError` is kept for the next report, and only a `ConnectionError` is raised.
        """
        try:
            if self._connection:
                self._connection.call(method, *arguments)
        except TrackerError as error:
            if not isinstance(self._unreported, TrackerError):
                self._unreported = error
        except Died:
            self._drop_connection()
            raise

    def _send_if_due(self) -> None:
        if not self._next_burst.passed:
            return
        try:
            self._send(is_last=False)
            self._call("check")
        except (ConnectionError, TrackerError) as error:
            self._outage_text, self._unreported = str(error), self._unreported or error
            self._backoff.wait_longer(error)
            self._next_burst = self._backoff.due
        else:
            self._outbox.confirm()
            self._outage_text, self._backoff = None, Backoff()
            self._next_burst = Deadline(_BURST_GAP_S)

    def _send_all(self, *, ends: bool) -> None:
        """Block until the outbox is empty, and then end the remote run if it `ends`."""
        patience = None  # it begins anew with each outage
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
        """Send what the limit allows. After a `ConnectionError`, the rest stays in the outbox."""
        outbox = self._outbox
        # Until a later attempt shows whether it resumes, its config and its baseline at step 0 may
        # belong to a new remote run, so they wait.
        if self._may_start_again and not self._has_left_step_0:
            return
        if self._connection is None:
            outbox.resend()
            self._connect()
        if self._config is not self._sent_config and not self._may_start_again:
            self._send_config()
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
            except Died:  # this item may be the cause, as when memory runs out
                outbox.drop_first_media()
                raise
            outbox.drop_first_media()

    def _send_config(self) -> None:
        sent, entries = dict(flatten(self._sent_config)), dict(flatten(self._config))
        if changed := {k: v for k, v in entries.items() if k not in sent or sent[k] != v}:
            self._call("send_config", changed)
        self._sent_config = self._config

    def _report_faults(self) -> None:
        """Raise what has gone wrong since the last call, for the run to count and report."""
        if lost := self._outbox.take_lost():
            raise LeftOut(lost, f"too much is waiting for {self._client.TITLE}")
        unreported, self._unreported = self._unreported, None
        if unreported or self._outage_text:
            raise unreported or ConnectionError(self._outage_text)

    def _id_file(self) -> Path | None:
        directory = self._info.directory
        if directory is None or not self._place or self._is_replay:
            return None
        return directory / f"{self._NAME}.json"

    def _earlier_id(self) -> str | None:
        path, attempt = self._id_file(), self._info.attempt
        return memory.recall(path, self._place, attempt) if path and attempt > 1 else None


def _by_second(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Groups that span less than a second each, so that a replay's clock moves in small steps."""
    second: list[Row] = []
    for row in rows:
        if second and abs(row.time - second[0].time) >= 1:
            yield second
            second = []
        second.append(row)
    if second:
        yield second
