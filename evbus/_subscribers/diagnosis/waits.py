"""Finding that other ranks wait, inside their steps, for what rank 0 does outside its own.

Rank 0 leaves that time out and they cannot, so it is in the merged step time. The sign is that a
rank's steps are longer than rank 0's by as much as its time between them is shorter. The other way
round, that sign more often means that the rank has waited in a pause for a long step of rank 0's.
"""

from __future__ import annotations

from typing import Final

import numpy as np

from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers.diagnosis.lineup import Block
from evbus._subscribers.diagnosis.phases import STEP

_LEAST_S: Final = 0.1  # of one wait
_LEAST_SHARE: Final = 0.05  # of all step time so far, that the waits make up
_STEPS: Final = 4  # in which the wait may show, as a host runs ahead of its device
_TOLERANCE: Final = 0.25


class Waits:
    """It gives one alert in a run."""

    def __init__(self) -> None:
        self._before: Block | None = None  # the last few steps
        self._steps_s = self._waits_s = 0.0
        self._has_said = False

    def take(self, block: Block) -> Alert | None:
        if block.on_device or block.ranks[0] != 0 or self._has_said:
            return None
        both = block.after(self._before)
        self._before = both.part(slice(-_STEPS, None))
        first_new = max(len(both.steps) - len(block.steps), 1)
        own, longest = both.seconds[STEP][0], both.seconds[STEP].max(axis=0)
        self._steps_s += longest[-len(block.steps) :].sum()
        waits = longest - own
        for at in np.flatnonzero(waits >= np.maximum(own, _LEAST_S)):
            if at >= first_new and _is_explained(both.part(slice(max(at - _STEPS, 0), at + 1))):
                self._waits_s += waits[at]
                if self._waits_s >= _LEAST_SHARE * self._steps_s:
                    self._has_said = True
                    return _alert(float(waits[at]), int(both.steps[at]))
        return None


def _is_explained(block: Block) -> bool:
    """Whether rank 0's time outside its steps is why the last step is longer on another rank."""
    steps = block.seconds[STEP][:, 1:]
    waiter, outside = steps[:, -1].argmax(), np.diff(block.ends) - steps
    waited_s, away_s = (steps[waiter] - steps[0]).sum(), (outside[0] - outside[waiter]).sum()
    return bool(away_s >= _LEAST_S and abs(away_s - waited_s) <= _TOLERANCE * waited_s)


def _alert(wait_s: float, step: int) -> Alert:
    return Alert(
        kind="straggler",
        step=step,
        text=f"the time of step {step} includes a wait of {text.duration(wait_s)} for what rank 0 "
        "did outside its steps, such as a checkpoint or a validation; after such work, "
        'call barrier() inside run.paused("wait") on every rank',
    )
