"""The callback, which turns Lightning's hooks into loops and records what `self.log` is given."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evbus import Run
from evbus.integrations import _lightning_state as state
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Target
from evbus.integrations._lightning_axis import Axis
from evbus.integrations._lightning_base import _Adapter, _Callback, unused_callbacks


class EvbusCallback(_Adapter, _Callback):
    """Records times, the loss and `self.log` at every step, and never waits for the device."""

    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__(run, **arguments)
        self._logged = state.Logged()
        self._axis = Axis()
        self._loaded_step: int | None = None  # of the checkpoint that this call of the trainer has
        self._saved_steps: dict[str, int] = {}  # by path, as one of weights alone has no state
        self._total: int | None = None  # of Lightning's steps, and what the run was told
        self._expected = 0
        self._named: int | None = None  # the step that the module named in this step
        self._held: list[tuple[list[state.Value], int | None]] = []  # for it, with their weights
        self._size: int | None = None
        self._samples = 0  # in this epoch
        self._before_batch: tuple[int, int] | None = None  # the axis's steps, while in a batch
        self._is_accumulating = self._adds_loss = False
        self._save_checkpoint: Any = None
        unused_callbacks.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        unused_callbacks.add(self)

    def state_dict(self) -> dict[str, Any]:
        axis = self._axis
        return dataclasses.asdict(axis) if axis.gap else {"step": self._weights_step}

    @property
    def _weights_step(self) -> int:
        return self._axis.step - (self._is_accumulating and not self._axis.gap)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # A subclass may have added keys.
        self._axis = Axis(**{key: state_dict[key] for key in vars(Axis()) if key in state_dict})
        self._loaded_step = self._axis.step

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded_step = None
        if self._axis.own != state.steps_done(trainer):
            self._axis = Axis()
        unused_callbacks.discard(self)
        for logger in self._sharing(trainer.loggers):
            logger._meet(trainer)  # type: ignore[attr-defined]
        if trainer.fast_dev_run:  # Lightning turns its loggers off for it
            self._close()
            self._driver, self._opened_with = Driver(_unrecorded()), None
            self._is_open = True
        elif stage != "predict":
            self._open([*trainer.loggers, *trainer.callbacks])

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        for given, _ in _hyperparameters(trainer):
            self.run.update_config(given)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for given, now in _hyperparameters(trainer):
            if tuned := _tuned(given, now):
                self.run.update_config(tuned)
        total = trainer.estimated_stepping_batches
        if pl_module.automatic_optimization:
            done = trainer.global_step
        else:
            done = max(self._axis.step, state.steps_done(trainer))
            if total == trainer.max_steps:  # which counts each optimizer's steps
                total = math.ceil(total / max(len(trainer.optimizers), 1))
        if not self._axis.gap:
            self._axis = Axis(step=done, own=done)
        self._driver.train_from(self._axis.step)
        self._total, self._expected = int(total) if math.isfinite(total) else None, 0
        self._expect()
        self._pause_checkpoints(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._log_epoch(trainer)
        self._driver.start("train")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._log_late(trainer)
        if batch_idx == 0 and (total := state.steps_at_end(trainer)) is not None:
            self._total = total  # the loader or the accumulation may have changed
            self._expect()
        self._before_batch = self._axis.step, self._axis.own
        step = self._axis.begin(state.steps_done(trainer) + 1)
        self._size = self._driver.begin("train", state.own_batch(trainer, batch), step=step)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._before_batch = None
        self._samples += self._size or 1
        results = trainer.fit_loop._results
        values = list(self._logged.of_batch(results))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and not _has_loss(values):
            if pl_module.automatic_optimization and trainer.accumulate_grad_batches > 1:
                loss = loss * trainer.accumulate_grad_batches
            values.append(state.Value("loss", loss, "mean", None))
            self._adds_loss = True
        values, named = state.without_step(values)
        if named is None and not self._held:
            self._log(values)
        else:  # of the batches that a step accumulates, Lightning takes the last one's step
            self._held.append((values, self._size))
        self._named = self._named if named is None and len(self._held) > 1 else named
        ends_step = state.ends_step(trainer)
        self._is_accumulating = not ends_step
        self._driver.end("train", ends_step=ends_step)
        if ends_step and self._named is not None:
            for values, size in self._held:
                self._log(values, step=self._named, n=size, split="train")
            self._held = []
            self._axis.follow(self._named)
            self._expect()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._before_batch:  # the module's `on_train_batch_start` has returned -1
            self._driver.end("train", ends_step=False, size=0)
            (self._axis.step, self._axis.own), self._before_batch = self._before_batch, None
        self._log_late(trainer)
        if self._samples:  # a resume can repeat the end of an epoch, with no batch
            epoch = {"epoch": trainer.current_epoch}
            self.run.log(epoch, self._axis.step, reduce="last", across="first")
            self._logged.end_epoch(trainer)
        self._driver.stop("train")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_epoch(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if trainer.state.fn == "fit":
            self._log_late(trainer)
        else:
            if trainer.ckpt_path:
                saved = self._saved_steps.get(os.path.abspath(trainer.ckpt_path))
                _weights.remember(pl_module, self._loaded_step or saved)
            self._driver.evaluate_at(_weights.step_of(pl_module))
        total = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
        # While gradients accumulate, Lightning may validate the same weights more than once.
        total = int(total) if math.isfinite(total) else None
        self._driver.start(state.split(trainer), total, replaces=True)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._driver.begin(state.split(trainer), state.own_batch(trainer, batch))

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not trainer.sanity_checking:
            values = list(self._logged.of_batch(trainer._results))
            self._log(values, results_of=None if state.is_fit(trainer) else state.split(trainer))
            self._driver.end(state.split(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            split, results = state.split(trainer), trainer._results
            # Of several hooks that log one name, Lightning takes the last.
            weighed = {each[0].name: each for each in self._logged.of_pass(results)}
            named = state.without_step([value for value, _ in weighed.values()])[1]
            names = state.epoch_names(weighed, results, split)
            results_of = None if state.is_fit(trainer) and named is None else split
            self._driver.enter(split)
            for name, (value, weight) in weighed.items():
                if name != "step":
                    self._log([value._replace(name=names[name])], results_of, step=named, n=weight)
            self._driver.stop(split)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _log(
        self, values: Iterable[state.Value], results_of: str | None = None, **options: Any
    ) -> None:
        """With `results_of`, a split, the values replace no earlier ones."""
        groups: dict[tuple[str, str | None], dict[str, Any]] = {}
        for name, tensor, reduce, across in values:
            groups.setdefault((reduce, across), {})[name] = tensor
        for (reduce, across), group in groups.items():
            if results_of is None:
                self.run.log(group, reduce=reduce, across=across, **options)
            else:
                self._driver.log(group, split=results_of, reduce=reduce, across=across, **options)

    def _expect(self) -> None:
        """The end is an estimate, which is revised if it is far off."""
        total = None if self._total is None else self._axis.at(self._total)
        if total is not None and abs(total - self._expected) > self._expected / 100:
            self._expected = total
            self._driver.expect(total)

    def _log_late(self, trainer: Any) -> None:
        """The module's `on_train_batch_end`, and later callbacks', run after this one's."""
        late = self._logged.of_batch(trainer.fit_loop._results, "on_train_batch_end")
        values, named = state.without_step(list(late))
        step = next(each for each in (named, self._named, self._axis.step) if each is not None)
        self._log(values, step=step, n=self._size, split="train")
        if named is not None:
            self._axis.follow(named)

    def _log_epoch(self, trainer: Any) -> None:
        values, named = state.without_step(list(self._logged.of_epoch(trainer)))
        if values:
            added, results = ["loss"] * self._adds_loss, trainer.fit_loop._results
            names = state.epoch_names([each.name for each in values], results, "train", *added)
            values = [each._replace(name=names[each.name]) for each in values]
        if named is None:
            self._log(values, step=self._axis.step, n=self._samples, split="train")
        else:
            self._log(values, "train", step=named, n=self._samples)
        self._samples = 0

    def _pause_checkpoints(self, trainer: Any) -> None:
        """No hook follows a save, and none precedes one of weights only, so wrap the call."""
        save, run = trainer.save_checkpoint, self.run

        def save_checkpoint(filepath: Any, *args: Any, **kwargs: Any) -> Any:
            self._saved_steps[os.path.abspath(filepath)] = self._weights_step
            with run.paused("checkpoint"):
                return save(filepath, *args, **kwargs)

        if "save_checkpoint" not in vars(trainer):
            trainer.save_checkpoint = self._save_checkpoint = save_checkpoint

    def _finish(self, trainer: Any, error: BaseException | None) -> None:
        if vars(trainer).get("save_checkpoint", False) is self._save_checkpoint:
            del trainer.save_checkpoint
        if self._is_open:
            self._log_epoch(trainer)
        if state.is_fit(trainer):
            _weights.remember(trainer.lightning_module, self._weights_step)
        self._logged, self._save_checkpoint = state.Logged(), None
        self._held, self._named, self._before_batch = [], None, None
        self._is_accumulating = self._adds_loss = False
        self._close(error)
        if self._opened_with is None:
            self._driver.run.close()
            self._driver = Driver(self._target, **self._arguments)
            self._opened_with = self._target, self._arguments


def _hyperparameters(trainer: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Those that Lightning gives its loggers, which are the first ones, and those of now."""
    is_on = getattr(trainer, "enable_autolog_hparams", True)  # from Lightning 2.6
    for source in (trainer.datamodule, trainer.lightning_module):
        if is_on and getattr(source, "_log_hyperparams", False):
            given = source.hparams_initial
            yield {key: given[key] for key in given if key != "_class_path"}, source.hparams


def _tuned(given: Mapping[str, Any], now: Any) -> dict[str, Any]:
    """The numbers that have changed, as the `Tuner` changes a learning rate or a batch size."""
    numbers = (key for key in given if key in now and isinstance(now[key], (int, float)))
    return {key: now[key] for key in numbers if repr(now[key]) != repr(given[key])}


def _unrecorded() -> Run:
    return Run(None, sinks=[], ranks="local", stall_after_s=None)


def _has_loss(values: list[state.Value]) -> bool:
    return any(value.name in ("loss", "train/loss") for value in values)
