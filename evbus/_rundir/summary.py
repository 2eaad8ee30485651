"""Each name's last, lowest and highest value."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from evbus._rundir import reader
from evbus._rundir.arrays import Floats, Ints
from evbus._values import best


class Summary(NamedTuple):
    """`min` and `max` are of the finite values, each at its first step, or None without any."""

    last: float
    last_step: int
    min: float | None
    min_step: int | None
    max: float | None
    max_step: int | None

    def best(self, name: str) -> tuple[float, int] | None:
        """The value and its step, if the name tells which way is better."""
        way = best.direction(name)
        value, step = (self.min, self.min_step) if way == "min" else (self.max, self.max_step)
        return None if way is None or value is None or step is None else (value, step)


def of_series(steps: Ints, values: Floats) -> Summary:
    last = float(values[-1]), int(steps[-1])
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return Summary(*last, None, None, None, None)
    steps, values = steps[is_finite], values[is_finite]
    low, high = values.argmin(), values.argmax()
    return Summary(*last, values.item(low), steps.item(low), values.item(high), steps.item(high))


def load(directory: Path) -> dict[str, Summary]:
    """By name, for the run as `read` shows it."""
    series = reader.load(directory, None)._series
    return {name: of_series(*series.arrays(name)[::2]) for name in series}
