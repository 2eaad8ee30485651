"""`run.meters`: a window of each name's points."""

import math

import numpy as np
import pytest


def meter_after(run, values):
    for value in values:
        run.log({"x": value})
    run.flush()
    return run.meters["x"]


def test_statistics_cover_the_window_and_totals_the_run(make_run):
    meter = meter_after(make_run(window=3), [100, -50, 2, 7, 3])
    assert (meter.last, meter.mean, meter.min, meter.max, meter.nonfinite) == (3, 4, 2, 7, 0)
    assert [meter.quantile(q) for q in (0, 0.5, 0.75, 1)] == [2, 3, 5, 7]
    assert (meter.run_mean, meter.count) == (12.4, 5)


def test_the_window_is_fifty_points_by_default(run):
    assert meter_after(run, range(100)).min == 50


@pytest.mark.parametrize("chunk", [1, 3, 7, 20])
def test_the_window_is_the_same_however_points_arrive(make_run, chunk):
    run, values = make_run(window=7), np.random.default_rng(0).normal(size=40)
    for end in range(chunk, 41, chunk):
        meter, window = meter_after(run, values[end - chunk : end]), values[:end][-7:]
        assert (meter.last, meter.min, meter.max) == (window[-1], window.min(), window.max())
        assert (meter.mean, meter.run_mean) == pytest.approx((window.mean(), values[:end].mean()))


def test_a_first_point_with_no_weight_does_not_move_the_mean(run):
    for value, n in [(1e20, 0), (1, 1), (3, 1)]:
        run.log({"x": value}, n=n)
    run.flush()
    assert run.meters["x"].mean == 2


def test_means_are_weighted(run):
    for loss, _ in run.steps([(0.5, 100), (0.5, 100), (1.0, 10)], size=lambda item: item[1]):
        run.log({"loss": loss})
    run.flush()
    meter = run.meters["train/loss"]
    assert (meter.mean, meter.run_mean) == pytest.approx((0.523810, 0.523810), abs=1e-6)


def test_a_window_counts_points_not_calls(run):
    for value in run.steps([1, 3, 5, 7], accumulate=2):
        run.log({"x": value})
        run.flush()
    meter = run.meters["train/x"]
    assert (meter.count, meter.min, meter.max, meter.run_mean) == (2, 2, 6, 4)


def test_a_rare_name_has_a_window_of_its_own_points(make_run):
    run = make_run(window=2)
    for index in run.steps(range(30)):
        run.log({"often": 0, "rare": None if index % 10 else index})
    run.flush()
    assert (run.meters["train/rare"].mean, run.meters["train/rare"].count) == (15, 3)


def test_a_pass_is_one_point_and_a_second_takes_its_place(run):
    def validate(losses):
        for loss in run.steps(losses, split="val"):
            run.log({"loss": loss})
        run.flush()

    validate([1, 3])
    with pytest.warns(RuntimeWarning, match="replaces"):
        validate([5, 7])
    meter = run.meters["val/loss"]
    assert (meter.count, meter.mean, meter.run_mean) == (1, 6, 6)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_window_gives_its_finite_mean_and_counts_the_rest(make_run, bad):
    run = make_run(window=3)
    meter = meter_after(run, [1, bad, 3])
    assert (meter.mean, meter.min, meter.max, meter.quantile(0.5)) == (2, 1, 3, 2)
    assert (meter.nonfinite, meter.count, meter.run_mean) == (1, 3, 2)
    meter = meter_after(run, [4, 6, 5])
    assert (meter.mean, meter.nonfinite) == (5, 0)


def test_a_window_of_nans_is_never_zero(make_run):
    meter = meter_after(make_run(window=2), [1, math.nan, math.nan])
    assert np.isnan([meter.last, meter.mean, meter.min, meter.max, meter.quantile(0.5)]).all()
    assert meter.nonfinite == 2


def test_a_diverged_run_has_a_mean_and_raises_nothing(run):
    for _ in run.steps(range(2), size=32):
        run.log({"x": 1e308})
    run.flush()
    assert run.meters["train/x"].mean == 1e308


def test_a_meter_is_a_snapshot(make_run):
    run = make_run(window=2)
    meter = meter_after(run, [1, 3])
    meter_after(run, [10, 30])
    assert (meter.last, meter.mean, meter.quantile(1)) == (3, 2, 3)


def test_a_name_can_be_read_right_after_it_is_logged(run):
    for _ in run.steps(range(1)):
        run.log({"x": 1})
        assert run.meters["train/x"].count == 0  # its step is still open


def test_an_unknown_name_suggests_the_known_one(run):
    run.log({"loss": 1}, split="train")
    run.flush()
    assert list(run.meters) == ["train/loss"]
    with pytest.raises(KeyError, match=r"'loss'.*train/loss"):
        run.meters["loss"]
