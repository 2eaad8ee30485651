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
_MOST_UNCONFIRMED: Final = 200_000  # values
_MINUTE_S: Final = 65.0  # an SDK's batching can move values a few seconds closer together


class Outbox:
    """Values leave in order, in batches.

    An SDK holds values for a while before it sends them, and loses them if it dies. So a batch that
    it has taken is kept as unconfirmed for `resend_s` seconds, and can be sent again.
    """

    def __init__(self, per_minute: int | None, resend_s: float) -> None:
        self.rows: deque[Values] = deque()
        self.media: deque[tuple[str, Media, int]] = deque()
        self._waiting_values = self._media_bytes = self._lost_rows = 0
        self._resend_s, self._unconfirmed_values = resend_s, 0
        self._unconfirmed: deque[tuple[float, list[Values]]] = deque()
        self._per_minute = per_minute
        self._last_minute: deque[tuple[float, int]] = deque()  # each batch's time and size

    def add(self, rows: Sequence[Row]) -> None:
        scalars = [(row.step, row.time, row.values) for row in rows if row.values]
        self.rows += scalars
        self._waiting_values += _count_values(scalars)
        while self._waiting_values > _MOST_WAITING:
            self._waiting_values -= len(self.rows.popleft()[2])
            self._lost_rows += 1
        for row in media_rows(rows):
            for name, media in row.media.items():
                if self._media_bytes >= MEDIA_BYTES:
                    self._lost_rows += 1
                elif isinstance(media, Media):
                    self._media_bytes += weigh(media)
                    self.media.append((name, media, row.step))

    def batch(self, *, is_last: bool) -> list[Values]:
        """The next values that the limit allows. `is_last` lifts it, as no later minute comes."""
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
        self._waiting_values -= _count_values(batch)
        return batch

    def put_back(self, batch: list[Values]) -> None:
        self.rows.extendleft(reversed(batch))
        self._waiting_values += _count_values(batch)

    def sent(self, batch: list[Values]) -> None:
        now, size = time.monotonic(), _count_values(batch)
        if self._per_minute:
            self._last_minute.append((now, size))
        if self._resend_s:
            self._unconfirmed_values += size
            self._unconfirmed.append((now, batch))
            while self._unconfirmed_values > _MOST_UNCONFIRMED:
                self._unconfirmed_values -= _count_values(self._unconfirmed.popleft()[1])

    def drop_first_media(self) -> None:
        self._media_bytes -= weigh(self.media.popleft()[1])

    def confirm(self) -> None:
        """The SDK is in touch with its server, so it has passed on what it got a while ago."""
        while self._unconfirmed and time.monotonic() - self._unconfirmed[0][0] > self._resend_s:
            self._unconfirmed_values -= _count_values(self._unconfirmed.popleft()[1])

    def resend(self) -> None:
        """The SDK has died, so what it may still have held goes back into the queue."""
        while self._unconfirmed:
            self.put_back(self._unconfirmed.pop()[1])
        self._unconfirmed_values = 0

    def take_lost(self) -> int:
        """How many rows have found no room since the last call."""
        lost, self._lost_rows = self._lost_rows, 0
        return lost

    def unsent(self) -> int:
        """How much is waiting, in rows, which is how the run counts losses."""
        return len({step for step, _, _ in self.rows}) + len({step for _, _, step in self.media})

    def _allowance(self) -> int:
        """How many values may go now."""
        if not self._per_minute:
            return sys.maxsize
        while self._last_minute and time.monotonic() - self._last_minute[0][0] >= _MINUTE_S:
            self._last_minute.popleft()
        return self._per_minute - sum(size for _, size in self._last_minute)


def _count_values(batch: list[Values]) -> int:
    return sum([len(values) for _, _, values in batch])
