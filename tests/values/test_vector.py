"""`evbus.Vector` on the host. `test_devices.py` and `test_dtensors.py` have the other places."""

import enum

import numpy as np
import pytest
import torch

import evbus
from evbus import Vector


@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        lambda values: np.array(values, np.uint8),
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
        lambda values: torch.tensor([values, values]).T.contiguous()[:, 0],
        lambda values: [*torch.tensor(values)],
    ],
)
def test_each_element_is_a_series(run, points, make):
    run.log({"load": Vector(make([3, 5])), "by": {"class": Vector(make([1, 2]), ["cat", 7])}})
    expected = {"load/0": 3, "load/1": 5, "by/class/cat": 1, "by/class/7": 2}
    assert points(run) == {name: {0: value} for name, value in expected.items()}


def test_it_is_weighted_reduced_and_counted_as_scalars_are(run, points):
    batches = [(torch.tensor([1.0, 0.0]), 1), (torch.tensor([0.0, 1.0]), 3)]
    loop = run.steps(batches, split="val", size=lambda batch: batch[1])
    for right, _ in loop:
        run.log({"mean": Vector(right), "/bare": Vector(right[:1]), "empty": Vector(right[:0])})
        run.log({"max": Vector(right * 2)}, reduce="max")
        run.count({"seen": Vector(right + 1)})
        right.zero_()
    assert loop.result() == {
        "mean/0": 0.25,
        "mean/1": 0.75,
        "bare/0": 0.25,
        "max/0": 2,
        "max/1": 2,
        "seen/0": 3,
        "seen/1": 3,
    }


def test_an_enum_gives_labels(run, points):
    kinds, numbered = enum.Enum("Kind", {"A": "cat"}), enum.IntEnum("Numbered", ["dog"])
    run.log({"x": Vector([1], kinds), "y": Vector([2], numbered)})
    assert points(run) == {"x/cat": {0: 1}, "y/dog": {0: 2}}


def test_a_bus_of_its_own_takes_one():
    with evbus.Bus() as bus:
        bus.on(evbus.Metric)((seen := []).append)
        bus.publish(evbus.Metric(values={"x": Vector(torch.tensor([1, 2]))}))
    assert seen[0].values == {"x/0": 1, "x/1": 2}


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ((1.5,), TypeError, "cannot take a float"),
        ((torch.ones(2, 3),), ValueError, r"shape \(2, 3\)"),
        ((torch.tensor(1),), ValueError, r"shape \(\)"),
        ((torch.ones(2, dtype=torch.cfloat),), TypeError, "complex64"),
        ((np.array(["a"]),), TypeError, "dtype <U1"),
        (([1, 2], ["a"]), ValueError, "1 labels for 2 elements"),
        (([1, 2], ["a", "a"]), ValueError, "'a' twice"),
        (([1, 2], "ab"), TypeError, "labels is a str"),
        (([1, 2], {0: "a", 1: "b"}), TypeError, "labels is a dict"),
        (([1, 2], torch.arange(2)), TypeError, "labels has a Tensor"),
    ],
)
def test_bad_input_raises_where_it_is_wrapped(arguments, error, said):
    with pytest.raises(error, match=said):
        Vector(*arguments)


def test_what_cannot_be_read_is_rejected_and_its_neighbours_survive(run, points):
    with pytest.warns(RuntimeWarning, match="cannot log 'meta'"):
        run.log({"meta": Vector(torch.ones(2, device="meta")), "x": 1}, 1)
    with pytest.warns(RuntimeWarning, match="cannot log 'mixed/1'"):
        run.log({"mixed": Vector([2, "a"])}, 1)
    assert points(run) == {"x": {1: 1}, "mixed/0": {1: 2}}
