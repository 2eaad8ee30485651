"""The reduction, against exact arithmetic."""

import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evbus._values import points, rules

HOW = ["mean", "sum", "min", "max", "last"]
pairs = st.lists(
    st.tuples(st.floats(-1e6, 1e6), st.sampled_from([0.5, 1.0, 3.0, 100.0])),
    min_size=1,
    max_size=60,
)


def as_points(how, pairs):
    series, rule = points.Series("x"), rules.rule(how, "mean")
    return [points.new_point(series, rule, value, float(weight)) for value, weight in pairs]


def reduced(how, pairs):
    return points.reduced(as_points(how, pairs))


def exact(how, pairs):
    values = [Fraction(value) for value, _ in pairs]
    weights = [Fraction(weight) for _, weight in pairs]
    mean = sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
    answers = [mean, sum(values), min(values), max(values), values[-1]]
    return float(answers[HOW.index(how)])


@given(st.sampled_from(HOW), pairs, st.integers(1, 60))
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
def test_reducing_at_once_or_in_two_parts_gives_the_exact_answer(how, pairs, cut):
    in_parts = points.reduced([reduced(how, pairs[:cut]), *as_points(how, pairs[cut:])])
    for result in (reduced(how, pairs), in_parts):
        assert result.value == pytest.approx(exact(how, pairs), abs=1e-7)


@given(st.floats(allow_nan=False), st.lists(st.integers(1, 999), min_size=1, max_size=9))
@settings(derandomize=True, database=None, deadline=None)
def test_the_mean_of_a_constant_is_that_constant(value, weights):
    result = reduced("mean", [(value, weight) for weight in weights])
    assert (result.value, result.weight) == (value, sum(weights))


@pytest.mark.parametrize("how", HOW[:4])
@pytest.mark.parametrize("position", range(3))
def test_nan_survives_wherever_it_stands(how, position):
    values = [math.nan if index == position else 1.0 for index in range(3)]
    assert math.isnan(reduced(how, [(value, 1) for value in values]).value)


def test_between_ranks_the_first_can_win():
    assert points.combined(rules.rule("mean", "first").across_reducer, 1.0, 1.0, 2.0, 1.0) == 1.0


def test_a_value_with_no_weight_changes_no_mean():
    assert reduced("mean", [(2.0, 3), (math.nan, 0)]).value == 2.0
    assert reduced("mean", [(math.nan, 0), (2.0, 3), (4.0, 3)]).value == 3.0
