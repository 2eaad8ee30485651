"""The logger, which records what a trainer, Fabric or the program itself sends to loggers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

from evbus import Run
from evbus.integrations import _lightning_state as state
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Repeats, Target, copied_config, is_in_loop, rank
from evbus.integrations._lightning_base import TRAINERS, _Adapter, _Logger, unused_callbacks

_AFTER_THE_STEP: Final = ("on_train_epoch_end", "on_train_end", "on_fit_end", "teardown")


class EvbusLogger(_Adapter, _Logger):
    """Records the hyperparameters, and what Lightning sends every `log_every_n_steps`."""

    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__(run, **arguments)
        self._configs: list[object] = []  # that wait for the run to open
        self._trainer: Any = None
        self._callbacks: list[Any] = []  # of the last trainer, for the same run
        self._has_begun = self._has_searched = False  # in this call of the trainer
        self._has_ended = False  # a trainer has been through with it
        self._names_steps = False  # the module does, while it trains
        self._repeats = Repeats()  # in Fabric's calls
        self._left_off: dict[str, Any] | None = None  # the run's state at Fabric's `finalize`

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
        run = self._open([self, *self._callbacks, *unused_callbacks])
        while self._configs:
            run.update_config(self._configs.pop(0))
        return run

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """No graph is logged. But this is the one call from which a logger learns its trainer."""
        if (trainer := getattr(model, "_trainer", None)) is not None:
            self._meet(trainer)
            if trainer.ckpt_path and not (self._callbacks or state.is_fit(trainer)):
                step = None if self._names_steps else state.step_of_checkpoint(trainer)
                _weights.remember(model, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Before `fit` they wait, as a run that opened now would lock out spawned ranks."""
        self._configs.append(copied_config(params))
        if self._is_open or isinstance(self._target, Run):
            _ = self.experiment
        elif self._has_ended and rank() == 0:
            self._add_later(lambda driver: driver.run.update_config(self._configs.pop()))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._has_ended and self._trainer is None and is_in_loop(self._driver):
            self._log_last(self._driver.run, metrics, step)
            return
        if self._has_ended and not self._is_open:  # a trainer at work would have opened the run
            if rank() == 0:
                self._add_later(lambda driver: driver.log(metrics, step, reduce="last"))
            return
        if self._trainer is None and not self._has_searched:
            self._has_searched = True
            if (found := state.trainer_of(self, TRAINERS)) is not None:
                self._meet(found)
        run, trainer = self.experiment, self._trainer
        if trainer is None and self._has_ended:
            self._driver.log(metrics, step, reduce="last", across="first")
        elif trainer is None:  # Fabric, or a call before `fit`
            self._driver.train_from()
            left_off, self._left_off = self._left_off, None
            if left_off and step is None and not run.step:  # it would begin a new training
                run.load_state_dict(left_off)
                if left_off == {"step": run.step}:  # the program had taken charge of the step
                    run.step = run.step
            self._log_last(run, metrics, step)
        elif not trainer.sanity_checking:
            is_self_log = state.is_from_self_log(trainer, metrics)
            if not (is_self_log and self._callbacks):
                self._log_for(trainer, dict(metrics), step, is_self_log)

    def _log_last(self, run: Run, metrics: Mapping[str, Any], step: int | None) -> None:
        self._repeats.look(run, metrics, step)
        run.log(metrics, step, reduce="last", across="first")

    def _log_for(
        self, trainer: Any, values: dict[str, Any], step: int | None, is_self_log: bool
    ) -> None:
        split, done = state.split(trainer), state.steps_done(trainer)
        # Lightning's own step for a validation batch's values is a count of those batches.
        if is_self_log:
            is_named = state.has_named_step(trainer, values, step)
        else:
            is_named = step not in (None, done, trainer.global_step)
        epoch = values.pop("epoch", None) if is_self_log else None
        if is_self_log and state.is_at_epoch_end(trainer):
            names = state.epoch_names(values, trainer._results or {}, split)
            values = {names[name]: value for name, value in values.items()}
        if not state.is_fit(trainer):
            driver = self._callbacks[0]._driver if self._callbacks else self._driver
            if not (self._has_begun or self._callbacks):
                driver.evaluate_at(_weights.step_of(trainer.lightning_module))
                driver.start(split)
            self._has_begun = True
            driver.log(values, step if is_named else None, split=split, across="first")
            return
        is_in_step = trainer.lightning_module._current_fx_name not in _AFTER_THE_STEP
        is_accumulating = split == "val" and not state.ends_step(trainer)
        is_in_step &= not is_accumulating  # the weights are still the last step's
        now = (
            self._callbacks[0]._axis.at(done + is_in_step) if self._callbacks else done + is_in_step
        )
        at = step if is_named and step is not None else now
        self._names_steps |= is_named and is_self_log and is_in_step and split == "train"
        if not (self._has_begun or self._callbacks):
            first = at + is_accumulating  # that is trained from here on
            self._driver.train_from(max(first - 1, 0) if 0 < self.run.step >= first else None)
        self._has_begun = True
        if is_named and is_self_log and not (is_in_step and split == "train"):
            self._driver.log(values, at, split=split, across="first")  # and the step stays
            return
        if epoch is not None and split == "train":
            self.run.log({"epoch": epoch}, at, reduce="last", across="first")
        self.run.log(values, at, across="first", split=split)

    def _add_later(self, add: Callable[[Driver], object]) -> None:
        """Between calls of the trainer. Other ranks may not make this call, and none may follow."""
        target, arguments = self._opened_with or (self._target, self._arguments)
        local = {} if isinstance(target, Run) else {**arguments, "ranks": "local"}
        driver = Driver(target, **local)
        driver.evaluate_at(None)
        try:
            driver.log({})  # which takes the run to its last step
            add(driver)
        finally:
            driver.close()

    def save(self) -> None:
        """Lightning calls it after every `log_metrics`. Rows go out within a second anyway."""

    def finalize(self, status: str) -> None:
        trainer = self._trainer
        if trainer is not None and state.is_fit(trainer) and not self._callbacks:
            step = self.run.step if self._names_steps else state.steps_done(trainer)
            _weights.remember(trainer.lightning_module, step)
        if trainer is None and self._is_open and not isinstance(self._target, Run):
            self._left_off = self.run.state_dict()
        self._has_ended |= trainer is not None
        self._trainer, self._has_begun, self._has_searched = None, False, False
        error = sys.exc_info()[1] if status == "failed" else None
        self._close(error, "failed" if status == "failed" and error is None else None)

    def _meet(self, trainer: Any) -> None:
        self._trainer, self._callbacks = trainer, self._sharing(trainer.callbacks)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}
