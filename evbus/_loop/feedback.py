"""Values that a run's own sinks and subscribers log. Their calls come later than the loop's."""

from __future__ import annotations

from typing import Final

from evbus._bus import caller
from evbus._bus.bus import Bus
from evbus._core.clock import Deadline
from evbus._core.warn import warn
from evbus._values.points import Column

_LONGEST_WAIT_S: Final = 2.0


class Feedback:
    def __init__(self, bus: Bus) -> None:
        self.bus: Bus | None = bus  # until the run closes
        self._last_steps: dict[Column, int] = {}  # by a call's first name
        self._left_at = -1  # the highest step that the run has gone back from
        self._has_warned = False

    def is_caller(self) -> bool:
        return self.bus is not None and caller.serves(self.bus)

    def take(self, columns: list[Column], step: int) -> bool:
        """Note a call. Gives whether it may move the run to its step, and undo no rollback."""
        if columns:
            if self._last_steps.get(columns[0]) == step and not self._has_warned:
                self._has_warned = True
                warn(
                    f"a subscriber or sink has logged {columns[0].series.name!r} twice for step "
                    f"{step}, as for each batch of a pass or of an accumulated step. Such calls "
                    "lack the batches' sizes and may replace each other; log it in the loop, or "
                    "derive it from the finished rows that a sink's write() gets"
                )
            self._last_steps[columns[0]] = step
        return step > self._left_at

    def go_back(self, from_step: int, waits: bool) -> None:
        """What is derived from the steps so far must come first, to be hidden along with them."""
        bus = self.bus
        may_log = bus is not None and (bus._subscriptions or self._last_steps)
        if bus and may_log and waits and not bus._would_wait_for_itself():
            bus._flush(Deadline(_LONGEST_WAIT_S))
        self._left_at = max(self._left_at, from_step)
        self._last_steps = dict.fromkeys(self._last_steps.copy(), -1)
