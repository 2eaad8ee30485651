"""What is timed, and with which clock.

Each workload gets a contender that is already open, and closes it. Imports and opening lie outside
every measurement.

**Time in the call** is wall time between two clock readings around each `log`, in a tight loop.
The clock's own share is measured in the same process, as the median of two readings with nothing
between them, and taken off every contender's figures alike. That lowers the floor by the largest
fraction, so a ratio to the floor's row reads high.

**The call over the floor** has no clock readings between calls. Blocks of 200 calls take turns, in
one process, with blocks of a function that copies the dict, reads the clock and appends. A flush
follows each pair, and the figure is the median of their ratios.

**CPU per step** is the CPU time of all threads and helper processes, from the first step until
`close` returns, over the number of steps. It has a loop of its own, with no clock readings inside.
Nothing is subtracted: the "no logging" row shows what the loop itself costs. A full step is
`steps`, three spans and `log`, over batches of tensors. Its variants are given per batch.
A step published by hand is `StepStart`, `Metric` and `BatchEnd`, against `steps` and `log` alone.

**The paced loop** sleeps for 1 ms before each call, as a loop that waits for a GPU does. So each
call finds the caches cold, and no call waits behind the one before it.

**Idle** is the process's CPU time over wall time while the main thread sleeps, after one step.

**Peak memory** is the high-water mark of resident memory, taken after `close` and before anything
is read back. The short run and the long run each have their own process.
"""

import time
import timeit
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np

from benchmarks import torch_step, values
from benchmarks.contenders import Contender, Evbus, LoopContender
from benchmarks.memory import peak_mib
from benchmarks.plan import Measurement, Plan
from benchmarks.readback import Expected

# The work of running and checking a step, in steps of ten floats.
_FULL_STEP_COST = 2.5
_TENSOR_COST = 2.5
_PACE_S = 1e-3
_CALL_BLOCKS, _BLOCK_CALLS = 30, 200


def time_in_call(contender: Contender, plan: Plan) -> Measurement:
    rows, steps = values.pool(), plan.steps(contender)
    log, clock = contender.log, time.perf_counter_ns
    empty, calls = array("q", [0]) * steps, array("q", [0]) * steps
    for index in range(steps):
        start = clock()
        end = clock()
        empty[index] = end - start
    for step, row in values.numbered(rows, steps):
        start = clock()
        log(row, step)
        end = clock()
        calls[step - 1] = end - start
    contender.close()

    clock_ns = float(np.median(empty))
    p50, p99, worst = ((np.percentile(calls, [50, 99, 100]) - clock_ns) / 1e3).tolist()
    figures = {"p50_us": p50, "p99_us": p99, "max_us": worst, "clock_us": clock_ns / 1e3}
    return Measurement(figures, Expected(steps, rows))


def call_over_floor(contender: Contender, plan: Plan) -> Measurement:
    row, calls = values.pool()[0], min(_BLOCK_CALLS, plan.max_steps)
    blocks = min(_CALL_BLOCKS, plan.max_steps // calls)
    queue: deque[object] = deque()

    def floor(row: values.Values, step: int) -> None:
        queue.append((time.perf_counter_ns(), step, row.copy()))

    def seconds(log: Callable[[values.Values, int], None], first: int) -> float:
        start = time.perf_counter()
        for step in range(first, first + calls):
            log(row, step)
        return time.perf_counter() - start

    ratios = []
    for first in range(1, blocks * calls + 1, calls):
        ratios.append(seconds(contender.log, first) / seconds(floor, first))
        queue.clear()
        contender.flush()
    contender.close()
    return Measurement({"ratio": median(ratios)}, Expected(blocks * calls, [row]))


def log_only(contender: Contender, plan: Plan, *, width: int = values.WIDTH) -> Measurement:
    rows, steps = values.pool(width=width), plan.steps(contender, max(1, width / values.WIDTH))
    return Measurement(_tight_loop(contender, rows, steps), Expected(steps, rows))


def log_tensors(contender: Contender, plan: Plan) -> Measurement:
    import torch

    floats, steps = values.pool()[:100], plan.steps(contender, _TENSOR_COST)
    tensors = [{name: torch.tensor(value) for name, value in row.items()} for row in floats]
    rows = [{name: value.item() for name, value in row.items()} for row in tensors]
    return Measurement(_tight_loop(contender, tensors, steps), Expected(steps, rows))


def _tight_loop(contender: Contender, rows: list[Any], steps: int) -> dict[str, float]:
    log = contender.log
    with _cpu_until_closed(contender, steps) as figures:
        for step, row in values.numbered(rows, steps):
            log(row, step)
    return figures


def paced(contender: Contender, plan: Plan) -> Measurement:
    rows, steps = values.pool(), min(plan.paced_steps, 2 * plan.steps(contender))
    log, clock, calls = contender.log, time.perf_counter_ns, []
    with _cpu_until_closed(contender, steps) as figures:
        for step, row in values.numbered(rows, steps):
            time.sleep(_PACE_S)
            start = clock()
            log(row, step)
            calls.append(clock() - start)
    p50, p99 = (np.percentile(calls, [50, 99]) / 1e3).tolist()
    return Measurement(figures | {"p50_us": p50, "p99_us": p99}, Expected(steps, rows))


def full_step(
    contender: LoopContender,
    plan: Plan,
    *,
    accumulate: int = 1,
    counting: bool = False,
    prefixes: tuple[str, ...] = ("train/",),
) -> Measurement:
    rows = values.pool(prefixes)
    steps = plan.steps(contender, _FULL_STEP_COST * accumulate)
    batches = [torch_step.make_batch(32)] * (steps * accumulate)
    counts = [{"tokens": 4096.0 - index % 509} for index in range(len(rows))]
    inputs = cycle(zip(rows, counts, strict=True))
    span, log, count = contender.span, contender.log_in_loop, contender.count

    with _cpu_until_closed(contender, len(batches)) as figures:
        for _ in contender.steps(batches, accumulate=accumulate):
            row, amounts = next(inputs)
            with span("forward"):
                pass
            with span("backward"):
                pass
            with span("optimizer"):
                pass
            log(row)
            if counting:
                count(amounts)

    points = values.averaged(rows, accumulate)
    if counting:
        for point, amounts in zip(points, counts, strict=True):
            point["train/tokens"] = amounts["tokens"]
    timings = contender.timings(torch_step.SPANS, ["tokens"] if counting else [])
    return Measurement(figures, Expected(steps, points, timings, ["train/tokens"]))


def steps_and_log(contender: LoopContender, plan: Plan) -> Measurement:
    rows, steps = values.pool(), plan.steps(contender)
    log = contender.log_in_loop
    with _cpu_until_closed(contender, steps) as figures:
        for _, row in contender.steps(values.numbered(rows, steps), size=32):
            log(row)
    return Measurement(figures, Expected(steps, rows, contender.timings([])))


def published_by_hand(contender: Evbus, plan: Plan) -> Measurement:
    import evbus

    rows, steps = values.pool(), plan.steps(contender)
    publish = contender.publish
    with _cpu_until_closed(contender, steps) as figures:
        for step, row in values.numbered(rows, steps):
            publish(evbus.StepStart(step=step))
            publish(evbus.Metric(values=row))
            publish(evbus.BatchEnd(step=step, size=32))
    return Measurement(figures, Expected(steps, rows, contender.timings([])))


def no_run(contender: Contender, plan: Plan) -> Measurement:
    """The best of several turns for each, since noise only ever adds to so short a time."""
    import evbus

    rows = values.pool()
    contender.log(rows[0], 1)
    contender.close()
    names = {
        "evbus": evbus,
        "empty": _Empty(),
        "timed": evbus.timed(_nothing),
        "wrapped": _wrapped(_nothing),
    }
    statements = {
        "span_ns": "with evbus.span('forward'): pass",
        "empty_context_ns": "with empty: pass",
        "timed_ns": "timed()",
        "empty_wrapper_ns": "wrapped()",
    }
    figures = dict.fromkeys(statements, float("inf"))
    for _ in range(7):
        for name, statement in statements.items():
            seconds = timeit.timeit(statement, number=plan.max_steps, globals=names)
            figures[name] = min(figures[name], seconds / plan.max_steps * 1e9)
    return Measurement(figures, Expected(1, rows))


class _Empty:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


def _nothing() -> None:
    pass


def _wrapped(function: Callable[..., None]) -> Callable[..., None]:
    def wrapper(*args: object, **kwargs: object) -> None:
        return function(*args, **kwargs)

    return wrapper


def idle(contender: Contender, plan: Plan) -> Measurement:
    rows = values.pool()
    contender.log(rows[0], 1)
    contender.flush()
    wall, cpu = time.perf_counter(), _cpu_s(contender)
    time.sleep(plan.idle_s)
    share = (_cpu_s(contender) - cpu) / (time.perf_counter() - wall)
    contender.close()
    return Measurement({"core_percent": 100 * share}, Expected(1, rows))


def peak_memory(contender: Contender, plan: Plan, *, long: bool) -> Measurement:
    rows, steps = values.pool(), plan.long_run_steps if long else plan.short_run_steps
    before = peak_mib()
    for step, row in values.numbered(rows, steps):
        contender.log(row, step)
    contender.close()
    peak = peak_mib()
    return Measurement({"peak_mib": peak, "rise_mib": peak - before}, Expected(steps, rows))


@contextmanager
def _cpu_until_closed(contender: Contender, batches: int) -> Iterator[dict[str, float]]:
    figures: dict[str, float] = {}
    estimate_before = contender.own_estimate_s() or 0.0
    start, process_start = _cpu_s(contender), time.process_time()
    yield figures
    contender.close()
    figures["process_us"] = (time.process_time() - process_start) / batches * 1e6  # no helpers
    figures["cpu_us"] = (_cpu_s(contender) - start) / batches * 1e6
    if (estimate := contender.own_estimate_s()) is not None:
        figures["own_estimate_us"] = (estimate - estimate_before) / batches * 1e6


def _cpu_s(contender: Contender) -> float:
    return contender.helpers_cpu_s() + time.process_time()
