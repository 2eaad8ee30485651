"""Finding that the ranks' points do not merge, because their steps have come apart.

A step or a pass that only some ranks have is fine. But when two in a row have no rank in common,
they are parts of one that the ranks have given different numbers.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._core.events import Alert
from evbus._values.points import Series

_STEP_TIME: Final = re.compile("time/(.+)/step")  # which each rank's step or pass has
_COVERS: Final = "so each point covers only some ranks' batches"


class Apart:
    """It gives one alert in a run."""

    def __init__(self, chosen: Container[int] | None) -> None:
        """Only the values of `chosen` ranks are merged, so the others' steps do not matter."""
        self._chosen = chosen
        self._last: dict[str, tuple[int, set[int]]] = {}  # by split, its moment and its ranks
        self._alert: Alert | None = None
        self._has_found = False

    def take(
        self, moment: int, names: list[Series], ranks_with: Callable[[Series], set[int]]
    ) -> None:
        """These names have been merged."""
        for series in [] if self._has_found else names:
            if match := _STEP_TIME.fullmatch(series.name):
                ranks = {r for r in ranks_with(series) if self._chosen is None or r in self._chosen}
                if ranks:
                    self._compare(match[1], moment, ranks)

    def take_whole_step(self) -> None:
        self._last.pop("train", None)

    def news(self) -> Alert | None:
        alert, self._alert = self._alert, None
        return alert

    def _compare(self, split: str, moment: int, ranks: set[int]) -> None:
        last, last_ranks = self._last.get(split, (moment, ranks))
        self._last[split] = moment, ranks
        if not ranks.isdisjoint(last_ranks):
            return
        one, other, step = min(last_ranks), min(ranks), moment & MAX_STEP
        if split == "train" or (last ^ moment) > MAX_STEP:  # the latter after a rollback
            said = (
                f"ranks {min(one, other)} and {max(one, other)} do not count the same steps, "
                f"{_COVERS}; load the run's state, or set run.step, on every rank alike"
            )
        else:
            said = (
                f"rank {one} began the pass {split!r} at step {last & MAX_STEP} and rank {other} "
                f"at step {step}, {_COVERS}; before the pass, set run.step on every rank to the "
                "largest of theirs"
            )
        self._alert, self._has_found = Alert(kind="rank_apart", step=step, text=said), True
