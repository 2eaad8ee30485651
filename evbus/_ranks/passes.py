"""Finding that the ranks' passes do not merge, because they began at different steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._core.events import Alert
from evbus._values.points import Series

_STEP_TIME: Final = re.compile("time/(.+)/step")  # which each rank's pass has


class Passes:
    """A pass on some ranks only is fine. Two in a row with no rank in common are parts of one."""

    def __init__(self, chosen: Container[int] | None) -> None:
        """Only the values of `chosen` ranks are merged, so the others' passes do not matter."""
        self._chosen = chosen
        self._last: dict[tuple[str, int], tuple[int, set[int]]] = {}  # by split and era
        self._alert: Alert | None = None
        self._has_found = False

    def take(
        self, moment: int, names: list[Series], ranks_with: Callable[[Series], set[int]]
    ) -> None:
        """These names of a pass have been merged."""
        for series in names:
            if not self._has_found and (match := _STEP_TIME.fullmatch(series.name)):
                ranks = {r for r in ranks_with(series) if self._chosen is None or r in self._chosen}
                if ranks:
                    self._compare(match[1], moment & ~MAX_STEP, moment & MAX_STEP, ranks)

    def news(self) -> Alert | None:
        """Once in a run."""
        alert, self._alert = self._alert, None
        return alert

    def _compare(self, split: str, era: int, step: int, ranks: set[int]) -> None:
        last_step, last_ranks = self._last.get((split, era), (step, ranks))
        self._last[split, era] = step, ranks
        if ranks.isdisjoint(last_ranks):
            self._has_found = True
            self._alert = Alert(
                kind="rank_apart",
                step=step,
                text=f"rank {min(last_ranks)} began the pass {split!r} at step {last_step} and "
                f"rank {min(ranks)} at step {step}, so each point covers only some ranks' batches; "
                "before the pass, set run.step on every rank to the largest of theirs",
            )
