"""A stored run as rows again, in step order, a bounded batch at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evbus._cli import loading
from evbus._cli.attempts import since_restart
from evbus._cli.export.job import Job
from evbus._cli.progress import ProgressLine
from evbus._core import text
from evbus._values import rules
from evbus._values.points import Series, new_point
from evbus._values.rows import StepRow, row_of


class Stored:
    """All points of a run in four flat arrays: their steps, times, values and names' indexes."""

    def __init__(self, job: Job) -> None:
        self.history = loading.load(job.directory, job.attempt)
        self.names = [Series(text.encodable(name), at) for at, name in enumerate(self.history)]
        series: list[tuple[NDArray[Any], ...]]
        # Begin with no points, as `concatenate` needs an array even if the run has no series.
        series = [(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty(0, np.int32))]
        for at, name in enumerate(self.history):
            steps, times, values = loading.arrays(self.history, name)
            number = np.full(len(steps), at, np.int32)
            series.append((steps, times, values, number))
        self._step, self._time, self._value, self._name = map(
            np.concatenate, zip(*series, strict=True)
        )
        # Only the steps are sorted here. The other arrays are read through `_order`, a batch at
        # a time.
        self._order = np.argsort(self._step, kind="stable")
        self._step = self._step[self._order]
        self.size = len(self._step)
        self.last_step = int(self._step[-1]) if self.size else 0

    def __str__(self) -> str:
        return f"{text.counted(self.size, 'point')} of {len(self.names):,} series"

    def period(self) -> tuple[float | None, float | None]:
        """When it started and ended, by its attempts, or where those don't say, by its points."""
        attempts = since_restart(loading.shown_attempts(self.history))
        noted = [each[key] for each in attempts for key in ("started", "ended") if key in each]
        times = np.append(self._time, noted)
        times = times[np.isfinite(times) & (times > 0)]
        return (float(times.min()), float(times.max())) if len(times) else (None, None)

    def batches(self, points: int) -> Iterator[list[StepRow]]:
        """Whole steps, of about that many points together. Progress goes to stderr."""
        start, whole = 0, text.counted(self.size, "point")
        with ProgressLine(is_logged=True) as line:
            while start < self.size:
                last = self._step[min(start + points, self.size) - 1]
                end = int(np.searchsorted(self._step, last, "right"))
                yield self._rows(slice(start, end))
                start = end
                line.show(f"Exporting: {end / self.size:.0%} of {whole}")

    def _rows(self, part: slice) -> list[StepRow]:
        """The files keep neither rules nor weights, so each point counts as a plain mean."""
        index, rule = self._order[part], rules.rule("mean", "mean")
        times = np.nan_to_num(self._time[index])
        columns = self._step[part], times, self._name[index], self._value[index]
        rows, cells = [], zip(*[each.tolist() for each in columns], strict=True)
        for step, group in itertools.groupby(cells, operator.itemgetter(0)):
            found = list(group)
            points = [new_point(self.names[name], rule, value, 1.0) for _, _, name, value in found]
            # The first time that is known, as a point may have been added long after its step.
            time = min((cell[1] for cell in found if cell[1]), default=0.0)
            rows.append(row_of(step, time, points))
        return rows
