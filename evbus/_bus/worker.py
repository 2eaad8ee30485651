"""A thread and a bounded queue, for anything that may block: a sink, a subscriber or a drop-in."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Final

from evbus._bus import retry
from evbus._bus.caller import Caller
from evbus._bus.internal import Report
from evbus._bus.reply import Reply
from evbus._core import text
from evbus._core.bell import Bell
from evbus._core.clock import Deadline

MEDIA_BYTES = 256 * 1024 * 1024
_CAPACITY_BYTES = 64 * 1024 * 1024
_SPARE_BYTES: Final = 4 * 1024 * 1024  # for jobs with no items, so rows never crowd out the summary
_JOINED_BYTES: Final = 512 * 1024

_HANG_S = 60.0
_OUTAGE_GAP_S = 600.0  # between the alerts for two outages, as a sink may come and go all day
_LAST_WAIT_S = 0.25
_LAST_MEDIA_S = 10.0  # so that there is time left for the sink's `close`

# A loop that does nothing but log leaves a worker too little of the GIL, and then waits for it. It
# never waits for one that is slow by itself, or whose call has stalled.
_BEHIND_BYTES = 4 * 1024 * 1024
_QUICK_S_PER_BYTE: Final = 1e-7  # about 5 µs a value
_ITEM_BYTES: Final = 1000  # for the pace of items that are handled one by one, whatever their size
_STALLED_S = 0.02
_STALLED_IN_A_FLOOD_S: Final = 2.0  # such a loop may also outrun a healthy disk


class LeftOut(Exception):
    """Raised by a call that has taken all but `count` of its items."""

    def __init__(self, count: int, reason: str) -> None:
        super().__init__(reason)
        self.count = count


@dataclass(slots=True)
class Job:
    """One call, of a `def` or an `async def`, with one argument."""

    name: str  # of the method, for reports
    function: Callable[[Any], object]
    argument: Any = None
    count: int = 0  # the rows or events in it
    nbytes: int = 256
    patience: retry.Patience = retry.never
    joins: bool = False  # its argument may be added to that of the same call before it
    is_media: bool = False  # it has a bound of its own, and lets other jobs go first
    follows_media: bool = False  # it waits for earlier media, which other jobs overtake
    is_required: bool = False  # if it is given up, so is all that is behind it
    number: int = 0

    @property
    def kind(self) -> tuple[object, object]:
        """Its function, and the kind of its note if it has one."""
        return self.function, getattr(self.argument, "kind", None)


class Worker:
    """Runs jobs in order. One thread offers them, and each counter has one thread that writes it.

    A job that fails is tried again, with back-off, for as long as its patience says.
    """

    def __init__(
        self, label: str, noun: str, owner: object, report: Report, *, awaits: bool = False
    ) -> None:
        """Reports call it `label`, such as "sink Comet", and each of its items a `noun`."""
        self.label = label
        self.offered = self.done = self.errors = 0
        self.cpu_s = 0.0
        self.moved_at: float | None = None  # when the call under way began, or last got on
        self.is_abandoned = False  # it did not finish in time
        self.is_always_awaited = False  # by a fast loop, however slow it is
        self._noun, self._report = noun, report
        self._jobs: deque[Job] = deque()
        self._media: deque[Job] = deque()
        # Each with the number of the last job before it.
        self._receipts: deque[tuple[int, Future[bool]]] = deque()
        self._number = 0
        self._capacity = _CAPACITY_BYTES
        self._queued_bytes, self._done_bytes = [0, 0], [0, 0]  # of other jobs, and of media
        self._refused = self._failed = 0
        self._said: set[str] = set()
        self._outage: tuple[object, float] | None = None  # the kind of call that fails, and since
        self._has_hung = False
        self._next_outage = self._next_hang = Deadline(0)
        self._calling = ""
        self._one_by_one = 0  # items of the job under way that are counted already
        self._backoff: retry.Backoff | None = None  # while the first job of a queue is failing
        self._failing_queue = self._jobs
        self._skips: Callable[[Job], bool] = lambda job: False
        self._last_failed: set[bool] = set()  # True for a job with items, False for one without
        self._paces: deque[float] = deque([0.0], maxlen=16)  # seconds per byte
        self._closing: Deadline | None = None  # for the media
        self._is_over = False
        self._bell = Bell()
        self._caller = Caller(owner, awaits=awaits)
        name = f"evbus-{label.rpartition(' ')[2]}"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self.offered - self.done if self.is_abandoned else self._refused + self._failed

    @property
    def is_failing(self) -> bool:
        return self._backoff is not None

    def offer(self, job: Job) -> None:
        self.offered += job.count
        capacity = MEDIA_BYTES if job.is_media else self._capacity + _SPARE_BYTES * (not job.count)
        if self._backlog_bytes(job.is_media) < capacity or job.nbytes == 0:
            self._number = job.number = self._number + 1
            self._queued_bytes[job.is_media] += job.nbytes
            (self._media if job.is_media else self._jobs).append(job)
            self._bell.ring()
        elif job.count:
            self._refused += job.count
            what = "media" if job.is_media else f"{self._noun}s"
            self._say_once(what, "dropped", f"is too far behind, and loses {what}")

    def receipt(self) -> Future[bool]:
        """Whether all that was offered is done. A job that is failing gets one more try first."""
        future: Future[bool] = Reply()
        self._receipts.append((self._number, future))
        self._bell.ring()
        if self._is_over:
            future.cancel()
        return future

    def is_behind(self) -> bool:
        """Whether it lacks only CPU time, which a loop that waits for a moment would give it."""
        backlog = self._backlog_bytes(False)
        if backlog <= _BEHIND_BYTES or self.is_failing:
            return False
        stalled_s = _STALLED_S if backlog < self._capacity // 2 else _STALLED_IN_A_FLOOD_S
        is_moving = self.stuck_s() < stalled_s
        return is_moving and (self.is_always_awaited or min(self._paces.copy()) < _QUICK_S_PER_BYTE)

    def is_saving(self) -> bool:
        """Whether it has rows or events that it would be done with soon, given the GIL."""
        is_well = self.stuck_s() <= _STALLED_S and not self.is_failing
        return is_well and self.offered > self.done + self.dropped

    def stuck_s(self) -> float:
        """For how long the call under way has made no progress."""
        moved_at = self.moved_at
        return 0.0 if moved_at is None else time.monotonic() - moved_at

    def check(self) -> None:
        """Report a call that hangs."""
        if self.stuck_s() > _HANG_S and not self._has_hung and self._next_hang.passed:
            self._has_hung, self._next_hang = True, Deadline(_OUTAGE_GAP_S)
            what = f"has not returned from {self._calling}() in {_HANG_S:g} s. Training goes on."
            self._report("sink_failed", f"{self.label} {what}")

    def hurry(self) -> None:
        """The end is near. From now a job that fails gets one more try, and media little time."""
        self._closing = self._closing or Deadline(_LAST_MEDIA_S)
        self._bell.ring()

    def stop(self) -> None:
        """End the thread, once its jobs are done."""
        self.hurry()
        self._is_over = True
        self._bell.ring()

    def join(self, deadline: Deadline) -> bool:
        self._thread.join(deadline.left_s)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        """It has not finished in time. What it has not done by now counts as dropped."""
        self.is_abandoned = True
        self.stop()
        for _, future in self._receipts.copy():
            future.cancel()

    def finish(self, deadline: Deadline) -> None:
        self.stop()
        if not self.is_abandoned and not self.join(deadline):
            self.abandon()

    # On the worker's thread.

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        self._caller.call(function, *arguments)

    def count_error(self, error: BaseException, what: str) -> None:
        self.errors += 1
        self._say_once(type(error).__name__, "sink_failed", f"{what}. Training goes on.")

    def count_one(self, *, is_done: bool) -> None:
        """For a job that handles its items one by one."""
        if not self.is_abandoned:
            self.done += is_done
            self._failed += not is_done
            self._one_by_one += 1
            now = time.monotonic()
            self._paces.append((now - (self.moved_at or now)) / _ITEM_BYTES)
            self.moved_at = now

    def _serve(self) -> None:
        with self._caller:
            while not self.is_abandoned:
                is_over = self._is_over
                queue = self._next_queue()
                self._confirm()
                if queue is None:
                    self.cpu_s = time.thread_time()
                    if is_over:
                        break
                    self._bell.wait(None)
                elif self._backoff is None or self._is_due(self._backoff):
                    self._try(queue)
                else:
                    self._bell.wait(self._backoff.due.left_s)
        self._confirm()

    def _is_due(self, backoff: retry.Backoff) -> bool:
        return backoff.due.passed or bool(self._receipts or self._closing)

    def _next_queue(self) -> deque[Job] | None:
        jobs, media = self._jobs, self._media
        is_late = self._closing is not None and self._closing.passed
        while media and (is_late or self._skips(media[0])):
            self._end_first(media, lost=media[0].count)
        while jobs and self._skips(jobs[0]):
            self._end_first(jobs, lost=jobs[0].count)
        if self._backoff is not None:
            return self._failing_queue
        if media and (not jobs or (jobs[0].follows_media and media[0].number < jobs[0].number)):
            return media
        return jobs or None

    def _try(self, queue: deque[Job]) -> None:
        job = queue[0] if self.is_failing else self._join_first(queue)
        receipts = len(self._receipts)  # those that this try answers if it fails
        self._calling, self._one_by_one = job.name, 0
        self.moved_at = began = time.monotonic()
        try:
            self.call(job.function, job.argument)
        except LeftOut as error:
            self._say_once("left out", "dropped", f"left out some {self._noun}s: {error}")
            self.done -= max(error.count - job.count, 0)  # those were in earlier jobs
            self._failed += max(error.count - job.count, 0)
            self._end_first(queue, lost=min(error.count, job.count))
        except BaseException as error:
            what = f"raised in {job.name}(): {text.located(error)}"
            if retry.may_pass(error):
                self._count_outage(job, what)
            else:
                self.count_error(error, what)
            self._fail(queue, error, receipts)
        else:
            self._say_if_back(job, began)
            if job.count and not self._one_by_one:
                self._paces.append((time.monotonic() - began) / job.nbytes)
            if job.is_required and self._closing:  # a slow start must not use up the media's time
                self._closing = Deadline(_LAST_MEDIA_S)
            self._last_failed.discard(job.count > 0)
            self._end_first(queue, lost=0)
        self.moved_at = None

    def _count_outage(self, job: Job, what: str) -> None:
        self.errors += 1
        if self._outage:
            self._outage = job.kind, self._outage[1]
        elif self._next_outage.passed:
            self._outage, self._next_outage = (job.kind, time.monotonic()), Deadline(_OUTAGE_GAP_S)
            self._report("sink_failed", f"{self.label} {what}. Training goes on.")

    def _say_if_back(self, job: Job, began: float) -> None:
        """Only the kind of call that failed can show it, as the others may do nothing."""
        if self._outage and self._outage[0] == job.kind:
            began, self._outage = self._outage[1], None
        elif not self._has_hung:
            return
        self._has_hung = False
        lasted = text.duration(time.monotonic() - began)
        self._report("sink_back", f"{self.label} works again, after {lasted}.")

    def _join_first(self, queue: deque[Job]) -> Job:
        """Small batches that have piled up go as one, so a sink that is slow per call keeps up."""
        job = queue[0]
        while job.joins and len(queue) > 1:
            after = queue[1]
            if after.function != job.function or job.nbytes + after.nbytes > _JOINED_BYTES:
                break
            after.argument, after.number = job.argument + after.argument, job.number
            after.count, after.nbytes = job.count + after.count, job.nbytes + after.nbytes
            queue.popleft()
            job = after
        return job

    def _fail(self, queue: deque[Job], error: BaseException, receipts: int) -> None:
        job, backoff = queue[0], self._backoff or retry.Backoff()
        has_items, patience_s = job.count > 0, job.patience(error)
        failed_before = has_items in self._last_failed
        if self._closing:
            tries_again = patience_s > 0 and not (backoff.is_spent or failed_before)
        else:  # if each note failed in its turn, they would hold up the rows for long
            is_hopeless = failed_before and not has_items and patience_s < math.inf
            tries_again = backoff.has_time(patience_s) and not is_hopeless
        if tries_again:
            self._backoff, self._failing_queue = backoff, queue
            if self._closing:
                backoff.is_spent = True
                time.sleep(_LAST_WAIT_S)
            else:
                backoff.wait_longer(error)
                for _ in range(receipts):
                    _settle(self._receipts.popleft()[1], False)
            return
        self._end_first(queue, lost=job.count)
        if patience_s:
            self._last_failed.add(has_items)
        if job.is_required:
            self._skips = lambda job: True
        elif self._closing and patience_s and has_items and failed_before:
            self._skips = lambda job: job.count > 0  # it is down, and each try may take long

    def _end_first(self, queue: deque[Job], *, lost: int) -> None:
        job = queue.popleft()
        if queue is self._failing_queue:
            self._backoff = None
        if not self.is_abandoned:
            left = job.count - self._one_by_one
            self._failed += min(lost, left)
            self.done += max(left - lost, 0)
        self._one_by_one = 0
        self._done_bytes[job.is_media] += job.nbytes

    def _confirm(self) -> None:
        while self._receipts:
            number, future = self._receipts[0]
            if any(queue and queue[0].number <= number for queue in (self._jobs, self._media)):
                return
            self.cpu_s = time.thread_time()
            self._receipts.popleft()
            _settle(future, True)

    def _backlog_bytes(self, of_media: bool) -> int:
        return self._queued_bytes[of_media] - self._done_bytes[of_media]

    def _say_once(self, topic: str, kind: str, what: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._report(kind, f"{self.label} {what}")


def _settle(future: Future[bool], answer: bool) -> None:
    with contextlib.suppress(Exception):  # it was cancelled meanwhile
        future.set_result(answer)
