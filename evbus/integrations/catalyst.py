"""Catalyst: a callback that records a runner's loaders, and takes the place of its timer."""

from __future__ import annotations

from typing import Any, Final

from catalyst.core.callback import Callback, CallbackOrder

from evbus import Run
from evbus.integrations import _weights
from evbus.integrations._driver import Driver, Target

__all__ = ["EvbusCallback"]

_TIMER: Final = "_timer/"
_EPSILON_S: Final = 1e-8  # as in TimerCallback


class EvbusCallback(Callback):
    """Records batch and loader metrics and times. A step is one batch of a training loader.

    Args:
        run: A `Run`, or a directory.
        arguments: `Run`'s, for a directory.
    """

    def __init__(self, run: Target, **arguments: Any) -> None:
        # Backward and the optimizer are callbacks too, and come before this. Progress bars follow.
        super().__init__(order=CallbackOrder.external - 1)
        self._driver = Driver(run, **arguments)
        self._split = "train"
        self._last_batch_ended_at = self._batch_began_at = 0.0
        self._is_training = False

    @property
    def run(self) -> Run:
        return self._driver.run

    def on_experiment_start(self, runner: Any) -> None:
        loaders = runner.loaders.items()
        per_epoch = sum(len(loader) for key, loader in loaders if key.startswith("train"))
        self._is_training = per_epoch > 0
        if not self._is_training:
            self._driver.evaluate_at(_weights.step_of(runner.model))
            self.run.update_config(runner.hparams)
            return
        self._driver.train_from()
        run = self.run
        run.update_config(runner.hparams)
        # A resume has restored `epoch_step`. `batch_step` also counts validation, on every rank.
        if runner.epoch_step:
            run.step = runner.epoch_step * per_epoch
        self._driver.expect(run.step + (runner.num_epochs - runner.epoch_step) * per_epoch)

    def on_loader_start(self, runner: Any) -> None:
        self._split = "train" if runner.is_train_loader else runner.loader_key
        self._driver.start(self._split, runner.loader_batch_len)
        self._last_batch_ended_at = self._driver.clock()

    def on_batch_start(self, runner: Any) -> None:
        self._driver.begin(self._split, size=runner.batch_size)
        self._batch_began_at = self._driver.clock()

    def on_batch_end(self, runner: Any) -> None:
        driver, metrics = self._driver, runner.batch_metrics
        if runner.is_train_loader:
            driver.run.log({k: v for k, v in metrics.items() if not k.startswith(_TIMER)})
        driver.end(self._split)
        now = driver.clock()
        metrics["_timer/data_time"] = self._batch_began_at - self._last_batch_ended_at
        metrics["_timer/model_time"] = now - self._batch_began_at
        metrics["_timer/batch_time"] = now - self._last_batch_ended_at
        metrics["_timer/_fps"] = runner.batch_size / (now - self._last_batch_ended_at + _EPSILON_S)
        self._last_batch_ended_at = now

    def on_loader_end(self, runner: Any) -> None:
        if not self._is_training:
            self._driver.log(runner.loader_metrics, split=self._split, across="first")
            self._driver.stop(self._split)
            self._driver.evaluate_at(_weights.step_of(runner.model))  # for a further epoch
            return
        self._driver.stop(self._split)
        prefix = f"epoch/{runner.loader_key}" if runner.is_train_loader else runner.loader_key
        if metrics := dict(runner.loader_metrics):  # which Catalyst has reduced over the ranks
            self.run.log(metrics, self.run.step, split=prefix, across="first")

    def on_epoch_end(self, runner: Any) -> None:
        if not self._is_training:
            return
        if metrics := dict(runner.epoch_metrics["_epoch_"]):
            self.run.log(metrics, self.run.step, split="epoch", across="first")
        # At the experiment's end, `load_best_on_end` has changed the weights.
        _weights.remember(runner.model, self.run.step)

    def on_experiment_end(self, runner: Any) -> None:
        self._driver.close()
        self._driver.evaluate_at(None)

    def on_exception(self, runner: Any) -> None:
        self._driver.close(runner.exception)
