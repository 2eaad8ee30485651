"""Closing the runs on a signal that ends the process, even while the main thread is in native code.

Python runs a signal handler only when the main thread comes back to it, which a hung collective
never does. So a thread listens too, and acts if the handler has not. `faulthandler` wakes that
thread, as it writes to a pipe from inside the signal itself. A handler that the program installs
later displaces both.

Native code that also holds the GIL lets no Python run. Only a SIGKILL ends that program.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import faulthandler
import os
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Final, NoReturn

from evbus._core import descriptors, streams
from evbus._core.bell import Bell

# What schedulers and closed terminals send.
_NAMES: Final = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
NUMBERS: Final[list[int]] = [] if sys.platform == "win32" else [getattr(signal, n) for n in _NAMES]

_HANDLER_GRACE_S: Final = 0.5

# Unlike `signal`, these see native handlers too, and work on any thread.
_get_native: Final = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_native: Final = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_forking = threading.local()


def free() -> list[int]:
    """Those that would now end the process unannounced. Process 1 ignores them."""
    return [number for number in NUMBERS if os.getpid() != 1 and not _get_native(number)]


def die(number: int) -> NoReturn:
    _set_native(number, None)
    os.kill(os.getpid(), number)
    time.sleep(1)
    os._exit(128 + number)  # the program blocks the signal


def hold() -> None:
    """Before a fork. Until the child drops the trap, its signals would be told as the parent's."""
    _forking.held = {*NUMBERS} - signal.pthread_sigmask(signal.SIG_BLOCK, NUMBERS)


def stop_holding() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(_forking, "held", ()))


@contextmanager
def child_handler_held() -> Iterator[None]:
    """Run the program's SIGCHLD handler only after the block.

    A `DataLoader`'s handler raises when a worker is killed, and a scheduler kills those too.
    """
    handler = signal.getsignal(signal.SIGCHLD) if NUMBERS and _is_main_thread() else None
    if not callable(handler):
        yield
        return
    came: list[FrameType | None] = []
    signal.signal(signal.SIGCHLD, lambda _, frame: came.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        if came:
            handler(signal.SIGCHLD, came[-1])


class Trap:
    """Takes the free signals. It calls `on_signal`, on the main thread or else on its own."""

    def __init__(self, on_signal: Callable[[int], None]) -> None:
        self._on_signal = on_signal
        self._handled = Bell()
        self._grace_s = _HANDLER_GRACE_S if _is_main_thread() else 0
        self._hooks = [_Hook(number, self._handle) for number in free()]
        self._thread = threading.Thread(target=self._listen, name="evbus-signals", daemon=True)
        self._thread.start()

    def release(self, *, in_child: bool = False) -> None:
        for hook in self._hooks:
            hook.release(in_child=in_child)
        if not in_child:
            for hook in self._hooks:
                descriptors.close(hook.tell)
            self._thread.join(_HANDLER_GRACE_S)

    def _handle(self, number: int) -> None:
        streams.may_be_locked = True
        self._handled.ring()
        self._on_signal(number)

    def _listen(self) -> None:
        pipes, numbers = select.poll(), {hook.heard: hook.number for hook in self._hooks}
        for heard in numbers:
            pipes.register(heard, select.POLLIN)
        while numbers:
            heard = pipes.poll()[0][0]
            if os.read(heard, 1):
                if not self._handled.wait(self._grace_s):
                    self._on_signal(numbers[heard])
                return
            pipes.unregister(heard)  # `release` has closed the other end
            descriptors.close(heard)
            del numbers[heard]


class _Hook:
    """One signal's handler, and the pipe that tells of the signal."""

    def __init__(self, number: int, on_signal: Callable[[int], None]) -> None:
        self.number, self._on_signal = number, on_signal
        self.heard, self.tell = descriptors.pipe()
        # Programs save SIGTERM's handler and put it back. The others they take only if free.
        self._handler = self._handle if number == signal.SIGTERM else _Unseen(self._handle)
        on_main = _is_main_thread()
        if on_main:
            _signal.signal(number, self._handler)
        file = open(self.tell, "wb", buffering=0, closefd=False)  # noqa: SIM115
        faulthandler.register(number, file, all_threads=False, chain=on_main)
        self._file = weakref.ref(file)  # gone once the program tells `faulthandler` otherwise
        self._native = _get_native(number)

    def release(self, *, in_child: bool) -> None:
        """Give the signal back, unless the program has taken it since."""
        number, has_handler = self.number, self._is_handler()
        is_faulthandlers = _get_native(number) == self._native
        if is_faulthandlers and self._file() is None:
            return
        # `unregister` puts back what it displaced, even over a later handler.
        sigaction, later = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
        sigaction(number, None, later)
        faulthandler.unregister(number)
        if not (is_faulthandlers or has_handler):
            sigaction(number, later, None)
        elif has_handler and (in_child or _is_main_thread()):
            signal.signal(number, signal.SIG_DFL)
        else:
            _set_native(number, None)

    def _is_handler(self) -> bool:
        return _signal.getsignal(self.number) is self._handler

    def _handle(self, number: int, frame: object) -> None:
        if self._is_handler():  # else the program's own handler is calling the one it replaced
            self._on_signal(number)


class _Unseen(int):
    """A handler that `signal.getsignal` reports as `SIG_DFL`, which is 0.

    Lightning, like others, installs its handler for a scheduler's SIGUSR1 only if it sees none.
    """

    handle: Callable[[int, object], None]

    def __new__(cls, handle: Callable[[int, object], None]) -> _Unseen:
        handler = super().__new__(cls, signal.SIG_DFL)
        handler.handle = handle
        return handler

    def __call__(self, number: int, frame: object) -> None:
        self.handle(number, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
