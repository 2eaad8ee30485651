"""The name under which a value lands."""

import enum

import pytest


def logged(found):
    return {name for name in found if not name.startswith(("time/", "rate/"))}


@pytest.mark.parametrize(
    ("split", "typed", "name"),
    [
        ("train", "loss", "train/loss"),
        ("val", "loss", "val/loss"),
        ("ood", "loss", "ood/loss"),
        ("train", "grad/norm", "train/grad/norm"),
        ("train", "training/loss", "train/training/loss"),
        ("val", "val_loss", "val/val_loss"),
        ("val", "val", "val/val"),
        ("ood", "ood/loss", "ood/loss"),
        ("val/coco", "val/coco/map", "val/coco/map"),
        ("val/coco", "map", "val/coco/map"),
        ("val", "train/loss", "train/loss"),
        ("train", "val/loss", "val/loss"),
        ("train", "test/loss", "test/loss"),
        ("train", "eval/loss", "eval/loss"),
        ("train", "/lr", "lr"),
        ("val", "/system/memory", "system/memory"),
    ],
)
@pytest.mark.parametrize("by", ["steps", "batch", "argument"])
def test_the_split_is_a_prefix_unless_the_name_has_one(run, points, split, typed, name, by):
    if by == "steps":
        for _ in run.steps(range(1), split=split):
            run.log({typed: 1.0})
    elif by == "batch":
        with run.batch(split=split):
            run.log({typed: 1.0})
    else:
        run.log({typed: 1.0}, split=split)
    assert logged(points(run)) == {name}


def test_outside_a_loop_a_name_stays_as_typed(run, points):
    run.log({"before": 1.0, "/rooted": 1.0})
    for _ in run.steps(range(1)):
        run.log({"x": 1.0})
    run.log({"x": 1.0})
    assert logged(points(run)) == {"before", "rooted", "train/x", "x"}


def test_the_split_argument_overrides_the_loops(run, points):
    for _ in run.steps(range(1)):
        run.log({"loss": 1.0})
        run.log({"loss": 2.0}, split="ema")
    found = points(run)
    assert (found["train/loss"], found["ema/loss"]) == ({1: 1}, {1: 2})


def test_nested_names_follow_the_same_rule(run, points):
    run.log({"loss": {"box": 1}, "val": {"map": 1}, "/gpu": {"memory": 1}}, split="train")
    assert set(points(run)) == {"train/loss/box", "val/map", "gpu/memory"}


def test_two_spellings_of_a_name_make_one_point(run, points):
    run.log({"loss": 1.0, "train/loss": 2.0, "/train/loss": 6.0}, split="train")
    assert points(run) == {"train/loss": {0: 3}}


def test_a_nested_key_that_collides_with_a_flat_one_is_not_lost_silently(run, points):
    with pytest.warns(RuntimeWarning, match=r"'loss/box'.*twice"):
        run.log({"loss": {"box": 1.0}, "loss/box": 3.0})
    assert points(run) == {"loss/box": {0: 3}}
    assert run.stats()["rejected"] == 1


def test_the_order_of_keys_does_not_matter(run, points):
    run.log({"a": 1.0, "b": 100.0})
    run.log({"b": 300.0, "a": 3.0})
    assert points(run) == {"a": {0: 1, 1: 3}, "b": {0: 100, 1: 300}}


def test_keys_that_are_made_anew_at_each_call_are_told_apart(run, points):
    """In memory, several of these begin with the same bytes."""
    names = ["ab", "\u6261\u6261", "\u6261\u6361", "\U0001f600a", "\U0001f600b", "a", "abc"]
    for value, name in enumerate(names * 2):
        run.log({"".join(list(name)): float(value)})
    assert points(run) == {name: {at: at, at + 7: at + 7} for at, name in enumerate(names)}


@pytest.mark.parametrize("name", ["损失 ↓", 'a "b"\\c', "two\nlines", "100%s {0}", "_own", " "])
def test_any_text_is_a_name(run, points, name):
    run.log({name: 1.0})
    assert points(run) == {name: {0: 1}}


def test_class_indices_and_string_enums_are_names(run, points):
    keys = enum.Enum("Keys", {"LOSS": "loss"}, type=str)
    run.log({keys.LOSS: 1.0, 7: 2.0, "iou": {0: 3.0}})
    assert points(run) == {"loss": {0: 1}, "7": {0: 2}, "iou/0": {0: 3}}


def test_a_string_enum_is_the_same_name_when_nested(run, points):
    keys = enum.Enum("Keys", {"LOSS": "loss", "BOX": "box"}, type=str)
    run.log({keys.LOSS: {keys.BOX: 1.0}})
    assert points(run) == {"loss/box": {0: 1}}


REFUSED = ["_step", "_time", "_attempt", "_ranks", "/_step", "", "/", None, ("a", "b")]


@pytest.mark.parametrize("key", REFUSED, ids=repr)
def test_a_reserved_or_empty_name_is_refused_and_its_neighbours_survive(run, points, key):
    with pytest.warns(RuntimeWarning) as caught:
        run.log({key: 99.0, "x": 1.0}, step=3)
    assert repr(key) in str(caught[0].message)
    assert points(run) == {"x": {3: 1}}


@pytest.mark.parametrize("key", REFUSED, ids=repr)
def test_strict_raises_for_a_refused_name(make_run, key):
    with pytest.raises(ValueError, match="cannot log") as error:
        make_run(None, strict=True).log({key: 1.0})
    assert repr(key) in str(error.value)
