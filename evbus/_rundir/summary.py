"""Each name's last, lowest and highest value, for a run as `read` shows it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from evbus._rundir import lines, reader, summary_files
from evbus._rundir.arrays import Floats, Ints
from evbus._values.best import Summary


def of_series(steps: Ints, values: Floats) -> Summary:
    last = float(values[-1]), int(steps[-1])
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return Summary(*last, None, None, None, None)
    steps, values = steps[is_finite], values[is_finite]
    low, high = values.argmin(), values.argmax()
    return Summary(*last, values.item(low), steps.item(low), values.item(high), steps.item(high))


def load(directory: Path) -> dict[str, Summary]:
    """Each name's summary, from the newest stored state that the later lines can be added to.

    If there is none, the whole of `metrics.jsonl` is read.
    """
    for stored in summary_files.newest_first(directory):
        if found := _with_later_lines(directory, stored):
            return found
    return _with_later_lines(directory, summary_files.Stored(1, 0, {})) or {}


def last_steps(summaries: Mapping[str, Summary]) -> dict[str, int]:
    return {name: each.last_step for name, each in summaries.items()}


def _with_later_lines(directory: Path, stored: summary_files.Stored) -> dict[str, Summary] | None:
    """Add the lines after `stored` to it. Gives None if one goes back to a step that it has."""
    found = dict(stored.names)
    is_whole = stored.offset and stored.offset == (directory / lines.NAME).stat().st_size
    if is_whole and not any(directory.glob(lines.draft_name("*"))):
        return found
    series = reader.series_since(directory, stored.attempt, stored.offset)
    for name in series.names:
        steps, _, values = series.arrays(name)
        if earlier := found.get(name):
            if steps[0] <= earlier.last_step:
                return None
            known_steps, known_values = zip(*earlier.points(), strict=True)
            steps, values = np.append(known_steps, steps), np.append(known_values, values)
        found[name] = of_series(steps, values)
    return found
