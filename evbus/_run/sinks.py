"""Opening the run's files and sinks, and putting each on the bus."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from evbus._bus.bus import Bus
from evbus._bus.internal import Handlers
from evbus._core import text
from evbus._rundir import lines
from evbus._rundir.record import Record
from evbus._subscribers.events import MediaRows, Opened
from evbus._subscribers.extremes import Extremes
from evbus._subscribers.files import Files
from evbus._subscribers.losses import LossesToStderr
from evbus._subscribers.outlet import Outlet
from evbus._subscribers.position import Position
from evbus._values.redaction import redact_argv
from evbus.sinks import LogFile, Throttled
from evbus.sinks._base import Note, RunInfo, Sink

_HELD_BYTES: Final = 64 * 1024 * 1024
_NOTE_BYTES: Final = 1024  # besides its text
_NAMED_KEYS: Final = 8


class Sinks:
    """There are none before `open`, which on most ranks never comes."""

    def __init__(self, bus: Bus, position: Position, status: Callable[[], Note]) -> None:
        self.outlets: dict[str, Outlet] = {}  # by the name in `stats()`
        self.stderr: LossesToStderr | None = None
        self.kept: Files | Extremes = Extremes()  # either has each name's `summaries` at the end
        self.info = RunInfo(None, {})
        self.given_total_steps: int | None = None
        self._bus, self._position, self._status = bus, position, status
        self._chosen: Sequence[Sink] = ()
        self._held: list[Note | MediaRows] = []
        self._room = 0  # for what is held

    def handlers(self) -> Handlers:
        return {Note: self._hold_note, MediaRows: lambda event: self._keep(event, event.nbytes)}

    def choose(
        self, sinks: Sequence[Sink], config: Mapping[str, Any], total_steps: int | None
    ) -> None:
        self._chosen, self.given_total_steps = sinks, total_steps
        self.info = RunInfo(None, config, total_steps=total_steps)

    def open(self, directory: Path | None, world: int, *, is_main: bool) -> None:
        """On rank 0 at the start, and on another rank if it has to keep a record of its own."""
        if self.stderr:
            return
        dispatcher, config = self._bus._dispatcher, self.info.config
        record = Record(directory, config, redact_argv(sys.argv), world) if directory else None
        self.info = dataclasses.replace(
            self.info,
            directory=directory,
            attempt=record.attempt if record else 1,
            world_size=world,
        )
        if record:
            self.kept = Files(record, self._outlet(record, lines.NAME))
        dispatcher.attach(self.kept)
        seen: Counter[str] = Counter()
        for sink in self._chosen if is_main else [LogFile()]:
            seen[name := _name(sink)] += 1
            dispatcher.attach(
                self._outlet(sink, name if seen[name] == 1 else f"{name}#{seen[name]}")
            )
        self.stderr = LossesToStderr(self._bus._new_worker("stderr", "line"))
        dispatcher.attach(self.stderr)
        held = self._held
        self.hold(False)
        opened = (
            Opened(record.earlier.get("training", {}), record.attempt) if record else Opened({})
        )
        for event in [opened, *held]:
            dispatcher.emit(event)

    def hold(self, is_holding: bool) -> None:
        """Keep lines and media until `open`.

        The launcher says that this is not rank 0, but in a sweep it is still a run of its own.
        """
        self._held, self._room = [], _HELD_BYTES * is_holding

    def configure(self, config: Mapping[str, Any]) -> None:
        earlier = self.info.config
        changed = [key for key in config if repr(earlier.get(key, ...)) != repr(config[key])]
        self.info = dataclasses.replace(self.info, config=config)
        if changed:
            keys = text.one_line(text.listed(changed, _NAMED_KEYS))
            self._tell(f"The config has new values for {keys}.")

    def expect(self, total_steps: int) -> None:
        self.info = dataclasses.replace(self.info, total_steps=total_steps)
        self._tell(f"Training is to end at step {total_steps:,}.")

    def _tell(self, said: str) -> None:
        data = {"config": self.info.config, "total_steps": self.info.total_steps}
        self._bus._dispatcher.emit(Note("config", self._position.step, said, data))

    def _outlet(self, sink: Sink, name: str) -> Outlet:
        worker = self._bus._new_worker(f"sink {name}", "row", awaits=_awaits(sink))
        self.outlets[name] = Outlet(sink, worker, self.info, self._position, self._status)
        return self.outlets[name]

    def _hold_note(self, note: Note) -> None:
        if note.kind in ("progress", "message"):  # `Follower` keeps the alerts, errors and rows
            self._keep(note, _NOTE_BYTES + len(note.text))

    def _keep(self, event: Note | MediaRows, nbytes: int) -> None:
        if nbytes <= self._room:
            self._room -= nbytes
            self._held.append(event)


def _name(sink: Sink) -> str:
    return f"Throttled({_name(sink._sink)})" if isinstance(sink, Throttled) else type(sink).__name__


def _awaits(sink: Sink) -> bool:
    methods = [getattr(sink, name, None) for name in ("open", "write", "note", "close")]
    is_async = any(map(inspect.iscoroutinefunction, methods))
    return is_async or (isinstance(sink, Throttled) and _awaits(sink._sink))
