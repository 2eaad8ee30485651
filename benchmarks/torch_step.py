"""How much logging adds to a real training step, of about 1 ms or 20 ms.

The step trains a small perceptron on one torch thread. Its batch size is chosen just before each
measurement, to make it take that long on the machine at hand.

A machine's speed drifts by far more than the effect sought, so two loops cannot be compared by
their length. Instead the thread's CPU clock is read round each part of the model's work, and only
the logger's calls are counted. The same loop with no logger gives the cost of the readings, which
is subtracted, and the length of a step. The CPU time of all other threads and helper processes is
added, up to the end of a flush, as if the loop stood still for it.

This overstates work that would run on another core. It leaves out what the logger does to the
model's caches, and waits that use no CPU, which `stalls` measures.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count, cycle
from statistics import median
from typing import Any

from benchmarks import values
from benchmarks.contenders import Contender
from benchmarks.plan import Measurement, Plan
from benchmarks.readback import Expected
from benchmarks.values import Values

SPANS = ("forward", "backward", "optimizer")

_WARM_UP_STEPS = 60
_FEATURES, _HIDDEN, _CLASSES = 64, 128, 10

Batch = tuple[Any, Any]
Inputs = Iterator[tuple[int, Values]]


def make_batch(size: int) -> Batch:
    import torch

    return torch.randn(size, _FEATURES), torch.randint(_CLASSES, (size,))


class _Trainer:
    def __init__(self) -> None:
        from torch import manual_seed, nn

        manual_seed(0)
        self._model = nn.Sequential(
            nn.Linear(_FEATURES, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.ReLU(),
            nn.Linear(_HIDDEN, _CLASSES),
        )
        self._criterion = nn.CrossEntropyLoss()
        self._parameters: list[Any] = list(self._model.parameters())

    def forward(self, batch: Batch) -> Any:
        inputs, labels = batch
        return self._criterion(self._model(inputs), labels)

    def update(self) -> None:
        # Plain SGD by hand: `torch.optim` would spend a second of each process importing the
        # compiler. The rate is low so that gradients never shrink to slow, denormal numbers.
        for parameter in self._parameters:
            parameter.data.add_(parameter.grad, alpha=-1e-4)
            parameter.grad = None

    def train(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self.forward(batch).backward()
            self.update()


def share(contender: Any, plan: Plan, *, step_ms: int, is_full: bool) -> Measurement:
    """A full step is `steps`, three spans and `log`. The other kind is `log` alone."""
    trainer, rows = _Trainer(), values.pool()
    batch, inputs = _batch_for(trainer, plan, step_ms), zip(count(1), cycle(rows))
    steps = max(4, round(plan.torch_s * 1e3 / step_ms))
    warm_up = min(_WARM_UP_STEPS, steps // 4)
    for _ in range(2 if plan.settles else 0):  # steps in a row are quicker than the first few
        took_ms = 1e3 * _cpu_s(trainer.train, [batch] * warm_up) / warm_up
        batch = make_batch(max(1, round(len(batch[0]) * step_ms / took_ms)))

    in_calls_s = _in_full_steps_s if is_full else _in_log_s
    in_calls_s(trainer, contender, [batch] * warm_up, inputs)
    contender.flush()
    began = time.thread_time()
    readings_s = _in_log_s(trainer, None, [batch] * (steps // 4), inputs) / (steps // 4)
    step_s = (time.thread_time() - began) / (steps // 4)
    others_s = _other_threads_s(contender)
    calls_s = in_calls_s(trainer, contender, [batch] * steps, inputs) / steps - readings_s
    contender.flush()
    background_s = (_other_threads_s(contender) - others_s) / steps
    contender.close()

    figures = {
        "percent": 100 * (calls_s + background_s) / step_s,
        "calls_us": calls_s * 1e6,
        "background_us": background_s * 1e6,
        "plain_step_ms": step_s * 1e3,
    }
    timings = contender.timings(SPANS) if is_full else ()
    return Measurement(figures, Expected(warm_up + steps, rows, timings))


def _in_full_steps_s(
    trainer: _Trainer, contender: Any, batches: list[Batch], inputs: Inputs
) -> float:
    """This thread's CPU time outside the model's work."""
    span, log, clock = contender.span, contender.log_in_loop, time.thread_time
    spent, mark = 0.0, clock()
    for batch in contender.steps(batches, size=len(batches[0][0])):
        with span("forward"):
            spent += clock() - mark
            loss = trainer.forward(batch)
            mark = clock()
        with span("backward"):
            spent += clock() - mark
            loss.backward()
            mark = clock()
        with span("optimizer"):
            spent += clock() - mark
            trainer.update()
            mark = clock()
        log(next(inputs)[1])
    return spent + clock() - mark


def _in_log_s(trainer: _Trainer, contender: Any, batches: list[Batch], inputs: Inputs) -> float:
    """The same, with as many readings of the clock. With no contender it is their cost."""
    clock = time.thread_time
    spent, mark = 0.0, clock()
    for batch in batches:
        spent += clock() - mark
        loss = trainer.forward(batch)
        mark = clock()
        spent += clock() - mark
        loss.backward()
        mark = clock()
        spent += clock() - mark
        trainer.update()
        mark = clock()
        if contender:
            step, row = next(inputs)
            contender.log(row, step)
    return spent + clock() - mark


def _other_threads_s(contender: Contender) -> float:
    return contender.helpers_cpu_s() + time.process_time() - time.thread_time()


def _batch_for(trainer: _Trainer, plan: Plan, step_ms: int) -> Batch:
    """One whose step takes about `step_ms` here."""
    size = 64 * step_ms
    for _ in range(6 if plan.settles else 0):
        trial = [make_batch(size)]
        took_ms = 1e3 * median(_cpu_s(trainer.train, trial) for _ in range(2 + 10 // step_ms))
        size = max(1, round(size * step_ms / took_ms))
    return make_batch(size)


def _cpu_s(block: Callable[[Iterable[Batch]], None], batches: Iterable[Batch]) -> float:
    start = time.thread_time()
    block(batches)
    return time.thread_time() - start
