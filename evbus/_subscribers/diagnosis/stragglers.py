"""Finding the rank that the others wait for.

Collectives make every rank's step equally long. So a straggler is a rank that is slower in a phase
with no collective, while the others are slower by as much in the rest of the step.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Final, NamedTuple

import numpy as np

from evbus._bus.internal import Handlers, Tick
from evbus._core import text
from evbus._core.clock import Clock
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.diagnosis.lineup import Block, Floats, LineUp
from evbus._subscribers.diagnosis.phases import DATA, MODEL, STEP
from evbus._subscribers.diagnosis.waits import Waits
from evbus._subscribers.events import Ended, RankRows

_COMPARE_S: Final = 2.0
IN_A_ROW: Final = 3  # windows, to name a rank and to clear it

_WINDOW_STEPS: Final = 8  # at least
_WINDOW_S: Final = 0.2
_LAG_S: Final = 0.002  # the scheduler alone makes smaller ones
_LAG_SHARE: Final = 0.1  # of the step
_HOST_RATIO: Final = 1.5
_DEVICE_RATIO: Final = 1.25
_WAIT_SHARE: Final = 0.5  # of the lag
_LASTING_SHARE: Final = 1 / 3  # of the run, for a straggler that has recovered to be its verdict
_QUIET_S: Final = 600.0  # of training, between alerts about one rank

# Only a span's name tells whether it holds a collective.
_COLLECTIVE: Final = re.compile(
    r"backward|backprop|bwd|reduce|gather|scatter|broadcast|all_?to_?all|barrier|collective|nccl"
    r"|(?<![a-z])(sync|wait|comms?(?![a-z])|communicat)",
    re.IGNORECASE,
)
_LOCAL: Final = re.compile(r"forward|fwd|augment|preprocess|h2d|to_device", re.IGNORECASE)


class Lag(NamedTuple):
    """Seconds per step."""

    rank: int
    phase: str
    own_s: float
    usual_s: float  # on a rank that is not slow
    wait_s: float
    step_s: float
    also: int  # further ranks that are slow in this phase
    on_device: bool

    def describe(self) -> str:
        also = f" ({text.counted(self.also, 'more rank')} too)" if self.also else ""
        clock = " on the device" if self.on_device else ""
        return (
            f"rank {self.rank}{also} is slow in {text.one_line(self.phase)}: "
            f"{text.duration(self.own_s)} a step{clock} against {text.duration(self.usual_s)}, "
            f"so others wait {text.duration(self.wait_s)} of each {text.duration(self.step_s)} step"
        )


class StragglerAlert:
    """Compares the ranks on the device's clock where there is one, and else on the host's."""

    def __init__(self, alert: AlertGate, clock: Clock) -> None:
        self._alert, self._clock = alert, clock
        self._line_up = LineUp()
        self._by_clock = Stragglers(), Stragglers()
        self._waits = Waits()
        self._due = clock() + _COMPARE_S

    def handlers(self) -> Handlers:
        return {RankRows: self._take, Tick: self._tick, Ended: self._end}

    def culprit(self, on_device: bool) -> Lag | None:
        return self._by_clock[on_device].culprit()

    def _take(self, event: RankRows) -> None:
        if event.world > 1:
            for rank, rows in event.batches:
                self._line_up.take(rank, rows, event.world)

    def _tick(self, _: Tick) -> None:
        if self._line_up.has_news and (self._clock() >= self._due or self._line_up.is_full):
            self._due = self._clock() + _COMPARE_S
            self._compare(is_last=False)

    def _end(self, _: Ended) -> None:
        self._compare(is_last=True)

    def _compare(self, *, is_last: bool) -> None:
        for block in self._line_up.blocks(is_last=is_last):
            if alert := self._waits.take(block):
                self._alert(alert)
            if block.on_device == self._line_up.has_device:  # else these are times of launches
                step = int(block.steps[-1])
                for lag in self._by_clock[block.on_device].take(block):
                    self._alert(Alert(kind="straggler", step=step, text=lag.describe()))


class Stragglers:
    """On one clock."""

    def __init__(self) -> None:
        self.windows = 0
        self._open: Block | None = None
        self._compared_s = 0.0
        self._streaks: dict[int, list[float]] = {}  # by rank, its latest windows' seconds
        self._slow_s: dict[int, float] = defaultdict(float)  # by rank, in streaks long enough
        self._lags: dict[int, Lag] = {}
        self._named_at: dict[int, int] = {}  # the last window, by rank
        self._alerted_s: dict[int, float] = {}

    def take(self, block: Block) -> list[Lag]:
        """Gives those that deserve an alert."""
        if len(block.ranks) < 2:
            return []
        block = block.after(self._open)
        elapsed = block.seconds[STEP].max(axis=0).cumsum()
        start, news = 0, []
        while True:
            before = float(elapsed[start - 1]) if start else 0.0
            end = max(start + _WINDOW_STEPS, int(np.searchsorted(elapsed, before + _WINDOW_S)) + 1)
            if end > len(elapsed):
                break
            lags = _lags(block.part(slice(start, end)))
            news += self._follow(lags, float(elapsed[end - 1]) - before)
            start = end
        self._open = block.part(slice(start, None))
        return news

    def culprit(self) -> Lag | None:
        """The rank that is slow now, or was for much of the run."""
        ranks = [
            rank
            for rank, seconds in self._slow_s.items()
            if self._is_named(rank) or seconds >= _LASTING_SHARE * self._compared_s
        ]
        return self._lags[max(ranks, key=self._slow_s.__getitem__)] if ranks else None

    def _is_named(self, rank: int) -> bool:
        return rank in self._named_at and self.windows - self._named_at[rank] <= IN_A_ROW

    def _follow(self, lags: list[Lag], seconds: float) -> list[Lag]:
        self.windows += 1
        self._compared_s += seconds
        self._streaks = {lag.rank: [*self._streaks.get(lag.rank, ()), seconds] for lag in lags}
        news = []
        for lag in lags:
            streak = self._streaks[lag.rank]
            if len(streak) < IN_A_ROW:
                continue
            quiet_s = self._compared_s - self._alerted_s.get(lag.rank, -_QUIET_S)
            if not self._is_named(lag.rank) and quiet_s >= _QUIET_S:
                self._alerted_s[lag.rank] = self._compared_s
                news.append(lag)
            self._slow_s[lag.rank] += sum(streak)
            self._lags[lag.rank], self._named_at[lag.rank] = lag, self.windows
            self._streaks[lag.rank] = [0.0] * (IN_A_ROW - 1)  # these are counted
        return news[:1]  # it mentions the others


def _lags(window: Block) -> list[Lag]:
    """The slow ranks in the phase that best explains the window, slowest first."""
    if lags := _lags_in(window, DATA):  # the others wait for it in any span with a collective
        return lags
    spans = [name for name in window.seconds if name not in (STEP, DATA, MODEL)]
    found = [
        lags
        for name in spans
        if not _COLLECTIVE.search(name)
        and (lags := _lags_in(window, name))
        and _is_cause(window, lags)
    ]
    if not found:
        return []
    if len(window.ranks) == 2 and len({lags[0].rank for lags in found}) > 1:
        return []  # each is slower somewhere, and either may be the one that waits
    most_s = max(lags[0].wait_s for lags in found)
    innermost = (lags for lags in found if lags[0].wait_s >= 0.8 * most_s)
    return min(innermost, key=lambda lags: lags[0].own_s)


def _is_cause(window: Block, lags: list[Lag]) -> bool:
    """Whether the span is longer for its own work, and is not where these ranks wait."""
    worst = lags[0]
    row = np.searchsorted(window.ranks, worst.rank)
    waits = [_median(s) for name, s in window.seconds.items() if _COLLECTIVE.search(name)]
    if any(each.max() - each[row] >= _WAIT_SHARE * worst.wait_s for each in waits):
        return True
    is_local = bool(_LOCAL.search(worst.phase))
    if 2 * len(lags) >= len(window.ranks):
        return is_local and len(window.ranks) == 2
    # These few may be the fast ones, in a span around a backward pass that has no such name.
    others = (name for name in window.seconds if _LOCAL.search(name))
    return is_local or bool(waits) or not any(_lags_in(window, name) for name in others)


def _lags_in(window: Block, phase: str) -> list[Lag]:
    seconds, steps = window.seconds[phase], window.seconds[STEP]
    if seconds.max() < _LAG_S:
        return []
    # Workers deliver batches in bursts, which a median would miss.
    typical = _trimmed_mean if phase == DATA else _median
    own = typical(seconds)
    # A rank without the span has another role, such as another stage of a pipeline.
    peers = np.arange(len(own)) if phase == DATA else own.nonzero()[0]
    if len(peers) < 2:
        return []
    usual = peers[np.argsort(own[peers])[(len(peers) - 1) // 4]]
    lag, step_s = own - own[usual], float(typical(steps)[usual])
    is_slow = (lag >= max(_LAG_S, _LAG_SHARE * step_s)) & (
        own >= own[usual] * (_DEVICE_RATIO if window.on_device else _HOST_RATIO)
    )
    if not is_slow.any():
        return []
    rest = typical(steps - seconds)
    wait = rest[usual] - rest
    for name, each in window.seconds.items():  # work that only the fast rank has is no waiting
        if phase != DATA and name not in (STEP, DATA, MODEL) and not _COLLECTIVE.search(name):
            wait -= typical(each)[usual] * ~each.any(axis=1)
    slow = sorted((is_slow & (wait >= _WAIT_SHARE * lag)).nonzero()[0], key=lambda row: -own[row])
    return [
        Lag(
            rank=int(window.ranks[row]),
            phase=phase,
            own_s=float(own[row]),
            usual_s=float(own[usual]),
            wait_s=float(min(wait[row], lag[row])),
            step_s=step_s,
            also=len(slow) - 1,
            on_device=window.on_device,
        )
        for row in slow
    ]


def _median(seconds: Floats) -> Floats:
    return np.sort(seconds, axis=1)[:, (seconds.shape[1] - 1) // 2]


def _trimmed_mean(seconds: Floats) -> Floats:
    kept = seconds.shape[1] - seconds.shape[1] // 16
    return np.asarray(np.sort(seconds, axis=1)[:, :kept].mean(axis=1))
