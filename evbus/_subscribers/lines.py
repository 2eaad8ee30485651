"""Notes for people: messages, alerts and progress, in the order of their steps."""

from __future__ import annotations

from evbus._bus.internal import Drained, Emit, Handlers, StepSet
from evbus._core.events import Alert, Message
from evbus._subscribers.events import Line
from evbus._subscribers.position import Position
from evbus.sinks._base import Note


class Lines:
    """A row goes out after its step, so its progress line would else follow later messages."""

    def __init__(self, emit: Emit, position: Position) -> None:
        self._emit, self._position = emit, position
        self._notes: list[Note] = []

    def handlers(self) -> Handlers:
        return {
            Message: self._add_message,
            Line: self._add,
            Note: self._send,  # any other note, such as a rollback, follows the lines before it
            StepSet: self._send,
            Drained: self._send,
        }

    def _add_message(self, event: Message) -> None:
        self._notes.append(Note("message", self._position.current, str(event.text)))

    def _add(self, event: Line) -> None:
        self._notes.append(event.note)

    def _send(self, _: object) -> None:
        if notes := self._notes:
            self._notes = []
            for note in sorted(notes, key=lambda note: (note.step, note.kind != "progress")):
                self._emit(note)


def alert_line(alert: Alert) -> Line:
    data = {"kind": str(alert.kind), "text": str(alert.text), "time": alert.time}
    return Line(Note("alert", alert.step, f"evbus [{alert.kind}] {alert.text}", data))
