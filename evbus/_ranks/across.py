# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Combining the ranks' values of one name, by its `across` rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from evbus._values import rules
from evbus._values.points import Column, Point, Series, combined, new_point
from evbus._values.rows import StepRow


class Across:
    """One name's value. The ranks are added in their order, and the lowest one's rule holds.

    A rate is the ranks' amounts, combined, over the longest of their times.
    """

    def __init__(self, column: Column, value: float, weight: float) -> None:
        self._column, self._rule = column, column.rule
        self._is_norm = column.rule.across == "norm"
        self._first, self._count = value, 1
        self._total = self._amount(value, weight)
        self._weights = weight if column.rule.is_logged else 1.0
        self._longest = weight

    def add(self, value: float, weight: float) -> None:
        share = weight if self._rule.is_logged else 1.0
        amount = self._amount(value, weight)
        self._total = combined(self._rule.across_reducer, self._total, self._weights, amount, share)
        self._weights += share
        self._longest = max(self._longest, weight)
        self._count += 1

    def point(self) -> Point:
        value = math.sqrt(self._total) if self._is_norm else self._total
        if self._rule.is_rate:
            value = value / self._longest if self._longest else math.nan
        if self._count == 1:
            value = self._first
        weight = self._weights if self._rule.is_logged else self._longest
        return new_point(self._column.series, self._rule, value, weight)

    def _amount(self, value: float, weight: float) -> float:
        amount = value * weight if self._rule.is_rate else value
        return amount * amount if self._is_norm else amount


def combine_rows(rows: list[StepRow]) -> dict[Series, Across]:
    """The ranks' rows of one step, in the order of their ranks. No row has a name twice."""
    found: dict[Series, Across] = {}
    columns: list[Column] = []
    placed: list[Across] = []  # for each of those, as most ranks' rows have the same
    for row in rows:
        if row.columns is columns:
            block, start = row.block, row.start
            for place in range(row.size):
                placed[place].add(block.values[start + place], block.weights[start + place])
            continue
        columns, placed = row.columns, []
        for place in range(row.size):
            placed.append(_add(found, columns[place], row.value(place), row.weight(place)))
    return found


def combine_totals(
    by_rank: Mapping[int, Mapping[str, tuple[int, float, float]]],
) -> dict[str, float]:
    """Each rank gives each name's rule's code, value and weight."""
    series = functools.cache(Series)
    found: dict[Series, Across] = {}
    for rank in sorted(by_rank):
        for name, (code, value, weight) in by_rank[rank].items():
            _add(found, series(name).column(rules.ALL[code]), value, weight)
    return {each.name: found[each].point().value for each in found}


def _add(found: dict[Series, Across], column: Column, value: float, weight: float) -> Across:
    across = found.get(column.series)
    if across is None:
        across = found[column.series] = Across(column, value, weight)
    else:
        across.add(value, weight)
    return across
