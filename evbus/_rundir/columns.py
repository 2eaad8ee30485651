"""The points of `metrics.jsonl` as plain doubles, and each name's series among them.

Lines with the same keys go into the same table, so that reading costs one array call for a line.
`Tables` holds all that was read. `Columns` leaves out what is hidden, and gathers a name's points
from its tables only when they are asked for.
"""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np

from evbus._core.checks import MAX_STEP
from evbus._core.scan import Progress, Scan
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.view import View
from evbus._values.points import RESERVED_KEYS

_Keys = tuple[str, ...]
_SPECIAL: Final = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class Tables:
    """For each set of keys, tables with a row per line: the line's number, then its values."""

    def __init__(self) -> None:
        self._tables: dict[_Keys, list[Floats]] = defaultdict(list)

    def __iter__(self) -> Iterator[tuple[_Keys, Floats]]:
        return ((keys, table) for keys, tables in self._tables.items() for table in tables)

    def add(
        self, scan: Scan, *, live: bool, shift: int = 0, progress: Progress | None = None
    ) -> None:
        """Read the lines that are new. `shift` is added to their numbers."""
        new: dict[_Keys, array[float]] = defaultdict(lambda: array("d"))
        for number, entry in scan.entries(live=live, progress=progress):
            if not _is_step(entry.get("_step")):
                scan.skip(number)
                continue
            try:
                new[tuple(entry)].fromlist([number + shift, *entry.values()])
            except (TypeError, OverflowError):  # a value is no float, such as "NaN"
                known = dict(_numbers(entry))
                new[tuple(known)].fromlist([number + shift, *known.values()])
        for keys, block in new.items():
            if block:
                self._append(keys, np.frombuffer(block).reshape(-1, len(keys) + 1))

    def _append(self, keys: _Keys, table: Floats) -> None:
        """Tables of similar size are joined, so following a run for days leaves only a few."""
        tables = self._tables[keys]
        while tables and len(tables[-1]) <= 2 * len(table):
            table = np.concatenate([tables.pop(), table])
        tables.append(table)


def _is_step(value: Any) -> bool:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return is_whole and 0 <= value <= MAX_STEP


def _numbers(entry: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in entry.items():
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e308):
            yield key, value
        elif isinstance(value, str) and value in _SPECIAL:
            yield key, _SPECIAL[value]


class Point(NamedTuple):
    step: int
    time: float
    value: float


class _ShownRows:
    """The rows of one table that are not hidden."""

    def __init__(self, keys: _Keys, table: Floats, view: View) -> None:
        self.keys, self.table = keys, table
        step, time = self.column("_step", 0), self.column("_time", math.nan)
        shown = view.shows(self.column("_attempt", 1), step, time)
        if not shown.all():
            self.table, step, time = table[shown], step[shown], time[shown]
        self.line, self.step, self.time = self.table[:, 0], step, time

    def column(self, key: str, default: float) -> Floats:
        if key in self.keys:
            return self.table[:, self.keys.index(key) + 1]
        return np.full(len(self.table), default)

    @cached_property
    def last_row(self) -> int:
        """The row with the highest step. Of several, it is the one that was written last."""
        rows = (self.step == self.step.max()).nonzero()[0]
        return int(rows[self.line[rows].argmax()])


class _Axis:
    """The steps and times that all names in the same tables share.

    `order` picks rows from the joined tables, so that there is one to a step, in step order.
    """

    def __init__(self, parts: tuple[_ShownRows, ...]) -> None:
        step = np.concatenate([part.step for part in parts])
        self.order: Ints | slice = slice(None)
        if not _rises(step):
            order = step.argsort(kind="stable")
            if not _rises(step[order]):
                order = np.lexsort((np.concatenate([part.line for part in parts]), step))
                order = order[np.append(np.diff(step[order]) != 0, True)]  # each step's last line
            self.order = order
        self.steps: Ints = step[self.order].astype(np.int64)
        self.times: Floats = np.concatenate([part.time for part in parts])[self.order]
        self.steps.flags.writeable = self.times.flags.writeable = False
        self.partial: dict[int, int] = {}
        if any("_ranks" in part.keys for part in parts):
            ranks = np.concatenate([part.column("_ranks", 0) for part in parts])[self.order]
            found = self.steps[ranks > 0].tolist(), ranks[ranks > 0].astype(int).tolist()
            self.partial = dict(zip(*found, strict=True))

    @cached_property
    def lists(self) -> tuple[list[int], list[float]]:
        return self.steps.tolist(), self.times.tolist()


def _rises(steps: Floats) -> bool:
    return bool((steps[1:] > steps[:-1]).all())


class Columns:
    """Each name's points, in step order."""

    def __init__(self, tables: Tables, view: View) -> None:
        # By name: the tables that have it, each with the index of its column.
        self._places: dict[str, dict[_ShownRows, int]] = {}
        self._axes: dict[tuple[_ShownRows, ...], _Axis] = {}
        shown = (_ShownRows(keys, table, view) for keys, table in tables)
        parts = [part for part in shown if len(part.table)]
        for part in sorted(parts, key=lambda part: part.line.min()):
            for index, key in enumerate(part.keys, 1):
                if key not in RESERVED_KEYS:
                    self._places.setdefault(key, {})[part] = index

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def lists(self, name: str) -> tuple[list[int], list[float], list[float], dict[int, int]]:
        """The fields of the name's `Series`, which the caller may change."""
        axis = self._axis(name)
        steps, times = axis.lists  # the copies share their numbers
        return steps[:], times[:], self.arrays(name)[2].tolist(), dict(axis.partial)

    def arrays(self, name: str) -> tuple[Ints, Floats, Floats]:
        axis = self._axis(name)
        values = [part.table[:, index] for part, index in self._places[name].items()]
        return axis.steps, axis.times, np.concatenate(values)[axis.order]

    def last(self, name: str) -> Point:
        places = self._places[name]
        part = max(places, key=lambda part: (part.step[part.last_row], part.line[part.last_row]))
        row = part.last_row
        return Point(int(part.step[row]), float(part.time[row]), part.table.item(row, places[part]))

    def partial(self, name: str) -> Mapping[int, int]:
        """The steps whose point lacks some ranks, each with the number that are in it."""
        return self._axis(name).partial

    def last_steps(self) -> dict[str, int]:
        return {name: self.last(name).step for name in self.names}

    def unfinished(self, name: str) -> list[tuple[int, float]]:
        """The steps and times of the points that only a killed attempt's unfinished rows have.

        The reader gives those rows negative line numbers.
        """
        axis = self._axis(name)
        is_draft = np.concatenate([part.line for part in self._places[name]])[axis.order] < 0
        return list(zip(axis.steps[is_draft].tolist(), axis.times[is_draft].tolist(), strict=True))

    def _axis(self, name: str) -> _Axis:
        parts = tuple(self._places[name])
        if parts not in self._axes:
            self._axes[parts] = _Axis(parts)
        return self._axes[parts]
