"""`layers/update_ratio/` of sharded parameters: a ratio of norms that must be merged first."""

from __future__ import annotations

from typing import Final

from evbus._bus.internal import Handlers
from evbus._subscribers.events import MergedRows
from evbus._values.names import Names
from evbus._values.points import new_point
from evbus._values.rows import StepRow

UPDATE_NORM: Final = "layers/update_norm/"
UPDATE_RATIO: Final = "layers/update_ratio/"
WEIGHT_NORM: Final = "layers/weight_norm/"
WEIGHT_TOTAL: Final = "train/weight_norm_total"


class UpdatesAreSharded:
    """From now on, rows may have parts of the norms of updates."""


class UpdateRatios:
    """It puts a ratio in place of each update's norm. Weights that are all zero have none."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._is_on = False

    def handlers(self) -> Handlers:
        return {UpdatesAreSharded: self._start, MergedRows: self._divide}

    def _start(self, _: UpdatesAreSharded) -> None:
        self._is_on = True

    def _divide(self, event: MergedRows) -> None:
        if self._is_on:
            event.rows = [self._with_ratios(row) for row in event.rows]

    def _with_ratios(self, row: StepRow) -> StepRow:
        if not any(column.series.name.startswith(UPDATE_NORM) for column in row.columns):
            return row
        points = {point.series.name: point for point in row.points}
        for name in [name for name in points if name.startswith(UPDATE_NORM)]:
            update, parameter = points.pop(name), name.removeprefix(UPDATE_NORM)
            weights = points.get(WEIGHT_NORM + parameter)
            if weights is not None and weights.value:
                series, ratio = (
                    self._names.add(UPDATE_RATIO + parameter),
                    update.value / weights.value,
                )
                points[series.name] = new_point(series, update.rule, ratio, update.weight, row.step)
        return row.with_points([*points.values()])
