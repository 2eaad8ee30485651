"""Between the rows that travel on the bus and the `Row`s that a sink is given."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from evbus._values import rules
from evbus._values.points import Series, new_point
from evbus._values.rows import StepRow, row_of
from evbus.sinks._base import Row


class Rows(Sequence[Row]):
    """Builds each `Row` when it is asked for, so no sink can spoil another's."""

    def __init__(self, rows: list[StepRow], *, is_thinned: bool = False) -> None:
        self._rows = rows
        self._is_thinned = is_thinned

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        found = self._rows[index]
        return list(map(_public, found)) if isinstance(index, slice) else _public(found)

    def __iter__(self) -> Iterator[Row]:
        return map(_public, self._rows)

    def __add__(self, later: Rows) -> Rows:
        return Rows(self._rows + later._rows) if isinstance(later, Rows) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        """A sink may pass its rows on to another process."""
        return list, (list(self),)


def step_rows(rows: Sequence[Row]) -> list[StepRow]:
    """The scalars of any rows, in the form that compiled code reads."""
    if isinstance(rows, Rows):
        return rows._rows
    series = functools.cache(Series)
    return [
        row_of(
            row.step,
            row.time,
            [
                new_point(
                    series(str(name)),
                    rules.parse(row.reducers.get(name, "mean"), None),
                    float(value),
                    float(row.weights.get(name, 1.0)),
                    row.step,
                )
                for name, value in row.values.items()
            ],
        )
        for row in rows
        if row.values
    ]


def are_as_recorded(rows: Sequence[Row]) -> bool:
    """Whether their scalars come straight from the run, and so are those in `metrics.jsonl`."""
    return not (rows._is_thinned if isinstance(rows, Rows) else any(row.values for row in rows))


def times(rows: Sequence[Row]) -> list[float]:
    """Each row's time, without the cost of building a `Row` for it."""
    return [row.time for row in (rows._rows if isinstance(rows, Rows) else rows)]


def media_rows(rows: Sequence[Row]) -> list[Row]:
    """The rows that have media. `Rows` hold only scalars, so they need not be built to see that."""
    return [] if isinstance(rows, Rows) else [row for row in rows if row.media]


def _public(row: StepRow) -> Row:
    values, weights, reducers = {}, {}, {}
    for place, column in enumerate(row.columns):
        name = column.series.name
        values[name], weights[name] = row.value(place), row.weight(place)
        reducers[name] = column.rule.reduce
    return Row(row.step, row.time, values, weights, reducers)
