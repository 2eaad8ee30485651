"""The link of every rank but 0."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

from evbus._core.clock import Deadline
from evbus._ranks import wire
from evbus._ranks.job import Job
from evbus._ranks.link import SESSIONS, Link, Outcome, RunId, key, peek
from evbus._ranks.wire import Letter, LoopTotals, Mailbox, Reply

_MAILBOX_BYTES: Final = 4 * 1024 * 1024  # the store drops a client that sends over 8 MiB
_ALL_MAILBOXES_BYTES: Final = 64 * 1024 * 1024
_BEHIND_BYTES: Final = 8 * 1024 * 1024
_FLOWING_S: Final = 5.0  # since the last acknowledgement
_RECENT_SESSIONS: Final = 16
_SAME_DIRECTORY_S: Final = 2.0  # after which a run with the same ordinal will do


class Sender(Link):
    def __init__(self, run: RunId) -> None:
        super().__init__(run)
        self.outbox: deque[Letter] = deque()  # until rank 0 acknowledges them
        self.reply: Reply | None = None  # the newest
        self.stored = 0  # the newest letter that is known to be in the store
        self.posted_bytes = self.acknowledged_bytes = 0
        self.system = b""
        self._heard = self._acked_at = self.now()
        self._asks: dict[str, LoopTotals] = {}  # replaced, never changed
        self._is_leaving = False

    def post(self, letter: Letter) -> None:
        self.posted_bytes += _content_bytes(letter)
        self.outbox.append(letter)

    @property
    def backlog_bytes(self) -> int:
        """Of the points and notes that rank 0 has yet to acknowledge."""
        return self.posted_bytes - self.acknowledged_bytes

    def is_behind(self) -> bool:
        return self.backlog_bytes > _BEHIND_BYTES and self.now() - self._acked_at < _FLOWING_S

    @property
    def is_dismissed(self) -> bool:
        return self.reply is not None and self.reply.state == "closed"

    @property
    def is_hopeless(self) -> bool:
        """Whether no further letter will ever reach rank 0."""
        return self.is_dismissed or (self.error is not None and not self.is_running)

    def agree(self, question: str, totals: LoopTotals, deadline: Deadline) -> Outcome:
        """Rank 0 gives the values, once it has every rank's totals."""

        def has_ended() -> bool:
            return self.reply is not None and self.reply.state != "open"

        def give_up() -> Outcome:
            missing = self.reply.missing if self.reply and not self.trouble else {}
            return {"missing": missing.get(question) or [0]}

        self._asks = {**self._asks, question: totals}
        try:
            return self._decide(question, has_ended, give_up, deadline)
        finally:
            self._asks = {each: self._asks[each] for each in self._asks if each != question}

    def leave(self, deadline: Deadline) -> None:
        """Tell rank 0 that its store may go."""
        self._is_leaving = True
        self.wait_for(lambda: self.trouble, deadline)
        self.stop(deadline)

    def _round(self, store: Any, job: Job) -> bool:
        if self._is_leaving or self.is_dismissed:
            self._is_over = True
            if self.reply:
                self._put_proposals(store)
            if self._session:
                letters = [] if self.is_dismissed else self._next_letters(job)
                farewell = Mailbox(self.rounds + 1, letters, self._asks, True)
                store.set(key(self._session, "from", job.rank), wire.encode_mailbox(farewell))
            return False
        if self.reply is None:  # a session that has never answered may be a dead attempt's
            self._find_session(store, job)
        if not self._session:
            return False

        if data := peek(store, key(self._session, "to", job.rank)):
            self._take(wire.decode_reply(data))
        letters = self._next_letters(job)
        has_more = len(letters) < len(self.outbox)
        mailbox = Mailbox(self.rounds + 1, letters, self._asks, False, self.system)
        store.set(key(self._session, "from", job.rank), wire.encode_mailbox(mailbox))
        if self._waits:  # a `set` has no answer, so it is the next call that confirms it
            peek(store, key(self._session, "to", job.rank))
            self.stored = letters[-1].number if letters else self.stored
        if self.reply:
            self._put_proposals(store)
        if self.reply is None or self.now() - self._heard >= 1.0:
            return False
        return has_more or self.reply.state != "open"

    def _take(self, reply: Reply) -> None:
        if self.reply is None or reply.beat != self.reply.beat:
            self._heard = self.now()
        while self.outbox and self.outbox[0].number <= reply.ack:
            self.stored = max(self.stored, self.outbox[0].number)
            self.acknowledged_bytes += _content_bytes(self.outbox.popleft())
            self._acked_at = self.now()
        self.reply = reply

    def _next_letters(self, job: Job) -> list[Letter]:
        room = min(_MAILBOX_BYTES, _ALL_MAILBOXES_BYTES // job.world)
        letters: list[Letter] = []
        for index in range(len(self.outbox)):  # the bus's thread may append meanwhile
            letter = self.outbox[index]
            texts = [*letter.names, *(text for _, _, text in letter.notes)]
            room -= len(letter.body) + 12 * sum(map(len, texts)) + 200  # as JSON, at worst
            if room < 0 and letters:
                break
            letters.append(letter)
        return letters

    def _find_session(self, store: Any, job: Job) -> None:
        """The newest that is this run's, and that no other run of this rank has claimed."""
        for session in self._candidates(store):
            if self._claim(store, session, job.rank):
                self._session, self.stored = session, 0
                return

    def _candidates(self, store: Any) -> Iterator[int]:
        """The likeliest first."""
        newest, runs = store.add(SESSIONS, 0), {}
        for session in range(newest, max(newest - _RECENT_SESSIONS, self._session), -1):
            if run := peek(store, key(session, "run")):
                runs[session] = RunId(*json.loads(run))
                if runs[session] == self._run:
                    yield session
        is_due = time.monotonic() - self.since > _SAME_DIRECTORY_S
        if self._run.directory or is_due:  # several runs that are open at once may have none
            yield from (each for each in runs if runs[each].directory == self._run.directory)
        if is_due:  # each has its own time stamp in it
            yield from (each for each in runs if runs[each].ordinal == self._run.ordinal)


def _content_bytes(letter: Letter) -> int:
    return len(letter.body) + sum(len(text) + 1 for _, _, text in letter.notes)
