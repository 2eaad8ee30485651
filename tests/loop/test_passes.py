"""Passes over other splits, and `result()`."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader


def validate(run, losses, split="val"):
    val = run.steps(losses, split=split)
    for loss in val:
        run.log({"loss": loss})
    return val.result()


def test_a_pass_gives_one_point_at_the_current_step(run, points):
    for losses in ([9, 7], [3, 5], [1, 2, 3]):
        validate(run, losses)
        list(run.steps(range(2)))
    assert run.step == 6
    assert points(run)["val/loss"] == {0: 8, 2: 4, 4: 2}


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_short_last_batch_does_not_skew_the_result(run, split):
    steps = run.steps(DataLoader(torch.tensor([0.5] * 200 + [1.0] * 10), 100), split=split)
    for x in steps:
        run.log({"loss": x.mean()})
    assert steps.result() == {"loss": pytest.approx(0.523810, abs=1e-6)}


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("total", ["loss", "renamed"])
def test_terms_add_up_whatever_their_names(run, split, total):
    steps = run.steps([(1, 2, 0.1), (3, 6, 0.2)], split=split)
    for a, b, rate in steps:
        run.log({"a.loss": a, "b.loss": b, total: a + b})
        run.log({"lr": rate}, reduce="last")
    assert steps.result() == {"a.loss": 2, "b.loss": 4, total: 6, "lr": 0.2}


def test_the_result_follows_each_names_rule_and_equals_the_point(run, points):
    val = run.steps([2, 6, 1, 3], split="val")
    for value in val:
        for reduce in ("mean", "sum", "min", "max", "last"):
            run.log({reduce: value}, reduce=reduce)
        run.count({"tokens": value})
        run.flush()
    expected = {"mean": 3, "sum": 12, "min": 1, "max": 6, "last": 3, "tokens": 12}
    assert val.result() == val.result(local=True) == expected
    found = points(run)
    assert {name: found[f"val/{name}"][0] for name in expected} == expected


def test_the_result_covers_the_whole_pass_not_the_window(make_run):
    run = make_run(window=2)
    assert validate(run, range(10_001), "train") == {"loss": 5_000}
    assert validate(run, range(10_001)) == {"loss": 5_000}


def test_the_result_drops_only_its_own_prefix(run):
    val = run.steps([1], split="val")
    for _ in val:
        run.log({"val/a": 1, "iou": {"car": 2}, "test/b": 3, "/c": 4})
    assert val.result() == {"a": 1, "iou/car": 2, "test/b": 3, "c": 4}


def test_the_result_includes_a_batch_within_the_loop(run):
    train = run.steps([1, 3])
    for loss in train:
        with run.batch():
            run.log({"loss": loss})
    assert train.result() == {"loss": 2}


def test_a_nan_shows_in_the_result(run):
    assert math.isnan(validate(run, [1, math.nan, 3])["loss"])


def test_each_iteration_is_a_new_pass(run):
    val, results = run.steps([1, 3], split="val"), []
    for scale in run.steps([1, 10]):
        for loss in val:
            run.log({"loss": loss * scale})
        results.append(val.result())
    assert results == [{"loss": 2}, {"loss": 20}]


def test_a_result_stays_as_it_was(run):
    val = run.steps([1, 3], split="val")
    for loss in val:
        run.log({"loss": loss})
    val.result().clear()
    list(run.steps(range(1)))
    validate(run, [50])
    run.close()
    assert val.result() == {"loss": 2}


def test_the_result_in_mid_pass_is_the_result_so_far(run):
    val, results = run.steps([1, 3, 8], split="val"), []
    for loss in val:
        run.log({"loss": loss})
        results.append(val.result()["loss"])
    assert results == [1, 2, 4]


def test_break_ends_a_pass_and_keeps_its_values(run, points):
    val = run.steps([1, 3, 100], split="val")
    for loss in val:
        run.log({"loss": loss})
        if loss == 3:
            break
    assert val.result() == {"loss": 2}
    assert points(run)["val/loss"] == {0: 2}


def test_an_exception_ends_a_pass_and_training_goes_on(run, points):
    for item in run.steps([7]):
        with pytest.raises(ZeroDivisionError):
            validate(run, (6 / n for n in (6, 2, 0)))
        run.log({"loss": item})
    found = points(run)
    assert (found["val/loss"], found["train/loss"]) == ({1: 2}, {1: 7})


def test_a_second_pass_at_one_step_replaces_the_first_with_a_warning(run, points):
    validate(run, [1, 1, 1])
    with pytest.warns(RuntimeWarning, match="second 'val' pass at step 0"):
        assert validate(run, [5]) == {"loss": 5}
    assert points(run)["val/loss"] == {0: 5}


def test_batches_after_a_rollback_are_no_second_pass(run, points):
    state = run.state_dict()
    for value in (1, 2):
        run.load_state_dict(state)
        for _ in run.steps(range(3)):
            run.log({"loss": value})
        with run.batch(split="val"):
            run.log({"acc": value})
    run.step += 1  # which ends the pass
    assert points(run)["val/acc"] == {3: 2}


def test_second_passes_get_one_warning_for_each_split(run):
    def train():
        for _ in run.steps(range(3)):
            for split in "val", "val", "test", "test":
                validate(run, [1], split)

    with pytest.warns(RuntimeWarning, match="pass at step 1 replaces") as caught:
        train()
    assert len(caught) == 2


def test_passes_over_different_splits_stay_apart(run, points):
    assert (validate(run, [1]), validate(run, [5], "test")) == ({"loss": 1}, {"loss": 5})
    found = points(run)
    assert (found["val/loss"], found["test/loss"]) == ({0: 1}, {0: 5})


def test_a_pass_inside_a_step_leaves_the_step_whole(run, points):
    train = run.steps([10, 20])
    for item in train:
        run.log({"loss": item})
        assert validate(run, [item + 1, item + 3]) == {"loss": item + 2}
        run.log({"loss": item + 10})
    assert train.result() == {"loss": 20}
    found = points(run)
    assert (found["train/loss"], found["val/loss"]) == ({1: 15, 2: 25}, {1: 12, 2: 22})


def test_a_train_loop_inside_a_pass_does_not_advance_the_step(run):
    for _ in run.steps(range(2), split="val"):
        list(run.steps(range(3)))  # as when adapting at test time
    assert run.step == 0


def test_zipped_passes_each_give_one_point(run, points):
    val, test = run.steps([1, 3], split="val"), run.steps([10, 30], split="test")
    for a, b in zip(val, test, strict=True):
        run.log({"val/loss": a, "test/loss": b})
    assert test.result()["loss"] == 20
    found = points(run)
    assert (found["val/loss"], found["test/loss"]) == ({0: 2}, {0: 20})


def test_a_pass_in_another_thread_relabels_nothing_and_stays_at_its_step(run, points):
    val = run.steps([1, 2, 6], split="val")
    batches = iter(val)
    with ThreadPoolExecutor(1) as validator:
        for item in run.steps([10, 20, 30]):
            validator.submit(lambda: run.log({"loss": next(batches)})).result()
            run.log({"loss": item})
        validator.submit(list, batches).result()
    assert val.result() == {"loss": 3}
    found = points(run)
    assert (found["train/loss"], found["val/loss"]) == ({1: 10, 2: 20, 3: 30}, {1: 3})


def test_consecutive_batches_of_another_split_form_one_pass(run, points):
    for scale in (1, 2):
        with run.batch():
            run.log({"loss": scale})
        for loss, size in [(0.5, 100), (0.5, 100), (1.0, 10)]:
            with run.batch(split="val", size=size):
                run.log({"loss": loss * scale})
    assert points(run)["val/loss"] == pytest.approx({1: 0.523810, 2: 1.047619}, abs=1e-6)


def test_a_decorated_batch_forms_a_pass_inside_each_step(run, points):
    @run.batch(split="val")
    def evaluate(loss):
        run.log({"loss": loss})

    for item in run.steps([10, 20]):
        evaluate(item + 1)
        evaluate(item + 3)
        run.log({"loss": item})
    found = points(run)
    assert (found["train/loss"], found["val/loss"]) == ({1: 10, 2: 20}, {1: 12, 2: 22})


def test_a_new_step_ends_a_pass_of_batches(run, points):
    for step in (10, 20):
        run.log({"loss": 0}, step=step)
        for loss in (step, step + 2):
            with run.batch(split="val"):
                run.log({"loss": loss})
    assert points(run)["val/loss"] == {10: 11, 20: 21}
