"""A run's parts: its bus, and the subscribers that it puts on that bus."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evbus._bus.bus import Bus, print_alert
from evbus._bus.compact import LoopInfo
from evbus._bus.internal import Subscriber
from evbus._bus.reply import answer
from evbus._core.clock import Deadline
from evbus._core.events import Alert
from evbus._loop import compiling
from evbus._loop.feedback import Feedback
from evbus._loop.loop import current
from evbus._loop.recorder import Recorder
from evbus._loop.state import RunState
from evbus._loop.whereabouts import whereabouts
from evbus._ranks.ranks import Ranks
from evbus._ranks.wire import LoopTotals
from evbus._run.accounts import Accounts
from evbus._run.closing import Closing
from evbus._run.meter import MeterView
from evbus._run.sinks import Sinks
from evbus._subscribers import progress
from evbus._subscribers.alerts.averaged import Averaged
from evbus._subscribers.alerts.cut_short import CutShort
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.alerts.mixed import Mixed
from evbus._subscribers.alerts.model_parts import ModelParts
from evbus._subscribers.alerts.no_step import NoStep
from evbus._subscribers.alerts.nonfinite import Nonfinite
from evbus._subscribers.alerts.piled import Piled
from evbus._subscribers.alerts.skipped import Skipped
from evbus._subscribers.alerts.slowdown import Slowdown
from evbus._subscribers.alerts.spike import Spike
from evbus._subscribers.alerts.stall import Stall
from evbus._subscribers.alerts.taken import Taken
from evbus._subscribers.diagnosis.diagnoser import Diagnoser
from evbus._subscribers.diagnosis.stragglers import StragglerAlert
from evbus._subscribers.drafts import Drafts
from evbus._subscribers.eta import Eta
from evbus._subscribers.lines import Lines
from evbus._subscribers.media import MediaSteps
from evbus._subscribers.meters import Meters
from evbus._subscribers.mfu import Mfu
from evbus._subscribers.position import Position
from evbus._subscribers.results import Results, totals_of
from evbus._subscribers.resume import Resume
from evbus._subscribers.steps import Steps
from evbus._subscribers.system.rows import SystemRows
from evbus._subscribers.system.sampler import Sampler
from evbus._subscribers.trace import Trace
from evbus._subscribers.update_ratios import UpdateRatios
from evbus._values.names import Names
from evbus.sinks._base import Sink


class Parts:
    def __init__(
        self,
        directory: Path | None,
        *,
        ranks: str | Sequence[int],
        total_steps: int | None = None,
        window: int = 1,
        strict: bool = False,
        stall_after_s: float = math.inf,
    ) -> None:
        bus = self.bus = Bus._owned(self._report)
        dispatcher, clock, names = bus._dispatcher, bus._clock, Names(strict=strict)
        emit, position = dispatcher.emit, Position()
        self._dispatcher, self._position, self._is_copy = dispatcher, position, False

        # The training thread's side.
        self.state = RunState(dispatcher, names, clock, Feedback(bus))
        self.recorder = Recorder(self.state)
        home = current(self.state).timeline

        # The subscribers that others ask things of.
        steps, meters = Steps(dispatcher, position, clock), Meters(names, window)
        eta = self._eta = Eta(emit, position, names, total_steps, window)
        resume, alert = Resume(emit, meters, position.stride), AlertGate(emit, clock)
        stragglers = StragglerAlert(alert, clock)
        sampler, self._mfu = Sampler(), Mfu(names)
        sinks = self._sinks = Sinks(bus, position, lambda: progress.status(position, meters, eta))
        across = self._ranks = Ranks(
            emit, self._report, position, steps.last_done, names, sinks, ranks, directory
        )
        self.accounts = Accounts(bus, self.state, steps, across, sinks, sampler)
        diagnoser = Diagnoser(emit, clock, meters, stragglers, self.accounts.overhead_s)

        def last_step() -> int:
            """Of the training. It is one less if the program may number its steps from 0."""
            return (eta.total_steps or 0) - (self.state.may_count_from_0 or resume.began_at_0())

        # Each event goes to its subscribers in this order. The sinks come last, when they open.
        subscribers: list[Subscriber] = [
            # From events to this process's rows.
            steps,
            Results(),
            eta,
            self.recorder.media_gate,
            MediaSteps(emit, position),
            Trace(emit, clock),
            # Alerts, on those rows.
            Nonfinite(alert),
            Spike(alert, position),
            Slowdown(alert),
            CutShort(alert, position),
            Skipped(alert),
            Mixed(alert, position),
            Averaged(alert),
            NoStep(alert),
            Piled(alert),
            Taken(alert, position, names),
            Stall(emit, alert, clock, stall_after_s, lambda: whereabouts(home, last_step())),
            # From those to the run's rows, over all ranks.
            across,
            self._mfu,
            UpdateRatios(names),
            ModelParts(alert, names),
            resume,
            meters,
            Drafts(emit, steps.unfinished, lambda: across.role.overdue()),
            SystemRows(
                emit, sampler, position, resume.is_settled, lambda own: across.role.exchange(own)
            ),
            # Where the time went.
            stragglers,
            diagnoser,
            alert,
            # Text.
            progress.TrainingLines(emit, clock, position, eta, window),
            progress.PassLines(emit, clock, position, lambda: across.role.waiting_passes()),
            Lines(emit, position),
            sinks,
        ]
        for subscriber in subscribers:
            dispatcher.attach(subscriber)
        dispatcher.laggards.append(lambda: across.role.is_behind())

        self.state.look_for_ranks = across.look_for_job
        self.state.merges_all_ranks = ranks == "auto"
        self.meter_view, self._sampler = MeterView(meters, self.state), sampler
        self._closing = Closing(
            bus, position, across, sinks, sampler, meters, diagnoser, self.accounts
        )
        compiling.shield()

    def start(self, sinks: Sequence[Sink], config: Mapping[str, Any]) -> None:
        self._mfu.configure(config)
        self._sinks.choose(sinks, config, self._eta.total_steps)
        try:
            self._ranks.start()
            self._dispatcher.start()
            self._sampler.start()
        except BaseException:
            self._closing.abandon()
            raise

    def close(self, status: str, error: BaseException | None, timeout_s: float) -> None:
        self.state.look_for_ranks = lambda: None  # the state outlives the run, in a context
        try:
            self._closing.close(status, error, timeout_s)
        finally:
            self.state.feedback.bus = None

    def configure(self, config: Mapping[str, Any]) -> None:
        self._mfu.configure(config)
        self._dispatcher.call(lambda: self._sinks.configure(config))

    def expect(self, total_steps: int) -> None:
        """For a run that was opened with no `total_steps`."""

        def tell() -> None:
            self._eta.total_steps = total_steps
            self._sinks.expect(total_steps)

        if self._sinks.given_total_steps is None:
            self._dispatcher.call(tell)

    def flush(self, deadline: Deadline) -> bool:
        self._ranks.look_for_job()
        self._ranks.role.collect(deadline)
        return self.bus._flush(deadline) and self._ranks.role.confirm(deadline)

    def result(
        self, loop: LoopInfo, local: bool, deadline: Deadline, timeout_s: float
    ) -> dict[str, float]:
        def add_up() -> LoopTotals:
            if not self._dispatcher.is_stopped:
                self._ranks.review()
            return {name: (p.rule.code, p.value, p.weight) for name, p in totals_of(loop).items()}

        if (last := self.state.last_pass.get(loop.split)) is not None:
            last.calls.clear()  # the program does not decide by a meter, so a stale one is no fault
        self._ranks.look_for_job()
        is_stopped = self._dispatcher.is_stopped
        totals = add_up() if is_stopped else answer(self._dispatcher.ask(add_up), deadline)
        if totals is None:
            raise TimeoutError(f"result() was not ready in timeout_s={timeout_s}; allow more time")
        is_alone = local or self._is_copy
        agreed = None if is_alone else self._ranks.role.result(loop, totals, deadline)
        return {name: total[1] for name, total in totals.items()} if agreed is None else agreed

    def disown(self) -> None:
        self._is_copy, self.state.feedback.bus = True, None
        self._sampler.disown()
        reason = "a copy of a run, as in a child process, records nothing; log from the original"
        self.bus._disown(lambda: print_alert("dropped", reason))

    def _report(self, kind: str, message: str) -> None:
        """From any thread. It must not sleep, as it may be what the queue is waiting for."""
        self._dispatcher.post_first(Alert(kind=kind, text=message, step=self._position.step))
