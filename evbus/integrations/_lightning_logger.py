"""The logger, which records what a trainer, Fabric or the program itself sends to loggers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

from evbus import Run
from evbus.integrations import _lightning_state as state
from evbus.integrations import _weights
from evbus.integrations._driver import (
    Driver,
    RepeatWarning,
    Target,
    copied_config,
    is_in_loop,
    rank,
    warn_if_unended,
)
from evbus.integrations._lightning_base import TRAINERS, _Adapter, _Logger, unused_callbacks

_HOOKS_AFTER_THE_STEP: Final = ("on_train_epoch_end", "on_train_end", "on_fit_end", "teardown")


class _LoggerMethods(_Adapter, _Logger):
    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__(run, **arguments)
        self._waiting_configs: list[object] = []  # until the run opens
        self._trainer: Any = None
        self._callbacks: list[Any] = []  # the last trainer's, if they share this run
        self._has_begun = False  # values have come in this call of the trainer
        self._has_searched = False  # for the trainer, in this call of it
        self._has_ended = False  # some trainer has called `finalize`
        self._module_names_steps = False  # with `self.log("step", ...)`, while it trains
        self._repeats = RepeatWarning()
        self._state_at_finalize: dict[str, Any] | None = None  # the run's, for Fabric

    @property
    def name(self) -> str:
        """Empty, as is `version`, so that checkpoints go to `<directory>/checkpoints`."""
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str | None:
        return self._directory

    root_dir = log_dir = save_dir

    @property
    def experiment(self) -> Run:
        """The run. The trainer asks for it on every rank, once the ranks exist."""
        callbacks = self._with_same_run([*self._callbacks, *unused_callbacks])
        if not callbacks:  # which may rightly have opened the run
            warn_if_unended(self._driver, "finalize('failed')")
        run = self._open([self, *callbacks])
        while self._waiting_configs:
            run.update_config(self._waiting_configs.pop(0))
        return run

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """No graph is logged. But this is the one call from which a logger learns its trainer."""
        if (trainer := getattr(model, "_trainer", None)) is not None:
            self._set_trainer(trainer)
            if trainer.ckpt_path and not (self._callbacks or state.is_fit(trainer)):
                step = None if self._module_names_steps else state.step_of_checkpoint(trainer)
                _weights.remember(model, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Before `fit` they wait, as a run that opened now would lock out spawned ranks."""
        self._waiting_configs.append(copied_config(params))
        if self._is_open or isinstance(self._target, Run):
            _ = self.experiment
        elif self._has_ended and rank() == 0:
            self._add_between_calls(
                lambda driver: driver.run.update_config(self._waiting_configs.pop())
            )

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._has_ended and self._trainer is None and is_in_loop(self._driver):
            self._log_last_value(self._driver.run, metrics, step)
            return
        if self._has_ended and not self._is_open:  # a trainer at work would have opened the run
            if rank() == 0:
                self._add_between_calls(lambda driver: driver.log(metrics, step, reduce="last"))
            return
        if self._trainer is None and not self._has_searched:
            self._has_searched = True
            if (found := state.trainer_of(self, TRAINERS)) is not None:
                self._set_trainer(found)
        run, trainer = self.experiment, self._trainer
        if trainer is None and self._has_ended:
            self._driver.log(metrics, step, reduce="last", across="first")
        elif trainer is None:
            self._log_without_trainer(run, metrics, step)
        elif not trainer.sanity_checking:
            is_self_log = state.is_from_self_log(trainer, metrics)
            if not (is_self_log and self._callbacks):  # a callback records `self.log` itself
                self._log_for_trainer(trainer, dict(metrics), step, is_self_log)

    def _log_without_trainer(self, run: Run, metrics: Mapping[str, Any], step: int | None) -> None:
        """For Fabric, or for a call before `fit`."""
        driver = self._driver
        driver.train_from()
        earlier = self._state_at_finalize if step is None else None
        # In a reopened run, a call with no step would begin a new training. Go on with the old one.
        if earlier and not run.step:
            run.load_state_dict(earlier)
        # A state of nothing but the step means that the program set the steps itself. So this call
        # is no further step, but a result of the last one.
        if run.step and earlier == {"step": run.step} and not is_in_loop(driver):
            driver.evaluate_at(run.step)
            try:
                driver.log(metrics, reduce="last", across="first")
            finally:
                driver.train_from(run.step)
        else:
            self._state_at_finalize = None
            self._log_last_value(run, metrics, step)

    def _log_last_value(self, run: Run, metrics: Mapping[str, Any], step: int | None) -> None:
        self._repeats.check(run, metrics, step)
        run.log(metrics, step, reduce="last", across="first")

    def _log_for_trainer(
        self, trainer: Any, values: dict[str, Any], step: int | None, is_self_log: bool
    ) -> None:
        """Use `step` only if the program chose it.

        Lightning's own is one less than the run's, and for a validation batch it is a count of
        those batches.
        """
        if is_self_log:
            is_named = state.has_named_step(trainer, values, step)
        else:
            is_named = step not in (None, state.steps_done(trainer), trainer.global_step)
        named_step = step if is_named else None
        epoch = values.pop("epoch", None) if is_self_log else None
        if is_self_log and state.is_at_epoch_end(trainer):
            names = state.epoch_names(values, trainer._results or {}, state.split(trainer))
            values = {names[name]: value for name, value in values.items()}
        if state.is_fit(trainer):
            self._log_in_fit(trainer, values, epoch, named_step, is_self_log)
        else:
            self._log_results(trainer, values, named_step)

    def _log_results(self, trainer: Any, values: dict[str, Any], named_step: int | None) -> None:
        """For `validate` and `test`. If there is a callback, it has begun the pass."""
        split = state.split(trainer)
        driver = self._callbacks[0]._driver if self._callbacks else self._driver
        if not (self._has_begun or self._callbacks):
            driver.evaluate_at(_weights.step_of(trainer.lightning_module))
            driver.start(split)
        self._has_begun = True
        driver.log(values, named_step, split=split, across="first")

    def _log_in_fit(
        self,
        trainer: Any,
        values: dict[str, Any],
        epoch: Any,
        named_step: int | None,
        is_self_log: bool,
    ) -> None:
        split = state.split(trainer)
        # A validation between the batches of one step scores the weights of the step before.
        is_accumulating = split == "val" and not state.ends_step(trainer)
        hook = trainer.lightning_module._current_fx_name
        is_in_step = hook not in _HOOKS_AFTER_THE_STEP and not is_accumulating
        if named_step is None:
            step = state.steps_done(trainer) + is_in_step
            if self._callbacks:
                step = self._callbacks[0]._axis.at(step)
        else:
            step = named_step
        is_named_by_module = is_self_log and named_step is not None
        is_in_training_step = is_in_step and split == "train"
        if is_named_by_module and is_in_training_step:
            self._module_names_steps = True
        if not (self._has_begun or self._callbacks):
            first = step + is_accumulating  # the first step that is trained from here on
            self._driver.train_from(max(first - 1, 0) if 0 < self.run.step >= first else None)
        self._has_begun = True
        if is_named_by_module and not is_in_training_step:
            self._driver.log(values, step, split=split, across="first")  # the run's step stays
            return
        if epoch is not None and split == "train":
            self.run.log({"epoch": epoch}, step, reduce="last", across="first")
        self.run.log(values, step, across="first", split=split)

    def _add_between_calls(self, add: Callable[[Driver], object]) -> None:
        """Open the run just for `add`, after a call of the trainer has ended.

        Other ranks may not make this call, so the run does not wait for them. No later call is
        sure to come, so the run is closed again at once.
        """
        assert self._driver_made_from is not None
        target, arguments = self._driver_made_from
        local = {} if isinstance(target, Run) else {**arguments, "ranks": "local"}
        driver = Driver(target, **local)
        driver.evaluate_at(None)
        try:
            driver.log({})  # this takes the run to its last step
            add(driver)
        finally:
            driver.close()

    def save(self) -> None:
        """Lightning calls it after every `log_metrics`. Rows go out within a second anyway."""

    def finalize(self, status: str) -> None:
        trainer = self._trainer
        if trainer is not None and state.is_fit(trainer) and not self._callbacks:
            done = state.step_at_crash(trainer) if status == "failed" else state.steps_done(trainer)
            step = self.run.step if self._module_names_steps else done
            _weights.remember(trainer.lightning_module, step)
        if trainer is None and self._is_open:
            self._state_at_finalize = self.run.state_dict()
        self._has_ended |= trainer is not None
        self._trainer, self._has_begun, self._has_searched = None, False, False
        error = sys.exc_info()[1] if status == "failed" else None
        self._close(error, "failed" if status == "failed" and error is None else None)

    def _set_trainer(self, trainer: Any) -> None:
        self._trainer, self._callbacks = trainer, self._with_same_run(trainer.callbacks)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}
