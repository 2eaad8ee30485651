"""Finding that the ranks' passes do not merge, because they began at different steps."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._values.points import Series

_STEP_TIME: Final = re.compile("time/(.+)/step")  # which each rank's pass has


class Passes:
    """A pass on some ranks only is fine. Two in a row with no rank in common are parts of one."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, set[int]]] = {}  # by split, its step and its ranks
        self._news: str | None = None
        self._has_found = False

    def take(
        self, moment: int, names: list[Series], ranks_with: Callable[[Series], set[int]]
    ) -> None:
        """These names of a pass have been merged."""
        for series in names:
            if not self._has_found and (match := _STEP_TIME.fullmatch(series.name)):
                self._compare(match[1], moment & MAX_STEP, ranks_with(series))

    def news(self) -> str | None:
        """Once in a run."""
        news, self._news = self._news, None
        return news

    def _compare(self, split: str, step: int, ranks: set[int]) -> None:
        last_step, last_ranks = self._last.get(split, (step, ranks))
        self._last[split] = step, ranks
        if ranks.isdisjoint(last_ranks):
            self._has_found = True
            self._news = (
                f"rank {min(last_ranks)} began the pass {split!r} at step {last_step} and rank "
                f"{min(ranks)} at step {step}, so each point covers only some ranks' batches; "
                "before the pass, set run.step to the same number on every rank"
            )
