"""Steps and spans as the columns of `trace-<attempt>.json`."""

from __future__ import annotations

import orjson

from evbus._bus.compact import BatchEnded, Compact, SpanEnded, StepBegan
from evbus._core import text
from evbus._rundir.trace import BATCH_END, SPAN, STEP_START


def encode(events: list[Compact], now: float) -> bytes:
    """`now` is on the run's clock, as the events' times are."""
    origin = min([event.time for event in events])
    labels: dict[tuple[str, str], int] = {}
    label, times, seconds, steps, passes = [], [], [], [], []
    for event in events:
        if isinstance(event, SpanEnded):
            key, length = _of_span(event)
        elif isinstance(event, BatchEnded):
            key, length = _of_batch(event)
        else:
            key, length = _of_step(event)  # type: ignore[arg-type]
        label.append(labels.setdefault(key, len(labels)))
        times.append(_to_nanoseconds(event.time - origin))
        seconds.append(_to_nanoseconds(length))
        steps.append(event.step)
        passes.append(0 if event.in_pass is None else event.in_pass.number)
    last = events[-1]
    content = {
        "origin": origin + (last.unix_time - last.time),
        "saved": now - origin,
        "labels": [[kind, text.encodable(name)] for kind, name in labels],
        "label": label,
        "time": times,
        "seconds": seconds,
        "step": steps,
        "pass": passes,
    }
    return orjson.dumps(content, option=orjson.OPT_APPEND_NEWLINE)


def _of_span(event: SpanEnded) -> tuple[tuple[str, str], float]:
    return (SPAN, event.name), event.seconds


def _of_batch(event: BatchEnded) -> tuple[tuple[str, str], float]:
    return (BATCH_END, event.loop.split), event.data_s


def _of_step(event: StepBegan) -> tuple[tuple[str, str], float]:
    return (STEP_START, event.loop.split), 0.0


def _to_nanoseconds(seconds: float) -> float:
    return (seconds * 1e9 + 0.5) // 1.0 / 1e9
