"""Combining the ranks' values of one name, by its `across` rule."""

from __future__ import annotations

import math
from collections.abc import Mapping

from evbus._values import rules
from evbus._values.points import Point, Series, combined, new_point


def combine(points: list[Point]) -> Point:
    """The points are in the order of their ranks, and the lowest rank's rule holds.

    A rate is the ranks' amounts, combined, over the longest of their times.
    """
    first = points[0]
    if len(points) == 1:
        return first
    rule = first.rule
    is_rate, is_norm = rule.is_rate, rule.across == "norm"
    how = "sum" if is_norm else rule.across
    total = weights = longest = 0.0
    for index, point in enumerate(points):
        value = point.value * point.weight if is_rate else point.value
        value = value * value if is_norm else value
        weight = point.weight if rule.is_logged else 1.0
        total = combined(how, total, weights, value, weight) if index else value
        weights += weight
        longest = max(longest, point.weight)
    if is_norm:
        total = math.sqrt(total)
    if is_rate:
        total = total / longest if longest else math.nan
    return new_point(first.series, rule, total, weights if rule.is_logged else longest, first.step)


def combine_totals(
    by_rank: Mapping[int, Mapping[str, tuple[int, float, float]]],
) -> dict[str, float]:
    """Each rank gives each name's rule's code, value and weight."""
    by_name: dict[str, list[Point]] = {}
    for rank in sorted(by_rank):
        for name, (code, value, weight) in by_rank[rank].items():
            point = new_point(Series(name), rules.ALL[code], value, weight)
            by_name.setdefault(name, []).append(point)
    return {name: combine(points).value for name, points in by_name.items()}
