"""`rank_apart`: the ranks watch different weights, so the merged totals are not the model's."""

from __future__ import annotations

from typing import Final, NamedTuple

from evbus._bus.internal import Handlers
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import RankRows
from evbus._subscribers.update_ratios import WEIGHT_NORM, WEIGHT_TOTAL
from evbus._values.names import Names
from evbus._values.rows import StepRow

_TOLERANCE: Final = 0.1  # replicas that are averaged only now and then drift a little


class _Weights(NamedTuple):
    step: int
    names: frozenset[str]
    total: float  # 0 for shards, which differ by design


class ModelParts:
    """It compares each rank's first watched step with that of the first rank that it hears."""

    def __init__(self, alert: AlertGate, names: Names) -> None:
        self._alert, self._names = alert, names
        self._first: dict[int, _Weights] = {}  # by rank
        self._is_over = False

    def handlers(self) -> Handlers:
        return {RankRows: self._take}

    def _take(self, event: RankRows) -> None:
        if event.world == 1 or self._is_over or WEIGHT_TOTAL not in self._names.series:
            return
        for rank, rows in event.batches:
            if rank not in self._first and (found := next(filter(None, map(_weights, rows)), None)):
                self._first[rank] = found
                other = next(iter(self._first))
                if not self._is_over and _differ(found, self._first[other]):
                    self._is_over = True
                    self._say(found.step, *sorted((other, rank)))

    def _say(self, step: int, rank: int, other: int) -> None:
        words = (
            f"ranks {rank} and {other} watch different weights, as pipeline stages or local "
            "experts do, so watch's totals, and layers that share a name, are averaged between "
            "them; use the layers' own norms, under names that differ between ranks"
        )
        self._alert(Alert(kind="rank_apart", step=step, text=words))


def _weights(row: StepRow) -> _Weights | None:
    for place, column in enumerate(row.columns):
        if column.series.name == WEIGHT_TOTAL:
            names = (each.series.name for each in row.columns)
            layers = frozenset(name for name in names if name.startswith(WEIGHT_NORM))
            return _Weights(row.step, layers, row.value(place) * (column.rule.across == "mean"))
    return None


def _differ(one: _Weights, other: _Weights) -> bool:
    is_apart = abs(one.total - other.total) > _TOLERANCE * other.total
    return one.step == other.step and (one.names != other.names or is_apart)
