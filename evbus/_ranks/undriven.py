"""Finding a rank that is never told the step, as under `if rank == 0: run.log(values, step)`.

Its spans and counts all add up on its first step, and each of its `log` calls is a step of its own.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._core.events import Alert
from evbus._values.rows import StepRow, last_step

_MOVES: Final = 3  # batches of a rank's rows with a new step, until it is under way
_STRAYS: Final = 4  # rows, as an open one is sent each second
_BARE_STRAYS: Final = 2


class Undriven:
    def __init__(self, tell: Callable[[Alert], None]) -> None:
        self._tell = tell
        self._steps: dict[int, int] = {}  # each rank's latest
        self._furthest = 0  # of the ranks that are under way
        self._moves: Counter[int] = Counter()
        self._under_way = math.inf, 0  # since when, and the rank that was first
        self._strays: Counter[int] = Counter()  # since then

    def take(self, rank: int, rows: list[StepRow], is_counted: bool) -> None:
        """`is_counted` says that the rank's bare `log` calls are its steps."""
        if self._moves[rank] >= _MOVES:
            self._furthest = max(self._furthest, last_step(rows))
        elif not is_counted or self._under_way[0] < math.inf:
            self._look(rank, [row for row in rows if row.kind == "current"], is_counted)

    def _look(self, rank: int, rows: list[StepRow], is_counted: bool) -> None:
        if not rows:
            return
        last = rows[-1]
        if not is_counted and last.step != self._steps.get(rank, rows[0].step):
            self._moves[rank] += 1
        self._steps[rank] = last.step
        if self._moves[rank] == _MOVES:
            self._under_way = min(self._under_way, (last.time, rank))
        elif not self._moves[rank] and (is_counted or last.step < self._furthest):
            self._strays[rank] += sum(row.time > self._under_way[0] for row in rows)
            if self._strays[rank] >= (_BARE_STRAYS if is_counted else _STRAYS):
                self._tell(_alert(rank, self._under_way[1], last.step & MAX_STEP, is_counted))


def _alert(rank: int, other: int, step: int, is_counted: bool) -> Alert:
    effect = (
        "each of its log calls is a step of its own"
        if is_counted
        else f"all its spans and values add up on step {step:,}"
    )
    said = (
        f"rank {rank} is not told the step that rank {other} is at, so {effect}; "
        "set run.step on every rank, or loop over run.steps()"
    )
    return Alert(kind="rank_apart", step=step, text=said)
