"""Whether a worker tries a failed call again, and when."""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable, Iterator
from typing import Final

from evbus._core.clock import Deadline

# Given the error, the seconds for which the call may hold up those behind it.
Patience = Callable[[BaseException], float]

DISK_FAULTS: Final = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO, errno.EFBIG)

_FIRST_WAIT_S = 0.25
_LONGEST_WAIT_S: Final = 30.0
_LONGEST_DISK_WAIT_S = 2.0
_ROWS_PATIENCE_S = 600.0
_NOTE_PATIENCE_S: Final = 10.0
_MAX_DEPTH: Final = 8


def never(error: BaseException) -> float:
    return 0.0


def always(error: BaseException) -> float:
    return math.inf


def for_files(error: BaseException) -> float:
    return math.inf if may_pass(error) else 0.0


def for_disks(error: BaseException) -> float:
    """A disk that is full or stale is waited for until the end."""
    return math.inf if any(each.errno in DISK_FAULTS for each in _os_errors(error)) else 0.0


def for_rows(error: BaseException) -> float:
    return for_disks(error) or _ROWS_PATIENCE_S * may_pass(error)


def for_notes(error: BaseException) -> float:
    return for_disks(error) or _NOTE_PATIENCE_S * may_pass(error)


class Backoff:
    """The waits between the tries of one call."""

    def __init__(self) -> None:
        self.due = Deadline(0)
        self.is_spent = False  # the run is closing, and the call has had its last wait
        self._began = time.monotonic()
        self._wait_s = _FIRST_WAIT_S

    def has_time(self, patience_s: float) -> bool:
        return time.monotonic() - self._began < patience_s

    def wait_longer(self, error: BaseException) -> None:
        self.due = Deadline(self._wait_s)
        longest_s = _LONGEST_DISK_WAIT_S if for_disks(error) else _LONGEST_WAIT_S
        self._wait_s = min(2 * self._wait_s, longest_s)


def may_pass(error: BaseException) -> bool:
    return any(True for _ in _os_errors(error))


def _os_errors(error: object, depth: int = _MAX_DEPTH) -> Iterator[OSError]:
    """Also as the cause of a client library's own error, or anywhere in a task group's."""
    try:
        if not depth or not isinstance(error, BaseException) or _is_refusal(error):
            return
        inner = list(getattr(error, "exceptions", [error.__cause__]))
    except Exception:  # an exception's attributes are the sink's code too
        return
    if isinstance(error, OSError):
        yield error
    else:
        for each in inner:
            yield from _os_errors(each, depth - 1)


def _is_refusal(error: BaseException) -> bool:
    """An HTTP error, as urllib and requests raise them, that the same request would get again."""
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "code", None))
    return isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
