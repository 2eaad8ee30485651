"""The link of rank 0."""

from __future__ import annotations

import contextlib
import json
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from evbus._core.clock import Deadline
from evbus._ranks import wire
from evbus._ranks.job import Job
from evbus._ranks.link import BLANK, SESSIONS, Link, Outcome, RunId, key
from evbus._ranks.wire import Letter, LoopTotals, Place

JOIN_S: Final = 10.0  # after which a rank that has opened no run is not expected to

_KEYS_AT_ONCE: Final = 64  # so that their mailboxes fit the processor's cache
_INBOX_BYTES: Final = 4 * 1024 * 1024  # shared out among the ranks
_LEAST_SHARE_BYTES: Final = 64 * 1024
_FLOOD_BYTES: Final = 1024 * 1024  # in one round
_KEPT_OUTCOMES: Final = 64
_MOST_NAMED: Final = 64  # of the ranks that a `result()` is waiting for
_ALONE_AT_CLOSE_S: Final = 3.0
_QUIET_S: Final = 2.5
_SILENT_S: Final = 5.0
_FAREWELL_S: Final = 2.0


@dataclass(slots=True)
class Peer:
    """What the link's thread knows of another rank."""

    rank: int
    keys: tuple[str, str] = ("", "")  # of its mailbox, and of the reply
    beat: int = 0  # 0 until it has joined
    ack: int = 0
    place: Place = field(default_factory=Place)
    asks: dict[str, LoopTotals] = field(default_factory=dict)
    system: bytes = b""
    has_ended: bool = False
    has_left: bool = False
    received_bytes: int = 0
    taken_bytes: int = 0  # by the bus's thread
    heard: float = 0.0
    moved: float = 0.0  # when it last had news


class Collector(Link):
    def __init__(self, run: RunId) -> None:
        super().__init__(run)
        self.peers: list[Peer] = []
        self._inbox: deque[Letter] = deque()
        self.is_cut_short = False  # this rank has failed, or was interrupted
        self._held: list[Letter] = []
        self._received_bytes = self._share = 0
        self._to_unclaim = [0]
        self._state = "open"
        self._asked: deque[str] = deque()  # the questions whose outcomes are in the store

    def start(self, job: Job) -> None:
        self.peers = [Peer(rank) for rank in range(1, job.world)]
        self._share = max(_INBOX_BYTES // max(len(self.peers), 1), _LEAST_SHARE_BYTES)
        super().start(job)

    @property
    def has_company(self) -> bool:
        return any(peer.beat for peer in self.peers)

    def samples(self) -> list[dict[str, float]]:
        """The newest system sample of each rank that is still heard from."""
        now, samples = self.now(), []
        for peer in self._present():
            if peer.system and now - peer.heard < _SILENT_S:
                with contextlib.suppress(Exception):  # not one of ours
                    samples.append(wire.decode_system(peer.system))
        return samples

    def letters(self, held: Collection[int] = ()) -> list[Letter]:
        """Those that have come. A `held` rank's stay, and its inbox fills."""
        letters = self._held + [self._inbox.popleft() for _ in range(len(self._inbox))]
        self._held = []
        if held:
            self._held = [letter for letter in letters if letter.rank in held]
            letters = [letter for letter in letters if letter.rank not in held]
        for letter in letters:
            self.peers[letter.rank - 1].taken_bytes += len(letter.body)
        return letters

    def agree(
        self,
        question: str,
        merge: Callable[[Mapping[int, LoopTotals]], dict[str, float]],
        deadline: Deadline,
    ) -> Outcome:
        """Wait for the others' totals, and give every rank what `merge` makes of them."""

        def is_ready() -> bool:
            if not self.has_company:
                return not self.error and time.monotonic() - self.since > JOIN_S
            missing = self._missing(question)
            return not missing or any(peer.has_ended or peer.has_left for peer in missing)

        def propose() -> Outcome:
            if not (self.has_company or self.trouble or self.error):
                return {"values": merge({}), "is_alone": True}  # the run is on rank 0 only
            asks = {peer.rank: peer.asks.get(question) for peer in self.peers}
            if missing := [rank for rank, totals in asks.items() if totals is None]:
                return {"missing": missing}
            return {"values": merge({rank: totals or {} for rank, totals in asks.items()})}

        self._asked.append(question)
        return self._decide(question, is_ready, propose, deadline)

    def close(self, deadline: Deadline, *, is_patient: bool) -> None:
        """Wait for the others' last letters. After a failure, they may be stuck in a collective."""
        began, self._state, self.is_cut_short = self.now(), "closing", not is_patient

        def is_awaited(peer: Peer, now: float, patience_s: float) -> bool:
            if not peer.beat:
                return time.monotonic() - self.since < patience_s
            if peer.has_ended or peer.has_left or now - peer.heard > _SILENT_S:
                return False
            is_busy = peer.place.in_step or bool(peer.place.passes) or now - peer.moved < _QUIET_S
            return now - began < _QUIET_S or (is_patient and is_busy)

        def is_complete() -> bool:
            join_s = JOIN_S if is_patient and self.has_company else _ALONE_AT_CLOSE_S
            now = self.now()
            return not any(is_awaited(peer, now, join_s) for peer in self.peers)

        self.wait_for(is_complete, deadline)
        # The store may end with this process, so the others must be done with it.
        self._state = "closed"
        farewell = Deadline(min(_FAREWELL_S, deadline.left_s + 0.1))
        self.wait_for_a_round(farewell)

        def have_left() -> bool:
            now = self.now()
            return not any(p.beat and now - p.heard < _SILENT_S for p in self._present())

        self.wait_for(have_left, farewell)
        self.stop(Deadline(max(farewell.left_s, 0.1)))

    def _present(self) -> list[Peer]:
        return [peer for peer in self.peers if not peer.has_left]

    def _missing(self, question: str) -> list[Peer]:
        return [peer for peer in self.peers if question not in peer.asks]

    def _round(self, store: Any, job: Job) -> bool:
        if not self._session:
            self._announce(store)
        state, received = self._state, self._received_bytes
        present = self._present()
        for peers in self._in_groups(present):
            mailboxes = store.multi_get([peer.keys[0] for peer in peers])
            now = self.now()
            for peer, data in zip(peers, mailboxes, strict=True):
                if not data.isspace():
                    self._read(peer, data, now)
        self._put_proposals(store)
        missing = self._missing_by_question()
        for peers in self._in_groups([p for p in present if p.beat and not p.has_left]):
            replies = wire.encode_replies(self.rounds, [p.ack for p in peers], state, missing)
            store.multi_set([peer.keys[1] for peer in peers], replies)
        self._tidy(store, [peer.rank for peer in present if peer.has_left], state)
        # A crowd sends much at any pace, so it is each rank's share that shows a flood.
        flood_bytes = max(_FLOOD_BYTES, len(present) * _LEAST_SHARE_BYTES // 2)
        return self._received_bytes - received > flood_bytes

    def _tidy(self, store: Any, have_left: list[int], state: str) -> None:
        """A claim stays while the session is open, or the rank's next run would take it up."""
        session = self._session
        for rank in have_left:
            store.delete_key(key(session, "from", rank))
            store.delete_key(key(session, "to", rank))
        self._to_unclaim += have_left
        is_deserted = state == "closed" and not self._present()
        while len(self._asked) > (0 if is_deserted else _KEPT_OUTCOMES):
            store.delete_key(key(session, "outcome", self._asked.popleft()))
        if state == "closed":
            store.set(key(session, "run"), BLANK)
            while self._to_unclaim:
                store.delete_key(key(session, "claim", self._to_unclaim.pop()))

    def _announce(self, store: Any) -> None:
        """Every key is made first, as reading one that is absent would block."""
        session = store.add(SESSIONS, 1)
        for peer in self.peers:
            peer.keys = key(session, "from", peer.rank), key(session, "to", peer.rank)
        for peers in self._in_groups(self.peers):
            keys = [each for peer in peers for each in peer.keys]
            store.multi_set(keys, [BLANK] * len(keys))
        self._claim(store, session, 0)
        store.set(key(session, "run"), json.dumps(self._run))
        self._session = session

    def _read(self, peer: Peer, data: bytes, now: float) -> None:
        try:
            beat, letters, asks, has_left, peer.system = wire.decode_mailbox(data, peer.ack)
        except Exception:  # not one of ours, so that rank counts as silent
            return
        if beat != peer.beat:
            peer.heard = now
        if letters and (peer.received_bytes - peer.taken_bytes < self._share or has_left):
            letter = letters[0]
            letter.rank, size = peer.rank, len(letter.body)
            self._received_bytes += size
            peer.received_bytes += size
            self._inbox.append(letter)
            peer.ack, peer.place, peer.moved = letter.number, letter.place, now
            peer.has_ended = letter.status is not None
        peer.asks, peer.beat, peer.has_left = asks, beat, has_left

    def _missing_by_question(self) -> dict[str, list[int]]:
        return {
            question: [0] * (question not in self._proposals)
            + [peer.rank for peer in self._missing(question)[:_MOST_NAMED]]
            for question in {question for peer in self.peers for question in peer.asks}
        }

    @staticmethod
    def _in_groups(peers: list[Peer]) -> list[list[Peer]]:
        return [peers[at : at + _KEYS_AT_ONCE] for at in range(0, len(peers), _KEYS_AT_ONCE)]
