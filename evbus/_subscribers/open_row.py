"""A row that can still grow, and the times and rates that it ends up with."""

from __future__ import annotations

from typing import Final

from evbus._bus.compact import BatchEnded, LoopInfo
from evbus._values import rules
from evbus._values.points import Point, Series, StepRow, Totals, is_finite, new_point
from evbus._values.rules import Rule

# Between ranks the longest time counts, and samples add up.
_DURATION: Final = rules.rule("mean", "max", "duration")
_STEP_TIME: Final = rules.rule("mean", "max", "step_time")
_RATE: Final = rules.rule("mean", "sum", "rate")


class OpenRow:
    """It may go out more than once. Each later time it has only the points that have changed."""

    def __init__(self, kind: str, step: int) -> None:
        self.kind = kind
        self.totals = Totals()
        self.restart(step)

    def restart(self, step: int) -> None:
        self.step = step
        self.time = 0.0
        self.totals.clear()
        self.has_news = False
        self.has_waited = False  # its news was there at the last tick already
        self._sent: dict[Series, Point] | None = None
        self._loop: LoopInfo | None = None
        self._batches = self._batches_sent = 0
        self._data_s = self._model_s = self._samples = 0.0

    def touch(self, time: float) -> None:
        self.has_news = True
        if time > self.time:
            self.time = time

    def add_batch(self, event: BatchEnded) -> None:
        self._loop = event.loop
        self._batches += 1
        self._data_s += event.data_s
        self._model_s += event.model_s
        self._samples += event.size
        self.touch(event.unix_time)

    def news(self) -> StepRow | None:
        """The points that have not gone out as they are now. The step's time comes last.

        A time or a rate is weighted by its divisor, so that any later mean is total over total.
        """
        is_retimed = self._batches != self._batches_sent
        seconds = self._data_s + self._model_s
        batches = float(self._batches) if self._batches and self.kind == "pass" else 1.0
        points: list[Point] = []
        for point in self.totals.points():
            is_sent = self._sent is not None and self._sent.get(point.series) is point
            if point.rule.is_logged:
                if not is_sent:
                    point.step = self.step
                    points.append(point)
            elif is_retimed or not is_sent:
                divisor = seconds if point.rule.role == "rate" else batches
                self._divide(points, point.series, point.rule.as_mean, point.value, divisor)
        loop = self._loop
        if is_retimed and loop is not None:
            duration, step_time, rate = _DURATION, _STEP_TIME, _RATE
            if loop.is_pass:
                duration, step_time = duration.as_evaluation, step_time.as_evaluation
                rate = rate.as_evaluation
            self._divide(points, loop.samples, rate, self._samples, seconds)
            self._divide(points, loop.data_time, duration, self._data_s, batches)
            self._divide(points, loop.model_time, duration, self._model_s, batches)
            self._divide(points, loop.step_time, step_time, seconds, batches)
        return StepRow(self.step, self.time, points, self.kind) if points else None

    def mark_sent(self) -> None:
        self._sent = {point.series: point for point in self.totals.points()}
        self._batches_sent = self._batches
        self.has_news = self.has_waited = False

    def _divide(
        self, points: list[Point], series: Series | None, rule: Rule, total: float, divisor: float
    ) -> None:
        """A rate has no point while its step has no time, or when a batch's size is unknown."""
        if series is not None and divisor > 0.0 and is_finite(total / divisor):
            points.append(new_point(series, rule, total / divisor, divisor, self.step))
