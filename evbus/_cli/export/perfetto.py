"""`--to trace`: the trace event format of Perfetto and Chrome."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import orjson

from evbus._cli.errors import CommandError
from evbus._cli.export.job import Job
from evbus._cli.output import STDOUT, say
from evbus._core import text
from evbus._rundir import manifest, trace

_DEPTH: Final = ("pass", "step", "data", "span")  # outermost first, for slices of one extent
_ROUNDING_US: Final = 1


@dataclass(slots=True)
class _Slice:
    kind: str
    name: str
    step: int
    start: int  # microseconds
    end: int


def export(job: Job) -> None:
    path = _source(job)
    try:
        stored = orjson.loads(path.read_bytes())
        slices, origin = _slices(stored), stored["origin"]
    except OSError as error:
        raise CommandError(f"cannot read {path} ({error.strerror})") from None
    except (ValueError, LookupError, TypeError):
        raise CommandError(f"{path} is damaged; move it away, or pass another --attempt") from None
    events = list(_events(slices, text.encodable(job.directory.resolve().name)))
    what = f"{text.counted(len(slices), 'slice')} from {path.name}"
    with job.file("perfetto.json", what) as file:
        file.write(orjson.dumps({"traceEvents": events, "otherData": {"unix_time": origin}}))
    if job.output != STDOUT:
        say("Open it at https://ui.perfetto.dev or chrome://tracing")


def _source(job: Job) -> Path:
    try:
        attempts = range(len(manifest.load(job.directory)["attempts"]), 0, -1)
    except (OSError, ValueError) as error:
        raise CommandError(str(error)) from None
    if job.attempt is not None and job.attempt not in attempts:
        raise CommandError(f"{job.directory} has no attempt {job.attempt}; pass 1 to {attempts[0]}")
    for attempt in attempts if job.attempt is None else [job.attempt]:
        if (path := job.directory / trace.name(attempt)).exists():
            return path
    raise CommandError(
        f"{job.directory} has no trace; one is saved after 10 s of run.steps() or run.span(), "
        "and when the run closes"
    )


class _Loop:
    """Turns the training loop's events, or one pass's, into steps and waits for data."""

    def __init__(self, split: str, is_pass: bool, slices: list[_Slice]) -> None:
        self._split, self._is_pass, self._slices = split, is_pass, slices
        self._pass: _Slice | None = None
        self._step: _Slice | None = None
        self._is_open = False  # the step has started, and none of its batches has ended
        self._batch_ended: int | None = None  # when the last batch did
        self._spans: list[_Slice] = []  # since then
        # The time in this batch's spans named `data`. The recorded wait for data includes it, but
        # those spans have slices of their own.
        self._data_spans_us = 0

    def add_span(self, span: _Slice) -> None:
        self._spans.append(span)
        if span.name == "data" and self._step and span.start >= self._step.start:
            self._data_spans_us += span.end - span.start

    def start(self, step: int, now: int) -> None:
        name = f"{self._split} {'batch' if self._is_pass else 'step'}"
        self._step, self._is_open = self._add("step", name, step, now, now), True
        self._data_spans_us = 0

    def end_batch(self, step: int, now: int, data_us: int) -> None:
        wait_us, before = max(data_us - self._data_spans_us, 0), self._batch_ended
        start = now
        if self._step and self._is_open:
            end = self._step.start
            start = end - wait_us if before is None else max(end - wait_us, min(before, end))
            self._add_wait(step, start, end)
        elif self._step and before is not None:  # a further batch of the step
            # If `is_boundary` fetched it early, its work began at once.
            begun = [
                each.start for each in self._spans if each.end > before + wait_us >= each.start
            ]
            self._add_wait(step, before, min(before + wait_us, now, *begun))
        if self._step:
            self._step.end = now
        if self._is_pass:
            self._pass = self._pass or self._add("pass", f"{self._split} pass", step, start, now)
            self._pass.end = now
        self._is_open, self._batch_ended, self._data_spans_us, self._spans = False, now, 0, []

    def cut_off(self, now: int) -> None:
        """End a step that was still open when the trace was saved."""
        if self._step and self._is_open:
            self._step.name, self._step.end = f"{self._step.name} (unfinished)", now
            if self._pass:
                self._pass.end = now

    def _add_wait(self, step: int, start: int, end: int) -> None:
        if end > start:
            self._add("data", "waiting for data", step, start, end)

    def _add(self, kind: str, name: str, step: int, start: int, end: int) -> _Slice:
        self._slices.append(_Slice(kind, name, step, start, end))
        return self._slices[-1]


def _slices(stored: Mapping[str, Any]) -> list[_Slice]:
    slices: list[_Slice] = []
    loops: dict[int, _Loop] = {}
    columns = (stored[key] for key in ("label", "time", "seconds", "step", "pass"))
    for label, time, seconds, step, pass_id in zip(*columns, strict=True):
        (kind, name), now, start = stored["labels"][label], _us(time), _us(time - seconds)
        if kind == trace.SPAN:
            slices.append(_Slice("span", name, step, start, now))
            if loop := loops.get(pass_id):
                loop.add_span(slices[-1])
            continue
        if pass_id not in loops:
            loops[pass_id] = _Loop(name, pass_id > 0, slices)
        loop = loops[pass_id]
        if kind == trace.STEP_START:
            loop.start(step, now)
        elif kind == trace.BATCH_END:
            loop.end_batch(step, now, now - start)
    for loop in loops.values():
        loop.cut_off(_us(stored["saved"]))
    return slices


def _events(slices: list[_Slice], title: str) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": 1, "tid": 1, "args": {"name": title}}
    first = min((each.start for each in slices), default=0)
    tracks: list[list[int]] = []  # the ends of the slices that are open on each
    # Of two spans with one extent, the one that was recorded later is the outer.
    ordered = sorted(slices, key=lambda s: (-s.start, s.end, -_DEPTH.index(s.kind)))
    for each in reversed(ordered):
        track = next((n for n, ends in enumerate(tracks, 1) if _place(each, ends)), None)
        if track is None:
            tracks.append([each.end])
            track = len(tracks)
            name = "training" if track == 1 else "overlapping"
            yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        yield {
            "ph": "X",
            "name": each.name,
            "cat": each.kind,
            "pid": 1,
            "tid": track,
            "ts": each.start - first,
            "dur": each.end - each.start,
            "args": {"step": each.step},
        }


def _place(each: _Slice, ends: list[int]) -> bool:
    """Put the slice on the track whose open slices have these `ends`, and say whether it fits.

    Viewers need a track's slices to nest, and a span of another thread may not.
    """
    while ends and ends[-1] <= each.start:
        ends.pop()
    if ends and each.end > ends[-1] + _ROUNDING_US:
        return False
    each.end = min([each.end, *ends[-1:]])
    ends.append(each.end)
    return True


def _us(seconds: float) -> int:
    return round(seconds * 1e6)
