"""The run's files of JSON lines."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Final

import orjson

from evbus._core.scan import from_utf16, is_utf16
from evbus.sinks._files import replace

NAME: Final = "metrics.jsonl"
ALERTS: Final = "alerts.jsonl"
_LAST_BYTES: Final = 512 * 1024


def draft_name(attempt: int | str) -> str:
    """The file with a draft of the rows of a step or pass that is still open."""
    return f"unfinished-{attempt}.jsonl"


def last_attempt(path: Path) -> int:
    """The attempt that wrote the file's last whole line, or 0 if that cannot be told."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
        return int(orjson.loads(file.read().rsplit(b"\n", 2)[-2])["_attempt"])
    return 0


def is_ours(path: Path) -> bool:
    """Whether evbus wrote this file, as other programs use the name `metrics.jsonl` too."""
    with path.open("rb") as file:
        start = file.read(256)
    return b'"_attempt"' in start.replace(b"\0", b"")  # in UTF-16 too


def make_utf8(path: Path) -> None:
    """Convert a file that someone has saved as UTF-16, so that lines can be appended to it."""
    with contextlib.suppress(OSError):
        with path.open("rb") as file:
            start = file.read(2)
        if is_utf16(start):
            replace(path, [from_utf16(path.read_bytes())], durable=True)
