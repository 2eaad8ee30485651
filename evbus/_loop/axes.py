"""Noticing a training loop that logs at the steps of a counter of its own.

Its times and its ETA are then on one axis, and its values on another. Naming past steps is no
fault in itself, as when results arrive late. So a counter that is behind counts only if it also
runs at no more than about half of the loop's pace.
"""

from __future__ import annotations

from typing import Final

from evbus._core.warn import warn
from evbus._values.points import Column, Series

_ADVANCES: Final = 4  # of the named step, each at a later step of the loop


class Axes:
    def __init__(self) -> None:
        self.of_loops: set[Series] = set()  # that have been logged inside one, at its steps
        # Each is the loop's step, and the one that was named.
        self._first = self._last = self._last_past = (-1, -1)
        self._advances = 0
        self._has_warned = False

    def note_far_step(self, own: int, named: int) -> None:
        """A `log` call at the step `own` has named one that is far from it."""
        last_own, last_named = self._last
        if named == last_named and not self._advances:  # the counter has yet to start
            self._first = own, named
        if self._has_warned or own == last_own or named == last_named:
            return
        self._last = own, named
        self._advances += 1
        if not (0 <= last_own < own and last_named < named):  # a counter never goes back
            self._first, self._advances = self._last, 0
        elif self._advances == _ADVANCES:
            (first_own, first_named), self._first, self._advances = self._first, self._last, 0
            if named > own or 2 * (named - first_named) <= own - first_own + 1:
                self._has_warned = True
                warn(_advice(own, named, keeps_pace=named - first_named == own - first_own))

    def note_in_loop(self, columns: list[Column]) -> None:
        self.of_loops.update([column.series for column in columns])

    def note_past_step(self, own: int, named: int, columns: list[Column]) -> None:
        """Outside a loop. An epoch's number does no harm, unless a loop logs one of these names."""
        shared = [column.series for column in columns if column.series in self.of_loops]
        if self._has_warned or not shared:
            return
        (last_own, last_named), self._last_past = self._last_past, (own, named)
        epochs, steps = named - last_named, own - last_own
        if last_own < 0 or not 0 < epochs < steps or own <= 2 * named:
            return
        if epochs == 1 or abs(own * epochs - named * steps) <= steps:  # or it is in proportion
            self._has_warned = True
            warn(
                f"{shared[0].name!r} is logged at a loop's steps and also by epoch, such as "
                f"step={named} at step {own}, so one curve has two axes and may lose early points; "
                "leave out step=, and give a figure for the whole epoch a name of its own"
            )


def _advice(own: int, named: int, *, keeps_pace: bool) -> str:
    if keeps_pace:
        fix = (
            "to resume, call run.load_state_dict() or set run.step before the loop; "
            "stride= is for a counter that runs faster"
        )
    elif named > own:
        fix = (
            "pass stride= to steps() or batch() to say how far each step advances your counter, "
            "or set run.step to where it starts"
        )
    else:
        fix = "leave out step=, or make the two agree with accumulate= or stride="
    return (
        f"this loop keeps logging at steps far from its own, such as step={named} at step {own}, "
        f"so its times and its ETA are on another axis than its values; {fix}"
    )
