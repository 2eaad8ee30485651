"""Each name's last, lowest and highest value, in a run with no directory to keep them."""

from __future__ import annotations

from collections.abc import Mapping

from evbus._bus.internal import Handlers
from evbus._subscribers.events import SinkRows
from evbus._values.best import Summary
from evbus._values.tally import Tally
from evbus.sinks._base import Note


class Extremes:
    def __init__(self) -> None:
        self._tally = Tally({})

    def handlers(self) -> Handlers:
        return {SinkRows: lambda event: self._tally.add(event.rows), Note: self._note}

    @property
    def summaries(self) -> Mapping[str, Summary]:
        """Empty after a rollback, as the lowest or highest value may be a hidden one."""
        return self._tally.summaries() if self._tally.is_exact else {}

    def _note(self, note: Note) -> None:
        if note.kind == "rollback":
            self._tally.is_exact = False
