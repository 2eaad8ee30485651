"""What can be logged, how it is captured, and how a step's values become one point."""

import gc
import json
import math
import warnings
import weakref
from types import MappingProxyType

import numpy as np
import pytest
import torch

import evbus

FLOATS = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point and "x2" not in str(dtype)
    },
    key=str,
)
WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
INTEGERS = [getattr(torch, name) for name in WHOLE if hasattr(torch, name)]
SHAPES = [(), (1,), (1, 1, 1)]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_a_tensor_of_one_element_is_a_value(run, points, dtype):
    number = 0.5 if dtype.is_floating_point else 1 if dtype is torch.bool else 100
    for shape in SHAPES:
        run.log({"x": torch.full(shape, number).to(dtype)})
    assert points(run) == {"x": {0: number, 1: number, 2: number}}


@pytest.mark.parametrize("code", "?" + np.typecodes["AllInteger"] + np.typecodes["Float"])
def test_numpy_scalars_and_arrays_of_one_element_are_values(run, points, code):
    run.log({"x": np.dtype(code).type(1)})
    for shape in SHAPES:
        run.log({"x": np.ones(shape, code)})
    assert points(run) == {"x": {0: 1, 1: 1, 2: 1, 3: 1}}


def test_python_numbers_come_back_exactly(run, points):
    values = {"int": 2**53, "float": 0.1, "tiny": 5e-324, "huge": -1.7e308, "no": False}
    run.log(values)
    assert points(run) == {name: {0: value} for name, value in values.items()}


def test_a_weight_does_not_round_a_lone_value(run, points):
    for _ in run.steps(range(1), size=3):
        run.log({"x": 0.1, "huge": 1.7e308})
    found = points(run)
    assert (found["train/x"], found["train/huge"]) == ({1: 0.1}, {1: 1.7e308})


def test_parameters_and_views_are_values(run, points):
    run.log({"p": torch.nn.Parameter(torch.tensor([2.0])), "view": torch.arange(5.0)[3]})
    assert points(run) == {"p": {0: 2}, "view": {0: 3}}


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros], ids=["tensor", "array"])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_changing_a_value_after_the_call_does_not_show(run, points, zeros, shape):
    buffer = zeros(shape)
    for number in (1, 2, 3):
        buffer[...] = number
        run.log({"x": buffer})
    buffer[...] = 0
    assert points(run) == {"x": {0: 1, 1: 2, 2: 3}}


def test_changing_the_dict_after_the_call_does_not_show(run, points):
    values = {}
    for number in (1.0, 2.0, 3.0):
        values["x"] = number
        run.log(values)
    values.update(x=0.0, late=0.0)
    assert points(run) == {"x": {0: 1, 1: 2, 2: 3}}


def test_the_callers_dict_is_left_alone(run):
    loss = torch.tensor(1.0)
    values = {"loss": loss, "nested": {"a": 1}, "none": None}
    run.log(values)
    assert values == {"loss": loss, "nested": {"a": 1}, "none": None}
    assert values["loss"] is loss


def test_no_autograd_graph_is_kept(run, points):
    leaf = torch.ones(3, requires_grad=True)
    loss, alive = (leaf * 2).sum(), weakref.ref(leaf)
    run.log({"loss": loss}, n=loss)
    loss.backward()
    assert leaf.grad.tolist() == [2, 2, 2]
    del leaf, loss
    gc.collect()
    assert alive() is None
    assert points(run) == {"loss": {0: 6}}


def test_nested_mappings_flatten(run, points):
    run.log(MappingProxyType({"a": {"b": 1, "c": {"d": torch.tensor(2)}, "empty": {}}, "e": 3}))
    assert points(run) == {"a/b": {0: 1}, "a/c/d": {0: 2}, "e": {0: 3}}


def test_none_does_not_clash_with_a_nested_name(run, points):
    run.log({"a": {"b": 1}, "a/b": None})
    assert points(run) == {"a/b": {0: 1}}


def test_none_is_skipped_and_is_no_loss(run, points):
    run.log({"x": None, "nested": {"y": None}, "z": 1.0})
    run.log({"x": 2.0})
    assert points(run) == {"z": {0: 1}, "x": {1: 2}}
    assert run.stats()["rejected"] == 0


NOT_SCALARS = {
    "text": "0.5",
    "bytes": b"1",
    "list": [1.0],
    "object": object(),
    "method": torch.tensor(1.0).item,
    "complex": 1j,
    "overflow": 10**400,
    "vector": torch.ones(3),
    "empty tensor": torch.ones(0),
    "complex tensor": torch.tensor(1j),
    "meta tensor": torch.ones((), device="meta"),
    "array": np.ones(2),
    "complex array": np.complex64(1),
    "text array": np.array("1"),
    "date": np.datetime64(1, "ns"),
}


@pytest.mark.parametrize("value", NOT_SCALARS.values(), ids=NOT_SCALARS)
def test_anything_else_is_rejected_with_one_warning_and_its_neighbours_survive(run, points, value):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            run.log({"before": 1.0, "odd": value, "after": 2.0})
    (warning,) = caught
    assert "'odd'" in str(warning.message)
    assert warning.filename == __file__
    assert points(run) == {"before": {0: 1, 1: 1}, "after": {0: 2, 1: 2}}
    assert run.stats()["rejected"] == 2


@pytest.mark.parametrize("value", NOT_SCALARS.values(), ids=NOT_SCALARS)
def test_strict_raises_instead(make_run, value):
    with pytest.raises(TypeError, match="'odd'"):
        make_run(None, strict=True).log({"odd": value})


def test_a_rejected_key_is_taken_once_its_value_is_good(run, points):
    with pytest.warns(RuntimeWarning, match="'a/x'"):
        run.log({"a": {"x": "soon", "y": 1}})
    run.log({"a": {"x": 2, "y": 3}})
    assert points(run) == {"a/x": {1: 2}, "a/y": {0: 1, 1: 3}}


def test_a_dict_that_contains_itself_is_rejected(run, points):
    loop = {}
    loop["again"] = loop
    with pytest.warns(RuntimeWarning, match="contains itself"):
        run.log({"loop": loop, "x": 1})
    assert points(run) == {"x": {0: 1}}


def test_nan_and_infinities_are_data_in_strict_json(run, tmp_path):
    for value in (1.0, math.nan, torch.tensor(math.inf), np.float32("-inf")):
        run.log({"x": value})
    run.close()
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    written = [json.loads(line, parse_constant=pytest.fail)["x"] for line in lines]
    assert written == [1.0, "NaN", "Infinity", "-Infinity"]
    np.testing.assert_equal(list(evbus.read(tmp_path)["x"].values), [1, np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("reduce", ["mean", "sum", "min", "max"])
def test_a_point_keeps_the_nan_of_one_micro_batch(run, points, reduce):
    for value in run.steps([1.0, math.nan, 3.0], accumulate=3):
        run.log({"x": value}, reduce=reduce)
    assert math.isnan(points(run)["train/x"][1])


@pytest.mark.parametrize("flushing", [False, True], ids=["at once", "flushed between"])
@pytest.mark.parametrize(
    ("reduce", "expected"), [("mean", 27 / 8), ("sum", 12), ("min", 1), ("max", 6), ("last", 3)]
)
def test_one_names_values_in_one_step_become_one_point(run, points, reduce, expected, flushing):
    for value, n in [(2, 1), (6, 2), (1, 1), (3, 4)]:
        run.log({"x": value}, step=1, n=n, reduce=reduce)
        if flushing:
            run.flush()
    assert points(run) == {"x": {1: expected}}


def test_points_are_reduced_in_float64(run, points):
    for value in run.steps([2048, 1, 1, 1], accumulate=4):
        run.log({"x": torch.tensor(value, dtype=torch.float16)}, reduce="sum")
    assert points(run)["train/x"] == {1: 2051}


@pytest.mark.parametrize("kind", [int, float, np.int64, torch.tensor])
def test_n_is_the_weight_in_place_of_the_batch_size(run, points, kind):
    for value, n in run.steps([(1, 3), (5, 1)], accumulate=2, size=64):
        run.log({"x": value}, n=kind(n))
    assert points(run)["train/x"] == {1: 2}


def test_the_weight_is_one_without_a_batch_size(run, points):
    run.log({"x": 1}, step=1)
    run.log({"x": 5}, step=1, n=3)
    assert points(run) == {"x": {1: 4}}


def test_a_value_of_no_weight_changes_nothing(run, points):
    run.log({"x": 2}, step=1, n=5)
    run.log({"x": 100}, step=1, n=0)
    run.log({"x": math.nan}, step=1, n=0)  # the mean loss of a batch with no labels
    assert points(run) == {"x": {1: 2}}


def test_counts_are_summed_whatever_the_batch_size(run, points):
    for tokens in run.steps([10, torch.tensor(20), np.int32(5)], accumulate=2, size=8):
        run.count({"tokens": tokens})
    assert points(run)["train/tokens"] == {1: 30, 2: 5}


def test_across_does_not_change_a_lone_process(run, points):
    for value in (1, 3):
        run.log({"x": value}, step=1, across="first")
        run.count({"tokens": value}, across="max")
    assert points(run) == {"x": {1: 2}, "tokens": {1: 4}}


@pytest.mark.parametrize("bad", ["1.5", [1.0], np.ones(2), torch.ones(2), 1j, 10**400])
def test_keys_that_held_floats_are_checked_all_the_same(run, points, bad):
    for step in range(3):
        run.log({"a": 1.0, "b": 2.0}, step)
    with pytest.warns(RuntimeWarning, match="'a'"):
        run.log({"a": bad, "b": 3.0}, 3)
    run.log({"b": torch.ones((), requires_grad=True), "a": np.array(4.0)}, 4)
    series = points(run)
    assert (series["a"], series["b"]) == ({0: 1, 1: 1, 2: 1, 4: 4}, {0: 2, 1: 2, 2: 2, 3: 3, 4: 1})


@pytest.mark.filterwarnings("ignore:evbus.*'a'")
def test_a_large_tensor_under_a_known_key_is_not_copied_at_every_call(run):
    copies = []

    class Counted(torch.Tensor):
        def tolist(self):
            copies.append(self.shape)
            return super().tolist()

    run.log({"a": 1.0})
    for _ in range(5):
        run.log({"a": torch.ones(100).as_subclass(Counted)})
    assert len(copies) <= 1
    assert run.stats()["rejected"] == 5


@pytest.mark.filterwarnings("ignore:evbus", "ignore:.*nested tensors")
@pytest.mark.parametrize(
    "bad",
    [
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.zeros((), dtype=torch.complex64),
    ],
)
def test_a_bad_tensor_after_one_that_is_left_unread_costs_itself_alone(run, points, bad):
    run.log({"a": 1.0, "b": 1.0, "c": 1.0}, 0)
    run.log({"a": torch.ones((), device="meta"), "b": bad(), "c": torch.tensor(2.0)}, 1)
    assert points(run) == {"a": {0: 1}, "b": {0: 1}, "c": {0: 1, 1: 2}}


def test_a_masked_value_is_nan_and_not_the_number_beneath_it(run, points):
    hidden, shown = (np.ma.array([5], mask=is_masked) for is_masked in (True, False))
    run.log({"mean": hidden.mean(), "hidden": hidden, "shown": shown}, 1)
    found = {name: series[1] for name, series in points(run).items()}
    assert found == pytest.approx({"mean": math.nan, "hidden": math.nan, "shown": 5}, nan_ok=True)
