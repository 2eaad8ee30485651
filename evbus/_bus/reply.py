"""Waiting for another thread's answer."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TypeVar

from evbus._core.bell import Bell
from evbus._core.clock import Deadline

T = TypeVar("T")


class Reply(Future[T]):
    """A future that one thread awaits without holding its lock.

    A signal handler that flushes or closes in the middle of that wait would otherwise keep the
    lock from the very thread that it then waits for.
    """

    def __init__(self) -> None:
        super().__init__()
        arrival = self._arrival = Bell()
        self.add_done_callback(lambda _: arrival.ring())

    def result(self, timeout: float | None = None) -> T:
        if not self._arrival.wait(timeout):
            raise concurrent.futures.TimeoutError
        self._arrival.ring()  # for a second call
        return super().result()


def answer(future: Future[T], deadline: Deadline) -> T | None:
    """The future's result, or None if there is none by the deadline."""
    try:
        return future.result(deadline.left_s)
    except (concurrent.futures.TimeoutError, concurrent.futures.CancelledError):
        return None


def all_confirm(futures: Iterable[Future[bool]], deadline: Deadline) -> bool:
    answers = [answer(future, deadline) for future in futures]
    return all(answers)
