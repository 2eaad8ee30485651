"""The run's step for each of Lightning's, for a module that logs a `step` of its own."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Axis:
    """The two are the same until the module names a step ahead. From then on the run follows it.

    A step is named only at its end, so its times go where the steps so far say that it will be.
    """

    step: int = 0  # the run's, for the newest batch
    own: int = 0  # Lightning's for that batch, counted from 1
    named: int = 0  # the last that was named, and Lightning's step then
    named_at: int = 0
    gap: int = 0  # between the last two, for each of Lightning's steps. 0 while not following.
    stride: int = 1  # the smaller of the last two gaps, so that one leap is not expected again

    def at(self, own: int) -> int:
        if not self.gap:
            return own
        if own <= self.own:
            return self.step
        return max(self.named + self.stride * (own - self.named_at), self.step + own - self.own)

    def begin(self, own: int) -> int:
        self.step, self.own = self.at(own), own
        return self.step

    def follow(self, named: int) -> None:
        if self.gap or named > self.step:
            gap = max((named - self.named) // max(self.own - self.named_at, 1), 1)
            self.gap, self.stride = gap, min(gap, self.gap or 1)
            self.step = max(self.step, named)
        self.named, self.named_at = named, self.own
