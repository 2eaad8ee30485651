"""`skipped`: a resumed loop has passed over its finished batches, and counted them as steps."""

from __future__ import annotations

from typing import Final

from evbus._bus.internal import Handlers, LoopStarted, StepSet
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import OwnRows
from evbus._subscribers.prominence import is_scheduled
from evbus._values.rows import StepRow

_IDLE_S: Final = 200e-6  # a skipped step's time in the loop's body is less, on average
_FACTOR: Final = 20  # a real step's, over that
_LEAST_STEPS: Final = 2


class Skipped:
    """Such steps log counters at most, take no time, and are as many as were done before."""

    def __init__(self, alert: AlertGate) -> None:
        self._alert = alert
        self._is_set = False  # the step, since the last training loop began
        self._began = self._steps = 0
        self._model_s = 0.0
        self._first_real: set[int] = set()  # if it skips from the run's start, or from its epoch's

    def handlers(self) -> Handlers:
        return {StepSet: self._set_step, LoopStarted: self._start, OwnRows: self._take}

    def _set_step(self, _: StepSet) -> None:
        self._is_set, self._first_real = True, set()

    def _start(self, event: LoopStarted) -> None:
        loop = event.loop
        if loop.drives and self._is_set:
            self._is_set, self._began, self._steps, self._model_s = False, loop.step, 0, 0.0
            done = {loop.step, loop.step % loop.total if loop.total else 0}
            self._first_real = {loop.step + each + loop.stride for each in done if each}

    def _take(self, event: OwnRows) -> None:
        for row in event.rows:
            if not self._first_real:
                return
            if row.kind == "current" and row.step > self._began:
                self._follow(row)

    def _follow(self, row: StepRow) -> None:
        values = {point.series.name: point.value for point in row.points}
        model_s = values.get("time/train/model")
        if model_s is not None and row.step in self._first_real:
            self._first_real.remove(row.step)
            most_s = self._steps * min(model_s / _FACTOR, _IDLE_S)
            if self._steps >= _LEAST_STEPS and self._model_s < most_s:
                self._first_real = set()
                self._say(row.step)
        own = [name for name in values if name.startswith(("train/", "span/train/"))]
        has_worked = any(name.startswith("span/") or not is_scheduled(name) for name in own)
        if has_worked and row.step not in self._first_real:
            self._first_real = set()
        elif model_s is not None:
            self._steps, self._model_s = self._steps + 1, self._model_s + model_s

    def _say(self, step: int) -> None:
        words = (
            f"the first {self._steps:,} steps after step {self._began:,} did no work, so later "
            "steps are numbered too high, and the ETA is wrong; skip finished batches inside "
            "steps(), with itertools.islice, and not with `continue`"
        )
        self._alert(Alert(kind="skipped", step=step, text=words))
