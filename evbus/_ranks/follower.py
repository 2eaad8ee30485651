"""Every rank but 0: send the points there, and keep a record of its own if they don't arrive."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from evbus._bus.internal import Emit
from evbus._core import text
from evbus._core.cause import Cause
from evbus._core.checks import MAX_STEP
from evbus._core.clock import Deadline
from evbus._core.events import Alert
from evbus._core.warn import warn
from evbus._ranks import wire
from evbus._ranks.link import STUCK_S, Outcome, RunId
from evbus._ranks.member import Member
from evbus._ranks.sender import Sender
from evbus._ranks.wire import Letter, LoopTotals, Place
from evbus._subscribers.events import MergedRows
from evbus._subscribers.position import Position
from evbus._values.points import Series
from evbus._values.rows import RowWriter, StepRow, count_points

_LETTER_POINTS: Final = 20_000
_OUTBOX_BYTES: Final = 64 * 1024 * 1024
_OUTBOX_LETTERS: Final = 20_000
_NOTE_CHARACTERS: Final = 32_000
_LETTER_NOTES: Final = 16
_LETTER_NAMES: Final = 500
_LEADER_PATIENCE_S: Final = 10.0
_LAST_WAIT_S: Final = 3.0  # after a failure or a signal

_Notes = list[tuple[str, int, str]]  # an alert's kind, or "" for a traceback; a step; a text


class Follower(Member):
    def __init__(
        self,
        emit: Emit,
        position: Position,
        last_done: Callable[[], int],
        run: RunId,
        keep_own: Callable[[str], bool],
        *,
        is_certain: bool,
        has_sinks: bool,
    ) -> None:
        """`keep_own` opens this rank's own files. It is told why, and says if that worked.

        It `has_sinks` already if the run opened before anything said that this is not rank 0.
        """
        super().__init__(emit, position, last_done)
        self.link: Sender = Sender(run)
        self._keep_own, self._is_certain, self._has_sinks = keep_own, is_certain, has_sinks
        # None until this rank needs a record of its own. Then, whether that could be opened.
        self._keeps_own: bool | None = None
        self._rows: list[StepRow] = []  # for the next letter
        self._points = 0
        self._numbers: dict[Series, int] = {}
        self._notes: _Notes = []
        self._letters = self._names = 0  # sent so far
        self._sent_place = Place()
        self._cause: Cause | None = None
        self._has_ended = self._has_finished = False
        self._ack, self._acked_at = 0, self._now()
        self._withheld = 0  # points that rank 0 has not been told it lacks

    def take(self, rows: list[StepRow]) -> None:
        """A letter's worth at a time, since sealing one may open this rank's own record.

        That gets the sealed letters, and must get the rows after them from here.
        """
        first = 0
        for end, row in enumerate(rows, 1):
            self._points += row.size
            if self._points > _LETTER_POINTS or end == len(rows):
                super().take(rows[first:end])  # for this rank's meters, and any record of its own
                self._rows += rows[first:end]
                first = end
            if self._points > _LETTER_POINTS:
                self._seal(self._sent_place)

    def alert(self, alert: Alert) -> None:
        self._note(str(alert.kind), alert.step, str(alert.text)[:_NOTE_CHARACTERS])
        if self._has_sinks:  # else `_fall_back` says it, if it opens any
            super().alert(alert)

    def error(self, step: int, trace: str) -> None:
        self._note("", step, trace[-_NOTE_CHARACTERS:])
        if self._has_sinks:
            super().error(step, trace)

    def set_step(self, step: int, *, declared: bool, is_rewind: bool) -> None:
        super().set_step(step, declared=declared, is_rewind=is_rewind)
        if is_rewind:
            if self._rows:
                self._seal(self._sent_place)
            self._next_era()

    def tick(self) -> None:
        self._post()
        link, now = self.link, self._now()
        ack = link.reply.ack if link.reply else 0
        if ack != self._ack or not link.backlog_bytes:
            self._ack, self._acked_at = ack, now
        is_stuck = link.trouble or not (link.has_job or self._is_certain)
        patience_s = STUCK_S if is_stuck else _LEADER_PATIENCE_S
        if link.backlog_bytes and (link.is_hopeless or now - self._acked_at > patience_s):
            self._fall_back()

    def flush(self) -> None:
        self._post()
        if not self.link.has_job and not self._is_certain:
            self._fall_back()

    def end(self, status: str, step: int, losses: str, cause: Cause | None) -> None:
        self._cause = cause
        if losses:
            self._note("dropped", step, losses)
        self._seal(self._place(), status)
        self._has_ended = True

    def finish(self, status: str) -> str:
        self._post()  # a second interrupt skips `end`
        if self.link.backlog_bytes or not self.link.has_job:
            self._fall_back()
            if not self._keeps_own and not self._has_finished:
                self.replay(self._lose)
        self._has_finished = True
        return status

    def exchange(self, sample: Mapping[str, float]) -> Sequence[Mapping[str, float]]:
        self.link.system = json.dumps(dict(sample)).encode()
        return ()

    def is_behind(self) -> bool:
        return self.link.is_behind()

    def confirm(self, deadline: Deadline) -> bool:
        link, letter = self.link, self._letters
        if self._keeps_own:
            return True
        wait_s = STUCK_S if link.reply else 1.0  # rank 0 may not have begun
        deadline = Deadline(min(deadline.left_s, wait_s))
        link.wait_for(lambda: link.stored >= letter or link.trouble, deadline)
        return link.stored >= letter

    def part(self, status: str, deadline: Deadline) -> None:
        link, self._has_parted = self.link, True
        is_hopeful = status == "finished" and self._keeps_own is None
        wait_s = min(deadline.left_s, _LEADER_PATIENCE_S if is_hopeful else _LAST_WAIT_S)
        while (left := len(link.outbox)) and not deadline.passed:
            link.wait_for(lambda: len(link.outbox) < left or link.trouble, Deadline(wait_s))
            if len(link.outbox) >= left:
                break
            wait_s = min(wait_s, deadline.left_s)
        link.leave(Deadline(min(deadline.left_s + 0.1, 0.5)))

    def replay(self, take: Callable[[list[StepRow]], object]) -> None:
        """All rows that rank 0 has not acknowledged."""
        for letter in self.link.outbox.copy():
            if rows := wire.unpack_rows(letter.body, list(self._numbers), RowWriter()):
                take([*map(wire.in_steps, rows)])

    def _has_company(self) -> bool:
        if not self.link.has_job and self._is_certain:
            raise RuntimeError(
                "result() needs the other ranks, and there is no process group; "
                "call init_process_group() first, or pass local=True"
            )
        return self.link.has_job

    def _agree(self, question: str, totals: LoopTotals, deadline: Deadline) -> Outcome:
        outcome = self.link.agree(question, totals, deadline)
        if outcome.get("is_alone"):
            warn(
                "result() has rank 0's values alone, because no other rank had opened the run when "
                "rank 0 asked; open the run on all ranks at about the same time"
            )
        return outcome

    def _note(self, kind: str, step: int, said: str) -> None:
        if len(self._notes) >= _LETTER_NOTES:
            self._seal(self._sent_place)
        self._notes.append((kind, step, said))

    def _post(self) -> None:
        place = self._place()
        if self._rows or self._notes or place.fields() != self._sent_place.fields():
            self._seal(place)

    def _seal(self, place: Place, status: str | None = None) -> None:
        link, rows, points, notes = self.link, self._rows, self._points, self._notes
        self._rows, self._points, self._notes = [], 0, []
        if self._has_ended:
            return
        if self._keeps_own is not None and (link.is_hopeless or self._is_full()):
            self._withheld += points
            self.lost += 0 if self._keeps_own else points
            if status is None:
                return
            rows = []
        if self._withheld and not link.is_hopeless:
            said = f"{text.counted(self._withheld, 'point')} did not reach rank 0"
            notes.append(("dropped", max(place.reached, 0) & MAX_STEP, said))
            self._withheld = 0
        body = wire.pack_rows(rows, self._era, self._numbers)
        # In parts, since one letter must fit a mailbox.
        names = [series.name for series in list(self._numbers)[self._names :]]
        while len(names) > _LETTER_NAMES:
            self._send(self._sent_place, names[:_LETTER_NAMES], [], None, b"")
            names = names[_LETTER_NAMES:]
        self._send(place, names, notes, status, body)
        if self._is_full():
            self._fall_back("it logs faster than rank 0 takes its points")

    def _send(
        self, place: Place, names: list[str], notes: _Notes, status: str | None, body: bytes
    ) -> None:
        self._names, self._letters = self._names + len(names), self._letters + 1
        cause = self._cause if status else None
        self.link.post(Letter(self._letters, place, names, notes, status, body, cause))
        self._sent_place = place

    def _is_full(self) -> bool:
        return self.link.backlog_bytes > _OUTBOX_BYTES or len(self.link.outbox) > _OUTBOX_LETTERS

    def _fall_back(self, reason: str | None = None) -> None:
        """Sending goes on if it can, so a link that recovers leaves rank 0 with everything."""
        if self._keeps_own is not None:
            return
        self._keeps_own = self._keep_own(reason or self._trouble())
        if self._keeps_own:
            self.replay(lambda rows: self._emit(MergedRows(rows, is_repeat=True)))
        has_said, self._has_sinks = self._has_sinks, True
        for letter in [] if has_said else self.link.outbox.copy():
            for kind, step, said in letter.notes:
                if kind:
                    super().alert(Alert(kind=kind, step=step, text=said))
                else:
                    super().error(step, said)

    def _lose(self, rows: list[StepRow]) -> None:
        self.lost += count_points(rows)

    def _trouble(self) -> str:
        link = self.link
        if not link.has_job:
            return "there is no process group"
        if link.is_dismissed:
            return "rank 0 has closed its run"
        if link.error or link.trouble:
            return link.out_of_reach
        if not link.rounds:
            return "the job's store has not answered"
        if link.reply:
            return "rank 0 does not answer"
        return "rank 0 has not opened this run; open it on every rank, or pass ranks='local'"
