# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""`spike`: a training value has leapt up, far beyond any of its recent rises.

Rises are compared, not levels, so a falling curve's high start hides nothing. The bar is the
largest of them, not a quantile, so a heavy tail sets its own. This is far stricter than
the throttle's, where a false spike costs only one more point on a chart.
"""

from __future__ import annotations

import math
import re
from typing import Final

from evbus._bus.internal import Handlers, StepSet
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers import prominence
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import OwnRows
from evbus._subscribers.position import Position
from evbus._values import best
from evbus._values.points import Column, Point, is_finite
from evbus._values.rows import StepRow

_WARM_UP: Final = 30  # values
_FACTOR: Final = 5.0  # times the largest recent rise
_YOUNG: Final = 100  # with fewer values, the factor grows in proportion
_SUSPECT: Final = 1.5
_DECAY: Final = 0.5 ** (1 / 500)  # of the bar, for each value: it halves in 500
_FLOOR: Final = 0.2  # of the largest ordinary rise ever: a converged loss is all outliers
_LEAST_SHARE: Final = 0.25  # of the value before
_NOISY: Final = 0.125  # the share of values at which the curve turns; a schedule has fewer

_TRAINING: Final = frozenset({"loss", "losses", "norm", "gradnorm", "ppl", "perplexity", "nll"})
_NEVER: Final = re.compile(
    r"lrs?|learning|momentum|decay|wd|scaler?|temperature|eps|epsilon|coeff?|schedule"
    r"|system|times?|ms|secs?|seconds|duration|elapsed|latency|eta|rate|speed|throughput"
    r"|[fistuw]ps|t?flops|mfu|mem|memory|bytes|[gm]i?b"
)
_KIND_OF_LOSS: Final = re.compile(r"[^/]*loss$", re.IGNORECASE)
# Unless the name also says that it is a loss or a norm.
_UNLIKELY: Final = re.compile(
    r"steps?|epochs?|iter|iterations?|count|num|n|size|len|length|tokens|samples|s"
    r"|acc|accuracy|top|score|rew(ards?)?|returns?|precision|recall|f|auc|m?iou|bleu|logits|logps"
)


class Curve:
    """What is remembered of one name."""

    def __init__(self, first: Point) -> None:
        name = first.series.name
        words = text.words(name)
        self.is_training = not _TRAINING.isdisjoint(words)
        is_amount = first.rule.reduce == "sum" or any(map(_UNLIKELY.fullmatch, words))
        # As in `duration_loss` or `eps_loss`, any word may say which loss it is.
        telling = text.words(_KIND_OF_LOSS.sub("", name))
        is_other = first.is_evaluation() or prominence.names_an_evaluation(name)
        is_other = is_other or best.direction(name) == "max" or any(map(_NEVER.fullmatch, telling))
        is_other = is_other or name.startswith("layers/")  # the totals speak for them
        self.is_watched = not (is_other or (is_amount and not self.is_training))
        self.count = self.turns = 0
        self.was_up = self.was_reported = False
        self.last = self.before_last = self.last_weight = math.nan
        self.bar = self.floor = 0.0
        # Rises in a row are one climb, which is judged against the bar from before it.
        self.climbed_at = -2  # the count at its latest rise
        self.base = self.usual = 0.0


class Spike:
    def __init__(self, alert: AlertGate, position: Position) -> None:
        self._alert, self._position = alert, position
        self._curves: list[Curve] = []  # by series; None for one that has had no value
        self._columns: list[Column] = []  # of the last row
        self._of_columns: list[Curve | None] = []  # for each of those, if it is watched

    def handlers(self) -> Handlers:
        return {OwnRows: self._take, StepSet: self._set_step}

    def _set_step(self, _: StepSet) -> None:
        """If the step was set back, the next values do not follow from the last."""
        for curve in self._curves if self._position.was_set_back else []:
            if curve is not None:
                curve.last = curve.before_last = math.nan

    def _take(self, event: OwnRows) -> None:
        self._take_rows(event.rows)

    def _take_rows(self, rows: list[StepRow]) -> None:
        for row in rows:
            if row.columns is not self._columns:
                self._columns = row.columns
                self._of_columns = [self._watched(row, place) for place in range(row.size)]
            for place in range(row.size):
                curve = self._of_columns[place]
                if curve is not None and row.block.weights[row.start + place]:  # no empty batch
                    self._follow(curve, row, place)

    def _watched(self, row: StepRow, place: int) -> Curve | None:
        column = row.columns[place]
        if not column.rule.is_logged:
            return None
        while column.index >= len(self._curves):
            self._curves.append(None)  # type: ignore[arg-type]
        curve = self._curves[column.index]
        if curve is None:
            curve = self._curves[column.index] = Curve(row.point(place))
        return curve if curve.is_watched else None

    def _follow(self, curve: Curve, row: StepRow, place: int) -> None:
        value = row.block.values[row.start + place]
        if not (row.is_finite or is_finite(value)):
            value = math.nan
        rise = value - curve.last
        curve.turns += (rise > 0.0) != curve.was_up
        curve.was_up = rise > 0.0
        is_far = rise > _SUSPECT * curve.bar and curve.count >= _WARM_UP
        is_ordinary = not (is_far and self._climb(curve, row.point(place), row.time))
        curve.bar *= _DECAY
        if curve.bar < curve.floor:
            curve.bar = curve.floor
        if is_ordinary and rise > curve.bar:
            curve.bar = rise
        if is_ordinary and curve.count >= _YOUNG:  # a wild start must not hide spikes for days
            curve.floor = max(curve.floor, _FLOOR * rise)
        curve.count += 1
        curve.before_last = curve.last
        curve.last = value
        curve.last_weight = row.block.weights[row.start + place]

    def _climb(self, curve: Curve, point: Point, time: float) -> bool:
        """Judge a rise that is far above the bar. True if it is part of a spike."""
        if curve.climbed_at != curve.count - 1:
            is_dip = curve.before_last > curve.last  # leaving a dip is no climb
            curve.base = curve.before_last if is_dip else curve.last
            curve.usual = curve.bar
        curve.climbed_at = curve.count
        is_whole_batch = 2 * point.weight > curve.last_weight
        if is_whole_batch and _is_spike(curve, point.value - curve.base):
            words = f"{text.one_line(point.series.name)} jumped from {text.number(curve.base)} "
            words += f"to {text.number(point.value)} at step {point.step}"
            alert = Alert(kind="spike", step=point.step, text=words, time=time)
            self._alert(alert, was_reported=curve.was_reported)
            curve.was_reported = True
            curve.usual = math.inf  # the rest of this climb is the same spike
        return curve.usual == math.inf


def _is_spike(curve: Curve, climb: float) -> bool:
    if not climb > _FACTOR * curve.usual * math.sqrt(max(_YOUNG / curve.count, 1.0)):
        return False
    if curve.turns > _NOISY * curve.count:
        return climb > _LEAST_SHARE * abs(curve.base)
    return curve.is_training and climb > abs(curve.base) > 0
