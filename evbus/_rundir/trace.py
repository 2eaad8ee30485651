"""`trace-<attempt>.json`: the newest steps and spans, by column."""

from __future__ import annotations

STEP_START, BATCH_END, SPAN = "step_start", "batch_end", "span"


def name(attempt: int) -> str:
    return f"trace-{attempt}.json"
