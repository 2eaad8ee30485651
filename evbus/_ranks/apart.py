"""Finding that the ranks' points do not merge, because their steps have come apart.

A step or a pass that only some ranks have is fine. But two in a row with no rank in common may be
parts of one, which the ranks have given different numbers. A rank that is only late clears that
doubt with its points. It is confirmed when both sides come again, or when all ranks have finished.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NamedTuple

from evbus._core.checks import MAX_STEP
from evbus._core.events import Alert
from evbus._values.names import timed_split
from evbus._values.points import Series

_TURNS: Final = 4  # two for each side


class _Part(NamedTuple):
    era: int
    step: int
    ranks: set[int]


class Apart:
    """It gives one alert in a run."""

    def __init__(self, counts: Callable[[int], bool]) -> None:
        """`counts` says whether a rank's values are merged. The others' steps do not matter."""
        self._counts = counts
        self._last: dict[str, _Part] = {}  # by split
        self._doubts: dict[str, list[_Part]] = {}  # each has no rank of the one before it
        self._confirmed: str | None = None  # a split
        self._told: Alert | None = None
        self._has_said = False

    def take(
        self, moment: int, names: list[Series], ranks_with: Callable[[Series], set[int]]
    ) -> None:
        """These names have been merged."""
        if self._confirmed or self._has_said:
            return
        for series in names:
            if split := timed_split(series.name):  # each rank's step or pass has a time
                ranks = set(filter(self._counts, ranks_with(series)))
                if ranks:
                    self._compare(split, _Part(moment & ~MAX_STEP, moment & MAX_STEP, ranks))

    def take_step_of_all_ranks(self) -> None:
        if self._last.pop("train", None) and not self._confirmed:
            self._doubts.pop("train", None)

    def tell(self, alert: Alert) -> None:
        """Of ranks that were found to be apart in another way."""
        self._told = self._told or alert

    def news(self, *, have_all_finished: bool = False) -> Alert | None:
        split = self._confirmed or (next(iter(self._doubts), None) if have_all_finished else None)
        if self._has_said or not (split or self._told):
            return None
        self._has_said = True
        return _alert(split, *self._doubts[split][:2]) if split else self._told

    def _compare(self, split: str, part: _Part) -> None:
        last, doubt = self._last.get(split, part), self._doubts.get(split)
        self._last[split] = part
        if part.ranks.isdisjoint(last.ranks):
            self._doubts[split] = [*(doubt or [last]), part]
            if len(self._doubts[split]) >= _TURNS:
                self._confirmed = split
        elif doubt and all(part.ranks & each.ranks for each in doubt):
            del self._doubts[split]


def _alert(split: str, first: _Part, second: _Part) -> Alert:
    one, other = min(first.ranks), min(second.ranks)
    if first.era != second.era:
        went, stayed = (one, other) if first.era > second.era else (other, one)
        cause = f"rank {went} went back to an earlier step and rank {stayed} did not"
        fix = "set the step back on every rank, or on none"
    elif split == "train":
        cause = f"ranks {min(one, other)} and {max(one, other)} do not count the same steps"
        fix = "load the run's state, or set run.step, on every rank alike"
    else:
        cause = (
            f"rank {one} began the pass {split!r} at step {first.step} "
            f"and rank {other} at step {second.step}"
        )
        fix = "before the pass, set run.step on every rank to the largest of theirs"
    said = f"{cause}, so each point covers only some ranks' batches; {fix}"
    return Alert(kind="rank_apart", step=second.step, text=said)
