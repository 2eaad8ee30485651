"""The run's step for each of Lightning's, for a module that logs a `step` of its own."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Axis:
    """The two steps are the same until the module names one ahead. Then the run follows the module.

    The module names a step only at that step's end, but its times need a step from the start. So
    the next step is predicted from those so far. Checkpoints hold these fields by name.
    """

    step: int = 0  # the run's step for the newest batch
    own: int = 0  # Lightning's step for that batch, counted from 1
    named: int = 0  # the last step that the module named
    named_at: int = 0  # Lightning's step at that time
    gap: int = 0  # how far the named step last moved per step of Lightning's; 0 while not following
    stride: int = 1  # the smaller of the last two gaps, so that one leap is not expected again

    def at(self, own: int) -> int:
        """The run's step for Lightning's step `own`."""
        if not self.gap:
            return own
        if own <= self.own:
            return self.step
        return max(self.named + self.stride * (own - self.named_at), self.step + own - self.own)

    def begin(self, own: int) -> int:
        self.step, self.own = self.at(own), own
        return self.step

    def follow(self, named: int) -> None:
        """The module has given the newest batch the step `named`."""
        if self.gap or named > self.step:
            gap = max((named - self.named) // max(self.own - self.named_at, 1), 1)
            self.gap, self.stride = gap, min(gap, self.gap or 1)
            self.step = max(self.step, named)
        self.named, self.named_at = named, self.own
