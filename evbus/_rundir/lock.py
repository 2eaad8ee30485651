"""One writer per directory, and telling a live writer from one that vanished."""

from __future__ import annotations

import errno
import os
import platform
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from evbus._core import descriptors

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

NAME: Final = ".lock"
_PATIENCE_S: Final = 1.0  # a reader holds the lock for a moment, and so may a dying writer
_SILENCE_S: Final = 600.0  # with no change to the files, after which a writer counts as gone


class Lock:
    """Held until `release` or the process's death, and never by its forked children."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / NAME
        self._fd: int | None = None

    def acquire(self) -> bool | None:
        """Take the lock, or take it again if its file was removed or replaced.

        Gives False if another process has it, and None if the file system has no locks.
        """
        with suppress(OSError):
            if self._fd is not None and os.path.samestat(os.fstat(self._fd), self._path.stat()):
                return True
        self.release()
        self._fd = descriptors.open_file(self._path, os.O_RDWR | os.O_CREAT)
        give_up = time.monotonic() + _PATIENCE_S
        while (got := _try_lock(self._fd, exclusive=True)) is False and time.monotonic() < give_up:
            time.sleep(0.02)
        if not got:
            self.release()
        return got

    def release(self) -> None:
        descriptors.close(self._fd)
        self._fd = None


def identity() -> str | None:
    """What tells this process from any other, on Linux: boot, pid namespace, pid, start time."""
    return _identity(os.getpid())


def is_alive(environment: Mapping[str, Any]) -> bool | None:
    """Whether the process that recorded `environment` exists.

    Gives None if that cannot be told, as for a process on another host or in another container.
    """
    pid, theirs, ours = environment.get("pid"), environment.get("process"), identity()
    if type(pid) is not int or environment.get("host") != platform.node():
        return None
    if isinstance(theirs, str) and ours:
        boot, namespace, *_ = f"{theirs} ?".split()  # padded, in case it was edited to one word
        our_boot, our_namespace, *_ = ours.split()
        if boot != our_boot:
            return False
        return _identity(pid) == theirs if namespace == our_namespace else None
    if sys.platform == "win32":  # where signal 0 is Ctrl-C
        return None
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def has_writer(directory: Path, environment: Mapping[str, Any]) -> bool:
    """Whether a process is still writing the directory.

    The lock tells best. Without one, look for the process, and failing that, see whether the files
    still change.
    """
    is_free = None
    with suppress(OSError):
        fd = descriptors.open_file(directory / NAME, os.O_RDONLY)
        is_free = _try_lock(fd, exclusive=False)
        descriptors.close(fd)
    if is_free is not None:
        return not is_free
    if (alive := is_alive(environment)) is not None:
        return alive
    changed = max(path.stat().st_mtime for path in directory.glob("*.json*"))
    return time.time() - changed < _SILENCE_S


def _try_lock(fd: int, *, exclusive: bool) -> bool | None:
    """Never waits. The result means what that of `Lock.acquire` does."""
    if sys.platform == "win32":  # which has no shared lock
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            return None if error.errno == errno.EINVAL else False
        return True
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _identity(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else f"{boot} {namespace} {pid} {int(fields[18])}"
