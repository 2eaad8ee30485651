"""What Lightning knows and has no public way to ask: its step, and what `self.log` was just given.

`trainer.callback_metrics` will not do. It repeats a value until the name is logged again, does not
say what was reduced, and reading it can sync the device or start a collective.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Value(NamedTuple):
    name: str
    tensor: Any
    reduce: str
    across: str | None


def steps_done(trainer: Any) -> int:
    """The step that loggers get. `global_step` counts each of several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def ends_step(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def is_from_self_log(trainer: Any, metrics: Mapping[str, Any]) -> bool:
    """The trainer keeps what it is about to send to its loggers. A direct call passes it by."""
    sent = trainer._logger_connector._logged_metrics
    names = [name for name in metrics if name != "epoch" or name in sent]
    return bool(names) and all(
        name in sent and repr(float(sent[name])) == repr(float(metrics[name])) for name in names
    )


def trainer_of(logger: Any, trainer_types: tuple[type, ...]) -> Any:
    """A slow search. With `enable_autolog_hparams=False` a trainer tells its loggers nothing."""
    trainers: Any = (each for each in gc.get_objects() if issubclass(type(each), trainer_types))
    running = (each for each in trainers if getattr(each, "state", None) and each.state.stage)
    return next((each for each in running if logger in each.loggers), None)


class Logged:
    """Gives each value of `self.log` once, as the tensor that Lightning holds."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._before_epoch_end: dict[str, Any] | None = None

    def of_batch(self, results: Any, hook: str = "") -> Iterator[Value]:
        """Those with `on_step`, from hooks whose names start with `hook`."""
        for metric in results.values():
            tensor, meta = metric._forward_cache, metric.meta
            is_new = tensor is not None and tensor is not self._seen.get(id(metric))
            if is_new and meta.on_step and not metric.has_reset and meta.fx.startswith(hook):
                self._seen[id(metric)] = tensor
                yield _value(results, metric, tensor, on_step=True)

    def of_pass(self, results: Any) -> Iterator[tuple[Value, Any]]:
        """Those with `on_epoch`, and their weights."""
        for metric in results.values():
            if metric.meta.on_epoch and not metric.has_reset and metric._computed is not None:
                weight = getattr(metric, "cumulated_batch_size", 1)
                yield _value(results, metric, metric._computed, on_step=False), weight

    def end_epoch(self, trainer: Any) -> None:
        """Lightning computes an epoch's values after the last hook, and resets before the next."""
        self._before_epoch_end = dict(trainer._logger_connector._callback_metrics)

    def of_epoch(self, trainer: Any) -> Iterator[Value]:
        before, self._before_epoch_end = self._before_epoch_end, None
        if before is None:
            return
        results, now = trainer.fit_loop._results, trainer._logger_connector._callback_metrics
        for metric in results.values():
            name = results._forked_name(metric, False)[1]
            if metric.meta.on_epoch and now.get(name) is not before.get(name):
                yield _value(results, metric, now[name], on_step=False)


def _value(results: Any, metric: Any, tensor: Any, *, on_step: bool) -> Value:
    meta, reduce = metric.meta, "mean"
    if not metric.is_tensor:  # a torchmetrics object, which syncs itself
        is_reduced = metric.value.dist_sync_on_step if on_step else metric.value.sync_on_compute
    else:
        is_reduced = meta.sync.should
        if not meta.is_mean_reduction:
            reduce = "max" if meta.is_max_reduction else "min" if meta.is_min_reduction else "sum"
    name = results._forked_name(metric, on_step)[1]
    return Value(name, tensor, reduce, "first" if is_reduced else None)
