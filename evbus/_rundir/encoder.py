"""Rows as the lines of `metrics.jsonl`."""

from __future__ import annotations

import orjson

from evbus._values.points import StepRow, is_finite

_dumps = orjson.dumps


def encode(rows: list[StepRow], attempt: int) -> bytes:
    lines = []
    for row in rows:
        entry: dict[str, object] = {
            "_step": row.step,
            "_time": (row.time * 1e6 + 0.5) // 1.0 / 1e6,  # to the microsecond
            "_attempt": attempt,
        }
        if row.ranks:
            entry["_ranks"] = row.ranks
        for point in row.points:
            entry[point.series.name] = point.value if is_finite(point.value) else _word(point.value)
        lines.append(_dumps(entry))
    lines.append(b"")
    return b"\n".join(lines)


def _word(value: float) -> str:
    """Strict JSON has no number for these."""
    return "Infinity" if value > 0 else "-Infinity" if value < 0 else "NaN"
