# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""A row that can still grow, and the times and rates that it ends up with."""

from __future__ import annotations

from evbus._bus.compact import BatchEnded, LoopInfo
from evbus._values.points import Column, is_finite
from evbus._values.rows import RowWriter, StepRow
from evbus._values.totals import Totals


class OpenRow:
    """It may go out more than once. Each later time it has only the points that have changed."""

    def __init__(self, kind: str, step: int) -> None:
        self.kind = kind
        self.is_late, self._is_pass = kind == "late", kind == "pass"
        self.totals = Totals()
        self.restart(step)

    def restart(self, step: int) -> None:
        self.step = step
        self.time = 0.0
        self.totals.clear()
        self.has_news = False
        self.has_waited = False  # its news was there at the last tick already
        self._has_ended = False  # until the row goes out, its time is then that of its step's end
        self._loop: LoopInfo | None = None
        self._batches = self._batches_sent = 0
        self._data_s = self._model_s = self._samples = 0.0

    def touch(self, time: float) -> None:
        self.has_news = True
        if time > self.time and not self._has_ended:
            self.time = time

    def add_batch(self, event: BatchEnded) -> None:
        self._loop = event.loop
        self._batches += 1
        self._data_s += event.data_s
        self._model_s += event.model_s
        self._samples += event.size
        if event.loop.drives:  # a step with no count takes time too, which a mean rate must have
            for total in self.totals.rates:
                if total.column.rule.is_rate:
                    self.totals.add(total.column, 0.0, 0.0)
        self._has_ended = False
        self.touch(event.unix_time)
        self._has_ended = event.ends_step and event.loop.drives

    def news(self, writer: RowWriter) -> StepRow | None:
        """The points that have not gone out as they are now. The step's time comes last.

        A time or a rate is weighted by its divisor, so that any later mean is total over total.
        """
        is_retimed = self._batches != self._batches_sent
        seconds = self._data_s + self._model_s
        batches = float(self._batches) if self._batches and self._is_pass else 1.0
        totals = self.totals.weighed()
        writer.begin(totals.size + 4)
        for index in range(totals.size):
            total = totals.order[index]
            if total.column.rule.is_logged:
                if not total.is_sent:
                    writer.add(total.column, total.value, total.weight)
            elif is_retimed or not total.is_sent:
                divisor = seconds if total.column.rule.is_rate else batches
                _divide(writer, total.column, total.value, divisor)
        loop = self._loop
        if is_retimed and loop is not None:
            _divide(writer, loop.samples, self._samples, seconds)
            _divide(writer, loop.data_time, self._data_s, batches)
            _divide(writer, loop.model_time, self._model_s, batches)
            _divide(writer, loop.step_time, seconds, batches)
        return writer.end(self.step, self.time, self.kind)

    def mark_sent(self) -> None:
        self.totals.mark_sent()
        self._batches_sent = self._batches
        self.has_news = self.has_waited = self._has_ended = False


def _divide(writer: RowWriter, column: Column | None, total: float, divisor: float) -> None:
    """A rate has no point while its step has no time, or when a batch's size is unknown."""
    if column is not None and divisor > 0.0 and is_finite(total / divisor):
        writer.add(column, total / divisor, divisor)
