"""Writing to the program's standard streams, whatever state they are in."""

from __future__ import annotations

import io
import os
import select
import threading
from contextlib import suppress
from typing import Final, TextIO

from evbus._core.notebook import cell_context

# A signal's handler is closing the runs. It may have interrupted a `print`, which holds the
# stream's lock until the process ends.
may_be_locked = False
_FLUSH_S: Final = 0.1  # how long a line then waits for what the program has printed


def write_line(stream: TextIO | None, text: str) -> None:
    """Write `text` and a newline, from any thread. A missing or broken stream is no error.

    What the stream's encoding lacks is spelled out. Control characters are the caller's concern.
    """
    if stream is not None:
        # A RuntimeError is for a signal handler that interrupted a write to the same stream.
        with suppress(OSError, ValueError, RuntimeError):
            cell_context().run(_write, stream, text + "\n")


def _write(stream: TextIO, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    raw = raw_file(stream)
    if raw is None or "\n".encode(encoding) != b"\n":  # only the stream knows if a BOM is due
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
        return
    # Bytes that a closed pipe refuses would stay in Python's buffer, fail again at exit, and
    # turn the exit status into 120. So ours go around the buffer, after what is already in it.
    if may_be_locked:
        flushing = threading.Thread(target=_try_flush, args=(stream,), daemon=True)
        with suppress(RuntimeError):  # no thread starts while the interpreter exits
            flushing.start()
            flushing.join(_FLUSH_S)
    else:
        stream.flush()
    write_all(raw, text.replace("\n", os.linesep).encode(encoding, "backslashreplace"))


def _try_flush(stream: TextIO) -> None:
    with suppress(OSError, ValueError):
        stream.flush()


def raw_file(stream: object) -> io.RawIOBase | None:
    """The unbuffered file that a stream's text reaches unchanged, if there is one.

    `fileno()` cannot tell: a tee, a gzip file and a notebook's stream all have a descriptor, and
    writing to it would bypass them.
    """
    if type(stream) is not io.TextIOWrapper:
        return None
    raw = getattr(stream.buffer, "raw", stream.buffer)
    return raw if isinstance(raw, io.RawIOBase) else None


def write_all(raw: io.RawIOBase, data: bytes) -> None:
    """Write in one system call where the file allows, so no other writer gets in between."""
    while data:
        written = raw.write(data)
        if written is None:  # full, and some process that shares it made it non-blocking
            select.select([], [raw], [])
        else:
            data = data[written:]
