"""The subscriber between this process's rows and the run's. What it does depends on its role.

A run may open before `init_process_group`. Until then, the launcher's word stands.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final, Protocol

from evbus._bus.bus import print_alert
from evbus._bus.internal import Emit, Flush, Handlers, Report, StepSet, Tick
from evbus._core import text
from evbus._core.events import Alert
from evbus._ranks import job
from evbus._ranks.alone import Alone
from evbus._ranks.follower import Follower
from evbus._ranks.leader import Leader
from evbus._ranks.link import RunId
from evbus._subscribers.events import OwnRows, Traceback
from evbus._subscribers.position import Position
from evbus._values.names import Names
from evbus._values.rows import StepRow

_EARLY_POINTS: Final = 1_000

_ordinals = itertools.count()


class Output(Protocol):
    """The run's files and sinks, which a rank other than 0 has only if it must keep its own."""

    def open(self, directory: Path | None, world: int, *, is_main: bool) -> None: ...

    def hold(self, is_holding: bool) -> None: ...


class Ranks:
    def __init__(
        self,
        emit: Emit,
        report: Report,
        position: Position,
        last_done: Callable[[], int],
        names: Names,
        output: Output,
        wanted: str | Sequence[int],
        directory: Path | None,
    ) -> None:
        self.role = Alone(emit)
        self._emit, self._report, self._names, self._output = emit, report, names, output
        self._position, self._last_done = position, last_done
        self._is_local = wanted == "local"
        self._chosen = None if isinstance(wanted, str) else frozenset(wanted)
        self._directory = directory
        self._job: job.Job | None = None
        self._has_group = self._is_linked = False
        self._early: list[StepRow] = []  # in case this turns out to be rank 0 of a job
        self._early_room = _EARLY_POINTS
        self._identity = None if self._is_local else job.identity()
        self.rank, self._world = self._identity[:2] if self._identity else (0, 1)
        if self._chosen and self._identity and self._identity.is_certain:
            _check_exist(self._chosen, self._world)
        ordinal = -1 if self._is_local else next(_ordinals)
        self._run = RunId(str(directory) if directory else None, ordinal)

    def handlers(self) -> Handlers:
        return {
            OwnRows: self._take,
            Alert: self._alert,
            Traceback: self._error,
            StepSet: self._set_step,
            Tick: self._tick,
            Flush: self._flush,
        }

    def start(self) -> None:
        self._opened_at_start = self.rank == 0
        if self._opened_at_start:
            self._output.open(self._directory, self._world, is_main=True)
        if self._identity:
            self._take_role(is_certain=self._identity.is_certain)
            self._output.hold(self.rank > 0 and not self._identity.is_certain)
        self.review()

    def look_for_job(self) -> None:
        """From any thread. The program calls it too, in case its group is short-lived."""
        if not (self._has_group or self._is_local):
            self._job = self._job or job.find()
            self._has_group = self._job is not None and job.has_group()
            if self._has_group and (link := self.role.link):
                link.since = time.monotonic()  # others may open their runs only now

    def review(self) -> None:
        """Take the role that the job gives this process, once there is a job."""
        self.look_for_job()
        if self._is_linked or (found := self._job) is None:
            return
        self._is_linked, self.rank, self._world = True, found.rank, found.world
        self._job = job.Job(found.rank, found.world, lambda: None)  # the link holds the store
        earlier = self.role
        if not isinstance(earlier, Follower if found.rank else Leader):
            self._take_role(is_certain=True)
            if isinstance(earlier, Follower):
                self._open_as_rank_0()
                earlier.replay(self.role.take)
            elif isinstance(self.role, Leader):
                self.role.remember(self._early)
        self._output.hold(False)
        assert self.role.link is not None
        self.role.link.start(found)

    def _take(self, event: OwnRows) -> None:
        self.review()
        for row in event.rows:
            if self._early_room <= 0:
                break
            self._early.append(row.with_points(row.points[: self._early_room]))
            self._early_room -= row.size
        self.role.take(event.rows)

    def _alert(self, alert: Alert) -> None:
        self.review()
        self.role.alert(alert)

    def _error(self, event: Traceback) -> None:
        self.review()
        self.role.error(event.step, event.text)

    def _set_step(self, event: StepSet) -> None:
        if is_rewind := self._position.was_set_back:
            self._early, self._early_room = [], _EARLY_POINTS
        self.role.set_step(event.step, declared=event.is_declared, is_rewind=is_rewind)

    def _tick(self, _: Tick) -> None:
        self.review()
        self.role.tick()

    def _flush(self, _: Flush) -> None:
        self.review()
        self.role.flush()

    def _take_role(self, *, is_certain: bool) -> None:
        shared = self._emit, self._position, self._last_done, self._run
        if self.rank:
            self.role = Follower(
                *shared, self._keep_own, is_certain=is_certain, has_sinks=self._opened_at_start
            )
        else:
            self.role = Leader(*shared, self._report, self._names, self._chosen)

    def _open_as_rank_0(self) -> None:
        """The launcher's variables gave that rank to another process, which may hold the files."""
        try:
            self._output.open(self._directory, self._world, is_main=True)
        except (OSError, RuntimeError, ValueError) as error:
            said = "rank 0 records nothing, as the launcher's variables gave it another rank"
            print_alert("dropped", text.one_line(f"{said}: {error}"))

    def _keep_own(self, reason: str) -> bool:
        if self._is_on_its_own():
            return True
        folder = self._directory and self._directory / "ranks" / str(self.rank)
        outcome = (
            f"keeps its own record in {folder}" if folder else "has nowhere to keep its points"
        )
        try:
            self._output.open(folder, self._world, is_main=False)
        except (OSError, RuntimeError, ValueError) as error:
            folder, outcome = None, f"cannot keep its own record ({text.describe(error)})"
        print_alert("rank_lost", text.one_line(f"rank {self.rank} {outcome}: {reason}"))
        return folder is not None

    def _is_on_its_own(self) -> bool:
        """With no group, and a directory that nobody else writes, it is one of a sweep."""
        if self._is_linked or not self._identity or self._identity.is_certain:
            return False
        if job.is_forming():  # rank 0 may be late, and must find its directory free
            return False
        try:
            self._output.open(self._directory, self._world, is_main=True)
        except (OSError, RuntimeError, ValueError):
            return False
        self.role = Alone(self._emit)
        return True


def _check_exist(chosen: frozenset[int], world: int) -> None:
    if max(chosen) >= world:
        raise ValueError(
            f"ranks={sorted(chosen)} names a rank that this job lacks; pass ranks 0 to {world - 1}"
        )
