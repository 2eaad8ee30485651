"""The order in which a run shuts down, and the share of the time that each part gets."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from evbus._bus.bus import Bus, print_alert
from evbus._bus.internal import Drained
from evbus._bus.reply import answer
from evbus._core import cause
from evbus._core.clock import Deadline
from evbus._core.events import RunEnded
from evbus._ranks.ranks import Ranks
from evbus._run.accounts import Accounts
from evbus._run.sinks import Sinks
from evbus._rundir import lines
from evbus._subscribers.diagnosis.diagnoser import Diagnoser
from evbus._subscribers.events import Ended, Ending, Traceback
from evbus._subscribers.meters import Meters
from evbus._subscribers.position import Position
from evbus._subscribers.summary import summary_note
from evbus._subscribers.system.sampler import Sampler
from evbus.sinks._base import Note

_LAST_WORDS_S: Final = 0.5  # of the time for closing, kept for saying what was lost
_LEAST_TIMEOUT_S: Final = 0.5  # what the run's own files get in any case
_ABANDON_S: Final = 5.0
_SAMPLER_S: Final = 0.05  # it ends at once, unless NVML is holding it


@dataclass
class Closing:
    bus: Bus
    position: Position
    ranks: Ranks
    sinks: Sinks
    sampler: Sampler
    meters: Meters
    diagnoser: Diagnoser
    accounts: Accounts
    _is_ending: bool = False
    _ended: RunEnded | None = None
    _has_told_sinks: bool = False

    def close(self, status: str, error: BaseException | None, timeout_s: float) -> None:
        """The run's own files first, so that a sink that hangs can cost only its own rows."""
        timeout_s, dispatcher = max(timeout_s, _LEAST_TIMEOUT_S), self.bus._dispatcher
        deadline = Deadline(timeout_s)
        for_sinks = Deadline(timeout_s - min(_LAST_WORDS_S, timeout_s / 4))
        dispatcher.give_up_at(Deadline(timeout_s / 2))
        self.ranks.look_for_job()
        try:
            self.sampler.stop(Deadline(_SAMPLER_S))
            self.bus._settle(Deadline(timeout_s * 2 / 3))  # subscribers may still log
            self._on_bus(lambda: self._end_own(status, error), for_sinks)
            self.ranks.role.part(status, Deadline(for_sinks.left_s * 2 / 3))
            self._on_bus(lambda: self._end_all(status, error), for_sinks)
            if files := self.sinks.outlets.get(lines.NAME):
                answer(files.worker.receipt(), Deadline(for_sinks.left_s / 2))
            self._close_sinks(for_sinks)
            self.bus._end_subscriptions(for_sinks)
        except BaseException:  # from Ctrl-C or a signal's handler: the program will wait no longer
            deadline = Deadline(2 * _LAST_WORDS_S)
            dispatcher.give_up_at(Deadline(0))
            self._on_bus(lambda: self._end_all("interrupted", error), deadline)
            self._close_sinks(Deadline(_LAST_WORDS_S))
            self.bus._end_subscriptions(Deadline(0))
            raise
        finally:
            self._on_bus(lambda: None, deadline)  # the alerts that closing has raised go out
            said = "the run is closed, so this is not recorded; open a new Run to go on"
            dispatcher.stop(deadline, lambda: print_alert("dropped", said))
            self._say_losses(deadline)
            self._unlink(Deadline(min(deadline.left_s, _LAST_WORDS_S)))

    def abandon(self) -> None:
        """After a start that failed: the directory must be free for another try."""
        deadline = Deadline(_ABANDON_S)
        self._unlink(deadline)
        self.bus._dispatcher.stop(deadline)
        self._say_losses(deadline)

    def _on_bus(self, function: Callable[[], None], deadline: Deadline) -> None:
        with suppress(Exception):  # the bus has reported it, and the rest must still close
            answer(self.bus._dispatcher.ask(function), deadline)

    def _end_own(self, status: str, error: BaseException | None) -> None:
        """This process's last rows."""
        emit, step = self.bus._dispatcher.emit, self.position.step
        self.ranks.review()
        self._emit_ending(status)
        if error is not None and status == "failed":
            with suppress(Exception):  # Python cannot format every exception
                emit(Traceback(step, "".join(traceback.format_exception(error)).rstrip()))
        self.ranks.role.end(status, step, self.accounts.losses(), self._cause(status, error))

    def _cause(self, status: str, error: BaseException | None) -> cause.Cause | None:
        if error is None or status == "finished":
            return None
        return cause.of_error(error, self.position.step, self.ranks.rank)

    def _emit_ending(self, status: str) -> None:
        if not self._is_ending:
            self._is_ending = True
            self.bus._dispatcher.emit(Ending(status))

    def _end_all(self, status: str, error: BaseException | None) -> None:
        """The last rows of all ranks."""
        if self._ended:
            return
        emit, role = self.bus._dispatcher.emit, self.ranks.role
        self._emit_ending(status)
        status = role.finish(status)
        why = role.first_cause(self._cause(status, error))
        emit(Ended(status, why))
        emit(Drained())
        step = max(self.position.step, role.furthest())
        self._ended = RunEnded(status=status, error=why and cause.describe(why), step=step)

    def _tell_sinks(self) -> None:
        if self._ended is None or self._has_told_sinks:
            return
        emit, self._has_told_sinks = self.bus._dispatcher.emit, True
        status, error, step = self._ended.status, self._ended.error, self._ended.step
        try:
            diagnosis, directory = self.diagnoser.last(), self.sinks.info.directory
            found = self.meters, diagnosis, self.sinks.kept.summaries
            emit(summary_note(*found, status=status, step=step, directory=directory))
        finally:
            said = f"The run has ended as {status}" + (f": {error}" if error else ".")
            emit(Note("end", step, said, {"status": status, "error": error}))
            emit(self._ended)
            for outlet in self.sinks.outlets.values():
                outlet.close_unless_last()

    def _close_sinks(self, deadline: Deadline) -> None:
        self._on_bus(self._tell_sinks, deadline)
        outlets = list(self.sinks.outlets.values())
        for outlet, receipt in [(outlet, outlet.worker.receipt()) for outlet in outlets]:
            if answer(receipt, deadline) is None:
                outlet.worker.abandon()

    def _say_losses(self, deadline: Deadline) -> None:
        """Then close the sinks that were waiting to hear of them. The bus has stopped."""
        stderr, outlets = self.sinks.stderr, list(self.sinks.outlets.values())
        losses = self.accounts.losses()
        note = Note("losses", self.position.step, f"evbus [dropped] {losses}") if losses else None
        for outlet in outlets:
            outlet.close(note)
        if stderr and note:
            stderr.say(note.text)
        for outlet in outlets:
            outlet.worker.finish(deadline)
        if stderr:
            stderr.worker.finish(deadline)

    def _unlink(self, deadline: Deadline) -> None:
        if link := self.ranks.role.link:
            link.stop(deadline)
