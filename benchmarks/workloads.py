"""Who runs what, and how often. The default run has to fit into a few minutes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import stalls, timing, torch_step
from benchmarks.contenders import Contender, LoopContender
from benchmarks.plan import Measurement, Plan

#: The contenders that are no peers.
OWN = ("evbus", "evbus-pure", "drop-in", "evbus-comet")
YARDSTICKS = ("none", "floor")

_EVBUS = ("evbus",)
_BUILDS = ("evbus", "evbus-pure")
_WIDE = (*_BUILDS, "orjson", "summarywriter")
_SLOWEST_LONG_RUN_S = 60

Kind = type[Contender]


@dataclass(frozen=True)
class Workload:
    name: str
    measure: Callable[[Any, Plan], Measurement]
    suits: Callable[[Kind], bool]
    #: Those that run it without `--all`, or None for all that it suits.
    usual: tuple[str, ...] | None = None
    #: Those that run it in every round, because a target uses their figure.
    repeated: tuple[str, ...] = ()
    #: True if it needs a process in which nothing else has run.
    alone: bool = False
    opening: Callable[[Kind, Path], AbstractContextManager[Contender]] = lambda kind, directory: (
        nullcontext(kind(directory))
    )

    def is_due(self, contender: Kind, turn: int) -> bool:
        if turn:
            return contender.name in self.repeated
        return self.usual is None or contender.name in self.usual


def _logs(contender: Kind) -> bool:
    return contender.logs_metrics


def _drives_loop(contender: Kind) -> bool:
    return issubclass(contender, LoopContender)


def _flushes(contender: Kind) -> bool:
    return _logs(contender) and contender.can_flush


def _drives_and_flushes(contender: Kind) -> bool:
    return _drives_loop(contender) and contender.can_flush


def _writes(contender: Kind) -> bool:
    return _logs(contender) and contender.writes_files


def _is_evbus(contender: Kind) -> bool:
    return contender.name == "evbus"


def _can_run_long(contender: Kind) -> bool:
    """A million steps would keep SummaryWriter busy for a quarter of an hour."""
    seconds = contender.rough_cost_us * Plan.long_run_steps / 1e6
    return _writes(contender) and seconds <= _SLOWEST_LONG_RUN_S


_log, _full, _memory = timing.log_only, timing.full_step, timing.peak_memory
_share = partial(torch_step.share, is_full=True)
_GAN = ("train/g_", "train/d_")

_LISTED = [
    Workload("call", timing.time_in_call, _logs, repeated=(*_BUILDS, "floor")),
    Workload("call-ratio", timing.call_over_floor, _is_evbus, _EVBUS, _EVBUS),
    Workload("log", _log, _logs, repeated=(*OWN, "summarywriter", "trackio", "comet", "orjson")),
    Workload("full", _full, _drives_loop, repeated=_BUILDS),
    Workload("accumulate", partial(_full, accumulate=4), _drives_loop, _EVBUS, _EVBUS),
    Workload("count", partial(_full, counting=True), _drives_loop, _EVBUS, _EVBUS),
    Workload("alternate", partial(_full, prefixes=_GAN), _drives_loop, _EVBUS, _EVBUS),
    Workload("loop", timing.steps_and_log, _is_evbus, _EVBUS, _EVBUS),
    Workload("events", timing.published_by_hand, _is_evbus, _EVBUS, _EVBUS),
    Workload("log-1", partial(_log, width=1), _logs),
    Workload("log-100", partial(_log, width=100), _logs, repeated=_EVBUS),
    Workload("log-1000", partial(_log, width=1000), _logs, repeated=_EVBUS),
    Workload("tensors", timing.log_tensors, _logs),
    Workload("paced", timing.paced, _logs, repeated=("evbus", "evbus-comet")),
    Workload("log-1ms", partial(_share, step_ms=1, is_full=False), _flushes, _WIDE, _BUILDS),
    Workload("full-1ms", partial(_share, step_ms=1), _drives_and_flushes, _BUILDS, _BUILDS),
    Workload("full-20ms", partial(_share, step_ms=20), _drives_and_flushes, _BUILDS, _BUILDS),
    Workload(
        "stalled-disk",
        stalls.step_times,
        _writes,
        (*_WIDE, "threaded"),
        _EVBUS,
        opening=stalls.on_disk,
    ),
    Workload("stalled-sink", stalls.step_times, _is_evbus, _EVBUS, _EVBUS, opening=stalls.in_sink),
    Workload("no-run", timing.no_run, _is_evbus, _EVBUS, _EVBUS),
    Workload("idle", timing.idle, _writes, _WIDE),
    Workload("memory-short", partial(_memory, long=False), _can_run_long, _EVBUS, alone=True),
    Workload("memory-long", partial(_memory, long=True), _can_run_long, _EVBUS, alone=True),
]
WORKLOADS = {workload.name: workload for workload in _LISTED}
