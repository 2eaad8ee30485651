# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Each rank's typical time in each phase of a training step: data, the model, and each span."""

from __future__ import annotations

from collections import deque
from typing import Final

from evbus._core.checks import MAX_STEP
from evbus._values.points import Column, Series
from evbus._values.rows import StepRow

STEP: Final = "step"
DATA: Final = "data"
MODEL: Final = "model"
WARM_UP_STEPS: Final = 3  # workers start, kernels compile, and DDP rebuilds its buckets
_MAX_PHASES: Final = 64
_LOOPS_KEPT: Final = 256


def of_span(name: str) -> str:
    """A span's name as a phase."""
    return f"{name}_span" if name in (STEP, MODEL) else name


class Phase:
    def __init__(self, number: int, on_device: bool) -> None:
        self.number = number  # 0 for the whole step and 1 for data; -1 if it is no phase
        self.on_device = on_device


class Phases:
    """Which phase each series is the time of."""

    def __init__(self) -> None:
        self.names = [STEP, DATA]
        self._by_series: list[Phase] = []  # None for one that has not been seen
        self._places = Places(self, [])  # of the last row

    def places(self, row: StepRow) -> Places:
        if row.columns is not self._places.columns:
            self._places = Places(self, row.columns)
        return self._places

    def of(self, series: Series) -> Phase:
        while series.index >= len(self._by_series):
            self._by_series.append(None)  # type: ignore[arg-type]
        phase = self._by_series[series.index]
        if phase is None:
            phase = self._by_series[series.index] = self._parse(series.name)
        return phase

    def _parse(self, series: str) -> Phase:
        source, _, name = series.partition("/train/")
        is_phase = source == "device" or (source == "time" and name in (STEP, DATA))
        if (source == "span" and name != DATA) or (source == "device" and name == MODEL):
            is_phase, name = True, of_span(name)  # a span named `data` is in the wait already
        if is_phase and name not in self.names and len(self.names) < _MAX_PHASES:
            self.names.append(name)
        is_phase = is_phase and name in self.names
        return Phase(self.names.index(name) if is_phase else -1, source == "device")


class PhaseAt:
    """Where in a row one phase's time is."""

    def __init__(self, index: int, number: int) -> None:
        self.index = index
        self.number = number


class Places:
    """Where a row's times are, on each clock. Each list begins with that of the whole step."""

    def __init__(self, phases: Phases, columns: list[Column]) -> None:
        self.columns = columns
        self.on_host: list[PhaseAt] = []
        self.on_device: list[PhaseAt] = []
        self._find(phases, columns)

    def _find(self, phases: Phases, columns: list[Column]) -> None:
        for index in range(len(columns)):
            column = columns[index]
            phase = None if column.rule.is_logged else phases.of(column.series)
            if phase is not None and phase.number >= 0:
                places = self.on_device if phase.on_device else self.on_host
                places.insert(len(places) if phase.number else 0, PhaseAt(index, phase.number))
        for places in (self.on_host, self.on_device):
            if places and places[0].number != 0:
                places.clear()


class Tally:
    def __init__(self) -> None:
        self.total = self.longest = 0.0

    def add(self, seconds: float) -> None:
        self.total += seconds
        if seconds > self.longest:
            self.longest = seconds


class RankTimes:
    """One rank's steps, on the host's clock or on the device's."""

    def __init__(self) -> None:
        self.steps = -WARM_UP_STEPS
        self.last_step = -1
        self.first_wait_s = 0.0
        # The longest wait was for an epoch's first batch, and about as long as the run's first. So
        # the loader starts again at each epoch, and that wait is no hiccup.
        self.waits_each_epoch = False
        self.tallies: list[Tally] = [Tally(), Tally()]  # by phase, with the model's in place of 0

    def typical(self, names: list[str]) -> dict[str, float]:
        """Each phase's longest time is left out: one hiccup is no cause."""
        model, data, *rest = [
            max(t.total - t.longest, 0.0) / (self.steps - 1) for t in self.tallies
        ]
        if self.waits_each_epoch:
            waits = self.tallies[1]
            data = (waits.total + min(self.first_wait_s, waits.longest)) / (self.steps + 1)
        spans = {name: each for name, each in zip(names[2:], rest, strict=False) if each}
        return {DATA: data, MODEL: model, **spans}


class Typical:
    def __init__(self) -> None:
        self.has_device = False
        self.first_steps: deque[int] = deque(maxlen=_LOOPS_KEPT)  # of the latest training loops
        self._phases = Phases()
        self._ranks: dict[int, tuple[RankTimes, RankTimes]] = {}

    def take(self, rank: int, rows: list[StepRow]) -> None:
        if rank not in self._ranks:
            self._ranks[rank] = RankTimes(), RankTimes()
        host, device = self._ranks[rank]
        for row in rows:
            places = self._phases.places(row)
            if places.on_device:
                self.has_device = True
            if not row.is_partial:
                self._add(host, row, places.on_host)
                self._add(device, row, places.on_device)

    def steps(self, on_device: bool) -> int:
        return max([0] + [times[on_device].steps for times in self._ranks.values()])

    def by_rank(self, on_device: bool) -> dict[int, dict[str, float]]:
        return {
            rank: times[on_device].typical(self._phases.names)
            for rank, times in sorted(self._ranks.items())
            if times[on_device].steps > 1
        }

    def _add(self, times: RankTimes, row: StepRow, places: list[PhaseAt]) -> None:
        if not places or row.step == times.last_step:
            return
        times.last_step = row.step
        times.steps += 1
        if times.steps == 1 - WARM_UP_STEPS:  # the very first
            for place in places:
                if place.number == 1:
                    times.first_wait_s = row.value(place.index)
        if times.steps <= 0:
            return
        model_s = row.value(places[0].index)
        for place in places:
            seconds = row.block.values[row.start + place.index]
            if place.number > 0:
                while place.number >= len(times.tallies):
                    times.tallies.append(Tally())
                if place.number == 1 and seconds > times.tallies[1].longest:
                    begins_loop = row.step & MAX_STEP in self.first_steps
                    times.waits_each_epoch = begins_loop and seconds < 2 * times.first_wait_s
                times.tallies[place.number].add(seconds)
            if place.number == 1:
                model_s -= seconds
        times.tallies[0].add(max(model_s, 0.0))
