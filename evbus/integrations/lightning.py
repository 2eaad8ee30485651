"""Lightning: a callback and a logger, for `lightning.pytorch` and for `pytorch_lightning`."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import math
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Final

from evbus import Run
from evbus.integrations import _lightning_state as state
from evbus.integrations._driver import Driver, Target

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
            self._driver = Driver(given[0]) if given else Driver(self._target, **arguments)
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

    def _evaluate_at(self, step: int) -> None:
        """Declaring the step keeps the points of an earlier `fit` in view."""
        self.run.load_state_dict({"step": max(step, self.run.step)})


class EvbusCallback(_Adapter, _Callback):
    """Records times, the loss and `self.log` at every step, and never waits for the device."""

    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__(run, **arguments)
        self._logged = state.Logged()
        self._step = 0
        self._size: int | None = None
        self._samples = 0  # in this epoch
        self._save_checkpoint: Any = None
        _unused.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _unused.add(self)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._step = state_dict["step"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._step = state.steps_done(trainer)
        _unused.discard(self)
        for logger in self._sharing(trainer.loggers):
            logger._meet(trainer)  # type: ignore[attr-defined]
        if stage != "predict":
            run = self._open([*trainer.loggers, *trainer.callbacks])
            for source in (trainer.datamodule, pl_module) if stage == "fit" else ():
                if getattr(source, "_log_hyperparams", False):
                    run.update_config(dict(source.hparams_initial))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        total = trainer.estimated_stepping_batches
        if pl_module.automatic_optimization:
            self._step = trainer.global_step
        else:
            self._step = max(self._step, state.steps_done(trainer))
            if total == trainer.max_steps:  # which counts each optimizer's steps
                total = math.ceil(total / max(len(trainer.optimizers), 1))
        if self._step or self.run.step:
            self.run.load_state_dict({"step": self._step})
        self._driver.expect(total if math.isfinite(total) else None)
        self._pause_checkpoints(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._log_epoch(trainer)
        self._driver.start("train")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._log_late(trainer)
        self._step = state.steps_done(trainer) + 1
        self._size = self._driver.begin("train", batch, step=self._step)
        self._samples += self._size or 1

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        results = trainer.fit_loop._results
        values = list(self._logged.of_batch(results))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and not _has_loss(values):
            if pl_module.automatic_optimization and trainer.accumulate_grad_batches > 1:
                loss = loss * trainer.accumulate_grad_batches
            values.append(state.Value("loss", loss, "mean", None))
        self._log(values)
        self._driver.end("train", ends_step=state.ends_step(trainer))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_late(trainer)
        if self._samples:  # a resume can repeat the end of an epoch, with no batch
            self.run.log({"epoch": trainer.current_epoch}, reduce="last", across="first")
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
            self._evaluate_at(self._step)
        total = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
        # `validate` after `fit` is at the same step by design, so it needs no warning.
        total = int(total) if math.isfinite(total) else None
        self._driver.start(_split(trainer), total, replaces=True)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            self._driver.begin(_split(trainer), batch)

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
            self._log(self._logged.of_batch(trainer._results))
            self._driver.end(_split(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._driver.enter(_split(trainer))
            for value, weight in self._logged.of_pass(trainer._results):
                self._log([value], n=weight)
            self._driver.stop(_split(trainer))

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _log(self, values: Iterable[state.Value], **options: Any) -> None:
        groups: dict[tuple[str, str | None], dict[str, Any]] = {}
        for name, tensor, reduce, across in values:
            groups.setdefault((reduce, across), {})[name] = tensor
        for (reduce, across), group in groups.items():
            self.run.log(group, reduce=reduce, across=across, **options)

    def _log_late(self, trainer: Any) -> None:
        """The module's `on_train_batch_end`, and later callbacks', run after this one's."""
        late = self._logged.of_batch(trainer.fit_loop._results, "on_train_batch_end")
        self._log(late, step=self._step, n=self._size, split="train")

    def _log_epoch(self, trainer: Any) -> None:
        self._log(self._logged.of_epoch(trainer), step=self._step, n=self._samples, split="train")
        self._samples = 0

    def _pause_checkpoints(self, trainer: Any) -> None:
        """No hook follows a save, and none precedes one of weights only, so wrap the call."""
        save, run = trainer.save_checkpoint, self.run

        def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
            with run.paused("checkpoint"):
                return save(*args, **kwargs)

        if "save_checkpoint" not in vars(trainer):
            trainer.save_checkpoint = self._save_checkpoint = save_checkpoint

    def _finish(self, trainer: Any, error: BaseException | None) -> None:
        if vars(trainer).get("save_checkpoint", False) is self._save_checkpoint:
            del trainer.save_checkpoint
        if self._is_open:
            self._log_epoch(trainer)
        self._logged, self._save_checkpoint = state.Logged(), None
        self._close(error)


class EvbusLogger(_Adapter, _Logger):
    """Records the hyperparameters, and what Lightning sends every `log_every_n_steps`."""

    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__(run, **arguments)
        self._configs: list[object] = []  # that wait for the run to open
        self._trainer: Any = None
        self._callbacks: list[_Adapter] = []  # of the last trainer, for the same run
        self._has_step = self._has_searched = False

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

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Before `fit` they wait, as a run that opened now would lock out spawned ranks."""
        self._configs.append(copy.copy(params))
        if self._is_open or isinstance(self._target, Run):
            _ = self.experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._trainer is None and not self._has_searched:
            self._trainer, self._has_searched = state.trainer_of(self, _TRAINERS), True
        run, trainer = self.experiment, self._trainer
        if trainer is None:  # Fabric, or a call outside `fit`
            run.log(metrics, step, reduce="last", across="first")
            return
        is_self_log = state.is_from_self_log(trainer, metrics)
        has_callback = bool(self._sharing(trainer.callbacks))
        if trainer.sanity_checking or (is_self_log and has_callback):
            return
        now = done = state.steps_done(trainer)
        if trainer.state.fn == "fit":
            now += trainer.lightning_module._current_fx_name not in _AFTER_THE_STEP
        else:
            if not (self._has_step or has_callback):
                self._evaluate_at(done)
            now, self._has_step = run.step, True
        # The step of a validation batch's values is a count of those batches.
        at = now if is_self_log or step is None or step in (done, trainer.global_step) else step
        values, split = dict(metrics), _split(trainer)
        if is_self_log and (epoch := values.pop("epoch", None)) is not None and split == "train":
            run.log({"epoch": epoch}, at, reduce="last", across="first")
        run.log(values, at, across="first", split=split)

    def save(self) -> None:
        """Lightning calls it after every `log_metrics`. Rows go out within a second anyway."""

    def finalize(self, status: str) -> None:
        self._trainer, self._has_step, self._has_searched = None, False, False
        error = sys.exc_info()[1] if status == "failed" else None
        self._close(error, "failed" if status == "failed" and error is None else None)

    def _meet(self, trainer: Any) -> None:
        self._trainer, self._callbacks = trainer, self._sharing(trainer.callbacks)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}


def _split(trainer: Any) -> str:
    if trainer.state.fn == "test":
        return "test"
    return "val" if trainer.validating or trainer.state.fn == "validate" else "train"


def _has_loss(values: list[state.Value]) -> bool:
    return any(value.name in ("loss", "train/loss") for value in values)
