"""Progress lines and the live display's status: what to say, and how often."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container
from typing import Any, Final

from evbus._bus.internal import Drained, Emit, Flush, Handlers, LoopEnded, Tick
from evbus._core import text
from evbus._core.clock import Clock
from evbus._subscribers import wording
from evbus._subscribers.eta import Eta
from evbus._subscribers.events import Ended, Line, MergedRows, RowsGoOn
from evbus._subscribers.meters import Meters
from evbus._subscribers.position import Position
from evbus._values.names import ETA, timed_split
from evbus._values.points import Point, Series
from evbus._values.rows import StepRow, count_points
from evbus.sinks import _shown
from evbus.sinks._base import Note

# A line per window, or per pass. After the first few, no more often than _CALM_S; and however
# slow the steps are, no more seldom than _SILENCE_S.
_BURST: Final = 10
_MAX_SPLITS: Final = 64
_CALM_S: Final = 10.0
_SILENCE_S: Final = 30.0
_MAX_HELD: Final = 250_000  # points


class _Pacer:
    """A token bucket."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._free_at = -math.inf
        self._spoke = clock() - (_SILENCE_S - _CALM_S)

    def allows(self) -> bool:
        now = self._clock()
        free_at = max(self._free_at, now - (_BURST - 1) * _CALM_S)
        if free_at > now:
            return False
        self._free_at, self._spoke = free_at + _CALM_S, now
        return True

    def is_overdue(self) -> bool:
        return self._clock() - self._spoke >= _SILENCE_S and self.allows()


class TrainingLines:
    """A line for each window of steps."""

    def __init__(self, emit: Emit, clock: Clock, position: Position, eta: Eta, window: int) -> None:
        self._emit, self._position, self._eta = emit, position, eta
        self._steps = window  # in a window
        self._window = window  # how far those advance the step, with a stride
        self._pacer = _Pacer(clock)
        self._unsaid: list[StepRow] = []
        self._rare: dict[Series, Point] = {}  # each name's last, of rows that no line covers
        self._held = 0  # points
        self._step = 0  # of the newest row

    def handlers(self) -> Handlers:
        return {
            MergedRows: self._take,
            RowsGoOn: self._set_step,
            Tick: self._say_overdue,
            Flush: self._say_overdue,
            Ended: self._finish,
        }

    def _take(self, event: MergedRows) -> None:
        if not event.is_repeat:
            self._take_rows(event.rows)

    def _take_rows(self, rows: list[StepRow]) -> None:
        may_speak, self._window = True, self._steps * self._position.stride()
        for row in rows:
            if row.is_pass:
                continue
            self._unsaid.append(row)
            self._held += row.size
            if row.kind == "current" and not row.is_partial:
                ends_window = row.step // self._window > self._step // self._window
                self._step = row.step
                if ends_window and may_speak:
                    may_speak = self._pacer.allows()
                    if may_speak:
                        self._say(row.step)
        self._forget()

    def _forget(self) -> None:
        """Drop the rows that no line will cover any more."""
        count = 0
        while count + 1 < len(self._unsaid):  # the newest stays
            row = self._unsaid[count]
            if row.step > self._step - self._window and self._held <= _MAX_HELD:
                break
            self._held -= row.size
            count += 1
        self._keep_rare(self._unsaid, count)
        del self._unsaid[:count]

    def _keep_rare(self, rows: list[StepRow], count: int) -> None:
        """Of the first `count` rows, so that the next line has a value that is seldom logged."""
        for index in range(count):
            row = rows[index]
            if index + 1 == len(rows) or row.columns is not rows[index + 1].columns:
                for place in range(row.size):
                    if row.columns[place].rule.is_logged:
                        self._rare[row.columns[place].series] = row.point(place)

    def _set_step(self, event: RowsGoOn) -> None:
        if event.step < self._step:
            self._finish()
        self._step = event.step

    def _say_overdue(self, _: object) -> None:
        if self._unsaid and self._pacer.is_overdue():
            self._finish()

    def _finish(self, _: object = None) -> None:
        """Say what there is of the window under way."""
        if self._unsaid:
            self._say(max(self._step, self._unsaid[-1].step))

    def _say(self, step: int) -> None:
        """A line for the rows up to `step`, back to the last line or to the window's start."""
        start = (step - self._window) or -1  # the first window also has any step 0
        rows = [row for row in self._unsaid if start < row.step <= step]
        older = [row for row in self._unsaid if row.step <= start]
        self._keep_rare(older, len(older))
        self._unsaid = [row for row in self._unsaid if row.step > step]
        self._held = count_points(self._unsaid)
        values, self._rare = wording.of_rows(rows, (), self._rare.values()), {}
        if values.has_logged or values.paces:
            head = f"[train] step {wording.fraction(step, self._eta.total_steps)}"
            eta_s = None if self._eta.total_steps is None else _last_eta(rows)
            self._emit(Line(wording.progress(step, head, values, "train", eta_s)))


def _last_eta(rows: list[StepRow]) -> float | None:
    for row in rows[::-1]:
        for place in range(row.size):
            if row.columns[place].series.name == ETA:
                return row.value(place)
    return None


class PassLines:
    """A line for each pass that has ended, and now and then for one that takes long."""

    def __init__(
        self, emit: Emit, clock: Clock, position: Position, waiting: Callable[[], Container[int]]
    ) -> None:
        """`waiting` gives the steps of passes whose rows still wait for other ranks."""
        self._emit, self._position, self._waiting = emit, position, waiting
        self._pacer = _Pacer(clock)  # for a pass that takes long
        # One for each split, so that a suite of short evaluations has a line for each.
        self._end_pacer = functools.lru_cache(_MAX_SPLITS)(lambda split: _Pacer(clock))
        self._rows: list[StepRow] = []
        self._ended: list[tuple[str, int]] = []  # split and step of passes with no line yet

    def handlers(self) -> Handlers:
        return {
            MergedRows: self._take,
            LoopEnded: self._end_pass,
            RowsGoOn: self._say_ended,  # as the passes after it may be at the same steps
            Drained: self._say_ended,
            Tick: self._say_long,
            Flush: self._say_long,
        }

    def _take(self, event: MergedRows) -> None:
        if not event.is_repeat:
            self._rows += _of_passes(event.rows)

    def _end_pass(self, event: LoopEnded) -> None:
        if event.loop.is_pass:
            self._ended.append((event.loop.split, event.loop.step))

    def _say_ended(self, _: object) -> None:
        if not (self._ended or self._rows):
            return
        waiting = self._waiting()
        under_way = [(loop.split, loop.step) for loop in self._position.passes]
        # Its rows are all that is seen of a pass that only other ranks ran.
        timed = dict.fromkeys(each for row in self._rows if (each := _timed_pass(row)))
        self._ended += [each for each in timed if each not in {*self._ended, *under_way}]
        splits = {split for split, _ in [*self._ended, *under_way]}
        # Passes of one split and step share their rows, and so a line.
        said = [each for each in dict.fromkeys(self._ended) if each[1] not in waiting]
        for split, step in said:
            if self._end_pacer(split).allows():
                others = tuple(f"{other}/" for other in splits - {split})
                rows = [row for row in self._rows if row.step == step]
                values = wording.of_rows(rows, others)
                if values.has_logged or values.paces:
                    self._emit(Line(wording.progress(step, _head(split, step), values, split)))
        self._ended = [each for each in self._ended if each[1] in waiting]
        steps = {step for _, step in [*self._ended, *under_way]}
        # A pass that flushes at each batch has a row for each, and only the last few matter.
        kept = [row for row in self._rows if row.step in steps and _timed_pass(row) not in said]
        self._rows = kept[-1000:]

    def _say_long(self, _: object) -> None:
        for progress in self._position.passes.values():
            loop = progress.loop
            if progress.last - loop.began >= _CALM_S and self._pacer.is_overdue():
                done = wording.fraction(progress.done, loop.total)
                head = f"{_head(loop.split, loop.step)}  batch {done}"
                none = wording.Values()
                self._emit(Line(wording.progress(loop.step, head, none, "", progress.left_s)))


def _of_passes(rows: list[StepRow]) -> list[StepRow]:
    return [row for row in rows if row.is_pass]


def _timed_pass(row: StepRow) -> tuple[str, int] | None:
    for column in row.columns:
        if column.rule.role == "step_time" and (split := timed_split(column.series.name)):
            return split, row.step
    return None


def _head(split: str, step: int) -> str:
    return f"[{text.one_line(split)}] step {step:,}"


def status(position: Position, meters: Meters, eta: Eta) -> Note:
    """Where each loop stands, and the recent values: what the live display draws."""
    values = wording.latest(meters)
    step, loop = position.step, position.training
    total, left_s = eta.total_steps, eta.left_s(step)
    if total is None and loop and loop.total is not None and step <= loop.step + loop.total:
        total = loop.step + loop.total  # with no `total_steps`, the end of this epoch
        left_s = None if eta.pace_s is None else (total - step) * eta.pace_s
    loops = [_bar("train", step, total, left_s, wording.pace(values.paces, "train"))]
    for each in position.passes.values():
        loops.append(_bar(each.loop.split, each.done, each.loop.total, each.left_s, ""))
    data = values.data("train")
    data.update(loops=loops, values=_shown.pairs(data, values.usual[: wording.MOST_SHOWN]))
    said = f"[train] step {wording.fraction(step, total)}"
    return Note("status", step, said, data)


def _bar(
    split: str, done: int, total: int | None, eta_s: float | None, pace: str
) -> dict[str, Any]:
    return {"split": split, "done": done, "total": total, "eta_s": eta_s, "pace": pace}
