"""The one thread that talks to the store. A frozen store ignores time-outs, so nobody else may."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Final, NamedTuple

from evbus._core import text
from evbus._core.bell import Bell
from evbus._core.clock import Deadline
from evbus._ranks import parking
from evbus._ranks.job import Job

SESSIONS: Final = "evbus/3/sessions"  # counts them; the 3 is the protocol's version
BLANK: Final = " "  # for no value, since torch's older server takes 0.2 s to send an empty one
STUCK_S: Final = 3.5  # with no round done, after which the store counts as out of reach

_ROUND_S: Final = 0.4
_HURRIED_S: Final = 0.01
_POLL_S: Final = 0.003
_FIRST_RETRY_S: Final = 0.1
_LAST_RETRY_S: Final = 5.0

# What became of one `result()`: `values`, or the ranks that were `missing`.
Outcome = dict[str, Any]


class RunId(NamedTuple):
    """Tells a job's runs apart."""

    directory: str | None
    ordinal: int  # among the runs of its process


class RanksMissing(TimeoutError, RuntimeError):
    @classmethod
    def of(cls, ranks: Iterable[int], trouble: str | None) -> RanksMissing:
        fix = trouble or "call it on all ranks, allow more with timeout_s="
        return cls(
            f"result() needs every rank, and {named(ranks)} did not answer; {fix}"
            f"{', so' if trouble else ', or'} pass local=True for this rank's values alone"
        )


class AttentiveClock:
    """Leaves out the time when this process did not run, which is no other rank's fault.

    Someone has to read it every second, on any thread.
    """

    def __init__(self) -> None:
        self._last = 0.0, time.monotonic()

    def __call__(self) -> float:
        (now, seen), real = self._last, time.monotonic()
        now += min(real - seen, 1.0)
        self._last = now, real
        return now


def key(session: int, part: str, which: int | str = 0) -> str:
    """Each run of rank 0 is a new session, so a restart never meets the old one's keys."""
    return f"evbus/3/{session}/{part}/{which}"


def peek(store: Any, key: str) -> bytes:
    """A `get` that does not block on a key that is absent."""
    store.append(key, "")
    found = bytes(store.get(key))
    if not found:
        store.append(key, BLANK)
    return b"" if found.isspace() else found


def put_first(store: Any, key: str, line: str) -> str:
    """The first line that any rank has put under the key. An empty one only looks.

    `compare_set` would do, but it crashes torch 2.1 on any thread beside the main one.
    """
    if not (found := peek(store, key)) and line:
        store.append(key, f"{line}\n")
        found = store.get(key)
    return found.lstrip().partition(b"\n")[0].decode()


def named(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 2, 5`."""
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(numbers) != 1)} {text.listed(numbers, 16)}"


class Link:
    """Does a round a few times a second, and much more often while someone waits."""

    def __init__(self, run: RunId) -> None:
        self.has_job = False
        self.error: str | None = None  # why the connection broke, until a round is done again
        self.rounds = 0
        self.cpu_s = 0.0
        self.since = time.monotonic()  # the other ranks have been expected
        self.now = AttentiveClock()
        self._run = run
        self._is_over = False
        self._session = 0
        self._token = os.urandom(16).hex()  # in this rank's claim on the session
        self._proposals: dict[str, str] = {}  # by question; "" only looks
        self._outcomes: dict[str, Outcome] = {}
        self._asked_at: float | None = None  # since when a round has been under way, or failing
        self._waits: list[float] = []  # when each began; a signal handler may nest them
        self._bell = Bell()
        self._thread = threading.Thread()  # until `start`

    def start(self, job: Job) -> None:
        """Only the thread holds the job, so its store is let go when the thread ends."""
        self._thread = threading.Thread(None, self._serve, "evbus-ranks", [job], daemon=True)
        self.has_job, self.since = True, time.monotonic()
        try:
            self._thread.start()
        except RuntimeError as error:  # the interpreter is exiting
            self.error = text.describe(error)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def unanswered_s(self) -> float:
        now, asked_at = self.now(), self._asked_at
        return 0.0 if asked_at is None else now - asked_at

    @property
    def trouble(self) -> str | None:
        """Why the store is out of reach, if it is."""
        is_lasting = self.unanswered_s > STUCK_S or (self.error and not self.is_running)
        return self.out_of_reach if is_lasting else None

    @property
    def out_of_reach(self) -> str:
        return f"the job's store is out of reach ({self.error or 'no answer'})"

    def wait_for(self, condition: Callable[[], object], deadline: Deadline) -> None:
        began = time.monotonic()
        self._waits.append(began)
        try:
            self._bell.ring()
            while not condition() and self.is_running and not deadline.passed:
                time.sleep(max(_POLL_S, self._waited_s() / 100))
        finally:
            self._waits.remove(began)

    def wait_for_a_round(self, deadline: Deadline) -> None:
        """One that begins after this call."""
        enough = self.rounds + 2
        self.wait_for(lambda: self.rounds >= enough or self.trouble, deadline)

    def stop(self, deadline: Deadline) -> None:
        self._is_over = True
        self._bell.ring()
        if self.is_running and not self.trouble:
            self._thread.join(deadline.left_s)
        if self.is_running:
            parking.abandon(self._thread)

    def _decide(
        self,
        question: str,
        is_ready: Callable[[], object],
        propose: Callable[[], Outcome],
        deadline: Deadline,
    ) -> Outcome:
        """The first outcome that any rank puts in the store holds for all of them.

        So a rank that has given up never leaves the others with numbers, nor the other way round.
        """
        self._proposals[question] = ""
        self.wait_for(lambda: question in self._outcomes or is_ready(), deadline)
        if question not in self._outcomes:
            own = propose()
            self._proposals[question] = json.dumps(own)
            self.wait_for(
                lambda: question in self._outcomes or self.trouble or not self._session,
                Deadline(2 * STUCK_S),
            )
            return self._outcomes.pop(question, own)
        return self._outcomes.pop(question)

    def _put_proposals(self, store: Any) -> None:
        for question, proposal in self._proposals.copy().items():
            if found := put_first(store, key(self._session, "outcome", question), proposal):
                self._outcomes[question] = dict(json.loads(found))
                del self._proposals[question]

    def _claim(self, store: Any, session: int, rank: int) -> bool:
        """Whether this run is, or now becomes, that rank of the session."""
        return put_first(store, key(session, "claim", rank), self._token) == self._token

    def _round(self, store: Any, job: Job) -> bool:
        """Whether there is more to do at once."""
        raise NotImplementedError

    def _waited_s(self) -> float:
        now = time.monotonic()
        return min(now - max(self._waits[:], default=now), 10.0)

    def _serve(self, job: Job) -> None:
        crowding = max(job.world / 32, 1.0)  # every rank asks the same server
        store, retry_s = None, _FIRST_RETRY_S
        while not self._is_over:
            if self._asked_at is None:
                self._asked_at = self.now()
            try:
                if store is None:
                    store = job.connect()
                    claim = key(self._session, "claim", job.rank)
                    if self._session and put_first(store, claim, "") != self._token:
                        self.error = "another job's store has taken its place"
                        return
                is_busy = self._round(store, job) or bool(self._waits)
            except Exception as error:
                store, self.error = None, text.describe(error).partition("\n")[0]
                pause_s, retry_s = retry_s, min(2 * retry_s, _LAST_RETRY_S)
            else:
                self._asked_at, self.error, retry_s = None, None, _FIRST_RETRY_S
                self.rounds += 1
                pause_s = max(_HURRIED_S, self._waited_s() / 50) if is_busy else _ROUND_S
                pause_s = min(pause_s * crowding, 1.0)
            self.cpu_s = time.thread_time()
            self._bell.wait(0 if self._is_over else pause_s)
