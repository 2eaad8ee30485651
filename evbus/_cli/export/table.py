"""`--to csv`."""

from __future__ import annotations

import json
import math
from typing import Final

import orjson

from evbus._cli.export.job import Job
from evbus._cli.export.stored import Stored
from evbus._core import text
from evbus._values.rows import StepRow

_CELLS: Final = 500_000  # at a time


def export(job: Job) -> None:
    run = Stored(job)
    names = [series.name for series in run.names]
    with job.file("metrics.csv", str(run)) as file:
        file.write(",".join(["_step", "_time", *map(_heading, names)]).encode() + b"\n")
        for rows in run.batches(max(_CELLS // (len(names) + 2), 1)):
            file.write(b"".join([_line(row, len(names)) for row in rows]))


def _heading(name: str) -> str:
    """A spreadsheet takes `=A1` for a formula and `1/2` for a date, unless `'` comes first.

    Every heading is quoted, since some locales split at `;` or a tab too.
    """
    name = text.one_line(name)
    mark = "" if name[:1].isalpha() or name[:1] == "_" else "'"
    return '"' + mark + name.replace('"', '""') + '"'


def _line(row: StepRow, names: int) -> bytes:
    cells = [b""] * names
    for point in row.points:
        cells[point.series.index] = _number(point.value)
    return b"%d,%b,%b\n" % (row.step, _number(row.time), b",".join(cells))


def _number(value: float) -> bytes:
    return orjson.dumps(value) if math.isfinite(value) else json.dumps(value).encode()
