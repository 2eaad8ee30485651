"""Finding that other ranks wait, in their steps, for a pause or a pass of rank 0's.

Rank 0 leaves that time out and they cannot, so it is in the merged step time.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from statistics import median_low
from typing import Final

import numpy as np

from evbus._bus.internal import Break
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers.diagnosis.lineup import Block
from evbus._subscribers.diagnosis.phases import STEP

_LEAST_S: Final = 0.1  # of a break
_LEAST_SHARE: Final = 0.25  # that the wait adds to a step
_STEPS: Final = 4  # in which the wait may show, as a host runs ahead of its device
_KEPT: Final = 64


@dataclass(slots=True)
class _Watched:
    event: Break
    steps_left: int = _STEPS


class Waits:
    """It gives one alert in a run."""

    def __init__(self) -> None:
        self._breaks: deque[_Watched] = deque(maxlen=_KEPT)
        self._extras: deque[float] = deque(maxlen=_KEPT)  # of the latest steps, over rank 0's
        self._has_said = False

    def add(self, event: Break) -> None:
        if event.name and event.seconds >= _LEAST_S and not self._has_said:
            self._breaks.append(_Watched(event))

    def take(self, block: Block) -> Alert | None:
        if block.on_device or block.ranks[0] != 0:
            return None
        own = block.seconds[STEP][0]
        extras = block.seconds[STEP].max(axis=0) - own
        self._extras.extend(extras[-_KEPT:])
        waits = extras - median_low(self._extras)  # with no collective, a rank may always be slower
        for watched in self._breaks:
            event = watched.event
            for at in np.flatnonzero(block.steps >= event.step)[: watched.steps_left]:
                watched.steps_left -= 1
                if waits[at] >= max(event.seconds / 2, _LEAST_SHARE * own[at]):
                    self._has_said = True
                    self._breaks.clear()
                    return _alert(event, float(waits[at]), int(block.steps[at]))
        return None


def _alert(event: Break, wait_s: float, step: int) -> Alert:
    what = f"{'pause' if event.is_pause else 'pass'} {event.name!r}"
    return Alert(
        kind="straggler",
        step=step,
        text=f"other ranks waited {text.duration(wait_s)} for rank 0's {what}, which counts as "
        f"time of step {step}; after that work, call barrier() inside run.paused() on every rank",
    )
