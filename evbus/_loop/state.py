"""What all of a run's loops and calls share: the step, the names, the clock and the bus."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

from evbus._bus import caller
from evbus._bus.compact import Compact, stamp
from evbus._bus.dispatcher import Dispatcher
from evbus._bus.internal import Break, StepSet
from evbus._core.clock import Clock
from evbus._core.events import Alert
from evbus._loop import owner
from evbus._loop.axes import Axes
from evbus._loop.feedback import Feedback
from evbus._values.names import Names
from evbus._values.points import Column

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets the same clock from the .pxd, with no Python call
    from time import perf_counter_ns

# The first few `run.step = k` declare that k steps are done, as a resume does. Later ones that go
# forward only count steps.
_DECLARING_SETS: Final = 4


class LastPass(NamedTuple):
    step: int
    calls: list[list[Column]]  # of its last batch; empty once the program has asked for the result


class RunState:
    """A *bare* call is a `log` with no `step=`, outside any loop. Each is a step of its own, until
    the program *drives* the step: with a loop, with `step=`, or by setting `run.step`.
    """

    def __init__(
        self, dispatcher: Dispatcher, names: Names, clock: Clock, feedback: Feedback
    ) -> None:
        self.dispatcher = dispatcher
        self.feedback = feedback
        self.names = names
        self._clock = clock
        self._is_real_clock = clock is time.perf_counter
        self.step = 0
        self.bare_steps: Iterator[int] | None = itertools.count()  # None once the step is driven
        self.bare_logs = 0
        self.may_count_from_0 = True  # until a loop drives the step, or it begins elsewhere
        self.driver: Timeline | None = None  # the one that last moved the step
        self.axes = Axes()
        self.loop_numbers = itertools.count(1)
        self.last_pass: dict[str, LastPass] = {}  # by split
        self.batch_passes: dict[str, Any] = {}  # by split, the last `Loop` that `batch()` began
        self.watch_s = 0.0  # spent in the hooks of `watch`
        self.lost_values = 0  # that never arrived from a device
        self.merges_all_ranks = False  # so the parts of a DTensor add up to the whole
        self.look_for_ranks: Callable[[], None] = lambda: None
        self.has_trained = False  # a training loop has begun with gradients on
        self.mistakes: set[str] = set()  # those that have had their one warning
        self.forward_sums: set[object] = set()  # columns, of the first calls outside a backward
        self._reasons: set[str] = set()
        self.sets = 0  # of `run.step`, by the program
        self._left: deque[int] = deque(maxlen=64)  # steps that it has gone back from
        self._jumped_to = -1  # the step of the last jump
        self._was_loaded = False  # that jump was to a loaded state
        self.has_evaluated = False  # a pass has begun since that jump
        self._stride = 1  # of the latest training loop
        self._done = 0  # where driving starts from, whatever bare logs have counted to

    def clock(self) -> float:
        return perf_counter_ns() * 1e-9 if self._is_real_clock else self._clock()

    def lose(self, values: int, why: str) -> None:
        """Count values as dropped, and give each reason once. From any thread."""
        self.lost_values += values
        if why not in self._reasons:
            self._reasons.add(why)
            self.dispatcher.post_first(Alert(kind="dropped", text=why, step=self.step))

    def drive(self, stride: int) -> None:
        """A loop takes over. With a stride, its first step hides its start, so that is declared."""
        self.may_count_from_0, self._stride = False, stride
        if self.bare_steps is not None:
            self.bare_steps = None
            self._jump(self._done, stride > 1)

    def drive_to(self, step: int) -> bool:
        """Take charge because `log` named `step`. False for a past step, or for a subscriber."""
        if caller.serves_anyone() or (self.bare_logs > self._done and step < self.step):
            return False
        self._done = max(self._done, step)
        self.bare_steps, self.step, self.may_count_from_0 = None, self._done, step == 0
        if self.bare_logs > self._done:
            self._jump(self._done, False)
        return True

    def begin_next_at(self, step: int) -> None:
        """Make `step` the next to begin. It may be the current one again."""
        self.drive(1)
        if step < self.step:
            self._jump(step, False)
        self.step = step - 1

    def set_step(self, step: int) -> None:
        self.sets += 1
        if self.bare_steps is not None:
            self.may_count_from_0 = step == 0
        declares = self.sets <= _DECLARING_SETS or (step > self.step and self._ends_visit(step))
        if self.bare_steps is not None or step < self.step or declares:
            self.bare_steps = None
            self._jump(step, True)
        elif step > self.step:  # some programs count their steps this way
            event = Compact.__new__(Compact)
            stamp(event, self.clock(), None)
            self.step = event.step = step
            event.moves_step = True
            self.dispatcher.post(event)

    def restore(self, step: int, bare_logs: int | None) -> None:
        """From a checkpoint. `bare_logs` is None if the step was driven when it was saved."""
        self._done = step if bare_logs is None else 0
        if self.bare_steps is None:
            self._jump(step, True, True)
            return
        if bare_logs and bare_logs < self.bare_logs:  # going back, if only by the open row
            self._jump(bare_logs - 1, False)
        self.bare_logs = step if bare_logs is None else bare_logs
        self.bare_steps = itertools.count(self.bare_logs)
        self._jump(self.bare_logs, bare_logs is None)
        self.step = step

    def _ends_visit(self, step: int) -> bool:
        """A program may go back to an old checkpoint only to evaluate it.

        True if setting the step forward ends such a visit, and False if it trains on from there.
        """
        if self.step == self._jumped_to:
            if self.has_evaluated:
                return True
            if self._was_loaded and step == self.step + 1:  # training goes on, so it won't return
                self._left.clear()
        return step in self._left

    def _jump(self, step: int, is_declared: bool, is_loaded: bool = False) -> None:
        if step < self.step:
            # A program that numbers its steps itself may go back by one at each of them.
            self.feedback.go_back(self.step, is_loaded or step < self.step - self._stride)
            self._left.append(self.step)
            self.batch_passes.clear()
        self.step = self._jumped_to = step
        self._was_loaded, self.has_evaluated = is_loaded, False
        passes = self.last_pass.copy().items()
        self.last_pass = {split: each for split, each in passes if each.step <= step}
        self.dispatcher.post(StepSet(step, is_declared))


class Timeline:
    """The time of one thread's or task's loops.

    Each has its own, so a validation that runs beside the training is never taken off its steps.
    """

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.thread = threading.get_ident()
        self.breaks_s = 0.0  # in passes and pauses that have ended
        self.trainer = owner.of_this_call()  # of its training loop, as other tasks may share it
        self.edges = 0  # starts and ends of training batches; unchanged while training stands still
        # Between training loops: the last one's steps, and its end in training time.
        self.last_loop: tuple[int, float] | None = None
        self.inner_step = self.inner_batches = 0  # of `train` loops inside that one step
        self.device_times: Any = None  # a `DeviceTimes`, once a device is in use
        # What the stall alert reads, from the bus's thread.
        self.progress_at: float = state.clock()
        self.left_at = -math.inf  # when a notebook's cell last ended
        self.scope: Any = None  # the `Loop` that was entered last
        self.span: Any = None  # the `OpenSpan` that began last

    def training_time(self) -> float:
        """A clock that leaves out finished passes and pauses."""
        return self.state.clock() - self.breaks_s

    def has_waited_for(self, worker: object, edges: int) -> bool:
        """Whether training has stood still for a pass or a pause, which began at `edges`."""
        return self.edges == edges or worker == self.trainer

    def leave_out(self, name: str, seconds: float, step: int, is_pause: bool) -> None:
        """Take a break off the training time. Measured on that clock, breaks never count twice."""
        self.breaks_s += seconds
        self.progress_at = self.state.clock()
        if self.state.driver is None or self.state.driver is self:
            period = self.last_loop[0] if self.last_loop else 0
            self.state.dispatcher.post(Break(name, is_pause, step, seconds, period))
