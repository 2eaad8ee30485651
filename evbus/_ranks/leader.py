"""Rank 0: merge every rank's points, and pass on the others' alerts and errors."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Final

from evbus._bus.internal import Emit, Report
from evbus._core.cause import Cause
from evbus._core.checks import MAX_STEP
from evbus._core.clock import Deadline
from evbus._core.events import Alert
from evbus._ranks import wire
from evbus._ranks.across import combine_totals
from evbus._ranks.collector import Collector
from evbus._ranks.link import Outcome, RunId
from evbus._ranks.member import Member
from evbus._ranks.merger import Merger, Standing
from evbus._ranks.pace import Pace
from evbus._ranks.roster import Roster
from evbus._ranks.stacks import Traces
from evbus._ranks.undriven import Undriven
from evbus._ranks.wire import NEVER, Letter, LoopTotals, Place
from evbus._subscribers.alerts.limit import KINDS, AlertGate
from evbus._subscribers.events import MergedRows, RankRows, RowsGoOn
from evbus._subscribers.position import Position
from evbus._values.names import ETA, Names
from evbus._values.points import Point, Series
from evbus._values.rows import RowWriter, StepRow, count_points, last_step
from evbus._values.scalars import NotScalar

_ABOUT_OTHERS: Final = ("rank_lost", "rank_back", "rank_apart", "straggler")
_COLLECT_S: Final = 1.0  # at most, as the store may be frozen
_BLOCK_POINTS: Final = 4096
_LETTERS_AT_ONCE: Final = 32  # so that their rows are still in the cache for each subscriber


class Leader(Member):
    def __init__(
        self,
        emit: Emit,
        position: Position,
        last_done: Callable[[], int],
        run: RunId,
        report: Report,
        names: Names,
        chosen: Container[int] | None,
    ) -> None:
        """Only `chosen` ranks' values and counts are merged."""
        super().__init__(emit, position, last_done)
        self.link: Collector = Collector(run)
        self._names, self._chosen = names, chosen
        self._merger = Merger(self._counts)
        self._writer = RowWriter(_BLOCK_POINTS)  # one for all, so that like rows share columns
        self._pace = Pace()
        self._traces = Traces()
        self._pass_on = AlertGate(super().alert, self._now)  # the other ranks' alerts
        self._roster = Roster(self.link, report)
        self._series: dict[int, list[Series | None]] = defaultdict(list)  # by rank and number
        self._rewinds: deque[tuple[int, int, bool]] = deque()  # era, step, declared
        self._causes: list[Cause] = []  # in the order that rank 0 learned of them
        self._undriven = Undriven(self._merger.apart.tell)
        self._output_era = 0
        self._is_through = self._is_finished = False  # this rank's training, and the merging

    def take(self, rows: list[StepRow]) -> None:
        self._add([(0, [_in_era(row, self._era) for row in rows] if self._era else rows)])
        self._undriven.take(0, rows, self._position.is_counted)
        if not self.link.has_job:
            self._release(force=True)

    def remember(self, rows: list[StepRow]) -> None:
        """The sinks had these before the job came to light, and other ranks may yet revise them."""
        self._add([(0, rows)])
        self._merger.release(self._standing(), self._now(), force=True)

    def alert(self, alert: Alert) -> None:
        # A run can break before any other rank has been heard from.
        is_one_of_many = self.link.has_company or (self.link.has_job and alert.kind in KINDS)
        if is_one_of_many and alert.kind not in _ABOUT_OTHERS:
            alert = dataclasses.replace(alert, text=f"rank 0: {alert.text}")
        super().alert(alert)

    def error(self, step: int, trace: str) -> None:
        if labelled := self._traces.label(0, trace) if self.link.has_job else trace:
            super().error(step, labelled)

    def set_step(self, step: int, *, declared: bool, is_rewind: bool) -> None:
        if is_rewind:
            self._next_era()
        if is_rewind or self._rewinds:  # the output hears of it after the rows before it
            self._rewinds.append((self._era, step, declared))
        else:
            self._emit(RowsGoOn(step, declared))

    def tick(self) -> None:
        if not self._is_finished:
            self._read_letters(self._pace.ahead)
            self._pace.review(self._now())
            self._pass_on.say_counts()
            self._release()
            self._roster.review()

    def flush(self) -> None:
        """Rows that lack other ranks go to the sinks as they stand, and again when whole."""
        self._read_letters()
        self._release()
        rows = self._merger.peek(self._standing())
        if rows := [wire.in_steps(row) for row in rows if _era_of(row) == self._output_era]:
            self._emit(MergedRows(rows, self._world(), is_repeat=True))

    def end(self, status: str, step: int, losses: str, cause: Cause | None) -> None:
        self._is_through = status == "finished"
        if cause:
            self._read_letters()
            self._causes.append(cause)

    def first_cause(self, own: Cause | None) -> Cause | None:
        """One rank's exception brings the others a broken collective, or the launcher's signal."""
        return min(self._causes, key=lambda cause: cause["type"] is None, default=own)

    def finish(self, status: str) -> str:
        self._read_letters()
        self._release(force=True)
        self._is_finished = True
        self._pass_on.say_counts(is_last=True)
        self._roster.review(is_last=True)
        statuses = {status, *self._roster.statuses.values()}
        is_whole = statuses == {"finished"} and len(self._roster.statuses) == len(self.link.peers)
        if alert := self._merger.apart.news(have_all_finished=is_whole):
            self._emit(alert)
        return next((worst for worst in ("failed", "interrupted") if worst in statuses), status)

    def exchange(self, sample: Mapping[str, float]) -> Sequence[Mapping[str, float]]:
        return self.link.samples()

    def furthest(self) -> int:
        moment = self._roster.furthest()
        return moment & MAX_STEP if moment >= self._era else 0

    def overdue(self) -> list[StepRow]:
        return [*map(wire.in_steps, self._merger.overdue(self._standing, self._now()))]

    def waiting_passes(self) -> Collection[int]:
        return {moment & MAX_STEP for moment in self._merger.waiting_passes()}

    def is_behind(self) -> bool:
        return 0 in self._pace.ahead

    def collect(self, deadline: Deadline) -> None:
        if self.link.has_company:
            self.link.wait_for_a_round(Deadline(min(deadline.left_s / 2, _COLLECT_S)))

    def part(self, status: str, deadline: Deadline) -> None:
        self.link.close(deadline, is_patient=status == "finished")
        self._has_parted = True

    def _has_company(self) -> bool:
        return self.link.has_company if self._has_parted else self.link.has_job

    def _agree(self, question: str, totals: LoopTotals, deadline: Deadline) -> Outcome:
        def merge(others: Mapping[int, LoopTotals]) -> dict[str, float]:
            everyone = {0: totals, **others}.items()
            return combine_totals({rank: each for rank, each in everyone if self._counts(rank)})

        return self.link.agree(question, merge, deadline)

    def _counts(self, rank: int) -> bool:
        return self._chosen is None or rank in self._chosen or not self.link.has_job

    def _world(self) -> int:
        return 1 + len(self.link.peers) * self.link.has_company

    def _add(self, batches: list[tuple[int, list[StepRow]]]) -> None:
        if self._chosen is not None:
            batches = [(r, rows if self._counts(r) else _times_in(rows)) for r, rows in batches]
        if batches := [batch for batch in batches if batch[1]]:
            self._emit(RankRows(batches, 1 + len(self.link.peers)))
        now = self._now()
        for rank, rows in batches:
            self._pace.take(rank, last_step(rows), count_points(rows), now)
            self.lost += self._merger.add(rank, rows, now)

    def _read_letters(self, held: Collection[int] = ()) -> None:
        letters = self.link.letters(held)
        for at in range(0, len(letters), _LETTERS_AT_ONCE):
            some = letters[at : at + _LETTERS_AT_ONCE]
            batches = [(letter.rank, self._rows_of(letter)) for letter in some]
            for letter, (rank, rows) in zip(some, batches, strict=True):
                self._undriven.take(rank, rows, letter.place.is_counted)
            self._add(batches)
        for letter in letters:
            self._roster.take(letter)
            if letter.cause:
                self._causes.append(letter.cause)
            for kind, step, text in letter.notes:
                if kind:
                    self._pass_on(Alert(kind=kind, step=step, text=f"rank {letter.rank}: {text}"))
                elif labelled := self._traces.label(letter.rank, text):
                    super().error(step, labelled)

    def _rows_of(self, letter: Letter) -> list[StepRow]:
        series = self._series[letter.rank]
        if letter.names:
            series += map(self._admit, letter.names)
        return wire.unpack_rows(letter.body, series, self._writer)

    def _admit(self, name: str) -> Series | None:
        try:
            return None if name == ETA else self._names.admit(name)
        except NotScalar:
            self._names.rejected += 1
            return None

    def _standing(self) -> Standing:
        own = Place(NEVER, NEVER) if self._is_through else self._place()
        return self._roster.standing(own)

    def _release(self, *, force: bool = False) -> None:
        if self._merger.is_idle:
            return
        released = self._merger.release(self._standing(), self._now(), force=force)
        for era, rows in itertools.groupby(released, _era_of):
            self._deliver(era, list(rows))
        if alert := self._merger.apart.news():
            self._emit(alert)

    def _deliver(self, era: int, rows: list[StepRow]) -> None:
        while self._rewinds and self._rewinds[0][0] <= era:
            self._output_era, step, declared = self._rewinds.popleft()
            self._emit(RowsGoOn(step, declared))
        if era < self._output_era:  # it would pass for a point of the new history
            self.lost += count_points(rows)
        else:
            self._emit(MergedRows([*map(wire.in_steps, rows)], self._world()))


def _era_of(row: StepRow) -> int:
    return row.step & ~MAX_STEP


def _in_era(row: StepRow, era: int) -> StepRow:
    moved = row.with_points(row.points)
    moved.step += era
    return moved


def _times_in(rows: list[StepRow]) -> list[StepRow]:
    """Times come from all ranks, also from those whose values are not merged."""
    kept = [row.with_points([*filter(_is_time, row.points)]) for row in rows]
    return [row for row in kept if row.size]


def _is_time(point: Point) -> bool:
    return point.rule.role in ("step_time", "duration") or point.series.name == ETA
