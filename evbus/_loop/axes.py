"""Noticing a training loop that logs at the steps of a counter of its own.

Its times and its ETA are then on one axis, and its values on another. Naming past steps is no
fault in itself, as when results arrive late. So a counter that is behind counts only if it also
runs at no more than about half of the loop's pace.
"""

from __future__ import annotations

from typing import Final

from evbus._core.warn import warn

_ADVANCES: Final = 4  # of the named step, each at a later step of the loop


class Axes:
    def __init__(self) -> None:
        self._first = self._last = (-1, -1)  # the loop's step, and the one that was named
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
