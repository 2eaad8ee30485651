"""How the program ended, learned without hooking `sys.excepthook`."""

from __future__ import annotations

import asyncio
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any, Final

from evbus._exit import signals

# The exit statuses that stand for a signal, as in a handler's `sys.exit(128 + number)`.
_BY_SIGNAL: Final = (130, 143, -2, -15, *(128 + number for number in signals.NUMBERS))

_in_child: list[BaseException] = []


def check_status(status: str | None) -> None:
    if status not in (None, "finished", "failed", "interrupted"):
        raise ValueError(
            f"status={status!r} is not a status; use 'finished', 'failed' or 'interrupted'"
        )


def status_after(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit):
        return "finished"
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return "finished"
        is_stop = error.code in _BY_SIGNAL or _is_from_handler(error)
    else:
        is_stop = isinstance(error, (KeyboardInterrupt, asyncio.CancelledError))
    return "interrupted" if is_stop else "failed"


def _is_from_handler(error: SystemExit) -> bool:
    """As when submitit requeues a job, and exits with -1."""
    handlers = map(signal.getsignal, (signal.SIGINT, *signals.NUMBERS))
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def last_printed() -> BaseException | None:
    """The latest exception that nothing caught. A prompt or a notebook lives on after one."""
    return getattr(sys, "last_value", None)


def at_exit() -> BaseException | None:
    """The exception that is ending the process. Python keeps none for `sys.exit` in a script."""
    if error := _escaped_child() or next(iter(_in_child), None):
        return error
    return None if hasattr(sys, "ps1") else last_printed()


def _escaped_child() -> BaseException | None:
    """Not one that the parent was handling when it forked, which the child seems to handle too."""
    _, error, trace = sys.exc_info()
    return error if trace and trace.tb_frame.f_code.co_name == "_bootstrap" else None


def watch_child(process: Any) -> None:
    """From 3.12, `multiprocessing` has swallowed a child's exception by the time it exits.

    Line events on the one function that catches it show the exception, and cost the rest nothing.
    """
    _in_child.clear()
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is None:
        return

    def on_line(code: object, line: int) -> None:
        if error := _escaped_child():
            _in_child.append(error)

    for tool in (4, 3):  # the two that are not set aside for debuggers, coverage and profilers
        with suppress(ValueError, AttributeError):
            if monitoring.get_tool(tool) != "evbus":
                monitoring.use_tool_id(tool, "evbus")
            monitoring.register_callback(tool, monitoring.events.LINE, on_line)
            monitoring.set_local_events(tool, process._bootstrap.__code__, monitoring.events.LINE)
            return
