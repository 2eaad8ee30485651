"""Waking a thread from anywhere, a signal handler included."""

from __future__ import annotations

import threading
from contextlib import suppress


class Bell:
    """A bare lock, as both ready-made ways can hang.

    A signal handler may find the lock of an `Event` taken by the code that it interrupted. And
    before Python 3.13, `SimpleQueue.get` can wait for ever if its time-out passes as it begins.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it has rung already
            self._silence.release()

    def wait(self, timeout_s: float | None) -> bool:
        """Whether it has rung since the last wait."""
        return self._silence.acquire(timeout=-1 if timeout_s is None else timeout_s)
