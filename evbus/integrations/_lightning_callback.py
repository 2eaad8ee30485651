"""The callback, which turns Lightning's hooks into loops and records what `self.log` is given."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evbus.integrations import _lightning_state as state
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Target, unrecorded_run
from evbus.integrations._lightning_axis import Axis
from evbus.integrations._lightning_base import _Adapter, _Callback, unused_callbacks


class _CallbackHooks(_Adapter, _Callback):
    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__(run, **arguments)
        self._reader = state.SelfLogReader()
        self._axis = Axis()
        # The step of the checkpoint that this call of the trainer has loaded.
        self._loaded_step: int | None = None
        # Each saved checkpoint's step, by path. One of weights alone does not hold our state.
        self._saved_steps: dict[str, int] = {}
        self._lightning_total: int | None = None  # where training ends, in Lightning's steps
        self._expected_steps = 0  # where the run was last told that it ends, in the run's steps
        # A module may name its steps with `self.log("step", ...)`. Each batch's values and size
        # are then held until the step ends, as only the last batch says where they go.
        self._named_step: int | None = None
        self._held_batches: list[tuple[list[state.Value], int | None]] = []
        self._batch_size: int | None = None
        self._epoch_samples = 0
        # While a batch is under way, the axis's steps before it, in case the module refuses it.
        self._axis_before_batch: tuple[int, int] | None = None
        self._is_accumulating = False
        self._adds_loss = False  # the module logs no loss, so the one that it returns is recorded
        self._save_wrapper: Any = None
        unused_callbacks.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        unused_callbacks.add(self)

    def state_dict(self) -> dict[str, Any]:
        axis = self._axis
        return dataclasses.asdict(axis) if axis.gap else {"step": self._weights_step}

    @property
    def _weights_step(self) -> int:
        """While gradients accumulate, the weights are still those of the step before."""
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
        for logger in self._with_same_run(trainer.loggers):
            logger._set_trainer(trainer)  # type: ignore[attr-defined]
        if trainer.fast_dev_run:  # Lightning turns its loggers off for it
            self._close()
            self._driver, self._driver_made_from = Driver(unrecorded_run()), None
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
        self._lightning_total = int(total) if math.isfinite(total) else None
        self._expected_steps = 0
        self._update_expected_steps()
        self._wrap_save_checkpoint(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._log_epoch_values(trainer)
        self._driver.start("train")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._log_late_values(trainer)
        if batch_idx == 0 and (total := state.steps_at_end(trainer)) is not None:
            self._lightning_total = total  # the loader or the accumulation may have changed
            self._update_expected_steps()
        self._axis_before_batch = self._axis.step, self._axis.own
        step = self._axis.begin(state.steps_done(trainer) + 1)
        self._batch_size = self._driver.begin(
            "train", state.current_batch(trainer, batch), step=step
        )

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._axis_before_batch = None
        self._epoch_samples += self._batch_size or 1
        results = trainer.fit_loop._results
        values = list(self._reader.of_batch(results))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and not any(each.name in ("loss", "train/loss") for each in values):
            if pl_module.automatic_optimization and trainer.accumulate_grad_batches > 1:
                loss = loss * trainer.accumulate_grad_batches  # Lightning has divided it
            values.append(state.Value("loss", loss, "mean", None))
            self._adds_loss = True
        values, named = state.without_step(values)
        if named is None and not self._held_batches:
            self._log(values)
        else:  # of the batches that a step accumulates, Lightning takes the last one's step
            self._held_batches.append((values, self._batch_size))
        if named is not None or len(self._held_batches) <= 1:  # else an earlier batch's stands
            self._named_step = named
        ends_step = state.ends_step(trainer)
        self._is_accumulating = not ends_step
        self._driver.end("train", ends_step=ends_step)
        if ends_step and self._named_step is not None:
            for values, size in self._held_batches:
                self._log(values, step=self._named_step, n=size, split="train")
            self._held_batches = []
            self._axis.follow(self._named_step)
            self._update_expected_steps()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._axis_before_batch:  # the module's `on_train_batch_start` has returned -1
            self._driver.end("train", ends_step=False, size=0)
            self._axis.step, self._axis.own = self._axis_before_batch
            self._axis_before_batch = None
        self._log_late_values(trainer)
        if self._epoch_samples:  # a resume can repeat the end of an epoch, with no batch
            epoch = {"epoch": trainer.current_epoch}
            self.run.log(epoch, self._axis.step, reduce="last", across="first")
            self._reader.end_epoch(trainer)
        self._driver.stop("train")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_epoch_values(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if trainer.state.fn == "fit":
            self._log_late_values(trainer)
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
            self._driver.begin(state.split(trainer), state.current_batch(trainer, batch))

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
            values = list(self._reader.of_batch(trainer._results))
            self._log(values, results_of=None if state.is_fit(trainer) else state.split(trainer))
            self._driver.end(state.split(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            split, results = state.split(trainer), trainer._results
            # Of several hooks that log one name, Lightning takes the last.
            weighed = {each[0].name: each for each in self._reader.of_pass(results)}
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
        """Given a split as `results_of`, log them as its results, which replace no earlier ones."""
        groups: dict[tuple[str, str | None], dict[str, Any]] = {}
        for name, tensor, reduce, across in values:
            groups.setdefault((reduce, across), {})[name] = tensor
        for (reduce, across), group in groups.items():
            if results_of is None:
                self.run.log(group, reduce=reduce, across=across, **options)
            else:
                self._driver.log(group, split=results_of, reduce=reduce, across=across, **options)

    def _update_expected_steps(self) -> None:
        """Tell the run where training ends. It is an estimate, so a change under 1% is ignored."""
        total = None if self._lightning_total is None else self._axis.at(self._lightning_total)
        if total is not None and abs(total - self._expected_steps) > self._expected_steps / 100:
            self._expected_steps = total
            self._driver.expect(total)

    def _log_late_values(self, trainer: Any) -> None:
        """Log what the module and later callbacks logged in `on_train_batch_end`, after ours."""
        late = self._reader.of_batch(trainer.fit_loop._results, "on_train_batch_end")
        values, named = state.without_step(list(late))
        step = next(each for each in (named, self._named_step, self._axis.step) if each is not None)
        self._log(values, step=step, n=self._batch_size, split="train")
        if named is not None:
            self._axis.follow(named)

    def _log_epoch_values(self, trainer: Any) -> None:
        values, named = state.without_step(list(self._reader.of_epoch(trainer)))
        if values:
            added, results = ["loss"] * self._adds_loss, trainer.fit_loop._results
            names = state.epoch_names([each.name for each in values], results, "train", *added)
            values = [each._replace(name=names[each.name]) for each in values]
        if named is None:
            self._log(values, step=self._axis.step, n=self._epoch_samples, split="train")
        else:
            self._log(values, "train", step=named, n=self._epoch_samples)
        self._epoch_samples = 0

    def _wrap_save_checkpoint(self, trainer: Any) -> None:
        """Time each save as a pause.

        Hooks cannot do that: none follows a save, and none precedes a save of weights only.
        """
        save, run = trainer.save_checkpoint, self.run

        def save_checkpoint(filepath: Any, *args: Any, **kwargs: Any) -> Any:
            self._saved_steps[os.path.abspath(filepath)] = self._weights_step
            with run.paused("checkpoint"):
                return save(filepath, *args, **kwargs)

        if "save_checkpoint" not in vars(trainer):
            trainer.save_checkpoint = self._save_wrapper = save_checkpoint

    def _finish(self, trainer: Any, error: BaseException | None) -> None:
        if vars(trainer).get("save_checkpoint", False) is self._save_wrapper:
            del trainer.save_checkpoint
        if self._is_open:
            self._log_epoch_values(trainer)
        if state.is_fit(trainer):
            if error and not self._axis.gap and trainer.lightning_module.automatic_optimization:
                done = trainer.global_step  # the axis has counted a step that was begun
                self._axis, self._is_accumulating = Axis(step=done, own=done), False
            _weights.remember(trainer.lightning_module, self._weights_step)
        self._reader, self._save_wrapper = state.SelfLogReader(), None
        self._held_batches, self._named_step, self._axis_before_batch = [], None, None
        self._is_accumulating = self._adds_loss = False
        self._close(error)
        if self._driver_made_from is None:  # a `fast_dev_run` is over
            self._driver.run.close("finished")  # which records nothing
            self._make_driver(self._target, self._arguments)


def _hyperparameters(trainer: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """For the data module and the module: the initial ones, which loggers get, and the present."""
    is_on = getattr(trainer, "enable_autolog_hparams", True)  # from Lightning 2.6
    for source in (trainer.datamodule, trainer.lightning_module):
        if is_on and getattr(source, "_log_hyperparams", False):
            given = source.hparams_initial
            yield {key: given[key] for key in given if key != "_class_path"}, source.hparams


def _tuned(given: Mapping[str, Any], now: Any) -> dict[str, Any]:
    """The numbers that have changed, as the `Tuner` changes a learning rate or a batch size."""
    numbers = (key for key in given if key in now and isinstance(now[key], (int, float)))
    return {key: now[key] for key in numbers if repr(now[key]) != repr(given[key])}
