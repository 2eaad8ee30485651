"""Values that a run's own sinks and subscribers log. Their calls come later than the loop's."""

from __future__ import annotations

from typing import Final

from evbus._bus import caller
from evbus._bus.bus import Bus
from evbus._core.clock import Deadline
from evbus._core.warn import warn
from evbus._values.points import Column

_WAIT_S: Final = 2.0
_FIRST_WAIT_S: Final = 0.1  # while no subscriber has logged, and perhaps none ever will


class Feedback:
    def __init__(self, bus: Bus) -> None:
        self.bus: Bus | None = bus  # until the run closes
        self._last_steps: dict[Column, int] = {}  # by a call's first name
        self._left_at = -1  # the highest step that the run has gone back from
        self._has_logged = self._has_warned = False
        self._drives = False  # these calls, and not the program's, have moved the step

    def is_caller(self) -> bool:
        return self.bus is not None and caller.serves(self.bus)

    def take(self, columns: list[Column], step: int, current: int) -> bool:
        """Note a call. False if it would move the step forward again after a rollback."""
        if columns:
            if self._last_steps.get(columns[0]) == step and not self._has_warned:
                self._has_warned = True
                warn(
                    f"a subscriber or sink has logged {columns[0].series.name!r} twice for step "
                    f"{step}, as for each batch of a pass or of an accumulated step. Such calls "
                    "lack the batches' sizes and may replace each other; log it in the loop, or "
                    "once, from the pass's result()"
                )
            self._last_steps[columns[0]] = step
        self._has_logged = True
        self._drives |= step > max(current, self._left_at)
        return self._drives or step <= current

    def go_back(self, from_step: int, waits: bool) -> None:
        """Let subscribers finish logging for the old steps, so that the rollback hides that too."""
        bus = self.bus
        if waits and bus is not None and bus._subscriptions and not bus._would_wait_for_itself():
            workers, deadline = [each.worker for each in bus._subscriptions], Deadline(_WAIT_S)
            if not bus._flush(Deadline(_FIRST_WAIT_S), workers) and self._has_logged:
                bus._flush(deadline, workers)
        self._left_at = max(self._left_at, from_step)
        self._last_steps = {}
