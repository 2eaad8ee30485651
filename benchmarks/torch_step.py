"""How much logging adds to a real training step, of about 1 ms or 20 ms.

The step trains a small perceptron on one torch thread. Its batch size is chosen just before each
measurement, to make it take that long on the machine at hand. The cost has two parts, which are
added up as if the loop stood still for all background work.

**The training thread's part.** A machine's speed drifts by far more than the effect sought, so
blocks of about 4 ms, or one step, run in pairs, one without logging and one with it, and swap their
order from pair to pair. A block's time is that thread's CPU time. Nothing is flushed in between.

**The background's part** is the CPU time of all other threads and helper processes during an
unbroken stretch of logged steps, with the one flush that ends it. So work on a timer comes as often
as in a real run. It is added to each logging block, and the interval does not cover its own noise.

This overstates work that would run on another core. It leaves out waits that use no CPU, which
`stalls` measures, and what background work does to the caches of both kinds of block alike.

**The logger's own share** is a second, steadier measure of a full step. In one unbroken loop, the
thread's CPU clock is read round each part of the model's work, so that only the logger's calls are
counted. The same loop with no logger gives the cost of the readings, which is subtracted, and the
length of a step. All other threads' CPU time is added, up to the end of a flush. It leaves out what
the logger does to the model's caches, so the pairs read higher.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count, cycle, islice
from statistics import median
from typing import Any

from benchmarks import values
from benchmarks.contenders import Contender, LoopContender
from benchmarks.plan import Measurement, Plan
from benchmarks.readback import Expected
from benchmarks.values import Values

SPANS = ("forward", "backward", "optimizer")

_BLOCK_MS = 4
_WARM_UP_STEPS = 60
_FEATURES, _HIDDEN, _CLASSES = 64, 128, 10

Batch = tuple[Any, Any]
Block = Callable[[Iterable[Batch]], None]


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


def with_log(contender: Contender, plan: Plan, *, step_ms: int) -> Measurement:
    trainer, rows = _Trainer(), values.pool()
    batches = _batches(trainer, plan, step_ms)
    log, steps, inputs = contender.log, count(1), cycle(rows)

    def logged(block: Iterable[Batch]) -> None:
        for batch in block:
            trainer.forward(batch).backward()
            trainer.update()
            log(next(inputs), next(steps))

    figures, pairs = _time_pairs(contender, trainer.train, logged, batches, batches, step_ms)
    return Measurement(figures, Expected(len(batches), rows), pairs)


def with_full_step(contender: LoopContender, plan: Plan, *, step_ms: int) -> Measurement:
    trainer, rows = _Trainer(), values.pool()
    batches = _batches(trainer, plan, step_ms)
    span, log, inputs = contender.span, contender.log_in_loop, cycle(rows)

    def logged(block: Iterable[Batch]) -> None:
        for batch in block:
            with span("forward"):
                loss = trainer.forward(batch)
            with span("backward"):
                loss.backward()
            with span("optimizer"):
                trainer.update()
            log(next(inputs))

    epoch = contender.steps(batches)
    figures, pairs = _time_pairs(contender, trainer.train, logged, batches, epoch, step_ms)
    return Measurement(figures, Expected(len(batches), rows, contender.timings(SPANS)), pairs)


def own_share(contender: LoopContender, plan: Plan, *, step_ms: int) -> Measurement:
    trainer, rows = _Trainer(), values.pool()
    batch, inputs = _batch_for(trainer, plan, step_ms), cycle(rows)
    steps = max(4, round(plan.torch_s * 1e3 / step_ms))
    warm_up = min(_WARM_UP_STEPS, steps // 4)
    for _ in range(2 if plan.settles else 0):  # steps in a row are quicker than the first few
        took_ms = 1e3 * _cpu_s(trainer.train, [batch] * warm_up) / warm_up
        batch = make_batch(max(1, round(len(batch[0]) * step_ms / took_ms)))

    _in_calls_s(trainer, contender, [batch] * warm_up, inputs)
    contender.flush()
    readings_s, step_s = _plain_step_s(trainer, [batch] * (steps // 4))
    others_s = _other_threads_s(contender)
    calls_s = _in_calls_s(trainer, contender, [batch] * steps, inputs) / steps - readings_s
    contender.flush()
    background_s = (_other_threads_s(contender) - others_s) / steps
    contender.close()

    figures = {
        "percent": 100 * (calls_s + background_s) / step_s,
        "calls_us": calls_s * 1e6,
        "background_us": background_s * 1e6,
        "plain_step_ms": step_s * 1e3,
    }
    return Measurement(figures, Expected(warm_up + steps, rows, contender.timings(SPANS)))


def _in_calls_s(
    trainer: _Trainer, contender: LoopContender, batches: list[Batch], inputs: Iterator[Values]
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
        log(next(inputs))
    return spent + clock() - mark


def _plain_step_s(trainer: _Trainer, batches: list[Batch]) -> tuple[float, float]:
    """Per step with no logger: what `_in_calls_s` would count, and the whole step."""
    clock = time.thread_time
    spent = 0.0
    start = mark = clock()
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
    return spent / len(batches), (clock() - start) / len(batches)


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


def _batches(trainer: _Trainer, plan: Plan, step_ms: int) -> list[Batch]:
    """One for each logged step."""
    length = _block_steps(step_ms)
    blocks = max(4, round(plan.torch_s * 1e3 / (length * step_ms) * (1 / 2 + 2 / 3)))
    return [_batch_for(trainer, plan, step_ms)] * (blocks * length)


def _block_steps(step_ms: int) -> int:
    return max(1, _BLOCK_MS // step_ms)


def _time_pairs(
    contender: Contender,
    plain: Block,
    logged: Block,
    batches: list[Batch],
    epoch: Iterable[Batch],
    step_ms: int,
) -> tuple[dict[str, float], list[tuple[float, float]]]:
    """The logging blocks are slices of one `epoch`, as a new one for each would cost extra."""
    length, remaining, pairs = _block_steps(step_ms), iter(epoch), []
    logged(islice(remaining, length))  # the first rows cost more than the rest
    blocks = len(batches) // length - 1
    for turn in range(blocks * 3 // 7):
        sides = [(plain, batches[:length]), (logged, islice(remaining, length))]
        took = {block: _cpu_s(block, part) for block, part in sides[:: -1 if turn % 2 else 1]}
        pairs.append((took[plain], took[logged]))
    contender.flush()

    start = contender.helpers_cpu_s() + time.process_time()
    in_steps = _cpu_s(logged, islice(remaining, (blocks - len(pairs)) * length))
    contender.flush()
    background = time.process_time() + contender.helpers_cpu_s() - start - in_steps
    per_block = background / (blocks - len(pairs))
    next(remaining, None)
    contender.close()

    figures = {
        "plain_step_ms": median(without for without, _ in pairs) / length * 1e3,
        "background_us": per_block / length * 1e6,
    }
    return figures, [(without, within + per_block) for without, within in pairs]


def _cpu_s(block: Block, batches: Iterable[Batch]) -> float:
    start = time.thread_time()
    block(batches)
    return time.thread_time() - start
