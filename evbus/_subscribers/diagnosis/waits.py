"""Finding that ranks wait, inside their steps, for what another does outside its own.

That rank leaves the time out and they cannot, so it is in the merged step time. The sign is that
one rank's steps are longer than another's by as much as its time between them is shorter.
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
        if block.on_device or self._has_said:
            return None
        self._steps_s += block.seconds[STEP].max(axis=0).sum()
        both = block.after(self._before)
        self._before = both.part(slice(-_STEPS, None))
        longest, shortest = both.seconds[STEP].max(axis=0), both.seconds[STEP].min(axis=0)
        waits = longest - shortest
        for at in np.flatnonzero(waits >= np.maximum(shortest, _LEAST_S)):
            is_new = at >= len(both.steps) - len(block.steps)
            rank = _awaited(both.part(slice(max(at - _STEPS, 0), at + 1))) if is_new else None
            if rank is not None:
                self._waits_s += waits[at]
                if self._waits_s >= _LEAST_SHARE * self._steps_s:
                    self._has_said = True
                    return _alert(rank, float(waits[at]), int(both.steps[at]))
        return None


def _awaited(block: Block) -> int | None:
    """The rank whose work outside its steps explains why the last step is longer on another."""
    steps = block.seconds[STEP][:, 1:]
    if not steps.size:
        return None
    slow, fast = steps[:, -1].argmax(), steps[:, -1].argmin()
    outside = np.diff(block.ends) - steps
    waited_s, away_s = (steps[slow] - steps[fast]).sum(), (outside[fast] - outside[slow]).sum()
    is_explained = away_s >= _LEAST_S and abs(away_s - waited_s) <= _TOLERANCE * waited_s
    return int(block.ranks[fast]) if is_explained else None


def _alert(rank: int, wait_s: float, step: int) -> Alert:
    return Alert(
        kind="straggler",
        step=step,
        text=f"the time of step {step} includes a wait of {text.duration(wait_s)} for what rank "
        f"{rank} did outside its steps, such as a checkpoint or a validation; after such work, "
        'call barrier() inside run.paused("wait") on every rank',
    )
