"""Calling a user's `def` or `async def` from a worker's thread."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from evbus._bus import offload

_this_thread = threading.local()


def serves(owner: object) -> bool:
    """Whether the caller is a sink or subscriber of `owner`, which must not wait for itself."""
    return getattr(_this_thread, "owner", None) is owner


def serves_anyone() -> bool:
    return hasattr(_this_thread, "owner")


class Caller:
    """An `async def` runs on an event loop of its own, so blocking that harms no other."""

    def __init__(self, owner: object, *, awaits: bool) -> None:
        self._owner = owner
        self._portal: BlockingPortal | None = None
        self._cleanup = contextlib.ExitStack()
        if awaits:  # now, because no thread can be started while the interpreter exits
            self._event_loop()

    def __enter__(self) -> None:
        self._claim_thread()

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def call(self, function: Callable[..., Any], *arguments: object) -> None:
        result = function(*arguments)
        if result is None or not inspect.isawaitable(result):
            return
        if (error := self._event_loop().call(_outcome, result)) is not None:
            raise error

    def _event_loop(self) -> BlockingPortal:
        if self._portal is None:
            self._portal = self._cleanup.enter_context(start_blocking_portal())
            self._portal.call(self._claim_thread)
            self._portal.call(offload.use_daemon_threads, self._claim_thread)
        return self._portal

    def _claim_thread(self) -> None:
        _this_thread.owner = self._owner


async def _outcome(awaitable: Awaitable[object]) -> BaseException | None:
    try:
        await awaitable
    except BaseException as error:  # SystemExit would otherwise end the event loop
        return error
    return None
