"""What the drop-ins share: a bus, one worker for the writing, and the ending of both."""

from __future__ import annotations

from typing import Final

from evbus._bus.bus import Bus, print_alert
from evbus._bus.internal import Handlers
from evbus._core.clock import Deadline
from evbus._exit import endings

_TIMEOUT_S: Final = 30.0
_ABANDONED_WAIT_S: Final = 0.5  # for all of them together

# Those whose drop-in was let go unclosed. Closing waits for threads, which `__del__` must not do,
# so the next drop-in that opens closes them.
_abandoned: set[Background] = set()


def close_abandoned() -> None:
    """Those that soon have written all; the others stay. Hold no lock, as a worker may need it."""
    deadline = Deadline(_ABANDONED_WAIT_S)
    for each in _abandoned.copy():
        is_hopeless = each._worker.is_failing or each._worker.stuck_s() > _ABANDONED_WAIT_S
        if not (is_hopeless or each._bus._would_wait_for_itself()) and each.flush(deadline.left_s):
            _abandoned.discard(each)
            each.close()


class Background:
    """A drop-in's threads, from `_start` until it is closed or the program ends."""

    def __init__(self) -> None:
        self.is_open = False  # the threads take what is posted
        self.is_copy = False  # in a forked child, which must not write to the parent's files
        self._has_started = False
        self._bus = Bus._owned(print_alert)
        self._ending = endings.Ending(self._end, self._disown)

    def flush(self, timeout_s: float = _TIMEOUT_S) -> bool:
        """Whether the worker has done all that was posted, in that time."""
        return self._has_started and self._bus._flush(Deadline(timeout_s))

    def close(self) -> None:
        self._ending.close("finished")

    def abandon(self) -> None:
        """For the drop-in's `__del__`."""
        if self.is_open:
            _abandoned.add(self)

    def _start(self, label: str, noun: str, handlers: Handlers) -> None:
        """The `handlers` run on the bus's thread, and offer jobs to the worker."""
        self._worker = self._bus._new_worker(label, noun)
        for kind, handler in handlers.items():
            self._bus._dispatcher.subscribe(kind, handler)
        try:
            self._bus._dispatcher.start()
        except BaseException:
            self._worker.stop()
            raise
        self.is_open = self._has_started = True
        self._ending.watch()

    def _finish(self, deadline: Deadline) -> None:
        """End the worker, and report what was lost. The bus has handed everything over."""
        raise NotImplementedError

    def _end(self, status: str, error: BaseException | None) -> None:
        if self.is_open:
            self.is_open = False
            deadline = Deadline(_TIMEOUT_S)
            self._bus._flush(deadline, [])
            self._bus._dispatcher.stop(deadline)
            self._finish(deadline)

    def _disown(self) -> None:
        self.is_open, self.is_copy = False, True
        self._bus._disown()
