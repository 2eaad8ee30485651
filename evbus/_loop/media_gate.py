"""Putting the media of a `log` call in the queue, as far as there is room."""

from __future__ import annotations

from evbus._bus import worker
from evbus._bus.compact import Logged, MediaLogged, stamp
from evbus._bus.internal import Handlers
from evbus._core.media import Media, weigh
from evbus._loop.state import RunState


class MediaGate:
    """Callers count the bytes that go in, and the bus's thread those that come out."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._added = self._removed = 0

    def handlers(self) -> Handlers:
        return {MediaLogged: self._remove}

    def publish(self, call: Logged, named: dict[str, Media]) -> None:
        """The media gets the step of `call`."""
        kept = {name: item for name, item in named.items() if self._admit(item)}
        event = MediaLogged(kept, len(named) - len(kept))
        stamp(event, call.time, call.in_pass)
        event.step, event.moves_step, event.named_by = call.step, call.moves_step, call.named_by
        event.is_bare = call.is_bare and not call.columns  # else the scalars end the step
        self._state.dispatcher.post(event)
        if event.refused:
            said = "media is logged faster than it can be taken, so some is lost; log less of it"
            self._state.lose(0, said)  # `Steps` counts the items

    def _admit(self, item: Media) -> bool:
        """Anything fits while there is room at all, so no item is too large to be logged."""
        nbytes = weigh(item)  # first, so that no other thread runs in the middle of the sum
        has_room = self._added - self._removed < worker.MEDIA_BYTES
        self._added += nbytes * has_room
        return has_room

    def _remove(self, event: MediaLogged) -> None:
        self._removed += sum(map(weigh, event.media.values()))
