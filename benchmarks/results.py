"""From samples to figures.

A figure is the median over the repeats, with their range as its spread. A ratio is taken within
each round, whose measurements lie close together in time, and then treated the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple


@dataclass(frozen=True)
class Sample:
    """What one contender measured in one workload and round."""

    contender: str
    workload: str
    round: int
    steps: int = 0
    points_verified: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Key(NamedTuple):
    contender: str
    workload: str
    figure: str


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Results:
    """Each method returns None for what was not measured."""

    samples: Sequence[Sample]

    def figure(self, key: Key) -> Estimate | None:
        return spread(list(self._by_round(key).values()))

    def ratio(self, above: Key, below: Key) -> Estimate | None:
        tops, bottoms = self._by_round(above), self._by_round(below)
        return spread([tops[turn] / bottoms[turn] for turn in tops if bottoms.get(turn)])

    def _of(self, contender: str, workload: str) -> list[Sample]:
        return [s for s in self.samples if (s.contender, s.workload) == (contender, workload)]

    def _by_round(self, key: Key) -> dict[int, float]:
        samples = self._of(key.contender, key.workload)
        return {s.round: s.figures[key.figure] for s in samples if key.figure in s.figures}


def spread(values: Sequence[float]) -> Estimate | None:
    return Estimate(median(values), min(values), max(values)) if values else None
