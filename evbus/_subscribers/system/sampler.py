"""Sampling the machine, on a thread of its own: /proc and NVML can both block."""

from __future__ import annotations

import contextlib
import importlib
import threading
import time
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, Final

from evbus._core.bell import Bell
from evbus._core.clock import Deadline
from evbus._subscribers.system import nvml
from evbus._subscribers.system.gc_pauses import GcPauses

_IS_ON = True  # tests turn it off
_FIRST_S = 2.0
_PERIOD_S = 5.0

Sample = Mapping[str, float]

_PROCESS_CPU: Final = "system/cpu/process_percent"
_MACHINE_CPU: Final = "system/cpu/machine_percent"
_PROCESS_MEMORY: Final = "system/memory/process_bytes"
_MACHINE_MEMORY: Final = "system/memory/machine_percent"
_GC: Final = "system/gc/pause_s"

# Over time, then between ranks. The fullest or busiest host is the one that ends or slows a job.
RULES: Final = {
    _PROCESS_CPU: ("mean", "max"),
    _MACHINE_CPU: ("mean", "max"),
    _PROCESS_MEMORY: ("max", "max"),
    _MACHINE_MEMORY: ("max", "max"),
    _GC: ("sum", "max"),
    nvml.UTILIZATION: ("mean", "mean"),
    nvml.USED: ("max", "max"),
    nvml.POWER: ("mean", "mean"),
}


def across_ranks(samples: Iterable[Sample]) -> dict[str, float]:
    samples = list(samples)
    return {
        name: max(values) if across == "max" else fmean(values)
        for name, (_, across) in RULES.items()
        if (values := [sample[name] for sample in samples if name in sample])
    }


class Sampler:
    def __init__(self) -> None:
        self.latest: Sample = {}  # replaced, never changed
        self.cpu_s = 0.0
        self._pauses = GcPauses()
        self._stop = Bell()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if _IS_ON:
            # Their imports happen here, so that none runs beside the training loop.
            readers = _Host(self._pauses), nvml.Gpu()
            thread = threading.Thread(None, self._run, "evbus-system", readers, daemon=True)
            thread.start()
            self._thread = thread
            self._pauses.start()

    def stop(self, deadline: Deadline) -> None:
        self._pauses.stop()
        self._stop.ring()
        if self._thread:
            self._thread.join(deadline.left_s)

    def disown(self) -> None:
        """In a forked child, which has the callback and no thread."""
        self._pauses.stop()

    def _run(self, host: _Host, gpu: nvml.Gpu) -> None:
        if self._stop.wait(_FIRST_S):
            return
        gpu.open()
        while True:
            self.latest = {**host.read(), **gpu.read()}
            self.cpu_s = time.thread_time()
            if self._stop.wait(_PERIOD_S):
                break
        gpu.close()


class _Host:
    """Keeps its own totals: `psutil.cpu_percent` would reset the program's."""

    def __init__(self, pauses: GcPauses) -> None:
        self._psutil: Any = None
        self._pauses = pauses
        self._own = time.monotonic(), time.process_time(), 0.0
        with contextlib.suppress(Exception):  # a sandbox may hide any part of /proc
            self._psutil = importlib.import_module("psutil")
            self._process = self._psutil.Process()
        with contextlib.suppress(Exception):
            self._machine = self._machine_times()

    def read(self) -> dict[str, float]:
        before = self._own
        self._own = time.monotonic(), time.process_time(), self._pauses.total_s
        wall_s, cpu_s, gc_s = (now - then for now, then in zip(self._own, before, strict=True))
        values = {_PROCESS_CPU: 100 * cpu_s / max(wall_s, 1e-9), _GC: gc_s}
        with contextlib.suppress(Exception):
            values[_PROCESS_MEMORY] = float(self._process.memory_info().rss)
        with contextlib.suppress(Exception):
            values[_MACHINE_MEMORY] = float(self._psutil.virtual_memory().percent)
        with contextlib.suppress(Exception):
            (idle, total), self._machine = self._machine, self._machine_times()
            busy = 1 - (self._machine[0] - idle) / (self._machine[1] - total)
            values[_MACHINE_CPU] = 100 * min(max(busy, 0.0), 1.0)
        return values

    def _machine_times(self) -> tuple[float, float]:
        """Idle and all. Linux counts a guest's time as the user's too."""
        times = self._psutil.cpu_times()._asdict()
        total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
        return times["idle"] + times.get("iowait", 0.0), total
