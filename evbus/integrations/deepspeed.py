"""DeepSpeed: a monitor, to be set as `engine.monitor`."""

from __future__ import annotations

from collections.abc import Iterable
from types import TracebackType
from typing import Any, Final

from evbus import Run
from evbus.integrations._driver import Driver, Target, rank

__all__ = ["EvbusMonitor"]

_ENGINE_PREFIX: Final = "Train/Samples/"  # of the engine's own events, as opposed to the program's


class EvbusMonitor:
    """Records rank 0's events under DeepSpeed's names. The run's step is the count of samples.

    DeepSpeed never closes a monitor: `with`, `close()` or the interpreter's exit does.

    Args:
        run: A `Run`, or a directory.
        arguments: `Run`'s, for a directory.
    """

    def __init__(self, run: Target, **arguments: Any) -> None:
        if not isinstance(run, Run):
            arguments.setdefault("ranks", "local")  # the engine calls no other rank's monitor
        self._driver = Driver(run, **arguments)
        self.enabled = True
        self._samples: int | None = None  # the newest count
        self._new_samples = 1  # by how much it rose
        self._has_ended = False

    @property
    def run(self) -> Run:
        return self._driver.run

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        """Each event is a name, a value and the engine's `global_samples`."""
        if not self.enabled or rank() != 0:
            return
        for name, value, count in event_list:
            if (samples := int(count)) < 0 or samples != count:
                raise ValueError(
                    f"an event's count of samples={count!r} is no count; pass engine.global_samples"
                )
            is_from_engine = str(name).startswith(_ENGINE_PREFIX)
            if self._has_ended and not is_from_engine:
                self._driver.log({name: value}, samples, across="first")
                continue
            if self._has_ended:  # the engine trains again
                self._has_ended = False
                self._driver.train_from()
            run = self.run
            if self._samples is None or (samples < self._samples and is_from_engine):
                run.step = self._samples = samples  # the start, or a checkpoint was loaded
            elif samples > self._samples:
                self._samples, self._new_samples = samples, samples - self._samples
            # A throttle's `every_samples` adds up the steps' weights, so `n` must be the samples.
            run.log({name: value}, samples, n=self._new_samples, across="first")

    def close(self) -> None:
        """End a run that the monitor opened."""
        self.__exit__(None, None, None)

    def __enter__(self) -> EvbusMonitor:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._has_ended |= self._samples is not None
        self._samples = None
        self._driver.close(error)
        if self._has_ended:
            self._driver.evaluate_at(None)
