"""Writing files so that no failure damages a record."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Final

from evbus._core.clock import Deadline

INDEX: Final = ".index"  # in a run directory: files that only save time

_FLAGS: Final = os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_COPY_BYTES: Final = 1 << 20
_RENAME_PATIENCE_S: Final = 1.0

# For `Spacing`. Between two saves, the large file grows by this many times the small one's size, so
# that saving is a small part of all writing.
_GROWTH: Final = 16
_REST_S = 10.0  # the least time between two saves
_MOST_BYTES: Final = 8 * 1024 * 1024  # unless the large file has grown by this much more


class AppendFile:
    """Unbuffered, so nothing is lost at a kill, and nothing is written twice after a fork.

    A file that is removed while it is open is put back, with all that it held.
    """

    def __init__(
        self,
        path: Path,
        *,
        of_lines: bool,
        before_open: Callable[[], None] = lambda: None,
        when_cut: Callable[[int], None] = lambda lost_bytes: None,
    ) -> None:
        """`when_cut` is told how many bytes are gone if someone else has shortened the file."""
        self.path = path
        self._of_lines = of_lines
        self._before_open, self._when_cut = before_open, when_cut
        self._end = 0  # the file's size after the last write
        self._fd: int | None = None
        self._identity = 0, 0  # of the open file: its device and inode
        # The sizes that the file may have after a failed write that could not be cut off.
        self._torn_sizes: range | None = None

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def append(self, data: bytes | bytearray) -> int:
        """Write all of `data` and give its offset, or raise with the file as it was."""
        fd, start = self._open_at_path()
        if start < self._end:  # on a network file system, `stat` may give an old size
            start = os.lseek(fd, 0, os.SEEK_END)
        if start < self._end:
            lost, self._end = self._end - start, start
            self._when_cut(lost)
        try:
            write_all(fd, data)
        except OSError:
            if not _truncate(fd, start):
                self._torn_sizes = range(start, start + len(data) + 1)
            self.close()  # a stale handle stays stale, so the next try opens the file anew
            raise
        self._end = start + len(data)
        return start

    def restore(self) -> None:
        """Put the file back now if it was removed, and create none that was never written."""
        if self._fd is not None:
            self.append(b"")

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _open_at_path(self) -> tuple[int, int]:
        """A descriptor of the file that is at `path` now, and the file's size."""
        if self._fd is not None:
            with contextlib.suppress(OSError):
                found = os.stat(self.path)
                if (found.st_dev, found.st_ino) == self._identity:
                    return self._fd, found.st_size
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._before_open()
        fd = os.open(self.path, _FLAGS, 0o666)
        try:
            self._repair(fd)
            held = os.fstat(fd)
        except OSError:
            os.close(fd)
            raise
        self.close()
        self._fd, self._torn_sizes, self._identity = fd, None, (held.st_dev, held.st_ino)
        return fd, held.st_size

    def _repair(self, fd: int) -> None:
        """In a file that was just opened, cut off a failed write, or put back what was removed."""
        size = os.fstat(fd).st_size
        if self._torn_sizes and size in self._torn_sizes:
            os.ftruncate(fd, self._torn_sizes.start)
        elif self._fd is not None and not size:
            try:
                for chunk in self._content(self._fd):
                    write_all(fd, chunk)
            except OSError:
                _truncate(fd, 0)  # so that the next try starts the copy again
                raise
        if self._of_lines and _last_byte(fd) not in (b"", b"\n"):
            write_all(fd, b"\n")  # so that a torn line spoils no other

    def _content(self, fd: int) -> Iterator[bytes]:
        try:
            os.lseek(fd, 0, os.SEEK_SET)
            while chunk := os.read(fd, _COPY_BYTES):
                yield chunk
        except OSError as error:  # as on NFS, when another host removed it
            self.close()
            reason = f"{self.path} was removed, and what it held is lost ({error.strerror})"
            raise OSError(error.errno, reason) from None


def replace(
    path: Path, parts: Iterable[bytes | bytearray], *, durable: bool = False, temporary: str = ""
) -> None:
    """Readers see the old file or the new one, whole; if `durable`, also after a power cut."""
    draft = path.with_name(temporary or f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            if durable:
                with contextlib.suppress(OSError):  # not every file system can
                    os.fsync(file.fileno())
        rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def rename(draft: Path, path: Path) -> None:
    """Windows refuses a rename while anyone reads either file, so there it is tried again."""
    patience = Deadline(_RENAME_PATIENCE_S if os.name == "nt" else 0)
    while not patience.passed:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(0.01)
    return os.replace(draft, path)


class Spacing:
    """Says when to save a small file, such as an index, that sums up a large and growing one.

    A save costs as much as appending hundreds of rows. So it waits until the large file has grown
    enough, and in a quick loop also until enough time has passed.
    """

    def __init__(self, least_bytes: int, due: int = 0) -> None:
        self._least_bytes, self._due = least_bytes, due
        self._rest = Deadline(0)

    def is_due(self, offset: int) -> bool:
        return offset >= self._due and (self._rest.passed or offset >= self._due + _MOST_BYTES)

    def saved(self, offset: int, size: int) -> None:
        self._due, self._rest = offset + max(self._least_bytes, _GROWTH * size), Deadline(_REST_S)


def thinned(offsets: list[int]) -> list[int]:
    """Of rising offsets, keep the oldest for each power of two in the distance from the last.

    That leaves the first, the last, and ever fewer between as they get older.
    """
    oldest = {(offsets[-1] - offset).bit_length(): offset for offset in reversed(offsets)}
    return sorted(oldest.values())


def write_all(fd: int, data: bytes | bytearray | memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def _truncate(fd: int, size: int) -> bool:
    try:
        os.ftruncate(fd, size)
    except OSError:
        return False
    return True


def _last_byte(fd: int) -> bytes:
    os.lseek(fd, max(os.fstat(fd).st_size - 1, 0), os.SEEK_SET)
    return os.read(fd, 1)
