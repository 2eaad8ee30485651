"""What rank 0 and the other ranks do alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from evbus._bus.compact import LoopInfo
from evbus._bus.internal import Emit
from evbus._core.clock import Deadline
from evbus._ranks.alone import Alone
from evbus._ranks.link import AttentiveClock, Link, Outcome, RanksMissing
from evbus._ranks.wire import ERA_SHIFT, MAX_ERA, LoopTotals, Place
from evbus._subscribers.position import Position


class Member(Alone):
    link: Link

    def __init__(self, emit: Emit, position: Position, last_done: Callable[[], int]) -> None:
        super().__init__(emit)
        self._position, self._last_done = position, last_done
        self._now = AttentiveClock()
        self._era = 0  # the rollbacks so far, shifted so that `era + step` is a moment (wire.py)
        self._results: Counter[str] = Counter()  # by split
        self._has_parted = False

    def result(
        self, loop: LoopInfo, totals: LoopTotals, deadline: Deadline
    ) -> dict[str, float] | None:
        """The ranks' k-th calls for one split belong together, whatever their steps."""
        if loop.agreed is not None:
            return dict(loop.agreed)
        if not self._has_company():
            return None
        if self._has_parted:
            raise RuntimeError(
                "result() needs the other ranks, and the run is closed; "
                "call it before close(), or pass local=True"
            )
        has_ended = loop.has_ended
        self._results[loop.split] += 1
        outcome = self._agree(f"{self._results[loop.split]} {loop.split}", totals, deadline)
        if "values" not in outcome:
            raise RanksMissing.of(outcome["missing"], self.link.trouble)
        values = {str(name): float(value) for name, value in outcome["values"].items()}
        if has_ended:  # so that one rank may ask again
            loop.agreed = values
        return dict(values)

    def _has_company(self) -> bool:
        raise NotImplementedError

    def _agree(self, question: str, totals: LoopTotals, deadline: Deadline) -> Outcome:
        raise NotImplementedError

    def _next_era(self) -> None:
        self._era = min(self._era + (1 << ERA_SHIFT), MAX_ERA << ERA_SHIFT)

    def _place(self) -> Place:
        position, era = self._position, self._era
        passes = [loop.step + era for loop in position.passes]
        reached, done = position.current + era, self._last_done() + era
        return Place(reached, done, position.in_step, position.is_counted, passes)
