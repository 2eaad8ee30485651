"""Which loop a call is in, and the timing of that loop's batches.

The current loop is kept in a `ContextVar`, so each thread and each asyncio task has its own.
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import Any, Final

from evbus._bus.compact import BatchEnded, Compact, Logged, LoopInfo, StepBegan, stamp
from evbus._bus.internal import Break, LoopEnded, LoopStarted
from evbus._loop import autograd, compiling, mistakes, owner
from evbus._loop.device_times import timer_for
from evbus._loop.state import RunState, Timeline
from evbus._values import rules
from evbus._values.names import Prefix
from evbus._values.points import Column
from evbus._values.sizes import Sizer

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets this from the .pxd, with no Python call
    get_value = ContextVar.get

_MANY_BATCHES: Final = 500
_NEAR_STEPS: Final = 8
_UNKNOWN: Final = math.nan  # as a batch's size

_RATE: Final = rules.rule("mean", "sum", "rate")  # between ranks, samples add up

# The scope that this context entered last. It leads to those of any other runs.
_last_scope: Final[ContextVar[Scope | None]] = ContextVar("evbus_scope", default=None)


def current(state: RunState) -> Scope:
    """The innermost loop that the caller is in, or else its scope outside any loop."""
    scope = _of_run(get_value(_last_scope, None), state)
    return _entered(_first_scope(state) if scope is None else scope)


def _of_run(last: Scope | None, state: RunState) -> Scope | None:
    return last if last is None or last.state is state else last.other_runs.get(state)


def own_scope(state: RunState) -> Scope:
    """`current`, for starting a loop or a pause.

    Tasks inherit the scope outside any loop. If another task is running a loop in it, this one gets
    a new scope with a timeline of its own, so that neither's breaks come off the other's time.
    """
    scope = current(state)
    if scope.parent is None:
        last = scope.timeline.scope
        if last is not None and _entered(last) is not scope:
            return _new_root(state)
    return scope


def scope_for_loop(state: RunState, split: str) -> Scope:
    """`own_scope`, after closing the loops that a notebook's cell has left unfinished.

    A new pass closes only passes, since it may belong inside the training loop.
    """
    scope: Scope | None = current(state).timeline.scope
    while scope is not None:
        if scope.is_left and (split == "train" or scope.in_pass is not None):
            scope.abandon()
        scope = scope.parent
    return own_scope(state)


def _entered(scope: Scope) -> Scope:
    while not scope.is_entered:
        scope = scope.parent
    return scope


def _is_within(scope: Scope, loop: Loop) -> bool:
    while scope is not None and scope is not loop:
        scope = scope.parent
    return scope is loop


def _warn_if_it_moves_a_loop(driver: Timeline, step: int) -> None:
    scope = None if driver.scope is None else _entered(driver.scope)
    if scope is not None and scope.parent is not None and scope.in_pass is None:
        mistakes.move_other_loop(driver.state, step)


def _first_scope(state: RunState) -> Scope:
    if autograd.is_in_backward():
        scope = _of_run(autograd.callers_context().get(_last_scope), state)
        if scope is None and state.driver is not None:
            scope = state.driver.scope
        if scope is not None:
            return scope
    return _new_root(state)


def _new_root(state: RunState) -> Scope:
    scope = Scope(Timeline(state), None, None)
    _make_current(scope)
    return scope


def _make_current(scope: Scope) -> None:
    """Make it this context's scope, without losing those in the other open runs."""
    last = _last_scope.get()
    others = {} if last is None else {**last.other_runs, last.state: last}
    scope.other_runs = {
        state: other
        for state, other in others.items()
        if state is not scope.state and not state.dispatcher.is_stopped
    }
    _last_scope.set(scope)


class Scope:
    """Where a call is made. One that is no `Loop` is outside any loop."""

    def __init__(self, timeline: Timeline, parent: Scope | None, split: str | None) -> None:
        self.state = timeline.state
        self.timeline = timeline
        self.parent: Scope = parent  # type: ignore[assignment]  # None only outside any loop
        self.is_entered, self.is_closed = parent is None, False
        self.is_left = False  # a notebook's cell has ended within its batch
        self.is_feedback = parent is None and self.state.feedback.is_caller()
        self.other_runs: dict[RunState, Scope] = {}
        # What a call here takes on.
        self.prefix: Prefix = self.state.names.prefix(split)
        self.in_pass: LoopInfo | None = None if parent is None else parent.in_pass
        self.result_of: LoopInfo | None = None
        self.weight = 1.0
        self.awaits_weight = False
        self.size_doubt: str | None = None  # why `weight` may be wrong
        self.may_evaluate = False  # a `train` loop whose calls may not be training's
        self.pause: Any = None  # the `OpenSpan` of one in which this `train` loop began
        # The number of the pass that this is in, if another task or thread does the training.
        self.background: int = 0 if parent is None else parent.background
        self.logged: list[list[Column]] | None = None  # in a pass, the first calls of its batch
        self.timer: Any = None  # a `LoopTimer`, once a device is in use
        self.held_spans: list[Compact] | None = None  # a list while the loader runs
        # Loops that began here, and that outlast a single batch.
        self.open_pass: Loop | None = None
        self.training: Loop | None = None  # that of `batch()`

    def place(self, event: Logged, step: int) -> None:
        """Give a `log` call its step. `step` is -1 if the call names none."""
        state = self.state
        if step < 0:
            if state.bare_steps is None:
                return
            step = next(state.bare_steps)
            state.bare_logs = step + 1
            event.is_bare = True
        elif (self.is_feedback and not state.feedback.take(event.columns, step, state.step)) or (
            state.bare_steps is not None and not state.drive_to(step)
        ):
            event.step = step
            return
        event.step = step
        event.moves_step = True
        if step > state.step:
            if state.driver is not self.timeline and state.driver is not None:
                _warn_if_it_moves_a_loop(state.driver, step)
            self.end_pass()
            state.step = step
            state.driver = self.timeline
            self.timeline.progress_at = event.time

    def end_pass(self) -> None:
        """End a pass that `batch()` began here. One that is entered belongs to another task."""
        if self.open_pass is not None and not self.open_pass.is_entered:
            self.open_pass.close()

    def goes_on_elsewhere(self) -> bool:
        """Whether another task or thread is in this loop, which only that one may then end."""
        return False

    def prefix_for_call(self, prefix: Prefix) -> Prefix:
        """A `train` call is an evaluation's if it is in a pass or a pause, or gradients are off."""
        in_break = self.in_pass is not None or (self.pause is not None and self.pause.is_open)
        is_evaluating = prefix.split == "train" and (in_break or autograd.gradients_are_off())
        return self.state.names.not_training if is_evaluating else prefix

    def weigh_in_doubt(self) -> None:
        """A mean has taken a doubtful size as its weight. Only loops have sizes."""

    def count_as_data(self, seconds: float, paused_at: float) -> None:
        """Outside a batch, all time is waiting for data already."""

    def is_paused_by(self, paused_at: float) -> bool:
        """Whether a pause that is open, and began then, stops the clock of this scope's rates."""
        return False

    def look_for_device(self) -> None:
        """Only loops are timed on a device."""

    def abandon(self) -> None:
        """Only loops are left."""


class Loop(Scope):
    """One pass of `steps()` or `batch()`.

    It is the training loop, or a pass over another split, or a `train` loop inside either. The last
    is not timed: it only gives its batches' weights and its own result.
    """

    def __init__(
        self, parent: Scope, split: str, total: int | None, has_result: bool, stride: int = 1
    ) -> None:
        Scope.__init__(self, parent.timeline, parent, split)
        state = self.state
        state.look_for_ranks()
        parent.end_pass()
        self._owner, self._edges = owner.of_this_call(), self.timeline.edges
        drives = split == "train" and parent.parent is None
        if drives:
            self._start_training(stride)
        step = state.step if self.in_pass is None else self.in_pass.step
        info = self.info = LoopInfo(next(state.loop_numbers), split, step, total, state.clock())
        info.drives, info.sees_loader = drives, has_result
        info.stride = parent.info.stride if isinstance(parent, Loop) else stride
        if info.is_pass:
            self.in_pass = info
            self.logged, state.has_evaluated = [], True
            if has_result and state.driver is not None and state.driver.trainer != self._owner:
                self.background = info.number
            parent.open_pass = self
        # A `batch()` within a loop adds to that loop's result.
        self.result_of = info if has_result else None if info.is_pass else parent.result_of
        self.is_timed = drives or info.is_pass
        if self.is_timed:
            info.data_time = self._column("time", "data", rules.DURATION)
            info.model_time = self._column("time", "model", rules.DURATION)
            info.step_time = self._column("time", "step", rules.STEP_TIME)
            info.samples = self._column("rate", "samples", _RATE)
        self.size = _UNKNOWN
        self.usual_calls = 0  # how many of `logged` the batch before had
        self.announced = -1  # the step of the last `StepStart` that was published by hand
        self.names_other_steps = self.has_weighed_in_doubt = False
        self.weights_matter = not drives  # batches become one point, or differ in size
        self.look_at_gradients()
        self.in_batch = self.in_step = False
        self._began = info.began - self.timeline.breaks_s  # in training time
        self._last_edge = self._began  # when a batch last began or ended, on the same clock
        self._data_s = 0.0  # the wait for this batch
        self._moved_s = 0.0  # further waits within it, which move from model time to data time
        self._batches = 0
        self._looked_at = state.dispatcher.ticks  # the tick of the last look for a device
        self._held: list[Compact] = []
        self.timeline.progress_at = info.began
        state.dispatcher.post(LoopStarted(info))
        compiling.shield()
        self.look_for_device()

    def look_for_device(self) -> None:
        if not self.is_timed:
            self.timer = self.parent.timer
        elif self.timer is None and not self.is_closed:
            self.timer = timer_for(self.timeline, self.info, self.in_batch)

    def goes_on_elsewhere(self) -> bool:
        return self.is_entered and owner.is_at_work_elsewhere(self._owner)

    def find_new_parent(self) -> None:
        """It has outlasted the loop around it, as one of two loaders that each start again does."""
        around = current(self.state)
        if around.parent is not None and not _is_within(around, self):
            self.parent = around

    def look_at_gradients(self) -> None:
        """Gradients that are off suggest an evaluation only if the run has trained with them on."""
        if self.info.drives and not autograd.gradients_are_off():
            self.state.has_trained, self.may_evaluate = True, False
        else:
            self.may_evaluate = self.state.has_trained and not self.info.is_pass

    def size_of(self, batch: object, sizer: Sizer) -> float:
        """Of the loop's next batch. NaN if it is not known."""
        size = sizer.size_of(batch)
        self.size_doubt = sizer.doubt
        self.weights_matter |= size >= 0 and self._batches > 0 and size != self.size
        return _UNKNOWN if size < 0 else float(size)

    def weigh_in_doubt(self) -> None:
        self.has_weighed_in_doubt = True
        if self.weights_matter:
            mistakes.doubt_sizes(self.state, self.info.split, self.size_doubt)

    def place(self, event: Logged, step: int) -> None:
        if step < 0 or step == event.step:
            return
        event.step = step
        event.in_pass = None
        behind, stride = self.state.step - step, self.info.stride
        event.named_by = self.background
        if self.in_pass is None and 0 <= behind < stride:  # a step covers all of its stride
            return
        event.result_of = None
        self.names_other_steps = True
        if self.in_pass is None and abs(behind) > _NEAR_STEPS * stride:
            self.state.axes.note_far_step(self.state.step, step)

    def count_as_data(self, seconds: float, paused_at: float) -> None:
        """Unless a pause that began at `paused_at`, within this loop, leaves the seconds out."""
        if self.info.began >= paused_at and (self.in_batch or not self.is_timed):
            self._moved_s += seconds
        if not self.is_timed:
            self.parent.count_as_data(seconds, paused_at)

    def is_paused_by(self, paused_at: float) -> bool:
        if self.is_timed:
            return self.info.began < paused_at
        return self.parent.is_paused_by(paused_at)

    def model_time(self) -> float:
        """Until the next batch, a clock that leaves out breaks and what has counted as data."""
        return self.timeline.training_time() - self._moved_s

    def enter(self) -> None:
        self.is_entered = True
        self.timeline.scope = self
        if _of_run(get_value(_last_scope, None), self.state) is not self:
            _make_current(self)

    def leave(self) -> None:
        """Calls are no longer inside this loop, nor in any that began within it."""
        last: Scope = self.timeline.scope
        if _is_within(last, self):
            while last is not self:
                last.is_entered = last.goes_on_elsewhere()
                last = last.parent
        self.is_entered = False

    def fetch(self) -> None:
        """The loader is about to run. Spans inside it belong to the step that it is loading."""
        self.enter()
        self.held_spans, self.is_left = self._held, False

    def begin(self, size: float, original: object = None) -> None:
        """A batch has arrived. `size` is NaN if it is not known."""
        self.enter()
        if self.open_pass is not None:
            self._move_on_from(self.open_pass)
        state = self.state
        timeline = self.timeline
        now = state.clock()
        timeline.progress_at = now
        timeline.edges += self.info.drives
        self._data_s = now - timeline.breaks_s - self._last_edge
        self._last_edge = now - timeline.breaks_s
        self._moved_s = 0.0
        self._batches += 1
        self.size = float(size)
        self.weight = self.size if size == size else 1.0
        self.in_batch = True
        if self.logged:
            self.usual_calls = len(self.logged)
            del self.logged[:]
        if not self.is_timed:
            self._count_inner_batch()
        elif not self.in_step:
            self.in_step = True
            event = StepBegan.__new__(StepBegan)
            stamp(event, now, self.in_pass)
            event.loop = self.info
            event.original = original
            if self.info.drives:
                state.step = event.step = state.step + self.info.stride
                state.driver = timeline
                event.moves_step = True
            state.dispatcher.post(event)
        if self.timer is not None and self.is_timed:
            self.timer.begin()
        self._release_spans()

    def end(self, ends_step: bool, original: object = None) -> None:
        """The body has finished with the batch."""
        if self.open_pass is not None:
            self._move_on_from(self.open_pass)
        self.in_batch = False
        if not (self.is_timed or self.awaits_weight):
            return
        state = self.state
        timeline = self.timeline
        now = state.clock()
        event = BatchEnded.__new__(BatchEnded)
        stamp(event, now, self.in_pass)
        event.loop = self.info
        event.original = original
        # Either can come out negative after a pause that straddled the batch's edge.
        event.data_s = max(self._data_s + self._moved_s, 0.0)
        event.model_s = max(now - timeline.breaks_s - self._last_edge - self._moved_s, 0.0)
        event.size = self.size
        event.ends_step = ends_step
        timeline.progress_at = now
        timeline.edges += self.info.drives
        self._last_edge = now - timeline.breaks_s
        self.in_step = not ends_step
        self.awaits_weight = False
        state.dispatcher.post(event)
        if self.timer is not None and self.is_timed:
            self.timer.end(ends_step)
        elif ends_step and self._looked_at != state.dispatcher.ticks:
            self._looked_at = state.dispatcher.ticks
            self.look_for_device()

    def abandon(self) -> None:
        """Close it. When its last batch ended is not known, so that gets no time."""
        self.in_batch = self.is_left = False
        self.close()

    def close_if_own(self) -> None:
        """Between its batches, unless another task or thread may come back to it."""
        if not (self.is_entered or owner.is_at_work_elsewhere(self._owner)):
            self.close()

    def forget_wait(self) -> None:
        """For a batch whose arrival was not told: all time since the last one is the model's."""
        self._moved_s = -self._data_s

    def close(self, until_now: bool = False) -> None:
        """End the loop: with its last batch, or now, for one whose loader was still running."""
        if self.is_closed:
            return
        if self.in_batch:
            self.end(True)
        if self.open_pass is not None and not self.open_pass.goes_on_elsewhere():
            self.open_pass.close()
        self.is_closed = True
        self.leave()
        self._release_spans()
        if self.timer is not None and self.is_timed:
            self.timer.close()
        state, timeline, info = self.state, self.timeline, self.info
        ended = timeline.training_time() if until_now else self._last_edge
        if info.drives:
            work_ended = (
                ended if info.sees_loader else self._last_edge
            )  # callbacks may have run since
            timeline.last_loop = max(state.step - info.step, 0), work_ended
        state.dispatcher.post(LoopEnded(info))
        if info.is_pass:
            if self.parent.open_pass is self:
                self.parent.open_pass = None
            if timeline.has_waited_for(self._owner, self._edges):
                timeline.leave_out(info.split, max(ended - self._began, 0.0), info.step, False)
            if self._batches:
                calls = [] if self.names_other_steps else self.logged or []
                mistakes.note_pass(state, info.split, info.step, calls)

    def _column(self, family: str, name: str, rule: rules.Rule) -> Column | None:
        series = self.prefix.measured(family, name)
        rule = rule.as_evaluation if self.info.is_pass else rule
        return None if series is None else series.column(rule)

    def _move_on_from(self, inner: Loop) -> None:
        """A batch's edge ends a pass that began within it, except that zipped passes both go on."""
        is_zipped = self.info.is_pass and self.result_of is not None and inner.in_batch
        if not (is_zipped or inner.goes_on_elsewhere()):
            calls = (inner.in_batch and inner.logged) or []
            inner.close()
            if len(calls) > inner.usual_calls:
                mistakes.look_for_strays(self.state, inner.info.split, calls)

    def _release_spans(self) -> None:
        self.held_spans = None
        if self._held:
            for event in self._held:
                self.state.dispatcher.post(event)
            self._held = []

    def _start_training(self, stride: int) -> None:
        state, timeline, parent = self.state, self.timeline, self.parent
        if parent.training is not None:
            parent.training.close()
        state.drive(stride)
        timeline.trainer = self._owner
        if timeline.last_loop is not None:
            steps, ended = timeline.last_loop
            gap_s = max(timeline.training_time() - ended, 0.0)
            state.dispatcher.post(Break("", False, state.step, gap_s, steps))
        parent.training = timeline.last_loop = None

    def _count_inner_batch(self) -> None:
        """An iterator that was left unfinished looks like an outer loop that never moves on."""
        timeline = self.timeline
        if timeline.inner_batches >= _MANY_BATCHES:  # it has been said
            return
        if timeline.inner_step != self.state.step:
            timeline.inner_step, timeline.inner_batches = self.state.step, 0
        timeline.inner_batches += 1
        if timeline.inner_batches == _MANY_BATCHES:
            mistakes.stand_still(_MANY_BATCHES, self.state.step)
