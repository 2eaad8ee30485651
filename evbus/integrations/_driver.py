"""What every adapter does: hold a run, and turn a framework's hooks into its loops."""

from __future__ import annotations

import atexit
import math
import multiprocessing.util
import os
import sys
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from evbus._core import checks
from evbus._core.warn import warn
from evbus._exit import endings, outcome
from evbus._loop import mistakes
from evbus._loop.loop import Loop, current, own_scope
from evbus._loop.spans import publish_pause
from evbus._run.earlier import Earlier, later_names
from evbus._run.run import Run
from evbus._values.config import snapshot
from evbus._values.sizes import leading_dimension

Target = Run | str | os.PathLike[str]

# Drivers that name one directory share its run, and the last of them to close ends it.
_runs_by_directory: dict[str, Run] = {}
_driver_counts: Counter[Run] = Counter()
_guards: dict[Run | None, _Guard] = {}  # of the driver that last called `guard`, until it closes


class Driver:
    """Drives a run from a framework's hooks. Call it from the training thread.

    Args:
        run: A directory, or a `Run`, which is left open.
        **arguments: `Run`'s, for a directory.
    """

    def __init__(self, run: Target, **arguments: Any) -> None:
        if not isinstance(run, (Run, str, os.PathLike)):
            raise TypeError(f"{run!r} is neither an evbus.Run nor a directory; pass one of them")
        if isinstance(run, Run) and arguments:
            raise TypeError(
                f"{next(iter(arguments))}= has no effect on a run that is open already; "
                "pass it to evbus.Run, or pass a directory instead of the run"
            )
        self._target, self._arguments = run, arguments
        self._run = run if isinstance(run, Run) else None
        self._loops: dict[str, Loop] = {}
        self._last_done_step = 0  # the step before the one that is being trained
        # These describe the time from `evaluate_at` until `train_from`.
        self._is_after_training = False
        self._weights_step: int | None = None
        self._unfinished_loop: int | None = None  # the number of a loop that training left open
        self._end_step = 0  # where the run was when this driver last closed it
        self._restored_step: int | None = None  # the step that `_advance_to` took the run to
        self._earlier: Earlier | None = None
        self._logged_results: set[tuple[str, int]] = set()  # each name and step that `log` has used
        # For each open pass, the names that `log` has chosen, so that all its batches share them.
        self._renamed: dict[Loop, dict[str, str]] = {}

    @property
    def run(self) -> Run:
        """A directory is opened at first use, when the framework has made its ranks."""
        if not isinstance(self._target, Run) and not _is_open(self._run):
            key = str(self.directory)
            run = _runs_by_directory.get(key)
            if (guard := _guards.get(run)) and guard.has_crashed():
                guard.close_as_crashed(outcome.last_printed())
            if run is None or not _is_open(run):
                run = _runs_by_directory[key] = Run(self._target, **self._arguments)
            _driver_counts[run] += 1
            self._run, self._restored_step = run, None
            if self._is_after_training:
                self._advance_to(self._end_step)
        assert self._run is not None
        return self._run

    @property
    def directory(self) -> str | None:
        """The run's real path, which this does not open."""
        path = self._target._ending.directory if isinstance(self._target, Run) else self._target
        return None if path is None else os.path.realpath(os.path.expanduser(path))

    @property
    def is_guarded(self) -> bool:
        """From `guard` until `close`, or until another driver guards the run."""
        guard = _guards.get(self._run)
        return guard is not None and guard.driver is self

    def expect(self, total_steps: int | None) -> None:
        """The framework knows where training ends. A run's own `total_steps` stands."""
        if total_steps is not None and total_steps > 0:
            self.run._parts.expect(int(total_steps))

    def train_from(self, step: int | None = None) -> None:
        """Training begins with `step` steps done, or by default from where a new run would."""
        step = checks.optional_whole("step", step, least=0)
        self._is_after_training, self._earlier = False, None
        self._logged_results.clear()
        run = self.run
        if step is None and run.step == self._restored_step:  # it is there only for results
            step = 0
        if step is not None and run.step != step:
            run.load_state_dict({"step": step})
        self._restored_step = None

    def evaluate_at(self, step: int | None) -> None:
        """Training is over, and what follows is about the weights of `step`. This opens nothing.

        None is for weights whose step is not known. Their results go at the run's last step.
        """
        self._weights_step = checks.optional_whole("step", step, least=0)
        self._is_after_training, self._earlier = True, None
        self._unfinished_loop = _loop_number(self._run)

    def log(
        self,
        values: Mapping[str, Any],
        step: int | None = None,
        *,
        split: str | None = None,
        **options: Any,
    ) -> None:
        """`Run.log` for results, which replace no earlier one and never move the step.

        One whose name has a point at its step already is kept as `val/later/loss` or the like.
        """
        step = checks.optional_whole("step", step, least=0)
        if not isinstance(values, Mapping):
            raise TypeError(f"values={values!r} has no names; pass a dict, such as {{'loss': 0.5}}")
        run = self.run
        is_follower = self._is_after_training and run._state.merges_all_ranks and rank() != 0
        if is_follower and (
            options.get("across") == "first" or not self._earlier_points().is_on_disk
        ):
            return  # rank 0 chooses the names, and this rank must not log under different ones
        name = "results" if split in (None, "train") else checks.label("split", split, "val")
        loop = self._loops.get(name)
        is_temporary = False
        if loop is None or loop.is_closed:  # no pass is open, so this call gets one of its own
            loop, is_temporary = self._new_loop(name, None, step), True
        is_step_known = step is not None or self._weights_step is not None
        step = loop.info.step if step is None else step
        prefix, was_entered = run._state.names.prefix(split), loop.is_entered
        renamed = {} if is_temporary else self._renamed.setdefault(loop, {})
        named = {}
        for key, value in values.items():
            if (series := prefix.value(key)) is not None:
                if series.name not in renamed:
                    renamed[series.name] = self._free_name(series.name, step, is_step_known)
                named[f"/{renamed[series.name]}"] = value
        try:
            loop.enter()
            run.log(named, step, **options)
        finally:
            if is_temporary:
                loop.close(until_now=True)
            elif not was_entered:
                loop.leave()

    def clock(self) -> float:
        """Seconds, on a clock that leaves out finished passes and pauses."""
        return own_scope(self.run._state).timeline.training_time()

    def start(self, split: str, total: int | None = None, *, replaces: bool = False) -> None:
        """An epoch or a pass begins, and with it the wait for its first batch.

        `replaces` says that an earlier pass at this step is no mistake, and needs no warning.
        """
        name = checks.label("split", split, "val")
        total = checks.optional_whole("total", total, least=0)
        self.stop(split)
        state = self.run._state
        if replaces:
            state.last_pass.pop(name, None)
        if self._is_after_training and name != "train":
            name = self._free_split(name)
        self._loops[split] = self._new_loop(name, total, None)

    def begin(
        self, split: str, batch: object = None, *, size: int | None = None, step: int | None = None
    ) -> int | None:
        """A batch has arrived. `step` is the training step that it is part of. Gives its size."""
        size = checks.optional_whole("size", size, least=0)
        step = checks.optional_whole("step", step, least=1)
        if split not in self._loops or self._loops[split].is_closed:
            self.start(split)
        loop = self._loops[split]
        if self.is_guarded:
            guard = _guards[self._run]
            guard.earlier_error, guard.attached = outcome.last_printed(), _attached_to(self.run)
        if loop.in_batch:  # the framework skipped the hook for its end
            self.end(split)
        if loop.info.drives and not loop.in_step:
            other = current(loop.state)
            if isinstance(other, Loop) and other.info.drives and other.in_batch:
                mistakes.drive_twice(loop.state)
            self._last_done_step = (
                loop.state.step if step is None else min(loop.state.step, step - 1)
            )
            if step is not None:
                loop.state.begin_next_at(step)
        size = leading_dimension(batch) if size is None else size
        loop.begin(math.nan if size is None else size)
        return size

    def end(self, split: str, *, ends_step: bool = True, size: float | None = None) -> None:
        """The batch is done, and until the next, calls are outside the loop.

        `size` is for a batch whose samples are known only at its end.
        """
        if size is not None and not 0 <= size < math.inf:
            raise ValueError(f"size={size!r} is out of range; pass the batch's number of samples")
        if (loop := self._loops.get(split)) and loop.in_batch:
            if size is not None:
                loop.size = float(size)
            loop.end(ends_step)
            loop.leave()

    def enter(self, split: str) -> None:
        """Until `stop`, calls are inside the pass, for values that cover all of it."""
        if (loop := self._loops.get(split)) and not loop.is_closed:
            loop.fetch()

    def stop(self, split: str) -> None:
        """The epoch or the pass is over."""
        if loop := self._loops.pop(split, None):
            self._renamed.pop(loop, None)
            loop.close(until_now=True)

    def leave_out(self, name: str, seconds: float, *, is_pause: bool = False) -> None:
        """The last `seconds` were a pass over the split `name`, or a pause, and not training."""
        name = checks.label("name", name, "checkpoint")
        if not math.isfinite(seconds):
            raise ValueError(f"seconds={seconds!r} is no time; pass a difference of two clock()s")
        scope, seconds = own_scope(self.run._state), max(float(seconds), 0.0)
        scope.timeline.leave_out(name, seconds, scope.state.step, is_pause)
        if is_pause:
            publish_pause(scope, name, seconds)

    def guard(self) -> None:
        """For a framework with no hook for an exception, when its training begins.

        If the program exits, or the run is guarded again, before `close`, that training has failed.
        """
        if crashed := _guards.get(run := self.run):
            has_additions = crashed.attached not in (None, _attached_to(run))
            crashed.close_as_crashed(outcome.last_printed())
            if has_additions and not _is_open(run):
                warn(
                    "the last training in this directory never ended, so any watch, config or "
                    "subscriber that was added since went to its attempt; add them once "
                    "training has begun, or open each try's evbus.Run in a `with` block"
                )
        _guards[self.run] = _Guard(self, threading.get_ident(), outcome.last_printed())
        # Such a child may skip `atexit`. Runs close at priority 1000, and this must come first.
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=1001)

    def close(self, error: BaseException | None = None, *, status: str | None = None) -> None:
        """End the loops, and a run that a driver opened, once no other holds it."""
        outcome.check_status(status)
        for split in reversed(list(self._loops)):
            self.stop(split)
        if self.is_guarded:
            del _guards[self._run]
        self._earlier = None
        endings.take_signals()  # Lightning has reset them, and the run may stay open
        if isinstance(self._target, Run) or (run := self._run) is None:
            return
        self._end_step = run.step
        self._run, status = None, status or outcome.status_after(error)
        _driver_counts[run] -= 1
        # A failure ends it at once, unless another driver's training may catch that and go on.
        if _driver_counts[run] <= 0 or (status != "finished" and run not in _guards):
            self._close_run(run, status, error)

    def _close_run(self, run: Run, status: str, error: BaseException | None) -> None:
        del _driver_counts[run]
        # First, so that another thread's driver does not take up a run that is closing.
        for key in [key for key in _runs_by_directory if _runs_by_directory[key] is run]:
            del _runs_by_directory[key]
        has_watch = run._watch is not None and run._watch._is_on
        is_watch_wasted = has_watch and self._is_after_training and not run._state.has_trained
        run._ending.close(status, error)
        if is_watch_wasted and status == "finished":
            warn(
                "this evaluation has closed the run, so watch will see no training; "
                "call watch after the evaluation, or give the callback an evbus.Run"
            )

    def _earlier_points(self) -> Earlier:
        """What the run holds already. The first call takes the run to where its history ends."""
        if self._earlier is None:
            self._earlier = Earlier(self.run, self.directory)
            self._advance_to(max(self._earlier.last_step, self._weights_step or 0))
        return self._earlier

    def _advance_to(self, step: int) -> None:
        """Move the run on by loading a state, which hides none of the training's points."""
        if self.run.step < step:
            self.run.load_state_dict({"step": step})
            self._restored_step = step

    def _step_of_results(self) -> int:
        if self._is_after_training:
            self._earlier_points()
            if self._weights_step is not None:
                return self._weights_step
        elif (training := self._loops.get("train")) and training.in_step and not training.in_batch:
            return self._last_done_step  # gradients are accumulating, so no weight has changed
        return self.run.step

    def _new_loop(self, split: str, total: int | None, step: int | None) -> Loop:
        """A pass stays at the step that the run has when it begins.

        To put one elsewhere, the run's step is changed for that moment, and nobody is told.
        """
        state = self.run._state
        if split == "train":
            return Loop(own_scope(state), split, total, False)
        usual = self._step_of_results()
        now, state.step = state.step, usual if step is None else step
        try:
            return Loop(own_scope(state), split, total, False)
        finally:
            state.step = now

    def _free_name(self, name: str, step: int, is_step_known: bool) -> str:
        """The name for a result: its own, or else the first `later` one with no point at `step`.

        If the step of its weights is not known, a point at any step rules out its own name.
        """
        earlier = self._earlier_points() if self._is_after_training else None

        def is_free(name: str, at: int | None) -> bool:
            is_on_record = earlier is not None and earlier.has(name, at)
            return not is_on_record and (name, step) not in self._logged_results

        if not is_free(name, step if is_step_known else None):
            name = next(each for each in later_names(name) if is_free(each, step))
        self._logged_results.add((name, step))
        return name

    def _free_split(self, split: str) -> str:
        """The name for a pass after training, under which its points replace none."""
        earlier, step = self._earlier_points(), self._step_of_results()

        def is_free(name: str, at: int | None) -> bool:
            return not (earlier.has(f"time/{name}/step", at) or earlier.has(name, step))

        if is_free(split, self._weights_step):
            return split
        others = (name.removesuffix("/") for name in later_names(f"{split}/"))
        return next(each for each in others if is_free(each, step))

    def __getstate__(self) -> dict[str, Any]:
        """Frameworks pickle their callbacks for other processes, which open the directory anew."""
        given = self._target if isinstance(self._target, Run) else None
        return dict(vars(self), _run=given, _loops={}, _renamed={}, _earlier=None)


@dataclass
class _Guard:
    """A training whose framework has no hook for an exception."""

    driver: Driver
    thread: int
    # These are as they were at the training's last sign of life.
    earlier_error: BaseException | None  # the last one that Python has printed
    attached: tuple[int, ...] | None = None

    def has_crashed(self) -> bool:
        """Whether this thread's training was followed by an error, as in a notebook's last cell."""
        is_here = self.thread == threading.get_ident()
        return is_here and self.earlier_error is not outcome.last_printed()

    def close_as_crashed(self, error: BaseException | None) -> None:
        """It has failed even with no `error`, as one that the program caught leaves no trace."""
        error = None if error is self.earlier_error else error
        was_stopped = outcome.status_after(error) == "interrupted"
        for loop in self.driver._loops.values():
            if loop.in_batch:
                loop.abandon()
        self.driver.close(error, status="interrupted" if was_stopped else "failed")


class RepeatWarning:
    """Warns once if a logger that keeps only a point's last value is given several for it.

    The last value is right for a running total, but otherwise the earlier batches are lost.
    """

    def __init__(self) -> None:
        self._place: object = None  # the loop and the step of the last call
        self._names: set[str] = set()  # that were logged there
        self._has_warned = False

    def check(self, run: Run, names: Collection[str], step: int | None) -> None:
        loop = current(run._state)
        if self._has_warned or not isinstance(loop, Loop):
            return
        if (place := (id(run), loop.info.number, run.step, step)) != self._place:
            self._place, self._names = place, set()
        if repeated := self._names.intersection(names):
            self._has_warned = True
            warn(
                f"{min(repeated)!r} is logged for several batches of one step or pass, and the "
                "logger keeps only the last; call the run's log(), which gives their mean"
            )
        self._names.update(names)


def warn_if_unended(driver: Driver, ending: str) -> None:
    """For a framework that tells of no training's start. Call it before using the driver's run."""
    run = None if driver._run else _runs_by_directory.get(str(driver.directory))
    if run is not None and _is_open(run) and run.step and run._state.names.logged:
        warn(
            f"an earlier training in {driver.directory} has not ended, so this one is added to "
            f"its attempt; call {ending} where you catch an exception, or pass an evbus.Run from a "
            "`with` block"
        )


def is_in_loop(driver: Driver) -> bool:
    """Whether the caller is in a loop that the program began after training.

    What is logged there is recorded as `run.log` would, and not as a later result.
    """
    return _loop_number(driver._run) not in (None, driver._unfinished_loop)


def _loop_number(run: Run | None) -> int | None:
    scope = current(run._state) if run is not None and _is_open(run) else None
    return scope.info.number if isinstance(scope, Loop) else None


def copied_config(values: object) -> dict[str, Any]:
    """As `update_config` would copy it, for a run that cannot be opened yet."""
    return snapshot(values)


def unrecorded_run() -> Run:
    """A stand-in that takes every call, writes nothing and waits for no other rank."""
    return Run(None, sinks=[], ranks="local", stall_after_s=None)


def rank() -> int:
    group = sys.modules.get("torch.distributed")
    return int(group.get_rank()) if group and group.is_available() and group.is_initialized() else 0


def _attached_to(run: Run) -> tuple[int, ...]:
    """This changes when the run gets a watch, new config or a subscriber."""
    return id(run._watch), id(run._config), len(run._bus._subscriptions)


def _is_open(run: Run | None) -> bool:
    return run is not None and not run._state.dispatcher.is_stopped


def _at_exit() -> None:
    for guard in list(_guards.values()):
        guard.close_as_crashed(outcome.at_exit())


atexit.register(_at_exit)  # after evbus's own, so it runs first
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guards.clear)
