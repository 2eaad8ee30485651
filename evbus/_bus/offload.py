"""`asyncio.to_thread`, and name look-ups, for the event loop of a sink or subscriber.

asyncio's own pool refuses work once the program has ended, which is when the last rows go out, and
the process cannot exit while one of its threads hangs.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Final

_MAX_THREADS: Final = 32


def use_daemon_threads(on_start: Callable[[], None]) -> None:
    """For the running loop, which must be evbus's own. Each thread first calls `on_start`."""
    loop = asyncio.get_running_loop()
    in_executor, slots = loop.run_in_executor, asyncio.Semaphore(_MAX_THREADS)

    async def in_thread(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        future: Future[Any] = Future()

        def work() -> None:
            on_start()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

        async with slots:
            try:
                threading.Thread(target=work, name="evbus-offload", daemon=True).start()
            except RuntimeError:  # Python 3.12 starts no thread while it exits
                work()
            return await asyncio.wrap_future(future)

    def run_in_executor(executor: Executor | None, function: Any, *args: Any) -> Any:
        if executor is not None:
            return in_executor(executor, function, *args)
        return loop.create_task(in_thread(function, args))

    loop.run_in_executor = run_in_executor  # type: ignore[method-assign, assignment]
