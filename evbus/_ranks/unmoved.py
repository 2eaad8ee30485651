"""Finding a rank whose step never moves, as under `if rank == 0: run.log(values, step)`.

All of that rank's spans and counts add up on its first step.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._core.events import Alert
from evbus._values.rows import StepRow

_STEPS: Final = 3  # a rank that has rows for so many is under way
_ROWS: Final = 4  # an open row is sent about once a second; one that is only late sends fewer


class Unmoved:
    def __init__(self) -> None:
        self._steps: defaultdict[int, set[int]] = defaultdict(set)  # each rank's first few
        self._under_way = math.inf, 0  # since when, and the rank that was first
        self._rows: Counter[int] = Counter()  # since then, of each rank that has only one step

    def take(self, rank: int, rows: list[StepRow]) -> None:
        steps = self._steps[rank]
        for row in rows:
            if len(steps) == _STEPS:
                return
            if row.kind == "current":
                steps.add(row.step)
                if len(steps) == _STEPS:
                    self._under_way = min(self._under_way, (row.time, rank))
                if len(steps) > 1:
                    del self._rows[rank]
                elif row.time > self._under_way[0]:
                    self._rows[rank] += 1

    def alert(self) -> Alert | None:
        rank = min((rank for rank, rows in self._rows.items() if rows >= _ROWS), default=None)
        if rank is None:
            return None
        step = min(self._steps[rank]) & MAX_STEP
        said = (
            f"rank {rank} stays at step {step} while rank {self._under_way[1]} goes on, so all its "
            "spans and values add up there; set run.step on every rank, or loop over run.steps()"
        )
        return Alert(kind="rank_apart", step=step, text=said)
