"""Which interval of steps, samples or seconds each point is in."""

from __future__ import annotations

import math
from typing import Final

from evbus._values.points import is_finite
from evbus._values.rows import StepRow
from evbus.sinks._throttle.curve import Curve, Held

_SAMPLES: Final = "rate/train/samples"


class Intervals:
    """All names share the intervals, so that their points land on the same steps."""

    def __init__(self, steps: int | None, samples: int | None, seconds: float) -> None:
        self.stride = 1  # the fewest steps in an interval
        self._every_steps = steps or 0
        self._every_samples = samples or 0
        self._every_s = seconds if math.isfinite(seconds) else 0.0
        self._start = math.nan
        # The run's count of training samples: before the latest step, and in it.
        self._step = -1
        self._samples_before = self._by_rate = self._by_weight = 0.0

    def begin_row(self, row: StepRow) -> None:
        if self._start != self._start:
            self._start = row.time
        if self._every_samples and row.kind == "current":
            self._count_samples(row)

    def place(self, curve: Curve, held: Held) -> None:
        """Give the point its interval, and say whether it is alone in that."""
        step = held.step - 1.0  # so that an interval ends on a round step
        gap, stride = step - curve.step, self.stride
        only_steps = not (self._every_samples or self._every_s)
        every_steps = max(self._every_steps, stride) if only_steps else self._every_steps
        interval, is_alone = 0.0, False
        if every_steps:
            interval += step // every_steps
            is_alone = gap >= every_steps
        if self._every_samples:
            interval += self._samples_before // self._every_samples
            is_alone |= self._samples_before - curve.samples >= self._every_samples
        seconds = held.time - self._start
        if self._every_s:
            interval += seconds // self._every_s
            is_alone |= seconds - curve.seconds >= self._every_s
        if stride > 1:
            is_alone &= gap >= 2 * stride  # the empty stride pays for the extra point
            if not only_steps and is_finite(gap) and step // stride == curve.step // stride:
                interval = curve.interval  # an interval ends only where a stride does
        held.interval = curve.interval = interval
        held.is_alone = is_alone
        curve.step, curve.samples, curve.seconds = step, self._samples_before, seconds

    def _count_samples(self, row: StepRow) -> None:
        """A step counts as its batches' sizes, or else as its largest weight."""
        for point in row.points:
            if point.is_evaluation():
                continue
            if row.step != self._step:
                amount = self._by_rate if self._by_rate > 0 else self._by_weight
                self._samples_before += amount if is_finite(amount) else 0.0
                self._step, self._by_rate, self._by_weight = row.step, 0.0, 0.0
            name = point.series.name
            if name == _SAMPLES:
                self._by_rate = (point.value * point.weight + 0.5) // 1.0
            elif not name.startswith(("time/", "rate/", "system/")):
                self._by_weight = max(self._by_weight, point.weight)
