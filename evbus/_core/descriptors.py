"""File descriptors whose closing tells the world that this process is gone.

A forked child closes its copies, so that a loader worker that lingers neither holds its parent's
lock nor makes its parent seem alive.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

_ours: set[int] = set()
_forking = threading.RLock()  # no fork may fall between opening one and listing it


def open_file(path: Path, flags: int) -> int:
    with _forking:
        fd = os.open(path, flags, 0o666)
        _ours.add(fd)
    return fd


def pipe() -> tuple[int, int]:
    with _forking:
        ends = os.pipe()
        _ours.update(ends)
    return ends


def close(fd: int | None) -> None:
    with _forking, suppress(OSError):
        if fd is not None and fd in _ours:
            _ours.remove(fd)
            os.close(fd)


def no_fork() -> AbstractContextManager[object]:
    """For `subprocess.Popen`, which would wait on a pipe that a forked loader worker had copied."""
    return _forking


def spawn_shell(script: str, args: Sequence[str], *, stdin: int, stdout: int, group: int) -> int:
    """Start `sh`, in process group `group` (0 for its own), and give its pid.

    Not `subprocess`, which waits on a pipe that a loader worker forked at the same moment would
    hold open for as long as it lives.
    """
    files = [
        (os.POSIX_SPAWN_DUP2, stdout, 1),
        (os.POSIX_SPAWN_DUP2, stdin, 0),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
    ]
    command = ["sh", "-c", script, *args]
    path = {"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])}
    return os.posix_spawn(
        "/bin/sh", command, path, file_actions=files, setpgroup=group, setsigmask=()
    )


def end_shell(pid: int) -> None:
    with suppress(OSError):
        # If the program has reaped it, this raises, and the pid is no longer ours to kill.
        if os.waitpid(pid, os.WNOHANG) == (0, 0):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _in_child() -> None:
    for fd in list(_ours):
        close(fd)
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_in_child
    )
