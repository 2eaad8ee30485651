"""The ranks' times in each phase, lined up over the same steps."""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evbus._core.checks import MAX_STEP
from evbus._subscribers.diagnosis.phases import DATA, MODEL, STEP, WARM_UP_STEPS, Phases
from evbus._values.rows import ByRank, StepRow

Floats = NDArray[np.float64]

_PATIENCE: Final = 10  # rounds in which others have news, before a silent rank is left out
_ROOM: Final = 20_000  # steps of single ranks that wait to be lined up
_ROOM_PER_RANK: Final = 400
_GAPS_PER_ROW: Final = 32  # take about as much memory as one


class Block(NamedTuple):
    """Steps that all of `ranks` have timed."""

    ranks: NDArray[np.int64]
    steps: NDArray[np.int64]
    ends: Floats  # in Unix seconds: a row per rank, a column per step
    seconds: dict[str, Floats]  # by phase, in the same shape
    on_device: bool

    def part(self, steps: slice) -> Block:
        seconds = {name: each[:, steps] for name, each in self.seconds.items()}
        return Block(self.ranks, self.steps[steps], self.ends[:, steps], seconds, self.on_device)

    def after(self, earlier: Block | None) -> Block:
        """With the steps of `earlier` in front, if that has the same ranks."""
        if earlier is None or not np.array_equal(earlier.ranks, self.ranks):
            return self
        both = earlier, self
        seconds = {
            name: np.hstack([each.seconds.get(name, np.zeros_like(each.ends)) for each in both])
            for name in {**earlier.seconds, **self.seconds}
        }
        steps, ends = np.hstack([earlier.steps, self.steps]), np.hstack([earlier.ends, self.ends])
        return Block(self.ranks, steps, ends, seconds, self.on_device)


class LineUp:
    def __init__(self) -> None:
        self.has_news = self.has_device = False
        self._phases = Phases()
        self._world = 1
        # On the host's clock and on the device's: by step.
        self._waiting: list[dict[int, ByRank]] = [{}, {}]
        self._size = 0
        self._rounds = 0
        self._heard: dict[int, int] = {}  # by rank, the round
        self._warm_up = [WARM_UP_STEPS, WARM_UP_STEPS]  # still to skip, on each clock

    @property
    def is_full(self) -> bool:
        return self._size > _ROOM + _ROOM_PER_RANK * self._world

    def take(self, rank: int, rows: list[StepRow], world: int) -> None:
        self._world, size = world, self._size
        for row in rows:
            places = self._phases.places(row)
            if places.on_host:
                self._add(self._waiting[False], rank, row)
            if places.on_device:
                self._add(self._waiting[True], rank, row)
                self.has_device = True
        if self._size > size:
            self._heard[rank], self.has_news = self._rounds, True

    def blocks(self, *, is_last: bool = False) -> list[Block]:
        """The steps that are complete by now, without the warm-up."""
        self._rounds, self.has_news = self._rounds + 1, False
        ranks = [r for r in range(self._world) if self._heard.get(r, 0) >= self._rounds - _PATIENCE]
        blocks = []
        for on_device in (False, True):
            blocks += self._complete(ranks, on_device)
            if is_last:  # the ranks that are missing will not come
                present = {r for each in self._waiting[on_device].values() for r in each.ranks()}
                blocks += self._complete(sorted(present), on_device)
        waiting = [each for clock in self._waiting for each in clock.values()]
        self._size = sum([each.count + each.gaps() // _GAPS_PER_ROW for each in waiting])
        if self.is_full:  # the ranks' steps do not meet
            self._waiting, self._size = [{}, {}], 0
        return blocks

    def _add(self, waiting: dict[int, ByRank], rank: int, row: StepRow) -> None:
        by_rank = waiting.get(row.step)
        if by_rank is None:
            by_rank = waiting[row.step] = ByRank()
        gaps = by_rank.gaps()
        by_rank.put(rank, row)
        self._size += 1 + max(by_rank.gaps() - gaps, 0) // _GAPS_PER_ROW

    def _complete(self, ranks: list[int], on_device: bool) -> list[Block]:
        waiting = self._waiting[on_device]
        steps = sorted([step for step, by_rank in waiting.items() if by_rank.has_all(ranks)])
        if not (steps and ranks):
            return []
        self._waiting[on_device] = {step: waiting[step] for step in waiting if step > steps[-1]}
        skipped = min(self._warm_up[on_device], len(steps))
        self._warm_up[on_device] -= skipped
        steps, names = steps[skipped:], self._phases.names
        if not steps:
            return []
        table = np.zeros((len(names), len(ranks), len(steps)))
        ends = np.zeros((len(ranks), len(steps)))
        self._fill(table, ends, [waiting[step] for step in steps], ranks, on_device)
        seconds = {names[at]: each for at, each in enumerate(table) if at < 2 or each.any()}
        seconds[MODEL] = np.maximum(seconds[STEP] - seconds[DATA], 0.0)
        return [Block(np.array(ranks), np.array(steps) & MAX_STEP, ends, seconds, on_device)]

    def _fill(
        self, table: Floats, ends: Floats, steps: list[ByRank], ranks: list[int], on_device: bool
    ) -> None:
        """The table's axes are phase, rank and step."""
        for line in range(len(ranks)):
            for column in range(len(steps)):
                row = steps[column].get(ranks[line])
                assert row is not None
                ends[line, column] = row.time
                places = self._phases.places(row)
                for place in places.on_device if on_device else places.on_host:
                    table[place.number, line, column] = row.block.values[row.start + place.index]
