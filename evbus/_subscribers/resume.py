"""Noticing that training goes over steps it has been over before.

Loading a state proves nothing, as a script that only evaluates loads one too. The proof is a new
point on one of the *curves*: the names that training logs at most of its steps.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

from evbus._bus.compact import MediaLogged
from evbus._bus.internal import Drained, Emit, Handlers
from evbus._rundir.record import MOST_ROLLBACKS
from evbus._subscribers import prominence
from evbus._subscribers.events import Curves, Ended, MergedRows, Opened, RowsGoOn
from evbus._subscribers.meters import Meters, Window
from evbus._values.names import ETA, STEP_TIME
from evbus._values.points import Column
from evbus._values.rows import StepRow, last_step
from evbus.sinks._base import Note

_MAX_CURVES: Final = 64
_SURE_POINTS: Final = 8
_AFTER_BARE_LOGS: Final = (
    " Each log call until now had counted as a step. To keep such values, give them other names."
)


@dataclass(slots=True)
class _Watch:
    """The names whose next point is the proof."""

    names: set[str]
    rollback_from: int | None = None  # the step that this attempt had reached
    since: float | None = None  # the time of the first point after the watch began
    after_bare_logs: bool = False  # which had counted that far
    # The highest step that this attempt had results for, if it then loaded an earlier state before
    # any training. A resume up to there is a rollback too.
    left_at: int = -1


class Resume:
    """Publishes a `resume` or `rollback` note, ahead of the rows that supersede earlier ones."""

    def __init__(self, emit: Emit, meters: Meters, stride: Callable[[], int]) -> None:
        self._emit, self._meters, self._stride = emit, meters, stride
        self._done: int | None = None  # as the program declared
        self._media_since = math.inf  # the time of the first media after the step was set
        self._start(Opened({}))

    def handlers(self) -> Handlers:
        return {
            Opened: self._start,
            RowsGoOn: self._set_step,
            MediaLogged: self._note_media,
            MergedRows: self._take,
            Drained: self._review,
            Ended: self._review,
        }

    def is_settled(self) -> bool:
        """False while a resume may be coming, and throughout an attempt that only evaluates."""
        return self._watch is None

    def began_at_0(self) -> bool:
        """Whether an earlier attempt's training, which this one goes on with, has a step 0."""
        return bool(self._inherited) and self._first_step == 0

    def _start(self, event: Opened) -> None:
        self._curves: list[str] = list(event.curves.get("curves", []))
        self._first_step: int | None = event.curves.get("first_step")
        self._inherited = list(self._curves)
        self._watch = _Watch({*self._curves, STEP_TIME}) if self._curves else None
        self._is_training = not self._curves  # as opposed to adding results to a finished run
        self._reached: int | None = None  # by this attempt's training
        self._furthest = -1  # the highest step of its rows before that, once it has loaded a state
        self._rows = self._review_at = self._rollbacks = 0
        self._attempt = event.attempt

    def _set_step(self, event: RowsGoOn) -> None:
        self._media_since = math.inf
        self._done = event.step if event.is_declared and event.step else None
        if self._reached is not None and event.step < self._reached:
            pending = self._watch.rollback_from if self._watch else None
            names = {*self._inherited, *self._dense()}
            self._watch = _Watch(names, max(self._reached, pending or 0))
            was_driven = event.is_declared or event.step or self._meters.count(STEP_TIME)
            self._watch.after_bare_logs = not was_driven
        elif self._watch and self._watch.rollback_from is None and event.step < self._furthest:
            self._watch = _Watch(self._watch.names, left_at=self._furthest)

    def _note_media(self, event: MediaLogged) -> None:
        self._media_since = min(self._media_since, event.unix_time)

    def _take(self, event: MergedRows) -> None:
        rows = event.rows
        if self._watch is not None:
            self._look_for_proof(self._watch, rows)
        if not rows[0].is_provisional:
            self._rows += len(rows)
            if self._is_training and (reached := _reach(rows)) >= 0:
                self._reached = reached
        elif self._first_step is None and not self._inherited:
            self._guess_curves(rows)

    def _guess_curves(self, rows: list[StepRow]) -> None:
        """A flush has written the first rows, which wait for other ranks, and a kill may follow."""
        rows = [row for row in rows if row.kind == "current"]
        columns = (column for row in rows for column in row.columns if not column.is_evaluation)
        counts = Counter(column.series.name for column in columns if _may_be_curve(column))
        if curves := [name for name in counts if counts[name] > max(len(rows) / 2, _SURE_POINTS)]:
            self._curves, self._first_step = curves[:_MAX_CURVES], rows[0].step
            self._emit(Curves({"curves": self._curves, "first_step": self._first_step}))

    def _look_for_proof(self, watch: _Watch, rows: list[StepRow]) -> None:
        if watch.since is None:
            watch.since = min(row.time for row in rows)
        new = [row for row in rows if not watch.names.isdisjoint(_training_names(row))]
        if not new:
            if self._done:
                self._furthest = max(self._furthest, last_step(rows))
            if watch.rollback_from is not None and _reach(rows) > watch.rollback_from:
                self._watch = None  # other names went over those steps, as a loop after bare logs
            return
        first, done = min(row.step for row in new), self._done
        is_timed = any(row.step == first and STEP_TIME in _training_names(row) for row in new)
        if done is None and is_timed and first == self._stride():
            first = 1  # the loop began at 0, and its first step covers all of its stride
        step = first if done is None or done > first else done + 1
        self._watch, self._reached, self._is_training, self._review_at = None, None, True, 0
        # Media may come before the first point, and belongs to the new history too.
        data = {"time": min(watch.since, self._media_since, *(row.time for row in new))}
        if watch.rollback_from is not None:
            if step <= watch.rollback_from:
                self._roll_back(step, data, _AFTER_BARE_LOGS * watch.after_bare_logs)
            return
        if first <= (self._first_step or 0) and (done is None or done >= first):
            step, self._inherited, self._first_step = 0, [], None
        self._emit(Note("resume", step, _resuming(step), data))
        if 0 < step <= watch.left_at:
            self._roll_back(step, data)

    def _roll_back(self, step: int, data: dict[str, float], cause: str = "") -> None:
        self._rollbacks += 1
        self._emit(Note("rollback", step, self._going_back(step) + cause, data))

    def _going_back(self, step: int) -> str:
        said = f"Going back to step {step:,}. Earlier points from there on are hidden."
        if self._attempt is None or self._rollbacks > MOST_ROLLBACKS:
            return said
        which = f"attempt={self._attempt}, before_rollback={self._rollbacks}"
        return f"{said} evbus.read(directory, {which}) reads them."

    def _review(self, event: Drained | Ended) -> None:
        """Publish the curves and their first step if they have changed. It is ever more seldom."""
        if self._reached is None or (self._rows < self._review_at and type(event) is Drained):
            return
        self._review_at = 2 * self._rows
        curves = list(dict.fromkeys(self._inherited + self._dense()))[:_MAX_CURVES]
        if curves == self._curves and self._first_step is not None:
            return
        if not self._inherited:
            self._first_step = min(map(self._meters.first_step, curves), default=0)
        self._curves = curves
        self._emit(Curves({"curves": curves, "first_step": self._first_step}))

    def _dense(self) -> list[str]:
        windows = {
            window.column.series.name: window
            for window in self._meters.windows()
            if window.column.rule.is_logged and not window.column.is_evaluation
        }
        counts = {name: window.count for name, window in windows.items() if name != ETA}
        steps = self._meters.count(STEP_TIME)
        if steps:  # what is logged around a loop is no curve
            counts = {name: count for name, count in counts.items() if name.startswith("train/")}
        least = max(steps, *counts.values(), 0) / 2
        least = max(least, _SURE_POINTS) if self._inherited else least
        names = [name for name, count in counts.items() if count > least]
        if steps:
            return [STEP_TIME, *names]
        return _surest_curves([windows[name] for name in names])


def _training_names(row: StepRow) -> Iterator[str]:
    for column in row.columns if row.kind == "current" else []:
        if not column.is_evaluation:
            yield column.series.name


def _may_be_curve(column: Column) -> bool:
    """With no loop, a count or a span may come before `log` has said where a resume begins."""
    is_value = column.rule.is_logged and column.rule.reduce != "sum" and column.series.name != ETA
    return is_value or column.series.name == STEP_TIME


def _surest_curves(windows: list[Window]) -> list[str]:
    """A script that only evaluates logs `val_acc` too, and `step=epoch` is far from the step."""
    windows = [each for each in windows if _may_be_curve(each.column)] or windows
    windows = [each for each in windows if not prominence.is_evaluation(each.column)] or windows
    furthest = max((each.last_step() for each in windows), default=0)
    return [
        each.column.series.name
        for each in windows
        if not (each.was_late and 2 * each.last_step() < furthest)
    ]


def _reach(rows: list[StepRow]) -> int:
    """The step of the newest training point, or -1."""
    return next((row.step for row in reversed(rows) if any(_training_names(row))), -1)


def _resuming(step: int) -> str:
    how = " To go on from a checkpoint, call load_state_dict() before any training."
    if step:
        said = f"Resuming at step {step:,}. Earlier attempts' points from there on are hidden."
        return said + how * (step == 1)
    return (
        "Training starts again from the beginning, so this attempt is shown alone. "
        f"evbus.read(directory, attempt=1) reads the first attempt, and so on.{how}"
    )
