"""One name's points in a throttle: which are reduced together, and which go at their own steps."""

from __future__ import annotations

import math
import re
from typing import Final

from evbus._values import best
from evbus._values.points import Point, is_finite, merge_into
from evbus._values.rows import StepRow

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

_MEASURED: Final = ("time/", "rate/", "system/")  # they leap when the machine is busy: no spikes
_LEARNING_RATE: Final = re.compile(r"(?<![a-z])(lrs?|learning.?rate)(?![a-z])", re.IGNORECASE)

# Each block of a name's values is the baseline of the next, which takes one short sort.
_BLOCK: Final = 32
_TRIMMED: Final = 2  # from each end of a block, so that one spike does not hide the next
# A spike is further from the median than this many times the block's range, which is about eleven
# standard deviations of normal noise, and further than this share of the median itself.
_SPREADS: Final = 4.0
_LEAST_SHARE: Final = 0.02
_LEAST_SHARE_IF_FLAT: Final = 0.25
_GROWTH: Final = 1.5  # a value is sudden if it is this many times as far out as the one before
_RETURN: Final = 0.85  # the next value has turned back if it is less than this share as far out


@cython.no_gc  # a fast loop makes thousands, which would set off the garbage collector
@cython.cclass
class Held(Point):
    """A point, or several that are reduced to one, which the sink does not have yet."""

    __slots__ = ("interval", "is_alone", "is_partial", "is_setting", "kind", "time")

    time: float
    interval: float
    is_alone: bool  # a whole interval has passed since the point before it
    is_partial: bool  # a sum whose step is still open, and which is far too low as yet
    is_setting: bool  # a learning rate, whose mean would be one that was never used
    # `vital` for a first, last, evaluation or first non-finite point; `spike`; or `ordinary`.
    kind: str

    def is_apart(self) -> bool:
        """Whether it goes out as it is, and is not reduced with its neighbours."""
        return self.is_alone or self.kind != "ordinary"

    def is_empty(self) -> bool:
        """Whether it is the mean of no samples, whose value says nothing."""
        return self.weight == 0.0 and self.rule.is_mean

    def absorb(self, later: Held) -> None:
        merge_into(self, later)
        self.time = later.time
        if later.is_setting:
            self.value = later.value


def hold(row: StepRow, place: int) -> Held:
    held = Held.__new__(Held)
    row.read(place, held)
    held.time = row.time
    held.interval = 0.0
    held.is_alone = held.is_setting = False
    held.is_partial = row.is_partial and held.rule.reduce == "sum"
    held.kind = "ordinary"
    return held


class Spikes:
    """A spike is far from the recent median, up or down: suddenly so, or at a peak.

    A trend widens the range, so a warm-up or a decay has none. On a curve without noise the next
    value must also turn back, which a schedule's step or restart does not. A name's first block has
    no baseline, and non-finite values are never spikes.
    """

    def __init__(self) -> None:
        self._block: list[float] = []
        self._median = self._reach = self._previous = math.nan
        self._has_noise = False

    def is_spike(self, value: float, following: float) -> bool:
        distance = abs(value - self._median)
        if not (distance > self._reach and is_finite(value)):
            return False
        before = abs(self._previous - self._median)
        stays = abs(following - self._median) >= _RETURN * distance
        if distance <= _GROWTH * before:  # of a gradual rise, only the peak
            return distance > before and not stays
        return self._has_noise or not stays

    def remember(self, value: float) -> None:
        self._previous = value
        self._block.append(value)
        if len(self._block) == _BLOCK:
            self._take_baseline(self._block)
            self._block = []

    def _take_baseline(self, block: list[float]) -> None:
        ups = downs = 0
        for index in range(1, _BLOCK):
            before, after = block[index - 1], block[index]
            ups += after > before
            downs += after < before
        self._has_noise = min(ups, downs) > _TRIMMED
        numbers = sorted([value for value in block if value == value])
        numbers += [math.nan] * (_BLOCK - len(numbers))
        self._median = numbers[_BLOCK // 2]
        spread = numbers[-1 - _TRIMMED] - numbers[_TRIMMED]
        least = abs(self._median) * (_LEAST_SHARE if spread > 0 else _LEAST_SHARE_IF_FLAT)
        self._reach = least if least > _SPREADS * spread else _SPREADS * spread


class Curve:
    """One name's unsent points.

    The newest is never reduced, as it may yet be revised or prove to be the last.
    """

    def __init__(self, name: str) -> None:
        self.is_measured = name.startswith(_MEASURED)
        self.is_layer = name.startswith("layers/")
        self._is_setting = bool(_LEARNING_RATE.search(name)) and not best.direction(name)
        self.ready: list[Held] = []  # in order, and waiting only for the budget
        self.newest: Held | None = None
        self.is_newest_sent = False
        # Where the newest point is, for `Intervals`.
        self.step = self.samples = self.seconds = -math.inf
        self.interval = 0.0
        # When it was last heard of and its usual gap, for the wait until it counts as quiet.
        self.heard_at, self.gap_s = math.nan, 0.0
        # For the budget's fair shares.
        self.served_at, self.sent = -math.inf, 0
        self._open: Held | None = None  # the interval under way, without the newest point
        self._spikes = Spikes()
        self._step_before = math.inf
        self._was_finite = True
        self._out_of_turn = 0

    def add(self, held: Held, most_out_of_turn: float) -> None:
        held.is_setting = self._is_setting and held.rule.is_mean
        newest = self.newest
        if newest is not None and newest.step == held.step:  # a revision
            held.interval = newest.interval
            held.is_alone = newest.is_alone or self.is_newest_sent
        elif newest is not None:
            self._settle(newest, held, most_out_of_turn)
        self.newest = held
        self.is_newest_sent = False

    def due(self, is_last: bool, most_out_of_turn: float) -> list[Held]:
        """What may go now. `is_last` says that no further point is to be expected."""
        newest = self.newest
        if newest is None:
            return self.ready
        if not self.is_newest_sent:
            self._judge(newest, newest, most_out_of_turn)
            if is_last:
                newest.kind = "vital"
            elif newest.is_partial and newest.kind == "spike":
                newest.kind = "ordinary"  # until it is judged again, as it settles
        goes = not self.is_newest_sent and newest.is_apart()
        if self._open is not None and (goes or self._open.interval != newest.interval):
            self._end_interval()
        return [*self.ready, newest] if goes else self.ready

    def sent_first(self, queue: list[Held], count: int) -> None:
        """The first `count` of `queue` have gone. It is what `due` gave, reduced by the budget."""
        self.ready = queue[count:]
        if queue[-1] is self.newest:
            self.is_newest_sent = not self.ready
            self.ready = self.ready[:-1]

    def may_go_out_of_turn(self, most: float) -> bool:
        return self._out_of_turn < most

    def cut(self, step: int) -> None:
        """Training goes on from `step`, so what is held from there on is superseded."""
        held = [*self.ready, self._open, self.newest]
        if not any(each is not None and _is_superseded(each, step) for each in held):
            return
        self._end_interval()
        self.ready = [each for each in self.ready if not _is_superseded(each, step)]
        if self.newest is not None and _is_superseded(self.newest, step):
            self.newest = None
        self._step_before = math.inf  # so the next point is a first one

    def _judge(self, held: Held, following: Held, most_out_of_turn: float) -> None:
        """Set the point's kind. While no point follows it, `following` is the point itself."""
        is_good, is_last = is_finite(held.value), following.step < held.step
        # The end of a non-finite stretch, which would spoil the next mean.
        recovers = not is_good and (is_finite(following.value) or following.is_empty())
        if held.step < self._step_before:
            held.kind = "vital"
        elif held.is_empty() and not (is_last or held.is_evaluation()):
            held.kind = "ordinary"
        elif is_last or held.is_evaluation() or (self._was_finite and not is_good):
            held.kind = "vital" if self._out_of_turn < most_out_of_turn else "ordinary"
        elif recovers or (
            not self.is_measured and self._spikes.is_spike(held.value, following.value)
        ):
            held.kind = "spike" if self._out_of_turn < most_out_of_turn / 2 else "ordinary"
        else:
            held.kind = "ordinary"

    def _settle(self, held: Held, following: Held, most_out_of_turn: float) -> None:
        """The point after the newest has come, so that one is final."""
        if not self.is_newest_sent:
            self._judge(held, following, most_out_of_turn)
        if held.kind != "ordinary" and held.step >= self._step_before:
            self._out_of_turn += 1
        self._step_before = held.step
        if not held.is_empty():
            self._was_finite = is_finite(held.value)
            if not self.is_measured:
                self._spikes.remember(held.value)
        if self.is_newest_sent:
            return
        if self._open is not None and not held.is_apart() and self._open.interval == held.interval:
            self._open.absorb(held)
            return
        self._end_interval()
        if held.is_apart():
            self.ready.append(held)
        else:
            self._open = held

    def _end_interval(self) -> None:
        if self._open is not None:
            self.ready.append(self._open)
            self._open = None


def _is_superseded(held: Held, step: int) -> bool:
    return held.step >= step and not held.is_evaluation()
