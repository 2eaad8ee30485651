"""What Lightning knows and has no public way to ask: its step, and what `self.log` was just given.

`trainer.callback_metrics` will not do. It repeats a value until the name is logged again, does not
say what was reduced, and reading it can sync the device or start a collective.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple


class Value(NamedTuple):
    name: str
    tensor: Any
    reduce: str
    across: str | None


def is_fit(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit")


def split(trainer: Any) -> str:
    if trainer.state.fn == "test":
        return "test"
    return "val" if trainer.validating or trainer.state.fn == "validate" else "train"


def steps_done(trainer: Any) -> int:
    """The step that loggers get. `global_step` counts each of several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def step_at_crash(trainer: Any) -> int:
    """That of the weights. `steps_done` may lack a step that has changed them."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return int(trainer.global_step) if is_automatic else steps_done(trainer)


def steps_at_end(trainer: Any) -> int | None:
    """Where training ends if all later epochs are like this one. Ask at an epoch's first batch.

    None if `max_steps` is set, or if the number of epochs or of batches is not known.
    """
    batches, epochs = trainer.num_training_batches, trainer.max_epochs
    if trainer.max_steps != -1 or epochs in (None, -1) or not math.isfinite(batches):
        return None
    each: int = math.ceil(batches / trainer.accumulate_grad_batches)
    return steps_done(trainer) + each * int(epochs - trainer.current_epoch)


def ends_step(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def current_batch(trainer: Any, batch: Any) -> Any:
    """None if the step takes a `dataloader_iter`, as a hook's `batch` is then the one before."""
    is_fetched = type(trainer._active_loop._data_fetcher).__name__ != "_DataLoaderIterDataFetcher"
    return batch if is_fetched else None


def is_at_epoch_end(trainer: Any) -> bool:
    """Whether what Lightning now sends to its loggers are an epoch's values, not a batch's."""
    return trainer._logger_connector._first_loop_iter is None


def is_from_self_log(trainer: Any, metrics: Mapping[str, Any]) -> bool:
    """Whether `metrics` come from `self.log`, and not from a direct call of the logger.

    The trainer keeps a copy of what it sends to its loggers, and a direct call leaves none.
    """
    sent = trainer._logger_connector._logged_metrics
    names = [name for name in metrics if name != "epoch" or name in sent]
    return bool(names) and all(
        name in sent and repr(float(sent[name])) == repr(float(metrics[name])) for name in names
    )


def has_named_step(trainer: Any, metrics: Mapping[str, Any], step: int | None) -> bool:
    """Whether `step` is from `self.log("step", ...)`. Lightning then adds no `epoch` of its own."""
    sent = trainer._logger_connector._logged_metrics
    if "step" in metrics or "step" not in sent or ("epoch" in metrics and "epoch" not in sent):
        return False
    return step == int(sent["step"])


def step_of_checkpoint(trainer: Any) -> int | None:
    """The step of the checkpoint that the trainer has loaded, which it holds only while it starts.

    Lightning counts a step as done only after a checkpoint that was saved at its end.
    """
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    if trainer.lightning_module.automatic_optimization:
        return checkpoint.get("global_step")  # type: ignore[no-any-return]
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    return loop.get("_batches_that_stepped")  # type: ignore[no-any-return]


def without_step(values: list[Value]) -> tuple[list[Value], int | None]:
    """The other values, and the step that was logged with them. Reading it waits for its device."""
    steps = [int(value.tensor) for value in values if value.name == "step"]
    return [value for value in values if value.name != "step"], steps[-1] if steps else None


def epoch_names(names: Collection[str], results: Any, split: str, *also: str) -> dict[str, str]:
    """The name to record each of an epoch's values under.

    If the batches use a name too, the epoch's value would be averaged with the last step's, so it
    gets a suffix. `also` are further names of batches, which Lightning does not know of.
    """
    of_batches = [each for each in results.values() if each.meta.logger and each.meta.on_step]
    taken = {results._forked_name(each, True)[1].removeprefix(f"{split}/") for each in of_batches}
    own = {name.removeprefix(f"{split}/") for name in names}
    renamed = {name: name for name in names}
    for name in names:
        if name.removeprefix(f"{split}/") in (*taken, *also):
            while renamed[name].removeprefix(f"{split}/") in (*taken, *own):
                renamed[name] += "_epoch"
    return renamed


def trainer_of(logger: Any, trainer_types: tuple[type, ...]) -> Any:
    """Search all objects for the running trainer that has this logger.

    It is slow, but with `enable_autolog_hparams=False` a trainer tells its loggers nothing.
    """
    trainers: Any = (each for each in gc.get_objects() if issubclass(type(each), trainer_types))
    running = (each for each in trainers if getattr(each, "state", None) and each.state.stage)
    return next((each for each in running if logger in each.loggers), None)


class SelfLogReader:
    """Gives each value of `self.log` once, as the tensor that Lightning holds."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._before_epoch_end: dict[str, Any] | None = None

    def of_batch(self, results: Any, hook: str = "") -> Iterator[Value]:
        """The new values with `on_step`, from the hooks whose names start with `hook`."""
        for metric in results.values():
            tensor, meta = metric._forward_cache, metric.meta
            is_new = tensor is not None and tensor is not self._seen.get(id(metric))
            is_wanted = meta.logger and meta.on_step and meta.fx.startswith(hook)
            if is_new and is_wanted and not metric.has_reset:
                self._seen[id(metric)] = tensor
                yield _value(results, metric, tensor, on_step=True)

    def of_pass(self, results: Any) -> Iterator[tuple[Value, Any]]:
        """An evaluation's values with `on_epoch`, each with its weight."""
        for metric in results.values():
            is_wanted = metric.meta.logger and metric.meta.on_epoch
            if is_wanted and not metric.has_reset and metric._computed is not None:
                weight = getattr(metric, "cumulated_batch_size", 1)
                yield _value(results, metric, metric._computed, on_step=False), weight

    def end_epoch(self, trainer: Any) -> None:
        """Remember the callback metrics as they are, so that `of_epoch` can tell which are new.

        Lightning computes a training epoch's values after its last hook, and resets them before
        the next hook. Only the callback metrics still have them then.
        """
        self._before_epoch_end = dict(trainer._logger_connector._callback_metrics)

    def of_epoch(self, trainer: Any) -> Iterator[Value]:
        """A training epoch's values with `on_epoch`, once after each `end_epoch`."""
        before, self._before_epoch_end = self._before_epoch_end, None
        if before is None:
            return
        results, now = trainer.fit_loop._results, trainer._logger_connector._callback_metrics
        for metric in results.values():
            name = results._forked_name(metric, False)[1]
            is_wanted = metric.meta.logger and metric.meta.on_epoch
            if is_wanted and now.get(name) is not before.get(name):
                yield _value(results, metric, now[name], on_step=False)


def _value(results: Any, metric: Any, tensor: Any, *, on_step: bool) -> Value:
    meta, reduce = metric.meta, "mean"
    if not metric.is_tensor:  # a torchmetrics object, which syncs itself
        is_reduced = metric.value.dist_sync_on_step if on_step else metric.value.sync_on_compute
    else:
        is_reduced = meta.sync.should or meta.sync.rank_zero_only
        if not meta.is_mean_reduction:
            reduce = "max" if meta.is_max_reduction else "min" if meta.is_min_reduction else "sum"
    name = results._forked_name(metric, on_step)[1]
    return Value(name, tensor, reduce, "first" if is_reduced else None)
