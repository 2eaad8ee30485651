"""MMEngine: a hook that records a runner's loops, and can take the place of its timer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from mmengine.hooks import Hook, IterTimerHook
from mmengine.optim import OptimWrapperDict
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, IterBasedTrainLoop

from evbus import Run
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Target

__all__ = ["EvbusHook"]


@dataclass(slots=True)
class _Pace:
    """One mode's iterations: all of this attempt's training, or one pass."""

    total: int | None
    done: int = 0
    ended_at: float = 0.0  # when the last iteration ended
    timed: int = 0
    seconds: float = 0.0

    def eta_s(self, seconds: float) -> float:
        """Count an iteration of `seconds`, and give the time that is left.

        The first iteration is mostly warm-up, so it is left out of the mean once there is another.
        """
        self.done += 1
        self.timed += 1
        if self.timed > 1:
            self.seconds += seconds
            seconds = self.seconds / (self.timed - 1)
        return seconds * max((self.total or 0) - self.done, 0)


@HOOKS.register_module()
class EvbusHook(Hook):
    """Records losses, learning rates, metrics and times. The step is the iteration, from 1.

    Args:
        run: A `Run`, or a directory. By default `evbus/` in the runner's `work_dir`.
        arguments: `Run`'s, for a directory.
    """

    priority = "NORMAL"  # before LoggerHook reads the times, and the scheduler moves the rate

    def __init__(self, run: Target | None = None, **arguments: Any) -> None:
        self._arguments, self._is_in_work_dir = arguments, run is None
        self._driver_if_known = None if run is None else Driver(run, **arguments)
        self._paces: dict[str, _Pace] = {}
        self._pause = ExitStack()
        # Empty, or the iteration of the checkpoint that was just loaded, which may not say it.
        self._loaded_steps: list[int | None] = []
        self._is_timer = False  # the runner has no IterTimerHook, so this hook does its job
        self._skips_batches = False
        self._hub_histories: dict[str, object] = {}  # the hub's, when the iteration began

    @property
    def run(self) -> Run:
        return self._driver.run

    @property
    def _driver(self) -> Driver:
        if self._driver_if_known is None:
            raise RuntimeError("the runner has not started; to use the run now, pass a directory")
        return self._driver_if_known

    def before_run(self, runner: Any) -> None:
        if self._is_in_work_dir:
            own = Driver(os.path.join(runner.work_dir, "evbus"), **self._arguments)
            if self._driver_if_known is None or self._driver_if_known.directory != own.directory:
                self._driver_if_known = own
        self._is_timer = not any(isinstance(hook, IterTimerHook) for hook in runner.hooks)
        if not any(getattr(hook, "resume", None) == self._pause.close for hook in runner.hooks):
            runner.register_hook(_AfterSaving(self._pause.close))
        for mode, loop in _built_loops(runner).items():
            vars(loop).setdefault("run", partial(self._run_loop, loop.run, runner, mode))

    def _run_loop(self, run: Any, runner: Any, mode: str, /, *args: Any, **kwargs: Any) -> Any:
        """No hook tells of an exception, so the loop that the runner starts goes through here."""
        for loop in _built_loops(runner).values():  # hooks must find them as they were
            if getattr(loop.run, "func", None) == self._run_loop:
                del loop.run
        try:
            return run(*args, **kwargs)
        except BaseException as error:
            self._pause.close()
            if mode == "train":  # its guard ends the run
                self._driver.stop("val")
                self._driver.end("train", ends_step=False)
            else:
                self._driver.stop(mode)
                self._end_unless_training(error)
            raise

    def after_run(self, runner: Any) -> None:
        self._pause.close()
        self._end_unless_training(None)

    def _end_unless_training(self, error: BaseException | None) -> None:
        """A pass may be part of training, as when a hook has called `runner.test()`."""
        if not self._is_training():
            self._driver.close(error)
            self._driver.evaluate_at(None)

    def after_load_checkpoint(self, runner: Any, checkpoint: Mapping[str, Any]) -> None:
        # The weights are loaded only after this hook, so their step is remembered later.
        self._loaded_steps = [checkpoint.get("meta", {}).get("iter")]

    def before_save_checkpoint(self, runner: Any, checkpoint: Mapping[str, Any]) -> None:
        if self._is_training():
            self._pause.close()
            self._pause.enter_context(self.run.paused("checkpoint"))

    def before_train(self, runner: Any) -> None:
        self._driver.guard()
        self.run.update_config(runner.cfg.to_dict())
        self._loaded_steps.clear()
        self._driver.train_from()
        self.run.step = runner.iter
        self._driver.expect(runner.max_iters)
        self._paces["train"] = _Pace(runner.max_iters, runner.iter)
        # On a resume, such a loop first reads through all the batches that it has trained on.
        # That is no training time, so the epoch is started again at the first iteration.
        self._skips_batches = runner.iter > 0 and isinstance(runner.train_loop, IterBasedTrainLoop)

    def after_train(self, runner: Any) -> None:
        _weights.remember(runner.model, runner.iter)
        del self._paces["train"]

    def _is_training(self) -> bool:
        return "train" in self._paces and self._driver.is_guarded

    def _before_epoch(self, runner: Any, mode: str = "train") -> None:
        self._pause.close()
        loop = getattr(runner, f"{mode}_loop")
        if mode == "train":
            total = None if isinstance(loop, IterBasedTrainLoop) else _length(loop)
        else:
            total = _length(loop)
            self._paces[mode] = _Pace(total)
            if not self._is_training():
                self.run.update_config(runner.cfg.to_dict())
                if self._loaded_steps:
                    _weights.remember(runner.model, self._loaded_steps.pop())
                self._driver.evaluate_at(_weights.step_of(runner.model))
        self._driver.start(mode, total)
        self._paces[mode].ended_at = self._driver.clock()

    def _before_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        self._pause.close()
        if self._skips_batches and mode == "train":
            self._skips_batches = False
            self._before_epoch(runner)
        driver, step = self._driver, runner.iter + 1 if mode == "train" else None
        driver.begin(mode, data_batch, size=_listed_size(data_batch), step=step)
        if mode == "train":
            self._hub_histories = _hub_histories(runner)
        if self._is_timer:
            waited_s = driver.clock() - self._paces[mode].ended_at
            runner.message_hub.update_scalar(f"{mode}/data_time", waited_s)

    def _after_iter(
        self,
        runner: Any,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Any = None,
        mode: str = "train",
    ) -> None:
        driver = self._driver
        if mode == "train":
            rates = {name: rate[0] for name, rate in runner.optim_wrapper.get_lr().items()}
            added = {
                name: history[-1]
                for name, history in _hub_histories(runner).items()
                if history is not self._hub_histories.get(name)
            }
            if not math.isfinite(added.get("grad_norm", 0)) and _scales_loss(runner.optim_wrapper):
                del added["grad_norm"]  # the scaler has skipped this update, as it does at times
            driver.run.log({**added, **rates, **(outputs or {})})
        driver.end(mode)
        if self._is_timer:
            pace, now = self._paces[mode], driver.clock()
            seconds, pace.ended_at = now - pace.ended_at, now
            runner.message_hub.update_scalar(f"{mode}/time", seconds)
            runner.message_hub.update_info("eta", pace.eta_s(seconds))

    def after_train_epoch(self, runner: Any) -> None:
        self._driver.stop("train")

    def after_val_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self._after_pass("val", metrics or {})

    def after_test_epoch(self, runner: Any, metrics: Mapping[str, Any] | None = None) -> None:
        self._after_pass("test", metrics or {})

    def _after_pass(self, mode: str, metrics: Mapping[str, Any]) -> None:
        if scalars := {name: value for name, value in metrics.items() if _is_scalar(value)}:
            # The evaluator has gathered all ranks' results.
            self._driver.log(scalars, split=mode, across="first")
        self._driver.stop(mode)


class _AfterSaving(Hook):
    """Ends a checkpoint's pause. No hook follows a save, but CheckpointHook comes before this."""

    priority = "LOWEST"

    def __init__(self, resume: Callable[[], None]) -> None:
        self.resume = resume

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        self.resume()

    after_train_epoch = after_val_epoch = after_train_iter


def _built_loops(runner: Any) -> dict[str, Any]:
    """By mode. Their public names would build the others."""
    loops = {mode: getattr(runner, f"_{mode}_loop", None) for mode in ("train", "val", "test")}
    return {mode: loop for mode, loop in loops.items() if isinstance(loop, BaseLoop)}


def _hub_histories(runner: Any) -> dict[str, Any]:
    """The hub's training values, such as `grad_norm`. Each update of one makes a new array."""
    return {
        name.removeprefix("train/"): buffer.data[0]
        for name, buffer in runner.message_hub.log_scalars.items()
        if name.startswith("train/") and name not in ("train/time", "train/data_time")
    }


def _scales_loss(wrapper: Any) -> bool:
    wrappers = wrapper.values() if isinstance(wrapper, OptimWrapperDict) else [wrapper]
    return any(hasattr(each, "loss_scaler") for each in wrappers)


def _length(loop: Any) -> int | None:
    """A loop over several loaders, as MMagic has, gives their sum as `total_length`."""
    if (total := getattr(loop, "total_length", None)) is not None:
        return int(total)
    try:
        return len(loop.dataloader)
    except (AttributeError, TypeError):
        return None


def _listed_size(batch: Any) -> int | None:
    """The size of a batch whose fields are lists, or else None.

    The default `pseudo_collate` stacks nothing, so a tensor's first dimension is its channels.
    """
    if isinstance(batch, Mapping):
        field = batch.get("data_samples", next(iter(batch.values()), None))
    else:
        field = batch[0] if isinstance(batch, (list, tuple)) and batch else None
    return len(field) if isinstance(field, (list, tuple)) else None


def _is_scalar(value: Any) -> bool:
    """Metrics may also be tables, such as a confusion matrix."""
    shape = getattr(value, "shape", None)
    return isinstance(value, Real) or (shape is not None and all(n == 1 for n in shape))
