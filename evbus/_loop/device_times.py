"""Steps and spans on the device's clock, and the device's memory, for a sample of the steps."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from evbus._bus.compact import LoopInfo, Measured
from evbus._core import text
from evbus._device import backends
from evbus._device.stopwatch import Mark, Sample, Stopwatch
from evbus._loop.state import Timeline
from evbus._values import rules
from evbus._values.scalars import NotScalar

# Samples are this far apart, and further if they have many marks. That keeps their cost to about
# 0.2% of the time, if a mark costs 20 µs to record and read.
_PERIOD_S: Final = 0.1
_PERIOD_PER_MARK_S: Final = 0.01
_MEMORY_PERIOD_S: Final = 2.0
_MAX_STRIDE: Final = 2**16
_MAX_MARKS: Final = 2_048  # in a sample, for its spans
_MAX_UNREAD: Final = 16  # samples

_STEP: Final = "step"
_DATA: Final = "data"  # a span of this name adds to it, as on the host's clock


class DeviceTimes:
    """One thread's timing of one device. A failure ends the timing, and never the training."""

    def __init__(self, timeline: Timeline, device: backends.Device) -> None:
        self.timeline = timeline
        self.stopwatch = Stopwatch(device)
        self.unread: deque[tuple[LoopTimer, Sample]] = deque()
        self._has_failed = False

    @property
    def is_on(self) -> bool:
        return not (self._has_failed or self.timeline.state.dispatcher.is_stopped)

    def guarded(self, work: Callable[..., None], *arguments: object) -> None:
        if self.is_on:
            try:
                work(*arguments)
            except Exception as error:
                self._has_failed = True
                self.timeline.state.lose(0, f"device times end here: {text.describe(error)}")

    def poll(self) -> bool:
        """Publish the samples that are complete. True if there is no more to wait for."""
        self.guarded(self._poll)
        return not (self.is_on and self.unread) or self.stopwatch.is_capturing()

    def _poll(self) -> None:
        while self.unread:
            entry = timer, sample = self.unread.popleft()
            if (seconds := self.stopwatch.read(sample)) is None:
                self.unread.appendleft(entry)
                return
            timer.take(sample, seconds)


class LoopTimer:
    """Samples the steps of a training loop, or the batches of a pass, whose mean it publishes."""

    def __init__(self, times: DeviceTimes, info: LoopInfo, in_batch: bool) -> None:
        self._in_sampled_batch = False
        self._times, self._stopwatch, self._timeline = times, times.stopwatch, times.timeline
        self._info = info
        self._stride = 1
        self._paced: tuple[int, float] | None = None  # the last sample's number and start
        self._number = 0  # of the step, or of the pass's batch
        self._marks = 0  # in the last sample
        self._in_step = in_batch
        self._sample: Sample | None = None
        self._edge: Mark | None = None  # the last batch's end, then this one's start
        self._breaks_s = self._timeline.breaks_s
        self._open: dict[Any, Mark | None] = {}
        self._totals: dict[Any, list[float]] = {}  # of a pass: seconds and samples, by name
        self._outstanding = 0
        self._is_closed = False
        if not in_batch:
            times.guarded(self._prepare)

    def begin(self) -> None:
        if self._times.unread or self._sample or not self._in_step:
            self._times.guarded(self._begin)

    def end(self, ends_step: bool) -> None:
        self._in_step = not ends_step
        if self._sample or (ends_step and _is_sampled(self._number + 1, self._stride)):
            self._times.guarded(self._end, ends_step)

    def close(self) -> None:
        self._is_closed = True
        self._times.guarded(self._close)

    def enter(self, span: Any) -> None:
        if self._in_sampled_batch:
            self._times.guarded(self._enter, span)

    def leave(self, span: Any) -> None:
        if self._in_sampled_batch:
            self._times.guarded(self._leave, span)

    def _enter(self, span: Any) -> None:
        if self._sample:
            has_room = len(self._sample.marks) < _MAX_MARKS
            self._open[span] = self._stopwatch.mark(self._sample) if has_room else None

    def _leave(self, span: Any) -> None:
        if self._sample:
            start = self._open.pop(span, None)
            end = start and self._stopwatch.mark(self._sample, start.stream)
            self._add("step_span" if span.name == _STEP else span.name, start, end)

    def take(self, sample: Sample, seconds: dict[Any, float]) -> None:
        self._outstanding -= 1
        if self._info.drives:
            self._publish(sample.step, seconds)
            return
        for name, each in seconds.items():
            total = self._totals.setdefault(name, [0.0, 0])
            total[0] += each
            total[1] += 1
        self._publish_pass()

    def _begin(self) -> None:
        if self._times.unread:
            self._times.poll()
        if not self._in_step:
            step, info = self._timeline.state.step, self._info
            self._number = step // info.stride if info.drives else self._number + 1
            if not _is_sampled(self._number, self._stride):
                self._sample = None
            elif self._sample:
                self._sample.step = step
                self._keep_pace()
        if self._sample:
            self._in_sampled_batch = True
            before, self._edge = self._edge, self._stopwatch.mark(self._sample)
            self._add(_DATA, before, self._edge)
            self._add(_STEP, before, self._edge)

    def _end(self, ends_step: bool) -> None:
        self._in_sampled_batch = False
        if self._sample:
            start = self._edge
            self._edge = self._stopwatch.mark(self._sample, start and start.stream)
            self._add(_STEP, start, self._edge)
            for span in self._open:  # it outlives the batch
                self._sample.unread.add("step_span" if span.name == _STEP else span.name)
            self._open.clear()
            if self._timeline.breaks_s != self._breaks_s:  # it would include a pause or a pass
                self._sample.unread.update((_STEP, _DATA))
            if ends_step:
                self._finish()
        if ends_step and _is_sampled(self._number + 1, self._stride):
            self._prepare()

    def _prepare(self) -> None:
        """A step's time begins where the last one ended."""
        if len(self._times.unread) < _MAX_UNREAD:
            self._sample, self._breaks_s = Sample(), self._timeline.breaks_s
            self._edge = self._stopwatch.mark(self._sample)

    def _finish(self) -> None:
        sample, self._sample = self._sample, None
        if sample and sample.stretches:
            self._marks = len(sample.marks)
            self._outstanding += 1
            self._times.unread.append((self, sample))

    def _close(self) -> None:
        self._finish()
        self._publish_pass()
        self._times.poll()

    def _add(self, name: str, start: Mark | None, end: Mark | None) -> None:
        if self._sample and start and end:
            self._sample.stretches.append((name, start, end))
        elif self._sample:
            self._sample.unread.add(name)

    def _keep_pace(self) -> None:
        last, now = self._paced, self._timeline.training_time()
        self._paced, memory_stride = (self._number, now), 1
        if last and self._number > last[0]:
            pace_s = (now - last[1]) / (self._number - last[0])
            period_s = max(_PERIOD_S, self._marks * _PERIOD_PER_MARK_S)
            # At first the host runs ahead of the device, and the pace looks faster than it is.
            self._stride = min(_stride(period_s, pace_s), 2 * self._stride)
            memory_stride = _stride(_MEMORY_PERIOD_S, pace_s)
        is_due = self._info.drives and _is_sampled(self._number, memory_stride)
        if is_due and not self._stopwatch.is_capturing():
            self._publish_memory()

    def _publish_memory(self) -> None:
        names = "system/gpu/allocated_bytes", "system/gpu/reserved_bytes"
        values = dict(zip(names, self._stopwatch.device.memory(), strict=True))
        self._post(values, rules.rule("last", "max"), -1)

    def _publish_pass(self) -> None:
        if self._is_closed and not self._outstanding:
            totals, self._totals = self._totals, {}
            self._publish(self._info.step, {name: s / n for name, (s, n) in totals.items()})

    def _publish(self, step: int, seconds: dict[Any, float]) -> None:
        values = {f"device/{self._info.split}/{name}": each for name, each in seconds.items()}
        self._post(values, rules.rule("mean", "max", "duration", self._info.is_pass), step)

    def _post(self, values: dict[str, Any], rule: rules.Rule, step: int) -> None:
        state, points = self._timeline.state, {}
        for name, value in values.items():
            with contextlib.suppress(NotScalar):  # the program did not ask for this name
                points[state.names.admit_own(name).column(rule)] = float(value)
        if points:
            state.dispatcher.post(Measured(state.clock(), points, step))


def timer_for(timeline: Timeline, info: LoopInfo, in_batch: bool) -> LoopTimer | None:
    """None until the program has put something on a device."""
    if timeline.state.dispatcher.is_stopped:
        return None
    if timeline.device_times is None and (device := backends.in_use()):
        timeline.device_times = DeviceTimes(timeline, device)
    return LoopTimer(timeline.device_times, info, in_batch) if timeline.device_times else None


def _is_sampled(number: int, stride: int) -> bool:
    """One in `stride`, by the golden ratio, which no work that recurs can keep in step with.

    Ranks whose strides differ still share all of the longer one's steps.
    """
    return number * 0x9E3779B9 % 2**32 * stride < 2**32


def _stride(period_s: float, pace_s: float) -> int:
    steps = period_s / max(pace_s, period_s / _MAX_STRIDE)
    return 1 << math.ceil(math.log2(max(steps, 1.0)))
