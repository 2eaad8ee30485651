"""The ranks' times in each phase, lined up over the same steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evbus._core.checks import MAX_STEP
from evbus._subscribers.diagnosis.phases import DATA, MODEL, STEP, WARM_UP_STEPS, Phases
from evbus._values.rows import StepRow

Floats = NDArray[np.float64]

_PATIENCE: Final = 10  # rounds in which others have news, before a silent rank is left out
_ROOM: Final = 20_000  # steps of single ranks that wait to be lined up
_ROOM_PER_RANK: Final = 400

_Times = dict[str, float]  # of one rank and step, by phase


class Block(NamedTuple):
    """Steps that all of `ranks` have timed."""

    ranks: NDArray[np.int64]
    seconds: dict[str, Floats]  # by phase: a row per rank, a column per step
    on_device: bool
    last_step: int


class LineUp:
    def __init__(self) -> None:
        self.has_news = self.has_device = False
        self._phases = Phases()
        self._world = 1
        # On the host's clock and on the device's: by step, by rank.
        self._waiting: list[dict[int, dict[int, _Times]]] = [{}, {}]
        self._size = 0
        self._rounds = 0
        self._heard: dict[int, int] = {}  # by rank, the round
        self._warm_up = [WARM_UP_STEPS, WARM_UP_STEPS]  # still to skip, on each clock

    @property
    def is_full(self) -> bool:
        return self._size > _ROOM + _ROOM_PER_RANK * self._world

    def take(self, rank: int, rows: list[StepRow], world: int) -> None:
        self._world = world
        for row in rows:
            times: tuple[_Times, _Times] = {}, {}
            for place, column in enumerate(row.columns):
                phase = None if column.rule.is_logged else self._phases.of(column.series)
                if phase is not None and phase.number >= 0:
                    times[phase.on_device][phase.name] = row.value(place)
            for on_device, each in enumerate(times):
                if STEP in each:
                    self._waiting[on_device].setdefault(row.step, {})[rank] = each
                    self._size += 1
                    self._heard[rank], self.has_news = self._rounds, True
                    self.has_device |= bool(on_device)

    def blocks(self, *, is_last: bool = False) -> Iterator[Block]:
        """The steps that are complete by now, without the warm-up."""
        self._rounds, self.has_news = self._rounds + 1, False
        ranks = {r for r in range(self._world) if self._rounds - self._heard.get(r, 0) <= _PATIENCE}
        for on_device in (False, True):
            yield from self._complete(ranks, on_device)
            if is_last:  # the ranks that are missing will not come
                present = {rank for each in self._waiting[on_device].values() for rank in each}
                yield from self._complete(present, on_device)
        self._size = sum(len(each) for clock in self._waiting for each in clock.values())
        if self.is_full:  # the ranks' steps do not meet
            self._waiting, self._size = [{}, {}], 0

    def _complete(self, ranks: set[int], on_device: bool) -> Iterator[Block]:
        waiting = self._waiting[on_device]
        steps = sorted(step for step, by_rank in waiting.items() if ranks <= by_rank.keys())
        if not (steps and ranks):
            return
        self._waiting[on_device] = {
            step: each for step, each in waiting.items() if step > steps[-1]
        }
        skipped = min(self._warm_up[on_device], len(steps))
        self._warm_up[on_device] -= skipped
        if steps := steps[skipped:]:
            table = [[waiting[step][rank] for step in steps] for rank in sorted(ranks)]
            seconds = {
                name: np.array([[times.get(name, 0.0) for times in row] for row in table])
                for name in self._phases.names
            }
            seconds = {n: s for n, s in seconds.items() if n in (STEP, DATA) or s.any()}
            seconds[MODEL] = np.maximum(seconds[STEP] - seconds[DATA], 0.0)
            yield Block(np.array(sorted(ranks)), seconds, on_device, steps[-1] & MAX_STEP)
