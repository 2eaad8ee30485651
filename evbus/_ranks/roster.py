"""Which ranks are there, how far each has come, and which to wait for."""

from __future__ import annotations

import time
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._ranks.collector import JOIN_S, Collector
from evbus._ranks.link import named
from evbus._ranks.merger import PATIENCE_S, Standing
from evbus._ranks.wire import NEVER, Letter, Place

_LOST_S: Final = 10.0  # of silence, before an alert
_UNOPENED_S: Final = 60.0  # and for a rank that has opened no run, although others have
_PARTING_S: Final = 2.0  # of silence, for one that does not answer rank 0's farewell
_FINISHED: Final = Place(NEVER, NEVER)


class Roster:
    def __init__(self, link: Collector) -> None:
        self.statuses: dict[int, str] = {}  # of those that have closed their runs
        self._link = link
        self._places: dict[int, Place] = {}
        self._beats: dict[int, tuple[int, float]] = {}  # each with when it was first seen
        self._named: set[int] = set()

    def take(self, rank: int, letter: Letter) -> None:
        self._places[rank] = letter.place
        if letter.status is not None:
            self.statuses[rank] = letter.status

    def furthest(self) -> int:
        return max((place.reached for place in self._places.values()), default=-1)

    def standing(self, own: Place, now: float) -> Standing:
        link, places, awaited = self._link, [own], [True]
        may_join = link.is_running and time.monotonic() - link.since < JOIN_S
        has_company = link.has_company or link.trouble is not None
        for peer in link.peers:
            status = self.statuses.get(peer.rank)
            is_live = self._silent_s(peer.rank, now) < PATIENCE_S if peer.beat else may_join
            places.append(_FINISHED if status == "finished" else self._place(peer.rank))
            awaited.append(is_live and status is None)
        busy = [place for place, is_awaited in zip(places, awaited, strict=True) if is_awaited]
        return Standing(
            reached=[place.reached for place in places],
            done=[place.done for place in places],
            awaited=[rank for rank, is_awaited in enumerate(awaited) if is_awaited],
            in_step=[place.reached for place in busy if place.in_step],
            in_pass=[moment for place in busy for moment in place.passes],
            has_company=has_company,
        )

    def losses(self, now: float, *, is_last: bool = False) -> list[str]:
        """What there is to say about ranks that have gone missing since the last call."""
        link, news = self._link, []
        trouble = link.trouble
        if not (link.has_company or trouble):  # the run was opened on rank 0 only
            return []
        if trouble and not (is_last or link.error or link.unanswered_s > _LOST_S):
            return []  # it may come back, and meanwhile no rank can be blamed
        by_cause: dict[str, list[int]] = {}
        for peer in link.peers:
            cause = self._cause(peer.rank, now, is_last=is_last, is_cut_off=bool(trouble))
            if cause is None:
                self._named.discard(peer.rank)
            elif peer.rank not in self._named:
                self._named.add(peer.rank)
                by_cause.setdefault(cause, []).append(peer.rank)
        for cause, ranks in by_cause.items():
            reached = max(self._place(rank).reached for rank in ranks)
            where = f" at step {reached & MAX_STEP:,}" if reached >= 0 else ""
            left = len(link.peers) + 1 - len(self._named)
            news.append(
                f"{named(ranks)} {cause.format(where=where)}, so later rows have {left} of "
                f"{len(link.peers) + 1} ranks" + (f": {trouble}" if trouble else "")
            )
        return news

    def _cause(self, rank: int, now: float, *, is_last: bool, is_cut_off: bool) -> str | None:
        link, status = self._link, self.statuses.get(rank)
        peer = link.peers[rank - 1]
        if status == "interrupted":  # a signal to the whole job reaches one rank first
            is_alone = not link.is_cut_short and (is_last or self._silent_s(rank, now) > _LOST_S)
            return "stopped{where}" if is_alone else None
        if status is not None:
            return None if status == "finished" else "stopped{where}"
        if is_cut_off:
            return "went out of reach{where}"
        if not peer.beat:
            is_due = is_last or time.monotonic() - link.since > _UNOPENED_S
            return "never joined the run" if is_due else None
        if peer.has_left and not is_last:  # its last letter may be in the inbox
            return None
        if not peer.has_left and self._silent_s(rank, now) > (_PARTING_S if is_last else _LOST_S):
            return "fell silent{where}"
        place = self._place(rank)
        return "had not finished{where}" if is_last and (place.in_step or place.passes) else None

    def _place(self, rank: int) -> Place:
        return self._places.get(rank) or Place()

    def _silent_s(self, rank: int, now: float) -> float:
        beat = self._link.peers[rank - 1].beat
        if rank not in self._beats or self._beats[rank][0] != beat:
            self._beats[rank] = beat, now
        return now - self._beats[rank][1]
