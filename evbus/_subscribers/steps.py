"""From events to rows: which step an event lands on, and the moment that each row goes out.

The step is decided by the order of the queue alone. So it does not depend on when the bus woke,
and a thread that logs while another advances the step can never reopen a finished row.
"""

from __future__ import annotations

import time
from typing import Any, Final

from evbus._bus.compact import (
    BatchEnded,
    Compact,
    Logged,
    LoopInfo,
    Measured,
    MediaLogged,
    SpanEnded,
    StepBegan,
)
from evbus._bus.dispatcher import Dispatcher, Taker
from evbus._bus.internal import Drained, Flush, Handlers, LoopEnded, LoopStarted, StepSet, Tick
from evbus._core.clock import Clock
from evbus._subscribers.events import Ending, OwnRows
from evbus._subscribers.open_row import OpenRow
from evbus._subscribers.position import PassProgress, Position
from evbus._values import rules
from evbus._values.points import Column
from evbus._values.rows import RowWriter, StepRow

_SPAN: Final = rules.DURATION
_BATCH_POINTS: Final = 16_384  # go on together, and take a sink about a millisecond
_ROLLBACK_GAP_S: Final = 3e-6  # a reader tells what came before by times that are rounded to 1 µs


class StepReached:
    """The first event of a new step. `Steps` publishes one instance again and again."""

    step: int
    time: float
    is_named: bool  # by a `log` call, as opposed to counted by evbus


class Steps(Taker):
    def __init__(self, dispatcher: Dispatcher, position: Position, clock: Clock) -> None:
        self.lost = 0  # media with no room
        self.too_late = 0  # events that came while the run was closing
        self._dispatcher = dispatcher
        self._position = position
        self._clock = clock
        self._to_unix = time.time() - clock()
        self._latest = self._earliest = 0.0  # the last event's time, and the least for the next
        # Only these rows can still grow: the current step's, one for each pass under way, and the
        # last one that the program, evbus itself and each background pass have named out of turn.
        self._current = OpenRow("current", -1)
        self._late: dict[int, OpenRow] = {}
        self._passes: dict[LoopInfo, OpenRow] = {}
        self._writer = RowWriter()
        self._finished: list[StepRow] = []
        self._finished_points = 0
        self._reached = StepReached()
        self._is_driven = False  # as opposed to counted, by bare logs
        self._begun_step = 0
        self._first_step = -1

    def handlers(self) -> Handlers:
        return {
            Compact: self,
            LoopStarted: self._start_loop,
            LoopEnded: self._end_loop,
            StepSet: self._set_step,
            Drained: self._publish,
            Tick: self._tick,
            Flush: self._send_open_rows,
            Ending: self._end,
        }

    def take(self, event: Any) -> None:
        row = self._place(event)
        if self._position.has_ended:
            self.too_late += isinstance(event, Logged)
            self.too_late += len(event.media) if isinstance(event, MediaLogged) else 0
        elif type(event) is SpanEnded:
            self._add_span(row, event)
        elif type(event) is Logged:
            self._add_values(row, event)
        elif type(event) is StepBegan:
            self._begin_step(event)
        elif type(event) is BatchEnded:
            self._add_batch(row, event)
        elif type(event) is Measured:
            self._add_measured(row, event)
        elif type(event) is MediaLogged:
            self.lost += event.refused

    def last_done(self) -> int:
        """The last step whose row is out."""
        return self._current.step - (self._position.in_step or self._current.has_news)

    def unfinished(self) -> list[StepRow]:
        """What has not gone out of the rows that a loop holds open."""
        held = [*self._passes.values(), *([self._current] if self._position.in_step else [])]
        return [news for row in held if row.has_news and (news := row.news(self._writer))]

    def _place(self, event: Compact) -> OpenRow:
        """Give the event its step and its Unix time, and find its row."""
        position = self._position
        self._latest = event.unix_time = max(event.time + self._to_unix, self._earliest)
        if event.moves_step:
            position.current = max(position.current, event.step)
            position.step = max(position.step, event.step)
            self._is_driven, position.is_counted = not event.is_bare, event.is_bare
        elif event.step < 0:
            event.step = position.current
        row = self._current
        if row.step != position.current:
            self._advance(event)
        if event.in_pass is not None:
            row = self._passes.get(event.in_pass) or self._late_row(event)
        elif event.step != row.step:
            row = self._late_row(event)
        if event.is_bare:
            position.current = max(position.current, event.step + 1)
        return row

    def _advance(self, event: Compact) -> None:
        step = self._position.current
        if self._first_step < 0:
            self._first_step = step
        for row in self._late.values():
            if row.step < self._current.step:  # so that steps rise
                self._send(row)
        self._finish(self._current, step)
        for row in self._late.values():
            if row.step == step:
                self._finish(row, -1)
        if event.step == step and event.in_pass is None:
            self._reached.step = step
            self._reached.time = event.time
            self._reached.is_named = type(event) is not StepBegan and not event.is_bare
            self._dispatcher.emit(self._reached)

    def _late_row(self, event: Compact) -> OpenRow:
        row = self._late.get(event.named_by)
        if row is None:
            for row in self._late.values():  # so that steps rise
                self._send(row)
            row = self._late[event.named_by] = OpenRow("late", event.step)
        elif row.step != event.step:
            self._finish(row, event.step)
        return row

    def _begin_step(self, event: StepBegan) -> None:
        if event.in_pass is None:
            self._position.in_step, self._begun_step = True, event.step

    def _add_values(self, row: OpenRow, event: Logged) -> None:
        if row.is_late and row.step == self._first_step:
            self._start_over(event.columns)
        if event.awaits_weight and not row.is_late:
            row.totals.add_unweighed(event.columns, event.values)
        else:
            row.totals.add_all(event.columns, event.values, event.weight)
        if event.columns:
            row.touch(event.unix_time)

    def _start_over(self, columns: list[Column]) -> None:
        """The program is back at its first step, as for a new fold. Folds must not be averaged."""
        current = self._current
        if not self._position.in_step and current.totals.has_any(columns):
            for row in self._late.values():
                if row.totals.overlaps(current.totals):
                    self._finish(row, row.step)
            self._finish(current, current.step)

    def _add_measured(self, row: OpenRow, event: Measured) -> None:
        for column, value in event.values.items():
            row.totals.add(column, value, 1.0)
        row.touch(event.unix_time)

    def _add_span(self, row: OpenRow, event: SpanEnded) -> None:
        rule = _SPAN if event.in_pass is None else _SPAN.as_evaluation
        row.totals.add(event.series.column(rule), event.seconds, 1.0)
        row.touch(event.unix_time)

    def _add_batch(self, row: OpenRow, event: BatchEnded) -> None:
        if row.totals.weigh(event.size if event.size == event.size else 1.0):  # NaN is unknown
            row.has_news = True
        if event.loop.drives:
            self._position.in_step = not event.ends_step
            # A program that numbers the step itself may have set it back by one. If it has gone
            # further, it has given the step up, whose times are not those of the earlier one.
            if row.step >= self._begun_step - event.loop.stride:
                row.add_batch(event)
        elif event.loop.is_pass:
            row.add_batch(event)
            if (progress := self._position.passes.get(event.loop)) is not None:
                progress.add_batch(event.time)

    def _start_loop(self, event: LoopStarted) -> None:
        loop = event.loop
        if loop.is_pass:
            self._passes[loop] = OpenRow("pass", loop.step)
            self._position.passes[loop] = PassProgress(loop)
        elif loop.drives:
            self._position.training = loop

    def _end_loop(self, event: LoopEnded) -> None:
        if event.loop.drives:
            self._position.in_step = False
        elif (row := self._passes.pop(event.loop, None)) is not None:
            del self._position.passes[event.loop]
            if (late := self._late.pop(event.loop.number, None)) is not None:
                self._finish(late, -1)
            # The step goes first if the pass replaces its points, or could be blamed for its fault.
            own = self._current.totals
            if row.step == self._current.step and (
                row.totals.overlaps(own) or not (own.are_finite() or row.totals.are_finite())
            ):
                self._send(self._current)
            self._finish(row, -1)

    def _set_step(self, event: StepSet) -> None:
        if event.step < self._current.step:  # the open rows must not take what follows
            self._send_open_rows()
            self._current.restart(-1)
            self._late.clear()
            self._earliest = self._latest + _ROLLBACK_GAP_S
        self._publish()
        self._position.was_set_back = self._is_driven and event.step < self._position.step
        self._position.current = self._position.step = event.step
        self._position.is_counted = False

    def _tick(self, _: Tick) -> None:
        """A row that no loop holds open waits one tick for more, and so is out within a second."""
        for row in [*self._late.values(), *([] if self._position.in_step else [self._current])]:
            if row.has_waited:
                self._send(row)
            row.has_waited = row.has_news
        self._publish()
        # The clocks part when a laptop sleeps. Following only such leaps keeps time stamps from
        # jittering, and reading the wall clock first keeps a pre-emption from passing for one.
        to_unix = time.time() - self._clock()
        if to_unix > self._to_unix + 1.0:
            self._to_unix = to_unix

    def _end(self, _: Ending) -> None:
        self._send_open_rows()
        self._position.has_ended = True

    def _send_open_rows(self, _: object = None) -> None:
        for row in [*self._late.values(), self._current, *self._passes.values()]:
            self._send(row)
        self._publish()

    def _send(self, row: OpenRow) -> None:
        """As it stands. It stays open, so that a further value revises its point exactly."""
        if row.has_news:
            if (news := row.news(self._writer)) is not None:
                news.is_partial = row is self._current and self._position.in_step
                self._finished.append(news)
                self._finished_points += news.size
            row.mark_sent()

    def _finish(self, row: OpenRow, next_step: int) -> None:
        news = row.news(self._writer) if row.has_news else None
        row.restart(next_step)
        if news is not None:
            self._finished.append(news)
            self._finished_points += news.size
            if self._finished_points >= _BATCH_POINTS:
                self._publish()

    def _publish(self, _: object = None) -> None:
        if self._finished:
            rows, self._finished, self._finished_points = self._finished, [], 0
            self._dispatcher.emit(OwnRows(rows))
