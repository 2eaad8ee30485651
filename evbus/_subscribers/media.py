"""One item of media per name and step, and the moment that it goes out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from evbus._bus.compact import LoopInfo, MediaLogged
from evbus._bus.internal import Drained, Emit, Flush, Handlers, StepSet
from evbus._core.media import Media, weigh
from evbus._subscribers.events import Ending, MediaRows
from evbus._subscribers.position import Position
from evbus.sinks._base import Row

_HELD_BYTES = 32 * 1024 * 1024
_WRITE_BYTES: Final = 512 * 1024  # scalars wait for one such write at most


class _Entry(NamedTuple):
    step: int
    name: str
    in_pass: LoopInfo | None
    time: float
    item: Media


class MediaSteps:
    """Holds media while its step or pass is open, so that a later item replaces it unencoded."""

    def __init__(self, emit: Emit, position: Position) -> None:
        self._emit, self._position = emit, position
        self._held: dict[tuple[int, str], _Entry] = {}

    def handlers(self) -> Handlers:
        return {
            MediaLogged: self._hold,
            Drained: self._send_finished,
            Flush: self._send_all,
            StepSet: self._send_all,
            Ending: self._send_all,
        }

    def _hold(self, event: MediaLogged) -> None:
        for name, item in () if self._position.has_ended else event.media.items():
            entry = _Entry(event.step, name, event.in_pass, event.unix_time, item)
            self._held[event.step, name] = entry

    def _send_finished(self, _: Drained) -> None:
        if entries := self._held:
            self._held = {key: entry for key, entry in entries.items() if self._is_open(entry)}
            if sum(weigh(entry.item) for entry in self._held.values()) > _HELD_BYTES:
                self._held = {}
            for write in _writes(entry for key, entry in entries.items() if key not in self._held):
                self._emit(write)

    def _send_all(self, _: object) -> None:
        entries, self._held = self._held, {}
        for write in _writes(entries.values()):
            self._emit(write)

    def _is_open(self, entry: _Entry) -> bool:
        position = self._position
        if entry.in_pass is not None:
            return entry.in_pass in position.passes
        return position.in_step and entry.step == position.current


def _writes(entries: Iterable[_Entry]) -> Iterator[MediaRows]:
    group: list[_Entry] = []
    nbytes = 0
    for entry in entries:
        group.append(entry)
        nbytes += weigh(entry.item)
        if nbytes >= _WRITE_BYTES:
            yield MediaRows(_rows(group), nbytes)
            group, nbytes = [], 0
    if group:
        yield MediaRows(_rows(group), nbytes)


def _rows(entries: list[_Entry]) -> list[Row]:
    by_step: dict[int, list[_Entry]] = {}
    for entry in entries:
        by_step.setdefault(entry.step, []).append(entry)
    return [
        Row(step, max(e.time for e in same), {}, media={e.name: e.item for e in same})
        for step, same in by_step.items()
    ]
