"""The run's files of JSON lines."""

from __future__ import annotations

import codecs
import contextlib
from pathlib import Path
from typing import Final

from evbus._rundir import manifest

NAME: Final = "metrics.jsonl"
ALERTS: Final = "alerts.jsonl"


def draft_name(attempt: int) -> str:
    return f"unfinished-{attempt}.jsonl"


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return not start or b'"_attempt"' in start


def encoding(start: bytes) -> str:
    """PowerShell saves files as UTF-16, and Notepad may add a byte order mark."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def make_utf8(path: Path) -> None:
    """Before more lines are appended to a file that someone has saved again."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if encoding(file.read(2)) == "utf-16":
            manifest.replace(path, path.read_text("utf-16", "replace").encode(), durable=True)
