"""`trace-<attempt>.json`: the newest steps and spans, by column."""

from __future__ import annotations

import contextlib
from pathlib import Path

from evbus.sinks._files import replace

STEP_START, BATCH_END, SPAN = "step_start", "batch_end", "span"


def name(attempt: int) -> str:
    return f"trace-{attempt}.json"


def save(directory: Path, attempt: int, content: bytes) -> None:
    """A disk that fails is reported for `metrics.jsonl`, whose rows must not wait behind this."""
    with contextlib.suppress(OSError):
        replace(directory / name(attempt), [content])
