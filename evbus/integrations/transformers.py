"""A callback for Hugging Face transformers' `Trainer`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from evbus import Run, Text
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Target
from evbus.integrations._trainer_values import (
    POSITION_KEYS,
    POSITION_NAMES,
    batch_sizes,
    evaluation_names,
    is_evaluation,
    step_of_weights,
    training_names,
    used_batch_size,
)

__all__ = ["EvbusCallback"]


class EvbusCallback(TrainerCallback):
    """Pass it as `Trainer(callbacks=[EvbusCallback("runs/first")])`.

    Args:
        run: A directory, or a `Run`, which is left open.
        **arguments: `Run`'s, for a directory.
    """

    def __init__(self, run: Target, **arguments: Any) -> None:
        self._driver = Driver(run, **arguments)
        # The trainer reports an evaluation or a checkpoint only once it is over. Its length is
        # taken to be the time since this moment, which is when the last known thing ended.
        self._stopwatch_start = 0.0
        self._batch_size: float | None = None
        self._loader_size: int | None = None  # of a batch, when training last began
        self._last_batch_lacks = 0  # samples, in each epoch
        self._batches_in_step = 0
        self._step_size: float | None = None
        self._awaits_log = False  # the step is over, but its time runs until the trainer logs
        self._has_updated = False  # the optimizer has begun on the step that is under way
        self._last_loss_step = 0
        self._is_unfinished = False  # training has begun, and has not reached `on_train_end`
        self._evaluation_logs: dict[str, Any] | None = None  # None unless one is under way
        self._earlier_batch_keys: set[str] = set()  # that this evaluation's batches have logged
        # Those of an evaluation that `on_log` has recorded, and that `on_evaluate` will repeat.
        self._recorded_keys: set[str] = set()
        self._warned_of: set[str] = set()

    @property
    def run(self) -> Run:
        """The run, for values and subscribers of your own."""
        return self._driver.run

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs.get("train_dataloader")
        tried, self._loader_size = self._loader_size, used_batch_size(loader, None)
        may_have_shrunk = not (tried and self._loader_size) or self._loader_size < tried
        if args.auto_find_batch_size and self._is_training and may_have_shrunk:  # the next try
            self._driver.stop("train")
        else:
            self._driver.guard()
        self._driver.train_from(state.global_step)
        self._is_unfinished = True
        # TRL splits each batch from the loader into this many.
        parts = getattr(args, "steps_per_generation", None) or 1
        size = used_batch_size(loader, state.train_batch_size)
        size = size and size // parts
        self.run.update_config(_config(args, state, kwargs.get("model"), size))
        self._driver.expect(state.max_steps)
        self._batch_size, self._last_batch_lacks = batch_sizes(loader, size, args.world_size, parts)
        self._last_loss_step, self._evaluation_logs = state.global_step, None
        self._restart_stopwatch()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.start("train")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The trainer has fetched all the step's micro-batches, so they are timed as one."""
        self._batches_in_step, self._awaits_log, self._evaluation_logs = 1, False, None
        self._step_size, self._has_updated = None, False
        self._driver.begin("train", step=state.global_step + 1)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches_in_step += 1

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_updated = True

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._restart_stopwatch()  # an earlier callback may evaluate in its `on_step_end`

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._batch_size:
            ends_epoch = self._last_batch_lacks and float(state.epoch).is_integer()
            lacking = self._last_batch_lacks if ends_epoch else 0
            self._step_size = self._batches_in_step * self._batch_size - lacking
        # To log, the trainer waits for the device to finish the step, which is the model's time.
        self._awaits_log = control.should_log
        if not self._awaits_log:
            self._end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.run.step > state.global_step and not control.should_training_stop:
            self._warn_once(
                "unfinished accumulation",
                "an epoch has ended in the middle of an accumulation, so times, rates and an "
                "epoch's values may land a step late. transformers does that by itself "
                "before 4.51, so upgrade it, or else stop an epoch only in on_step_end",
            )
        self._end_step()
        self._driver.stop("train")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not logs:
            return
        if self._evaluation_logs is not None:
            self._warn_of_repeats(logs)
            self._evaluation_logs.update(logs)
            return
        if self._awaits_log:
            self._end_step()
        logs = {key: Text(each) if isinstance(each, str) else each for key, each in logs.items()}
        if is_evaluation(logs):  # it had no batches, so nothing has announced it
            self._log_evaluation(logs, state, kwargs.get("model"))
            self._recorded_keys = set(logs)
            return
        named = training_names(logs, is_training=self._is_training)
        if not self._is_training:
            self._log_results("results", named, state, kwargs.get("model"))
            return
        run = self.run
        steps = max(run.step - self._last_loss_step, 1)  # the loss is their mean
        if "summary/loss" in named:
            self._driver.log(_absolute(named), split="summary", n=steps, across="first")
        else:
            reached = {name: named.pop(name) for name in POSITION_NAMES if name in named}
            run.log(_absolute(named), run.step, n=steps, across="first")
            run.log(_absolute(reached), run.step, reduce="last", across="first")
        if "loss" in logs:
            self._last_loss_step = run.step
        self._restart_stopwatch()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._evaluation_logs is None:
            self._evaluation_logs, self._recorded_keys = {}, set()
        self._earlier_batch_keys = set(self._evaluation_logs)
        self._leave_out("eval")

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        logs = {**(metrics or {}), **(self._evaluation_logs or {})}
        is_recorded = self._recorded_keys and self._recorded_keys.issuperset(logs)
        self._evaluation_logs, self._recorded_keys = None, set()
        if not is_recorded:
            self._log_evaluation(logs, state, kwargs.get("model"))

    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        self.on_evaluate(args, state, control, metrics, **kwargs)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._leave_out("checkpoint", is_pause=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_unfinished = False
        _weights.remember(kwargs.get("model"), step_of_weights(args, state))
        self._driver.close()
        self._driver.evaluate_at(None)

    @property
    def _is_training(self) -> bool:
        return self._driver.is_guarded

    def _warn_of_repeats(self, logs: Mapping[str, Any]) -> None:
        repeated = [
            key for key in logs if key in self._earlier_batch_keys and key not in POSITION_KEYS
        ]
        if repeated:
            self._warn_once(
                "repeated logs",
                f"{repeated[0]!r} is logged for each batch of an evaluation, so only the "
                "last is kept, and the first is taken for training's; in compute_loss, log only if "
                "model.training, and return an evaluation's values from compute_metrics",
            )

    def _warn_once(self, topic: str, said: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warnings.warn(f"evbus: {said}", RuntimeWarning, stacklevel=3)

    def _end_step(self) -> None:
        self._awaits_log = False
        self._driver.end("train", size=self._step_size)
        self._restart_stopwatch()

    def _restart_stopwatch(self) -> None:
        if self._is_training:
            self._stopwatch_start = self._driver.clock()

    def _leave_out(self, name: str, *, is_pause: bool = False) -> None:
        """Leave the stopwatch's time out of the step's, as an evaluation's or a checkpoint's."""
        if self._is_training:
            seconds = self._driver.clock() - self._stopwatch_start
            self._driver.leave_out(name, seconds, is_pause=is_pause)
            self._restart_stopwatch()

    def _log_evaluation(self, logs: Mapping[str, Any], state: Any, model: Any) -> None:
        self._leave_out("eval")
        self._log_results(*evaluation_names(logs), state, model)

    def _log_results(self, split: str, named: Mapping[str, Any], state: Any, model: Any) -> None:
        """The trainer has reduced these over its batches and its ranks, so rank 0's stand."""
        if not self._is_training:
            step = state.global_step if self._is_unfinished else _weights.step_of(model)
            self._driver.evaluate_at(step)
        # A step that has only begun, or that has raised, has not changed the weights.
        is_step_open = self._is_training and self.run.step == state.global_step + 1
        at = state.global_step if is_step_open and not self._has_updated else None
        self._driver.log(_absolute(named), at, split=split, across="first")
        if not self._is_training:  # no later hook is sure to come
            self._driver.close()
        self._restart_stopwatch()


def _config(args: Any, state: Any, model: Any, batch_size: int | None) -> dict[str, Any]:
    config: Any = getattr(model, "config", None)
    described = {"model_config": config.to_dict()} if hasattr(config, "to_dict") else {}
    if adapters := getattr(model, "peft_config", None):  # such as LoRA's rank
        described["peft_config"] = adapters
    trial = {"trial_params": state.trial_params} if state.trial_params else {}
    return {**args.to_dict(), "train_batch_size": batch_size, **described, **trial}


def _absolute(named: Mapping[str, Any]) -> dict[str, Any]:
    """A leading slash keeps the loop that is under way from adding its prefix."""
    return {f"/{name}": value for name, value in named.items()}
