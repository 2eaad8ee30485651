"""The newest steps and spans, for `trace-<attempt>.json`."""

from __future__ import annotations

import functools
from array import array
from typing import Any, Final

import orjson

from evbus._bus.compact import BatchEnded, Compact, SpanEnded, StepBegan
from evbus._bus.dispatcher import Taker
from evbus._bus.internal import Emit, Handlers, Tick
from evbus._core import text
from evbus._core.clock import Clock, Deadline
from evbus._rundir.trace import BATCH_END, SPAN, STEP_START
from evbus._subscribers.events import Ended, Traced

_MAX_EVENTS = 10_000
_FIRST_SAVE_S = 10.0
_SAVE_S = 60.0

_KINDS: Final = (STEP_START, BATCH_END, SPAN)
_WIDTH: Final = 5  # numbers for each event: its kind, time, seconds, step and pass


class Trace(Taker):
    """A ring of numbers, so that the events themselves are freed while they are in the cache."""

    def __init__(self, emit: Emit, clock: Clock) -> None:
        self._emit, self._clock = emit, clock
        self._cells = array("d", bytes(8 * _WIDTH * _MAX_EVENTS))
        self._names: list[str] = [""] * _MAX_EVENTS  # a split's or a span's
        self._next = 0  # in the ring
        self._count = self._saved = 0
        self._to_unix = 0.0
        self._next_save = Deadline(_FIRST_SAVE_S)

    def handlers(self) -> Handlers:
        return {
            StepBegan: self,
            BatchEnded: self,
            SpanEnded: self,
            Tick: self._tick,
            Ended: self._save,
        }

    def take(self, event: Any) -> None:
        if type(event) is SpanEnded:
            span: SpanEnded = event
            self._keep(span, 2, span.name, span.seconds)
        elif type(event) is BatchEnded:
            batch: BatchEnded = event
            if batch.loop.drives or batch.loop.is_pass:
                self._keep(batch, 1, batch.loop.split, batch.data_s)
        else:
            step: StepBegan = event
            self._keep(step, 0, step.loop.split, 0.0)

    def _keep(self, event: Compact, kind: int, name: str, seconds: float) -> None:
        at = _WIDTH * self._next
        self._cells[at] = kind
        self._cells[at + 1] = event.time
        self._cells[at + 2] = seconds
        self._cells[at + 3] = event.step
        self._cells[at + 4] = 0 if event.in_pass is None else event.in_pass.number
        self._names[self._next] = name
        self._next = self._next + 1 if self._next + 1 < len(self._names) else 0
        self._count += 1
        self._to_unix = event.unix_time - event.time

    def _tick(self, event: Tick) -> None:
        if self._next_save.passed:
            self._save(event)

    def _save(self, _: object) -> None:
        if self._count == self._saved:
            return
        self._saved, self._next_save = self._count, Deadline(_SAVE_S)
        size = min(self._count, len(self._names))
        first = self._next if self._count > size else 0
        ring = array("d", bytes(self._cells)), self._names[:size], first
        self._emit(Traced(functools.partial(_encode, *ring, self._to_unix, self._clock()), size))


def _encode(cells: array[float], names: list[str], first: int, to_unix: float, now: float) -> bytes:
    size = len(names)
    origin = min(cells[1 : _WIDTH * size : _WIDTH])
    numbers = memoryview(cells)
    by_kind: list[dict[str, int]] = [{}, {}, {}]
    labels, label, times, seconds, steps, passes = [], [], [], [], [], []  # type: ignore[var-annotated]
    for index in range(first, first + size):
        at = _WIDTH * (index % size)
        kind, name = int(numbers[at]), names[index % size]
        if (number := by_kind[kind].get(name)) is None:
            number = by_kind[kind][name] = len(labels)
            labels.append([_KINDS[kind], text.encodable(name)])
        label.append(number)
        times.append(_to_nanoseconds(numbers[at + 1] - origin))
        seconds.append(_to_nanoseconds(numbers[at + 2]))
        steps.append(int(numbers[at + 3]))
        passes.append(int(numbers[at + 4]))
    content = {
        "origin": origin + to_unix,
        "saved": now - origin,
        "labels": labels,
        "label": label,
        "time": times,
        "seconds": seconds,
        "step": steps,
        "pass": passes,
    }
    return orjson.dumps(content, option=orjson.OPT_APPEND_NEWLINE)


def _to_nanoseconds(seconds: float) -> float:
    return (seconds * 1e9 + 0.5) // 1.0 / 1e9
