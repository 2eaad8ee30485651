"""Lightning: a callback and a logger, for `lightning.pytorch` and for `pytorch_lightning`."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

from evbus import Run
from evbus.integrations import _lightning_state as state
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Repeats, Target, copied_config, is_in_loop, rank
from evbus.integrations._lightning_axis import Axis

__all__ = ["EvbusCallback", "EvbusLogger"]

_AFTER_THE_STEP: Final = ("on_train_epoch_end", "on_train_end", "on_fit_end", "teardown")


def _packages() -> list[Any]:
    """Each package accepts only its own classes, and the program may import its choice later."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    chosen = [name for name in names if sys.modules.get(name)]
    chosen = chosen or [name for name in names if importlib.util.find_spec(name.split(".")[0])]
    if not chosen:
        raise ImportError("evbus.integrations.lightning needs Lightning; pip install lightning")
    return [importlib.import_module(name) for name in chosen]


_PACKAGES: Final = _packages()
_TRAINERS: Final = tuple(package.Trainer for package in _PACKAGES)
_Callback: Any = type("_Callback", tuple(package.Callback for package in _PACKAGES), {})
_Logger: Any = type("_Logger", tuple(package.loggers.Logger for package in _PACKAGES), {})

# The trainer has a logger open its run before it introduces itself. So the logger looks here for a
# callback that no trainer has used yet, which may have arguments for the same run.
_unused: weakref.WeakSet[Any] = weakref.WeakSet()


class _Adapter:
    def __init__(self, run: Target, **arguments: Any) -> None:
        """`run` is a `Run`, or a directory with any of `Run`'s keyword arguments."""
        super().__init__()
        self._driver = Driver(run, **arguments)
        self._target, self._arguments = run, arguments
        self._directory = self._driver.directory
        self._is_open = False
        self._opened_with: tuple[Target, Mapping[str, Any]] | None = run, arguments

    @property
    def run(self) -> Run:
        """The run. A directory is open from the start of `fit`, `validate` or `test` to its end."""
        self._is_open = True
        return self._driver.run

    def _open(self, others: Iterable[object]) -> Run:
        """Whichever of a pair comes first opens the run, with the arguments of both."""
        if not self._is_open:
            pair = self._sharing(others)
            given = [each._target for each in pair if isinstance(each._target, Run)]
            arguments = {key: value for each in pair for key, value in each._arguments.items()}
            wanted = (given[0], {}) if given else (self._target, arguments)
            if not _is_same(wanted, self._opened_with):  # else it knows where training ended
                self._driver, self._opened_with = Driver(wanted[0], **wanted[1]), wanted
        return self.run

    def _sharing(self, others: Iterable[object]) -> list[_Adapter]:
        place = self._directory or self._target
        adapters = (each for each in others if isinstance(each, _Adapter))
        return [each for each in adapters if (each._directory or each._target) == place]

    def _close(self, error: BaseException | None = None, status: str | None = None) -> None:
        if type(error).__name__ == "SIGTERMException":  # a SystemExit that claims success
            status = "interrupted"
        self._is_open = False
        self._driver.close(error, status=status)
        self._driver.evaluate_at(None)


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
        _unused.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _unused.add(self)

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
        _unused.discard(self)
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
        self._driver.start(_split(trainer), total, replaces=True)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._driver.begin(_split(trainer), state.own_batch(trainer, batch))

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
            self._log(values, results_of=None if _is_fit(trainer) else _split(trainer))
            self._driver.end(_split(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            split, results = _split(trainer), trainer._results
            # Of several hooks that log one name, Lightning takes the last.
            weighed = {each[0].name: each for each in self._logged.of_pass(results)}
            named = state.without_step([value for value, _ in weighed.values()])[1]
            names = state.epoch_names(weighed, results, split)
            results_of = None if _is_fit(trainer) and named is None else split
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
        if _is_fit(trainer):
            _weights.remember(trainer.lightning_module, self._weights_step)
        self._logged, self._save_checkpoint = state.Logged(), None
        self._held, self._named, self._before_batch = [], None, None
        self._is_accumulating = self._adds_loss = False
        self._close(error)
        if self._opened_with is None:
            self._driver.run.close()
            self._driver = Driver(self._target, **self._arguments)
            self._opened_with = self._target, self._arguments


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
        run = self._open([self, *self._callbacks, *_unused])
        while self._configs:
            run.update_config(self._configs.pop(0))
        return run

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """No graph is logged. But this is the one call from which a logger learns its trainer."""
        if (trainer := getattr(model, "_trainer", None)) is not None:
            self._meet(trainer)
            if trainer.ckpt_path and not (self._callbacks or _is_fit(trainer)):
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
            if (found := state.trainer_of(self, _TRAINERS)) is not None:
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
        split, done = _split(trainer), state.steps_done(trainer)
        # Lightning's own step for a validation batch's values is a count of those batches.
        if is_self_log:
            is_named = state.has_named_step(trainer, values, step)
        else:
            is_named = step not in (None, done, trainer.global_step)
        epoch = values.pop("epoch", None) if is_self_log else None
        if is_self_log and state.is_at_epoch_end(trainer):
            names = state.epoch_names(values, trainer._results or {}, split)
            values = {names[name]: value for name, value in values.items()}
        if not _is_fit(trainer):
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
        if trainer is not None and _is_fit(trainer) and not self._callbacks:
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


def _is_same(ours: tuple[object, Mapping[str, Any]], theirs: Any) -> bool:
    """Whether a driver would be made from the very same objects."""
    if theirs is None or ours[0] is not theirs[0] or ours[1].keys() != theirs[1].keys():
        return False
    return all(value is theirs[1][key] for key, value in ours[1].items())


def _unrecorded() -> Run:
    return Run(None, sinks=[], ranks="local", stall_after_s=None)


def _is_fit(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit")


def _split(trainer: Any) -> str:
    if trainer.state.fn == "test":
        return "test"
    return "val" if trainer.validating or trainer.state.fn == "validate" else "train"


def _has_loss(values: list[state.Value]) -> bool:
    return any(value.name in ("loss", "train/loss") for value in values)
