"""Closing each run exactly once: when asked, at exit, on a signal, or to reuse its directory."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from evbus._core.cause import Signalled
from evbus._exit import outcome, signals

# What an `atexit` handler would be too late to close, such as a tracker's SDK.
impatient: weakref.WeakSet[object] = weakref.WeakSet()
is_over = False  # the exit handler has run, so nothing would close what opens now
_open: list[Ending] = []
_traps: list[signals.Trap] = []  # at most one
_trapping = threading.RLock()
_terminating: set[int] = set()  # the threads that are acting on a signal
_signal = 0  # the first that has come
_finalizer_pid: int | None = None


class Ending:
    """The end of one run or bus."""

    def __init__(
        self,
        end: Callable[[str, BaseException | None], None],
        disown: Callable[[], None],
        directory: Path | None = None,
    ) -> None:
        self.directory = directory
        self._end, self._disown = end, disown
        self._earlier_error = outcome.last_printed()
        self._claims: list[tuple[int, object]] = []
        self._is_done = False  # not an `Event`, whose lock a signal handler could find taken

    def watch(self) -> None:
        """Close it if the program does not."""
        with _trapping:
            _open.append(self)
            _close_with_child()
            _close_before_sdks()
            take_signals()

    def close(self, status: str, error: BaseException | None = None) -> None:
        """The first call does it, and a call from another thread waits for that one."""
        if not self._is_done:
            with signals.child_handler_held():
                self._close_once(status, error)

    def _close_once(self, status: str, error: BaseException | None) -> None:
        claim = threading.get_ident(), object()
        self._claims.append(claim)  # with no lock, as a signal handler may call this
        if self._claims[0] is claim:
            try:
                self._end(status, error)
            finally:
                self._forget()
                _obey_signal()
        elif not self._is_closing_here():
            while not self._is_done:
                time.sleep(0.01)
            _obey_signal()

    def close_after(self, error: BaseException | None) -> None:
        error = None if error is self._earlier_error else error
        self.close(outcome.status_after(error), error)

    def disown(self) -> None:
        """This is a copy, and the original does the closing."""
        self._is_done = True
        self._disown()

    def _is_closing_here(self) -> bool:
        return bool(self._claims) and self._claims[0][0] == threading.get_ident()

    def _forget(self) -> None:
        self._is_done = True
        with _trapping:
            if self in _open:
                _open.remove(self)
            if not _open and not _signal:
                _release_trap()


def close_run_in(directory: Path) -> None:
    """As when a notebook cell runs again. A run's directory is a real path."""
    for ending in _open[:]:
        if ending.directory == directory:
            ending.close_after(outcome.last_printed())


def take_signals() -> None:
    """Those that are free. Call it again after a trainer that resets them when it ends."""
    with _trapping:
        if _open and not _signal and signals.free():
            _release_trap()
            _traps.append(signals.Trap(_terminate))


def _release_trap() -> None:
    while _traps:
        _traps.pop().release()


@signals.child_handler_held()
def _terminate(number: int) -> None:
    global _signal
    _signal = _signal or number
    if any(ending._is_closing_here() for ending in _open):
        return  # the handler interrupted `close`, which comes back here when it is done
    _terminating.add(threading.get_ident())
    try:
        for ending in _open[::-1]:
            ending.close("interrupted", Signalled(_signal))
    finally:
        signals.die(_signal)


def _obey_signal() -> None:
    """One that came during a `close`, or that another thread is acting on."""
    if _signal and threading.get_ident() not in _terminating:
        _terminate(_signal)


@signals.child_handler_held()
def _at_exit() -> None:
    global is_over
    is_over, error = True, outcome.at_exit()
    for ending in _open[::-1]:
        ending.close_after(error)
    _obey_signal()


def _close_before_sdks() -> None:
    """Tracker SDKs end in these hooks, which run before `atexit`, the newest first."""
    if impatient:
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(_at_main_thread_end)  # type: ignore[attr-defined]


def _at_main_thread_end() -> None:
    """Only if a tracker needs it, as the program's exit handlers can then no longer log."""
    pooled = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    may_train = any(
        not (thread.daemon or thread is threading.current_thread() or thread in pooled)
        for thread in threading.enumerate()
    )
    if impatient and not may_train:
        _at_exit()


def _close_with_child() -> None:
    """A `multiprocessing` child may end without `atexit`, but it runs that module's finalizers."""
    global _finalizer_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and _finalizer_pid != os.getpid():
        from multiprocessing.util import Finalize

        _finalizer_pid = os.getpid()
        Finalize(None, _at_exit, exitpriority=1000)
        outcome.watch_child(multiprocessing.current_process())


def _in_forked_child() -> None:
    global _trapping, _signal
    _trapping, _signal = threading.RLock(), 0
    _terminating.clear()
    while _traps:
        _traps.pop().release(in_child=True)
    signals.stop_holding()
    while _open:
        _open.pop().disown()


atexit.register(_at_exit)  # at import, so that the program's own exit handlers can still log
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=signals.hold, after_in_parent=signals.stop_holding, after_in_child=_in_forked_child
    )
