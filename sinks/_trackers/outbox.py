"""What a tracker has yet to be sent: it is over the rate limit, or the tracker is out of reach."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Final

from evbus._bus.worker import MEDIA_BYTES
from evbus._core.media import Media, weigh
from evbus.sinks._base import Row
from evbus.sinks._rows import media_rows
from evbus.sinks._trackers.client import Values

_BATCH_VALUES: Final = 1000  # what MLflow takes in a request
_MOST_WAITING = 1_000_000  # values
_MOST_IN_DOUBT: Final = 200_000
_MINUTE_S: Final = 65.0  # an SDK's batching can move values a few seconds closer together


class Outbox:
    """Values leave in order. Those that an SDK may not have passed on yet are "in doubt"."""

    def __init__(self, per_minute: int | None, doubt_s: float) -> None:
        self.rows: deque[Values] = deque()
        self.media: deque[tuple[str, Media, int]] = deque()
        self._waiting = self._media_bytes = self._lost = 0
        self._doubt_s, self._doubted = doubt_s, 0
        self._in_doubt: deque[tuple[float, list[Values]]] = deque()
        self._per_minute, self._used = per_minute, 0
        self._spent: deque[tuple[float, int]] = deque()

    def add(self, rows: Sequence[Row]) -> None:
        scalars = [(row.step, row.time, row.values) for row in rows if row.values]
        self.rows += scalars
        self._waiting += _size(scalars)
        while self._waiting > _MOST_WAITING:
            self._waiting -= len(self.rows.popleft()[2])
            self._lost += 1
        for row in media_rows(rows):
            for name, media in row.media.items():
                if self._media_bytes >= MEDIA_BYTES:
                    self._lost += 1
                elif isinstance(media, Media):
                    self._media_bytes += weigh(media)
                    self.media.append((name, media, row.step))

    def batch(self, *, is_last: bool) -> list[Values]:
        """The next values that the limit allows. The last go anyway, as no later minute comes."""
        room = _BATCH_VALUES if is_last else min(self._allowance(), _BATCH_VALUES)
        batch = []
        while self.rows and room > 0:
            step, at, values = self.rows.popleft()
            if len(values) > room:
                items = list(values.items())
                self.rows.appendleft((step, at, dict(items[room:])))
                values = dict(items[:room])
            batch.append((step, at, values))
            room -= len(values)
        self._waiting -= _size(batch)
        return batch

    def put_back(self, batch: list[Values]) -> None:
        self.rows.extendleft(reversed(batch))
        self._waiting += _size(batch)

    def sent(self, batch: list[Values]) -> None:
        now, size = time.monotonic(), _size(batch)
        if self._per_minute:
            self._used += size
            self._spent.append((now, size))
        if self._doubt_s:
            self._doubted += size
            self._in_doubt.append((now, batch))
            while self._doubted > _MOST_IN_DOUBT:
                self._doubted -= _size(self._in_doubt.popleft()[1])

    def drop_first_media(self) -> None:
        self._media_bytes -= weigh(self.media.popleft()[1])

    def confirm(self) -> None:
        """The SDK is in touch with its server, so it has passed on what it got a while ago."""
        while self._in_doubt and time.monotonic() - self._in_doubt[0][0] > self._doubt_s:
            self._doubted -= _size(self._in_doubt.popleft()[1])

    def resend(self) -> None:
        """The SDK has died, with what it still held."""
        while self._in_doubt:
            self.put_back(self._in_doubt.pop()[1])
        self._doubted = 0

    def take_lost(self) -> int:
        """How many rows have found no room since the last call."""
        lost, self._lost = self._lost, 0
        return lost

    def unsent(self) -> int:
        """In rows, as the run counts them."""
        return len({step for step, _, _ in self.rows}) + len({step for _, _, step in self.media})

    def _allowance(self) -> int:
        while self._spent and time.monotonic() - self._spent[0][0] >= _MINUTE_S:
            self._used -= self._spent.popleft()[1]
        return self._per_minute - self._used if self._per_minute else sys.maxsize


def _size(batch: list[Values]) -> int:
    return sum([len(values) for _, _, values in batch])
