"""evbus itself."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import readback
from benchmarks.contenders import offline
from benchmarks.contenders.base import LoopContender
from benchmarks.contenders.helpers import Helpers
from benchmarks.readback import Output
from benchmarks.values import Values


class Evbus(LoopContender):
    """`evbus.Run` with its default sinks: metrics.jsonl, train.log, TensorBoard, the console."""

    name = "evbus"
    title = "evbus"
    rough_cost_us = 10

    def __init__(self, directory: Path) -> None:
        import evbus

        super().__init__(directory)
        self._run = run = evbus.Run(directory, sinks=self._sinks())
        self.steps, self.span, self.count = run.steps, run.span, run.count
        self.log_in_loop, self.publish = run.log, run.publish
        # The run's own method takes the place of the one below. Every other contender's `log` is
        # timed as one call, and a wrapper would make this one two.
        vars(self)["log"] = run.log

    def _sinks(self) -> list[Any] | None:
        return None

    def log(self, values: Values, step: int, /) -> None:
        self._run.log(values, step)

    def flush(self) -> None:
        self._run.flush()

    def close(self) -> None:
        self._run.close()

    def outputs(self) -> list[Output]:
        return [
            readback.jsonl(self.directory / "metrics.jsonl"),
            readback.tensorboard(self.directory / "tensorboard"),
        ]

    def own_estimate_s(self) -> float:
        return float(self._run.stats()["overhead_s"])

    def timings(self, spans: Sequence[str], counters: Sequence[str] = ()) -> list[str]:
        return [
            *(f"time/train/{part}" for part in ("data", "model", "step")),
            *(f"span/train/{name}" for name in spans),
            *(f"rate/train/{name}" for name in ("samples", *counters)),
        ]


class EvbusPure(Evbus):
    """The same, as it runs where there was no C compiler."""

    name = "evbus-pure"
    title = "evbus, not compiled"
    rough_cost_us = 50

    def __init__(self, directory: Path) -> None:
        os.environ["EVBUS_COMPILED"] = "0"  # each contender has a process that is yet to import it
        super().__init__(directory)
        if not str(sys.modules["evbus._loop.recorder"].__file__).endswith(".py"):
            raise RuntimeError("this process had loaded the compiled evbus already")


class EvbusComet(Evbus):
    """The default sinks, and an offline `Comet` with its default throttle and its own process."""

    name = "evbus-comet"
    title = "evbus + Comet"
    can_flush = False
    requires = ("comet_ml",)

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._run.flush()  # by when the SDK's process has started
        self._helpers = Helpers()

    def close(self) -> None:
        super().close()
        self._helpers.stop()

    def helpers_cpu_s(self) -> float:
        return self._helpers.cpu_s()

    def _sinks(self) -> list[Any]:
        from evbus import sinks

        offline.keep("COMET")
        comet = sinks.Comet(online=False, offline_directory=self.directory / "comet")
        return [*sinks.defaults(), comet]

    def outputs(self) -> list[Output]:
        return [*super().outputs(), readback.comet(self.directory / "comet", throttled=True)]
