"""Which ranks are there, how far each has come, and which to wait for."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Final

from evbus._bus.internal import Report
from evbus._core.checks import MAX_STEP
from evbus._ranks.collector import JOIN_S, Collector, Peer
from evbus._ranks.link import named
from evbus._ranks.merger import PATIENCE_S, Standing
from evbus._ranks.wire import NEVER, Letter, Place

_LOST_S: Final = 10.0  # of silence, before an alert
_UNOPENED_S: Final = 60.0  # and for a rank that has opened no run, although others have
_PARTING_S: Final = 2.0  # of silence, for one that does not answer rank 0's farewell
_FINISHED: Final = Place(NEVER, NEVER)


class Roster:
    def __init__(self, link: Collector, report: Report) -> None:
        self.statuses: dict[int, str] = {}  # of those that have closed their runs
        self._link, self._report = link, report
        self._places: dict[int, Place] = defaultdict(Place)
        self._named: set[int] = set()  # as lost

    def take(self, letter: Letter) -> None:
        self._places[letter.rank] = letter.place
        if letter.status is not None:
            self.statuses[letter.rank] = letter.status

    def furthest(self) -> int:
        return max((place.reached for place in self._places.values()), default=-1)

    def standing(self, own: Place) -> Standing:
        link, statuses = self._link, self.statuses
        may_join = link.is_running and time.monotonic() - link.since < JOIN_S
        lately = link.now() - PATIENCE_S
        awaited = [0] + [
            peer.rank
            for peer in link.peers
            if (peer.heard > lately if peer.beat else may_join) and peer.rank not in statuses
        ]
        places = [own] + [
            _FINISHED if statuses.get(peer.rank) == "finished" else self._places[peer.rank]
            for peer in link.peers
        ]
        busy = [places[rank] for rank in awaited]
        return Standing(
            reached=[place.reached for place in places],
            done=[place.done for place in places],
            awaited=awaited,
            in_step={place.reached for place in busy if place.in_step},
            in_pass={moment for place in busy for moment in place.passes},
            has_company=link.has_company or link.trouble is not None,
        )

    def review(self, *, is_last: bool = False) -> None:
        """Report the ranks that have gone, or come back, lately."""
        link = self._link
        trouble, now, world = link.trouble, link.now(), len(link.peers) + 1
        if not (link.has_company or trouble):  # the run was opened on rank 0 only
            return
        if trouble and link.is_running and not (is_last or link.unanswered_s > _LOST_S):
            return  # it may come back, and meanwhile no rank can be blamed
        by_cause: dict[str, list[int]] = {}
        back = []
        for peer in link.peers if is_last or trouble else self._doubtful(now):
            cause = self._cause(peer, now - peer.heard, is_last, bool(trouble))
            if cause is None and peer.rank in self._named:
                self._named.remove(peer.rank)
                back.append(peer.rank)
            elif cause is not None and peer.rank not in self._named:
                self._named.add(peer.rank)
                by_cause.setdefault(cause, []).append(peer.rank)
        left = f"so later rows have {world - len(self._named)} of {world} ranks"
        if back:
            self._report("rank_back", f"{named(back)} {'are' if back[1:] else 'is'} back, {left}")
        for cause, ranks in by_cause.items():
            reached = max(self._places[rank].reached for rank in ranks)
            where = f" at step {reached & MAX_STEP:,}" if reached >= 0 else ""
            said = f"{named(ranks)} {cause.format(where=where)}, {left}"
            self._report("rank_lost", f"{said}: {trouble}" if trouble else said)

    def _doubtful(self, now: float) -> list[Peer]:
        """The few of a large job that are not plainly well."""
        known, lately = {*self._named, *self.statuses}, now - _LOST_S
        return [p for p in self._link.peers if p.heard < lately or not p.beat or p.rank in known]

    def _cause(self, peer: Peer, silent_s: float, is_last: bool, is_cut_off: bool) -> str | None:
        link, status = self._link, self.statuses.get(peer.rank)
        if status == "interrupted":  # a signal to the whole job reaches one rank first
            is_alone = not link.is_cut_short and (is_last or silent_s > _LOST_S)
            return "stopped{where}" if is_alone or peer.rank in self._named else None
        if status is not None:
            return None if status == "finished" else "stopped{where}"
        if is_cut_off:
            return "went out of reach{where}"
        if not peer.beat:
            is_due = is_last or time.monotonic() - link.since > _UNOPENED_S
            return "never joined the run" if is_due or peer.rank in self._named else None
        if peer.has_left and not is_last:  # its last letter may be in the inbox
            return None
        if not peer.has_left and silent_s > (_PARTING_S if is_last else _LOST_S):
            return "fell silent{where}"
        if not is_last:
            return None
        place = self._places[peer.rank]
        return "had not finished{where}" if place.in_step or place.passes else None
