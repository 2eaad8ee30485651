"""Times, spans and rates, on a clock that moves only when told."""

import asyncio
import collections
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import evbus


@pytest.fixture
def run(clock, make_run):
    return make_run()


@pytest.fixture
def loader(clock):
    def load(waits):
        for wait in waits:
            clock.sleep(wait)
            yield wait

    return load


def times(found, split="train"):
    """Data, model and step time, by step."""
    data, model, whole = (found[f"time/{split}/{part}"] for part in ("data", "model", "step"))
    return {step: (data[step], model[step], whole[step]) for step in whole}


def test_a_step_is_the_wait_for_its_batch_and_its_body(run, clock, points, loader):
    clock.sleep(100)
    for wait in run.steps(loader([1, 2]), size=12):
        clock.sleep(3 * wait)
    found = points(run)
    assert times(found) == {1: (1, 3, 4), 2: (2, 6, 8)}
    assert found["rate/train/samples"] == {1: 3, 2: 1.5}


def test_a_real_loaders_work_is_data_time(run, clock, points):
    class Slow(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            with run.span("decode"):
                clock.sleep(1)
            return torch.zeros(3), index

    for _ in run.steps(DataLoader(Slow(), batch_size=4)):
        clock.sleep(6)
    found = points(run)
    assert times(found) == {1: (4, 6, 10), 2: (2, 6, 8)}
    assert found["span/train/decode"] == {1: 4, 2: 2}
    assert found["rate/train/samples"] == {1: 0.4, 2: 0.25}


def test_one_stall_of_the_loader_shows_in_the_window(run, loader):
    list(run.steps(loader([0, 0, 2, 0, 0, 0, 0, 0, 0, 0])))
    run.flush()
    data = run.meters["time/train/data"]
    assert (data.mean, data.max) == (0.2, 2.0)


@pytest.mark.parametrize("asks", [False, True], ids=["plain", "is_boundary"])
def test_micro_batches_add_up(run, clock, points, loader, asks):
    steps = run.steps(loader([1, 2, 4]), accumulate=2, size=9)
    for wait in steps:
        clock.sleep(3)
        if asks:
            assert steps.is_boundary == (wait > 1)
    found = points(run)
    assert times(found) == {1: (3, 6, 9), 2: (4, 3, 7)}
    assert found["rate/train/samples"] == {1: 2, 2: 9 / 7}


def test_the_step_that_breaks_is_timed(run, clock, points, loader):
    for _ in run.steps(loader([1, 1])):
        clock.sleep(2)
        break
    clock.sleep(100)
    assert times(points(run)) == {1: (1, 2, 3)}


def test_the_wait_between_batches_is_data_time(run, clock, points):
    for _ in range(2):
        with run.batch(size=6):
            clock.sleep(2)
        clock.sleep(1)
    found = points(run)
    assert times(found) == {1: (0, 2, 2), 2: (1, 2, 3)}
    assert found["rate/train/samples"] == {1: 3, 2: 2}


def test_an_inner_train_loop_is_timed_once(run, clock, points):
    for _ in run.steps(range(1), size=8):
        for _ in run.steps(range(4), size=2):
            clock.sleep(1)
    found = points(run)
    assert (times(found), found["rate/train/samples"]) == ({1: (0, 4, 4)}, {1: 2})


def test_an_inner_train_loops_wait_is_the_steps_wait_for_data(run, clock, loader, points):
    def in_a_span(waits):
        for wait in waits:
            with run.span("data"):
                clock.sleep(wait)
            yield wait

    for _ in run.steps(loader([1, 1])):
        for source in loader, in_a_span:
            for _ in run.steps(source([2, 4])):
                clock.sleep(10)
                for _ in run.steps(loader([0.5])):
                    clock.sleep(100)
        with run.paused("probe"):
            for _ in run.steps(loader([1000])):
                pass
    assert times(points(run)) == {1: (15, 440, 455), 2: (15, 440, 455)}


def test_a_pause_in_an_inner_loader_is_left_out_once(run, clock, points):
    def source():
        clock.sleep(2)
        with run.paused("refill"), run.span("data"):
            clock.sleep(100)
        yield

    for _ in run.steps(range(1)):
        for _ in run.steps(source()):
            clock.sleep(10)
    assert times(points(run)) == {1: (2, 10, 12)}


def test_an_inner_iterator_that_is_kept_waits_only_while_it_fetches(run, clock, loader, points):
    inner = iter(run.steps(loader([2, 4, 8])))
    for _ in run.steps(range(3)):
        clock.sleep(10)
        next(inner)
        clock.sleep(100)
    assert times(points(run)) == {1: (2, 110, 112), 2: (4, 110, 114), 3: (8, 110, 118)}


@pytest.mark.parametrize(
    ("around", "expected"), [("span", (2, 10, 12)), ("paused", (0, 10, 10))], ids=str
)
def test_an_inner_wait_in_a_data_span_counts_once_and_in_a_pause_never(
    run, clock, loader, points, around, expected
):
    inner = iter(run.steps(loader([2, 2])))
    for _ in run.steps(range(2)):
        clock.sleep(10)
        with getattr(run, around)("data" if around == "span" else "refill"):
            next(inner)
    assert times(points(run)) == {1: expected, 2: expected}


def test_looking_ahead_into_an_inner_loop_counts_its_wait_once(run, clock, loader, points):
    batches = run.steps(iter(run.steps(loader([2, 2, 2]))), accumulate=3)
    for _ in batches:
        clock.sleep(10)
        _ = batches.is_boundary
    assert times(points(run)) == {1: (6, 30, 36)}


@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_data_span_in_an_inner_loader_always_counts(run, clock, points, in_a_task):
    def source():
        for wait in 2, 4:
            with run.span("data"):
                clock.sleep(wait)
            if wait == 2:
                yield

    def inner():
        for _ in run.steps(source()):
            clock.sleep(10)

    for _ in run.steps(range(1)):
        asyncio.run(asyncio.to_thread(inner)) if in_a_task else inner()
    assert times(points(run)) == {1: (6, 10, 16)}


@pytest.mark.parametrize(
    ("around", "expected"),
    [(None, (4, 20, 24)), ("span", (4, 20, 24)), ("paused", (2, 20, 22))],
    ids=str,
)
def test_looking_ahead_counts_once_whatever_spans_there_are(run, clock, points, around, expected):
    def source():
        for _ in range(2):
            with run.span("data"):
                clock.sleep(1)
            clock.sleep(1)
            yield

    batches = run.steps(source(), accumulate=2)
    for _ in batches:
        clock.sleep(10)
        name = "data" if around == "span" else "refill"
        with getattr(run, around)(name) if around else contextlib.nullcontext():
            _ = batches.is_boundary
    assert times(points(run)) == {1: expected}


Pair = collections.namedtuple("Pair", "ids x")
Fields = dataclasses.make_dataclass("Fields", ["name", "x"])
ITEMS = {
    "tensor": torch.zeros(5, 2),
    "array": np.zeros((5, 2)),
    "tuple": (torch.zeros(5), torch.zeros(7)),
    "dict": {"paths": ["a", "b"], "x": torch.zeros(5, 2)},
    "nested": [{"views": [torch.zeros(5, 2)]}],
    "scalar first": (torch.tensor(1), torch.zeros(5)),
    "namedtuple": Pair(None, np.zeros(5)),
    "dataclass": Fields("a", torch.zeros(5)),
    "tokenizer output": collections.UserDict(input_ids=torch.zeros(5, 9)),
}


@pytest.mark.parametrize("item", ITEMS.values(), ids=ITEMS)
def test_without_a_loader_the_size_is_the_first_tensors_leading_dimension(run, clock, points, item):
    for _ in run.steps([item]):
        clock.sleep(1)
    assert points(run)["rate/train/samples"] == {1: 5}


@pytest.mark.parametrize(("size", "expected"), [(3, 3), (lambda x: x.shape[1], 2)])
def test_a_given_size_wins(run, clock, points, size, expected):
    for _ in run.steps([torch.zeros(5, 2)], size=size):
        clock.sleep(1)
    assert points(run)["rate/train/samples"] == {1: expected}


def test_there_is_no_rate_without_a_size_or_without_time(run, clock, points):
    for _ in run.steps(["text"]):
        clock.sleep(1)
    list(run.steps(range(1), size=4))
    assert "rate/train/samples" not in points(run)


def test_a_counter_gives_a_rate_inside_a_loop_only(run, clock, points, loader):
    for _ in run.steps(loader([1, 3])):
        run.count({"tokens": 600})
        run.flush()
        clock.sleep(1)
        run.count({"tokens": 400})
    run.count({"files": 1})
    found = points(run)
    assert {name: found[name] for name in found if not name.startswith("time/")} == {
        "train/tokens": {1: 1000, 2: 1000},
        "rate/train/tokens": {1: 500, 2: 250},
        "files": {2: 1},
    }


def test_a_windows_rate_is_total_over_total(run, loader):
    for _ in run.steps(loader([1, 9]), size=10):
        run.count({"tokens": 100})
    run.flush()
    assert run.meters["rate/train/samples"].mean == pytest.approx(2)
    assert run.meters["rate/train/tokens"].mean == pytest.approx(20)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_with_no_count_has_a_rate_of_zero(run, clock, points, accumulate):
    for index in run.steps(range(4 * accumulate), accumulate=accumulate):
        clock.sleep(1 / accumulate)
        run.flush()
        if index in (0, 3 * accumulate - 1):
            run.count({"episodes": 2})
    for _ in run.steps(range(1), split="val"):
        clock.sleep(1)
    run.flush()
    assert run.meters["rate/train/episodes"].mean == 1
    found = points(run)
    assert {name: found[name] for name in found if "episodes" in name} == {
        "train/episodes": {1: 2, 3: 2},
        "rate/train/episodes": {1: 2, 2: 0, 3: 2, 4: 0},
    }


def test_only_so_many_counters_get_zeros(run, clock, points):
    for shard in run.steps(range(100)):
        clock.sleep(1)
        run.count({f"shard/{shard}": 1})
    found = points(run)
    assert [len(found[f"rate/train/shard/{shard}"]) for shard in (0, 63, 64)] == [100, 37, 1]


def test_a_pass_gives_the_mean_per_batch(run, clock, points, loader):
    for wait in run.steps(loader([1, 3]), split="val", size=12):
        with run.span("forward"):
            clock.sleep(2 * wait)
        run.count({"tokens": 60})
    found = points(run)
    assert times(found, "val") == {0: (2, 4, 6)}
    assert found["span/val/forward"] == {0: 4}
    assert (found["rate/val/samples"], found["rate/val/tokens"]) == ({0: 2}, {0: 10})


def validate_in_a_loop(run, clock):
    for _ in run.steps(range(3), split="val", size=1):
        clock.sleep(10)


def validate_in_batches(run, clock):
    for _ in range(3):
        with run.batch(split="val"):
            clock.sleep(10)


def validate_two_zipped_splits(run, clock):
    for _ in zip(*(run.steps(range(3), split=s) for s in ("val", "test")), strict=True):
        clock.sleep(10)


def pause(run, clock):
    with run.paused("checkpoint"):
        clock.sleep(30)


def validate_in_a_pause(run, clock):
    with run.paused("evaluation"):
        validate_in_batches(run, clock)
        pause(run, clock)


BREAKS = [
    validate_in_a_loop,
    validate_in_batches,
    validate_two_zipped_splits,
    pause,
    validate_in_a_pause,
]


@pytest.mark.parametrize("take_a_break", BREAKS)
def test_a_break_inside_a_step_is_not_training_time(clock, make_run, take_a_break):
    run = make_run(window=100)
    for index in run.steps(range(100), size=32):
        clock.sleep(0.05)
        if index == 49:
            take_a_break(run, clock)
        clock.sleep(0.05)
    run.flush()
    step = run.meters["time/train/step"]
    assert (step.min, step.max) == pytest.approx((0.1, 0.1))
    assert run.meters["rate/train/samples"].mean == pytest.approx(320)


@pytest.mark.parametrize("take_a_break", BREAKS)
def test_a_break_between_batches_is_not_data_time(run, clock, points, take_a_break):
    for _ in range(2):
        with run.batch():
            clock.sleep(2)
        take_a_break(run, clock)
        clock.sleep(1)
    assert times(points(run)) == {1: (0, 2, 2), 2: (1, 2, 3)}


@pytest.mark.parametrize("is_published", [False, True])
def test_data_that_is_fetched_in_a_pause_is_not_the_steps(run, clock, points, is_published):
    def fetch(seconds):
        with contextlib.nullcontext() if is_published else run.span("data"):
            clock.sleep(seconds)
        if is_published:
            run.publish(evbus.Span(name="data", duration_s=seconds, step=run.step))

    with run.batch():
        fetch(1)
        clock.sleep(2)
        with run.paused("estimate"):
            fetch(100)
            for _ in run.steps(range(1), split="val"):
                fetch(10)
    found = points(run)
    assert (times(found), found["time/val/data"]) == ({1: (1, 2, 3)}, {1: 10})


def test_a_loop_within_a_pause_keeps_its_data_spans(run, clock, points):
    with run.paused("warm-up"):
        for _ in run.steps(range(1)):
            with run.span("data"):
                clock.sleep(1)
            clock.sleep(2)
    assert times(points(run)) == {1: (1, 2, 3)}


def test_a_break_in_another_thread_takes_nothing_off_the_step(run, clock, points):
    with ThreadPoolExecutor(1) as other:
        for _ in run.steps(range(1)):
            other.submit(validate_in_a_loop, run, clock).result()
    found = points(run)
    assert (times(found), times(found, "val")) == ({1: (0, 30, 30)}, {1: (0, 10, 10)})


def test_a_pause_is_a_span(run, clock, points):
    for _ in run.steps(range(1)):
        pause(run, clock)
    pause(run, clock)
    found = points(run)
    assert found["span/train/checkpoint"] == found["span/checkpoint"] == {1: 30}


def test_spans_nest_and_repeats_add_up(run, clock, points):
    for repeats in run.steps([1, 3]):
        with run.span("forward"):
            clock.sleep(1)
            for _ in range(repeats):
                with run.span("layer"):
                    clock.sleep(2)
    found = points(run)
    assert (found["span/train/forward"], found["span/train/layer"]) == ({1: 3, 2: 7}, {1: 2, 2: 6})


def test_a_span_that_raises_is_kept(run, clock, points):
    def load():
        with run.span("load"):
            clock.sleep(2)
            raise KeyError

    with pytest.raises(KeyError):
        load()
    assert points(run) == {"span/load": {0: 2}}


def test_a_span_around_a_loop_lands_outside_it(run, clock, points):
    with run.span("epoch"):
        for _ in run.steps(range(3)):
            clock.sleep(1)
    assert points(run)["span/epoch"] == {3: 3}


def test_a_span_named_data_counts_as_data(run, clock, points, loader):
    for _ in run.steps(loader([1])):
        with run.span("data"):
            clock.sleep(2)
        clock.sleep(4)
    assert times(points(run)) == {1: (3, 4, 7)}


def test_a_data_span_in_the_loader_counts_once(run, clock, points):
    def load():
        for wait in (1, 2):
            with run.span("data"):
                clock.sleep(wait)
            yield

    for _ in run.steps(load()):
        clock.sleep(4)
    found = points(run)
    assert times(found) == {1: (1, 4, 5), 2: (2, 4, 6)}
    assert found["span/train/data"] == {1: 1, 2: 2}


def test_a_pass_in_an_inner_loader_is_no_wait_for_data(run, clock, points):
    def load():
        for split in ("first", "second"):
            clock.sleep(2)
            with run.batch(split=split):
                clock.sleep(7)
            yield

    for _ in run.steps(range(1)):
        for _ in run.steps(load()):
            clock.sleep(10)
    assert times(points(run)) == {1: (4, 20, 24)}


def test_a_pass_inside_a_data_span_keeps_its_own_waits(run, clock, points, loader):
    for _ in run.steps(range(1)):
        with run.span("data"):
            clock.sleep(1)
            batches = run.steps(iter(loader([2, 2])), split="val", accumulate=2)
            for _ in batches:
                clock.sleep(10)
                _ = batches.is_boundary
    found = points(run)
    assert (found["time/val/data"], found["time/val/model"]) == ({1: 2}, {1: 10})
    assert times(found) == {1: (1, 0, 1)}


def test_a_count_in_a_pause_is_in_the_total_and_not_in_the_rate(clock, make_run, points):
    run = make_run()
    for _ in run.steps(range(1)):
        clock.sleep(1)
        run.count({"tokens": 100})
        with run.paused("sample"):
            clock.sleep(5)
            run.count({"tokens": 2000})
            for _ in run.steps(range(1), split="val"):  # which has a clock of its own
                clock.sleep(2)
                run.count({"tokens": 50})
    found = points(run)
    assert (found["train/tokens"], found["rate/train/tokens"]) == ({1: 2100}, {1: 100})
    assert found["rate/val/tokens"] == {1: 25}
