"""The role of a process that has no other ranks, and what every role is asked."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from evbus._bus.compact import LoopInfo
from evbus._bus.internal import Emit
from evbus._core.cause import Cause
from evbus._core.clock import Deadline
from evbus._core.events import Alert
from evbus._ranks.link import Link
from evbus._ranks.wire import LoopTotals
from evbus._subscribers.events import Line, MergedRows, RankRows, RowsGoOn
from evbus._subscribers.lines import alert_line
from evbus._values.rows import StepRow
from evbus.sinks._base import Note


class Alone:
    link: Link | None = None

    def __init__(self, emit: Emit) -> None:
        self.lost = 0  # points
        self._emit = emit

    # On the bus's thread.

    def take(self, rows: list[StepRow]) -> None:
        self._emit(RankRows([(0, rows)]))
        self._emit(MergedRows(rows))

    def alert(self, alert: Alert) -> None:
        self._emit(alert_line(alert))

    def error(self, step: int, trace: str) -> None:
        self._emit(Line(Note("error", step, trace)))

    def set_step(self, step: int, *, declared: bool, is_rewind: bool) -> None:
        self._emit(RowsGoOn(step, declared))

    def tick(self) -> None:
        pass

    def flush(self) -> None:
        """The program is waiting: pass on whatever is held."""

    def end(self, status: str, step: int, losses: str, cause: Cause | None) -> None:
        """This process has no more points."""

    def first_cause(self, own: Cause | None) -> Cause | None:
        """After `finish`: why the run has ended early, on whichever rank that began."""
        return own

    def finish(self, status: str) -> str:
        """After `part`: no more points will come from anywhere. Gives the run's status."""
        return status

    def exchange(self, sample: Mapping[str, float]) -> Sequence[Mapping[str, float]]:
        """Take this process's system sample. On rank 0, give the other ranks' newest."""
        return ()

    def furthest(self) -> int:
        """The highest step that another rank is known to have reached."""
        return 0

    def overdue(self) -> list[StepRow]:
        """What it has held for so long that a kill must not lose it."""
        return []

    def waiting_passes(self) -> Collection[int]:
        """The steps of passes that have ended here, and whose rows are not out."""
        return ()

    # Called by the program, which may wait.

    def is_behind(self) -> bool:
        """Whether the loop outruns a merge that is working. This never waits."""
        return False

    def collect(self, deadline: Deadline) -> None:
        """Before `flush`: fetch what other ranks have put in the store by now."""

    def confirm(self, deadline: Deadline) -> bool:
        """After `flush`: whether the points have left this process."""
        return True

    def result(
        self, loop: LoopInfo, totals: LoopTotals, deadline: Deadline
    ) -> dict[str, float] | None:
        """The loop's totals over all ranks. None if there are no others."""
        return None

    def part(self, status: str, deadline: Deadline) -> None:
        """After `end`: wait for the other ranks, and let go of the store."""
