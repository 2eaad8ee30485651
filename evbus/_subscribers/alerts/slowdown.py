"""`slowdown`: steps take much longer than they did, and keep doing so."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from evbus._bus.internal import Handlers
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import OwnRows
from evbus._values import rules
from evbus._values.rows import StepRow

_STEP_TIME: Final = rules.STEP_TIME

# Means of blocks, since a loader's workers or a device may delay only every few steps.
_BLOCK: Final = 10
_RECENT: Final = 200  # blocks, whose median is the baseline
_LEAST_BASELINE: Final = 3  # blocks, after the first
_LEAST_STRETCH: Final = 4  # blocks
_SAMPLES: Final = 9  # the last rows of so many blocks show how much work a step is
_WORK: Final = frozenset({"samples", "tokens", "flops"})
_LEAST_STEP_S: Final = 30e-6  # a faster loop only logs, and is slowed by waiting for the encoders
_SLOW: Final = 1.5
_SLOW_S: Final = 20.0
_STEEP: Final = 2.5
_STEEP_S: Final = 2.0
# The longer a run, the more of a busy machine's bad moments it meets.
_SHARE_OF_RUN: Final = 0.2
_LONG_S: Final = 60.0


@dataclass(slots=True)
class _Stretch:
    step: int
    means: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))
    rows: deque[StepRow] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    seconds: float = 0.0
    data_s: float = 0.0  # of those
    steep_blocks: int = 0  # the latest, in a row
    steep_s: float = 0.0


class Slowdown:
    def __init__(self, alert: AlertGate) -> None:
        self._alert = alert
        # The block under way: its steps and seconds, and the first of them that was slow.
        self._steps = 0
        self._seconds = self._data_s = 0.0
        self._first_slow = -1
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._rows: deque[StepRow] = deque(maxlen=_SAMPLES)
        self._baseline = self._limit_s = math.inf
        self._until_review = _LEAST_BASELINE
        self._trained_s = 0.0
        self._is_warm = False
        self._stretch: _Stretch | None = None

    def handlers(self) -> Handlers:
        return {OwnRows: self._take}

    def _take(self, event: OwnRows) -> None:
        self._take_rows(event.rows)

    def _take_rows(self, rows: list[StepRow]) -> None:
        for row in rows:
            last = row.columns[row.size - 1].rule  # where a row has its step's time
            if last is not _STEP_TIME or row.is_partial:
                continue
            seconds = row.value(row.size - 1)
            self._steps += 1
            self._seconds += seconds
            self._data_s += row.value(max(row.size - 3, 0))  # then come the model's and the step's
            if self._first_slow < 0 and seconds > self._limit_s:
                self._first_slow = row.step
            if self._steps == _BLOCK:
                self._end_block(self._seconds / _BLOCK, row)
                self._steps, self._seconds, self._data_s, self._first_slow = 0, 0.0, 0.0, -1

    def _end_block(self, mean: float, row: StepRow) -> None:
        if not self._is_warm:
            self._is_warm = True
        elif mean > self._limit_s:
            self._stretch = self._stretch or _Stretch(self._first_slow)
            self._stretch.rows.append(row)
            self._extend(self._stretch, mean, row.time)
        elif self._stretch is None:
            self._rows.append(row)
            self._remember([mean])
        else:  # it was only a hiccup
            hiccup, self._stretch = self._stretch, None
            self._remember([*hiccup.means, mean])

    def _remember(self, means: list[float]) -> None:
        self._recent.extend(means)
        self._trained_s += sum(means) * _BLOCK
        self._until_review -= len(means)
        if self._until_review <= 0:
            typical_s = statistics.median(self._recent)
            self._baseline = typical_s if typical_s > _LEAST_STEP_S else math.inf
            self._limit_s = _SLOW * self._baseline
            self._until_review = len(self._recent) // 2

    def _extend(self, stretch: _Stretch, mean: float, time: float) -> None:
        stretch.means.append(mean)
        stretch.seconds += mean * _BLOCK
        stretch.data_s += self._data_s
        is_steep = mean > _STEEP * self._baseline
        stretch.steep_blocks = (stretch.steep_blocks + 1) * is_steep
        stretch.steep_s = (stretch.steep_s + mean * _BLOCK) * is_steep
        least_s = min(_SHARE_OF_RUN * self._trained_s, _LONG_S)
        if (len(stretch.means) >= _LEAST_STRETCH and stretch.seconds >= max(_SLOW_S, least_s)) or (
            stretch.steep_blocks >= _LEAST_STRETCH and stretch.steep_s >= max(_STEEP_S, least_s)
        ):
            was, now = self._baseline, statistics.median(stretch.means)
            words = (
                f"steps have been {now / was:.1f} times slower since step {stretch.step}: "
                f"{text.duration(now)}, up from {text.duration(was)}; waiting for data is "
                f"{text.percent(stretch.data_s, stretch.seconds)} of that"
            )
            if now / was >= _SLOW * _growth(self._rows, stretch.rows):
                self._alert(Alert(kind="slowdown", step=stretch.step, text=words, time=time))
            self._rows = stretch.rows
            self._recent.clear()  # the new pace is the baseline, so it is said once
            self._stretch, self._until_review = None, 0
            self._remember([*stretch.means])


def _growth(before: Iterable[StepRow], after: Iterable[StepRow]) -> float:
    """Of a step's work, as in a planned ramp. It is 1 unless each step has more than any before."""
    was, now = _amounts(before), _amounts(after)
    grown = [name for name in was.keys() & now.keys() if min(now[name]) > max(was[name])]
    medians = [(statistics.median(was[name]), statistics.median(now[name])) for name in grown]
    return max([1.0] + [new / old for old, new in medians if old > 0])


def _amounts(rows: Iterable[StepRow]) -> dict[str, list[float]]:
    found = defaultdict(list)
    for row in rows:
        for point in row.points:
            if point.rule.is_rate and not _WORK.isdisjoint(text.words(point.series.name)):
                found[point.series.name].append(point.value * point.weight)
    return found
