"""Holding each step's points until every rank's are there, or it has waited long enough."""

from __future__ import annotations

import bisect
import operator
from collections import OrderedDict
from collections.abc import Callable, Container
from typing import Final, NamedTuple

from evbus._ranks.across import combine_rows
from evbus._ranks.apart import Apart
from evbus._ranks.overlap import Overlap
from evbus._ranks.wire import NEVER
from evbus._values.points import Column, Point, Series
from evbus._values.rows import KINDS, ByRank, StepRow, row_of

# With the way through the store, a point is on disk within five seconds.
PATIENCE_S: Final = 3.0
_KEPT_POINTS = 50_000
_KEPT_POINTS_FOR_LAGGARDS = 1_000_000
_INDEX: Final = operator.attrgetter("index")


class Standing(NamedTuple):
    """Where the ranks are, in moments."""

    reached: list[int]  # by rank; NEVER for one that has finished
    done: list[int]
    awaited: list[int]  # the ranks that are alive
    in_step: Container[int]  # the steps that those are in
    in_pass: Container[int]
    has_company: bool  # else the run may be rank 0's alone


class Waiting:
    """The names of one step and one kind of row that have not gone out as they are now."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.names: dict[Series, bool] = {}  # each with whether it has changed since `peek`
        self.time, self.is_partial = 0.0, False  # of the lowest rank's row
        self.rank = 0x7FFFFFFF
        self.columns: list[Column] | None = None  # these are all in `names`, as changed

    def row(self, step: int, kind: str, points: list[Point]) -> StepRow:
        row = row_of(step, self.time, points, kind)
        row.is_partial = self.is_partial
        return row


class StepPoints:
    """All ranks' points of one step."""

    def __init__(self) -> None:
        self.by_rank = ByRank()
        self.waiting: dict[str, Waiting] = {}  # by kind
        self.overlap = Overlap()

    def add(self, rank: int, row: StepRow, now: float) -> None:
        """A rank's later point replaces its earlier one."""
        waiting = self.waiting.get(row.kind)
        if waiting is None:
            waiting = self.waiting[row.kind] = Waiting(now)
        if rank <= waiting.rank:
            waiting.rank, waiting.time, waiting.is_partial = rank, row.time, row.is_partial
        if row.columns is not waiting.columns:
            waiting.columns = row.columns
            for column in row.columns:
                waiting.names[column.series] = True
        self.overlap.add(row)
        earlier = self.by_rank.get(rank)
        if earlier is not None:
            points = {point.series: point for point in earlier.points + row.points}
            row = row_of(row.step, row.time, list(points.values()))
        self.by_rank.put(rank, row)

    def logged_by_all(self, names: list[Series], ranks: list[int]) -> list[Series]:
        columns: list[Column] = []
        for rank in ranks:
            row = self.by_rank.get(rank)
            if row is None or not names:
                return []
            if row.columns != columns:
                columns = row.columns
                logged = {column.series for column in columns}
                names = [series for series in names if series in logged]
        return names

    def ranks_with(self, series: Series) -> set[int]:
        return {rank for rank in self.by_rank.ranks() if self.logged_by_all([series], [rank])}

    def merged(self, names: list[Series]) -> list[Point]:
        """In the order of the run's names, whichever rank's points came first."""
        found = combine_rows(self.by_rank.rows())
        points = {series: across.point() for series, across in found.items()}
        self.overlap.retime(list(points.values()))
        return [points[series] for series in sorted(names, key=_INDEX)]


class Merger:
    """Points that have gone out are kept for a while, so that a late rank revises them exactly.

    The steps of the rows that it takes and gives are moments.
    """

    def __init__(self, counts: Callable[[int], bool] = lambda rank: True) -> None:
        self._waiting: dict[int, StepPoints] = {}
        self._kept: OrderedDict[int, tuple[StepPoints, int]] = OrderedDict()  # with its points
        self._kept_points = 0
        self._forgotten = -1  # a lagging rank's rows up to here have nothing left to join
        self._highest = -1  # of the training rows that went out
        self._last_end = 0.0  # of those, on any rank
        self.apart = Apart(counts)

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def add(self, rank: int, rows: list[StepRow], now: float) -> int:
        """Gives the number of points that came too late."""
        too_late = 0
        for row in rows:
            if row.step <= self._forgotten and row.kind != "late":
                too_late += row.size
                continue
            moment = self._waiting.get(row.step)
            if moment is None:
                moment, size = self._kept.pop(row.step, (StepPoints(), 0))
                self._waiting[row.step] = moment
                self._kept_points -= size
            moment.add(rank, row, now)
        return too_late

    def release(self, standing: Standing, now: float, *, force: bool = False) -> list[StepRow]:
        done = min([standing.done[rank] for rank in standing.awaited], default=NEVER)
        reached = min([standing.reached[rank] for rank in standing.awaited], default=NEVER)
        rows = []
        for step in sorted(self._waiting):
            moment = self._waiting[step]
            for kind in [kind for kind in KINDS if kind in moment.waiting]:
                waiting = moment.waiting[kind]
                is_overdue = now - waiting.since > PATIENCE_S
                if kind == "current":
                    is_ready = step <= done or (is_overdue and step not in standing.in_step)
                elif kind == "pass":
                    is_ready = (step < reached or is_overdue) and step not in standing.in_pass
                else:
                    is_ready = is_overdue
                if is_ready or force:
                    names = list(moment.waiting.pop(kind).names)
                    if kind == "current" and step > self._highest:
                        self._last_end = moment.overlap.follow(self._last_end)
                else:
                    names = [] if kind == "current" else _take_whole(moment, kind, standing.awaited)
                if names:
                    rows.append(waiting.row(step, kind, moment.merged(names)))
                    if kind == "current" and moment.by_rank.count == len(standing.done):
                        self.apart.take_step_of_all_ranks()
                    elif kind != "late" and standing.has_company:
                        self.apart.take(step, names, moment.ranks_with)
            if not moment.waiting:
                self._keep(step)
        self._forget(standing)
        self._label(rows, standing)
        self._highest = max([self._highest] + [row.step for row in rows if row.kind == "current"])
        return rows

    def peek(self, standing: Standing) -> list[StepRow]:
        """The waiting points as they stand, if they have changed since the last look."""
        rows = []
        for step, moment in sorted(self._waiting.items()):
            for kind, waiting in moment.waiting.items():
                if names := [series for series, is_news in waiting.names.items() if is_news]:
                    waiting.names, waiting.columns = dict.fromkeys(waiting.names, False), None
                    rows.append(waiting.row(step, kind, moment.merged(names)))
                    rows[-1].is_provisional = True
        return self._label(rows, standing)

    def overdue(self, standing: Callable[[], Standing], now: float) -> list[StepRow]:
        """The points that a rank's long step or pass is holding up, as they stand."""
        moments = self._waiting.values()
        if all(now - each.since <= PATIENCE_S for m in moments for each in m.waiting.values()):
            return []
        rows = [
            waiting.row(step, kind, moment.merged(list(waiting.names)))
            for step, moment in self._waiting.items()
            for kind, waiting in moment.waiting.items()
        ]
        return self._label(rows, standing())

    def waiting_passes(self) -> set[int]:
        return {step for step, moment in self._waiting.items() if "pass" in moment.waiting}

    def _label(self, rows: list[StepRow], standing: Standing) -> list[StepRow]:
        """Say how many ranks are in each row that lacks some, and which rows revise a past step."""
        done, reached = sorted(standing.done), sorted(standing.reached)
        for row in rows:
            lacking = bisect.bisect_left(done if row.kind == "current" else reached, row.step)
            if lacking and standing.has_company:
                row.ranks = max(len(done) - lacking, 1)
            if row.kind == "current" and row.step < self._highest:
                row.kind = "late"
        return rows

    def _keep(self, step: int) -> None:
        moment = self._waiting.pop(step)
        size = moment.by_rank.points + moment.by_rank.gaps() // 2  # a point takes 16 bytes
        self._kept[step] = moment, size
        self._kept_points += size

    def _forget(self, standing: Standing) -> None:
        slowest = min(standing.done)
        most = _KEPT_POINTS_FOR_LAGGARDS if standing.has_company else 2 * _KEPT_POINTS
        while len(self._kept) > 1 and self._kept_points > _KEPT_POINTS:
            step = next(iter(self._kept))
            if step >= slowest:
                if self._kept_points <= most:
                    break
                self._forgotten = max(self._forgotten, min(step, standing.done[0] - 1))
            self._kept_points -= self._kept.pop(step)[1]


def _take_whole(moment: StepPoints, kind: str, ranks: list[int]) -> list[Series]:
    """The waiting names that all these ranks have logged. They wait no longer."""
    waiting = moment.waiting[kind]
    names = moment.logged_by_all(list(waiting.names), ranks)
    waiting.columns = None
    for series in names:
        del waiting.names[series]
    if not waiting.names:
        del moment.waiting[kind]
    return names
