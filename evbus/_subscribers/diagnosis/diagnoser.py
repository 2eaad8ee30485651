"""Where the time went, and the verdict, as the run goes on."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from evbus._bus.internal import Break, Emit, Handlers, LoopStarted, Tick
from evbus._core import text
from evbus._core.clock import Clock
from evbus._subscribers.diagnosis.failure import amended
from evbus._subscribers.diagnosis.phases import DATA, MODEL, Typical, of_span
from evbus._subscribers.diagnosis.stragglers import StragglerAlert
from evbus._subscribers.diagnosis.verdict import (
    LEAST_STEPS,
    Evidence,
    Spent,
    Verdict,
    judge,
    middle,
    step_s_of,
)
from evbus._subscribers.events import Diagnosed, Ended, RankRows
from evbus._subscribers.meters import Meters
from evbus._values.names import STEP_TIME

_FIRST_S: Final = 5.0
_EVERY_S: Final = 30.0
_MAX_BREAK_NAMES = 1_000  # further ones count as "other"


class Diagnosis(NamedTuple):
    wall_s: float
    overhead_s: float
    step_s: float | None  # a typical training step: the one figure that people are given for it
    parts: dict[str, float]
    spans: dict[str, float]
    ranks: dict[int, dict[str, float]]
    verdict: Verdict

    def as_json(self) -> dict[str, Any]:
        return {
            "wall_s": float(self.wall_s),
            "overhead_s": float(self.overhead_s),
            "step_s": self.step_s,
            "parts": _encodable(self.parts),
            "spans": _encodable(self.spans),
            "ranks": [{"rank": r, "phases": _encodable(each)} for r, each in self.ranks.items()],
            "verdict": self.verdict._asdict(),
        }


class Diagnoser:
    def __init__(
        self,
        emit: Emit,
        clock: Clock,
        meters: Meters,
        stragglers: StragglerAlert,
        overhead_s: Callable[[], float],
    ) -> None:
        self._emit, self._clock, self._meters = emit, clock, meters
        self._stragglers, self._overhead_s = stragglers, overhead_s
        self._began = clock()
        self._due_s = _FIRST_S
        self._typical = Typical()
        self._has_company = self._sees_loader = False
        self._breaks_s: dict[tuple[str, bool], float] = defaultdict(float)  # by name, is_pause
        self._first_s: dict[tuple[str, bool], float] = {}
        self._repeats: Counter[tuple[str, bool]] = Counter()
        self._gaps_s = 0.0  # between training loops, outside those breaks
        self._last: Diagnosis | None = None

    def handlers(self) -> Handlers:
        return {
            RankRows: self._take,
            LoopStarted: self._start_loop,
            Break: self._add_break,
            Tick: self._tick,
            Ended: self._end,
        }

    def last(self) -> Diagnosis:
        return self._last or self._diagnose()

    def _take(self, event: RankRows) -> None:
        self._has_company |= event.world > 1
        for rank, rows in event.batches:
            self._typical.take(rank, rows)

    def _start_loop(self, event: LoopStarted) -> None:
        if event.loop.drives:
            self._sees_loader = event.loop.sees_loader
            self._typical.first_steps.append(event.loop.step + event.loop.stride)

    def _add_break(self, event: Break) -> None:
        key = event.name, event.is_pause
        if not event.name:
            self._gaps_s += event.seconds
        elif key in self._breaks_s or len(self._breaks_s) < _MAX_BREAK_NAMES:
            self._repeats[key] += key in self._breaks_s
            self._first_s.setdefault(key, event.seconds)
            self._breaks_s[key] += event.seconds

    def _warm_up_s(self) -> float:
        """By how much each first pass or pause was longer than its repeats, as when it compiles."""
        return sum(
            max(first_s - (self._breaks_s[key] - first_s) / self._repeats[key], 0.0)
            for key, first_s in self._first_s.items()
            if self._repeats[key]
        )

    def _tick(self, _: Tick) -> None:
        if (wall_s := self._clock() - self._began) >= self._due_s:
            self._due_s = wall_s + _EVERY_S
            self._emit(Diagnosed(self._diagnose().as_json()))

    def _end(self, event: Ended) -> None:
        self._due_s, self._last = math.inf, self._diagnose(event)
        self._emit(Diagnosed(self._last.as_json(), is_last=True))

    def _diagnose(self, ended: Ended | None = None) -> Diagnosis:
        on_device = self._typical.has_device
        host, ranks = self._typical.by_rank(False), self._typical.by_rank(on_device)
        evidence = Evidence(
            steps=self._meters.count(STEP_TIME),
            samples=self._typical.steps(on_device),
            ranks=ranks,
            on_device=on_device,
            host=next(iter(host.values()), {}),
            breaks_s=self._breaks_s,
            repeats=self._repeats,
            warm_up_s=self._warm_up_s(),
            gaps_s=self._gaps_s,
            sees_loader=self._sees_loader,
            straggler=self._stragglers.culprit(on_device),
        )
        wall_s = self._clock() - self._began
        parts, spans = self._parts(wall_s), self._spans()
        if on_device and evidence.samples >= LEAST_STEPS:
            self._divide_as_on_device(parts, spans, evidence)
        ranks = ranks if len(ranks) > 1 else {}
        speed = judge(evidence, Spent(wall_s, parts[DATA]))
        verdict = amended(speed, self._meters, ended, self._has_company)
        return Diagnosis(
            wall_s, self._overhead_s(), self._step_s(evidence), parts, spans, ranks, verdict
        )

    def _step_s(self, evidence: Evidence) -> float | None:
        """As the verdict has it. With too few steps to leave out a warm-up, their mean."""
        if evidence.samples >= LEAST_STEPS:
            return step_s_of(middle(evidence.ranks))
        return self._meters.total(STEP_TIME) / evidence.steps if evidence.steps else None

    def _parts(self, wall_s: float) -> dict[str, float]:
        breaks = {
            f"{name} (paused)" if is_pause else name: seconds
            for (name, is_pause), seconds in self._breaks_s.items()
        }
        parts = {name: self._meters.total(f"time/train/{name}") for name in (MODEL, DATA)}
        if self._has_company:
            # Each time is its slowest rank's, whose wait or pause is in the others' `model` too.
            steps_s = min(self._meters.total(STEP_TIME), wall_s - sum(breaks.values()))
            parts[MODEL] = max(steps_s - parts[DATA], 0.0)
        for name, seconds in breaks.items():
            parts[f"{name} (pass)" if name in (MODEL, DATA, "other") else name] = seconds
        parts["other"] = max(wall_s - sum(parts.values()), 0.0)
        return parts

    def _spans(self) -> dict[str, float]:
        paused = {name for name, is_pause in self._breaks_s if is_pause}
        spans: dict[str, float] = {}
        for name in self._meters.names():
            short = name.removeprefix("span/").removeprefix("train/")
            if name.startswith("span/") and short not in paused:
                if name == f"span/{short}" and self._meters.count(f"span/train/{short}"):
                    short += (
                        " (outside steps)"  # such as the forward pass of a trainer's evaluation
                    )
                spans[short] = self._meters.total(name)
        return spans

    def _divide_as_on_device(
        self, parts: dict[str, float], spans: dict[str, float], evidence: Evidence
    ) -> None:
        """The device's steps are a sample, so they give shares of the host's total."""
        usual = middle(evidence.ranks)
        if step_s := step_s_of(usual):
            steps = (parts[DATA] + parts[MODEL]) / step_s
            parts[DATA], parts[MODEL] = steps * usual[DATA], steps * usual[MODEL]
            for name in spans:
                if name != DATA and of_span(name) in usual:
                    spans[name] = steps * usual[of_span(name)]


def _encodable(seconds: dict[str, float]) -> dict[str, float]:
    return {text.encodable(name): float(each) for name, each in seconds.items()}
