"""Closing the runs on SIGTERM, even while the main thread waits in native code.

Python runs a signal handler only when the main thread comes back to it, which a hung collective
never does. So a thread listens too, and acts if the handler has not. `faulthandler` wakes that
thread, as it writes to a pipe from inside the signal itself. A handler that the program installs
later displaces both.

Native code that also holds the GIL lets no Python run. Only a SIGKILL ends that program.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Final, NoReturn

from evbus._core import descriptors
from evbus._core.bell import Bell

_HANDLER_GRACE_S: Final = 0.5

# Unlike `signal`, these see native handlers too, and work on any thread.
_get_native: Final = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_native: Final = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_forking = threading.local()


def is_free() -> bool:
    """Whether SIGTERM would now end the process unannounced. Process 1 ignores it."""
    return sys.platform != "win32" and os.getpid() != 1 and not _get_native(signal.SIGTERM)


def die() -> NoReturn:
    _set_native(signal.SIGTERM, None)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)
    os._exit(128 + signal.SIGTERM)  # the program blocks the signal


def hold() -> None:
    """Before a fork. Until the child drops the trap, its SIGTERM would be told as the parent's."""
    _forking.was_blocked = signal.SIGTERM in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def stop_holding() -> None:
    if not getattr(_forking, "was_blocked", True):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class Trap:
    """Calls `on_signal`, on the main thread or else on its own, until `release`."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal = on_signal
        self._heard = Bell()
        heard, self._tell = descriptors.pipe()
        on_main = _is_main_thread()
        if on_main:
            signal.signal(signal.SIGTERM, self._handle)
        faulthandler.register(signal.SIGTERM, self._tell, all_threads=False, chain=on_main)
        self._native = _get_native(signal.SIGTERM)
        self._thread = threading.Thread(
            target=self._listen, args=(heard, on_main), name="evbus-sigterm", daemon=True
        )
        self._thread.start()

    def release(self, *, in_child: bool = False) -> None:
        """Give the signal back, unless the program has taken it since."""
        has_handler = self._is_handler()
        is_ours = has_handler or _get_native(signal.SIGTERM) == self._native
        # `unregister` puts back what it displaced, even over a later handler.
        sigaction, later = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
        sigaction(signal.SIGTERM, None, later)
        faulthandler.unregister(signal.SIGTERM)
        if not is_ours:
            sigaction(signal.SIGTERM, later, None)
        elif has_handler and (in_child or _is_main_thread()):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        else:
            _set_native(signal.SIGTERM, None)
        if not in_child:
            descriptors.close(self._tell)
            self._thread.join(_HANDLER_GRACE_S)

    def _is_handler(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    def _handle(self, number: int, frame: object) -> None:
        if self._is_handler():  # else the program's own handler is calling the one it replaced
            self._heard.ring()
            self._on_signal()

    def _listen(self, heard: int, has_handler: bool) -> None:
        if not os.read(heard, 1):  # `release` has closed the other end
            descriptors.close(heard)
        elif not self._heard.wait(_HANDLER_GRACE_S if has_handler else 0):
            self._on_signal()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
