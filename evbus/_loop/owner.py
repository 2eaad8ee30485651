"""The asyncio task, or else the thread, that runs a loop."""

from __future__ import annotations

import asyncio
import threading


def of_this_call() -> object:
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    return task or threading.get_ident()


def is_at_work_elsewhere(owner: object) -> bool:
    return owner != of_this_call() and not (isinstance(owner, asyncio.Task) and owner.done())
