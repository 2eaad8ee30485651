"""`mixed`, for a name that the program logs and that evbus gives a series of its own."""

from __future__ import annotations

from evbus._bus.internal import Handlers, Tick
from evbus._core import text
from evbus._core.events import Alert
from evbus._subscribers.alerts.limit import AlertGate
from evbus._subscribers.events import Ending
from evbus._subscribers.position import Position
from evbus._values.names import Names


class Taken:
    def __init__(self, alert: AlertGate, position: Position, names: Names) -> None:
        self._alert, self._position, self._names = alert, position, names
        self._reported: set[str] = set()

    def handlers(self) -> Handlers:
        return {Tick: self._look, Ending: self._look}

    def _look(self, _: object) -> None:
        if taken := (self._names.logged & self._names.own) - self._reported:
            self._reported |= taken
            said = (
                f"the program logs {text.listed(sorted(taken), 3)}, which evbus keeps for values "
                "of its own, so the two may be mixed; choose another name"
            )
            self._alert(Alert(kind="mixed", step=self._position.step, text=text.one_line(said)))
