"""Loops as people write them: false lengths, evaluations inside steps, and own counters."""

import contextlib
import decimal
import fractions
import itertools
import math
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import evbus
from evbus.sinks import LogFile, Throttled
from evbus.testing import CaptureSink


@contextlib.contextmanager
def warns_once(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        yield
    assert [each.filename for each in caught] == [__file__]


class Stream(IterableDataset):
    def __init__(self, said, real):
        self.said, self.real = said, real

    def __len__(self):
        return self.said

    def __iter__(self):
        return iter(range(self.real))


class Restarting(Stream):
    """Its own iterator, which starts again when it is asked for one, and at its end."""

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.at = (self.at + 1) % (self.real + 1)
        if not self.at:
            raise StopIteration
        return self.at - 1


SOURCES = {
    "dataset": Stream,
    "loader": lambda *lengths: DataLoader(Stream(*lengths)),
    "sampler": lambda *lengths: DataLoader(range(9), sampler=Stream(*lengths)),
    "restarting": Restarting,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("said", [0, 5, 7, 9])
def test_the_boundaries_follow_the_batches_whatever_len_says(run, source, said):
    batches = run.steps(source(said, 7), accumulate=3)
    seen = [(int(item), run.step, batches.is_boundary) for item in batches]
    assert seen == [(item, item // 3 + 1, item in (2, 5, 6)) for item in range(7)]


def test_a_list_that_grows_ends_on_a_boundary(run):
    items = [0, 1]
    batches, boundaries = run.steps(items, accumulate=3), []
    for item in batches:
        items += [2, 3] * (item == 0)
        boundaries.append(batches.is_boundary)
    assert boundaries[-1]


def test_a_loader_whose_length_is_certain_is_never_asked_early(run):
    loaded = []
    batches = run.steps(DataLoader(range(5), collate_fn=loaded.extend, shuffle=True), accumulate=3)
    assert [(batches.is_boundary, len(loaded)) for _ in batches] == [
        (count in (3, 5), count) for count in range(1, 6)
    ]


def test_a_pass_that_outruns_its_length_has_no_false_end(clock, make_run, tmp_path):
    run = make_run(sinks=[LogFile()])
    for _ in run.steps(Stream(3, 5), split="val"):
        clock.sleep(40)
        run.flush()
    run.close()
    lines = re.findall(r"batch (\d.*)", (tmp_path / "train.log").read_text())
    assert lines[1].startswith("2/3  eta 40")
    assert lines[-1] == "4"


WHOLE = [np.float16(7), np.float32(7), np.longdouble(7), np.uint8(7), np.array(7.0), np.ones(1) * 7]
WHOLE += [torch.tensor(7.0, requires_grad=True), torch.tensor([7], dtype=torch.bfloat16)]
WHOLE += [decimal.Decimal("7.0"), fractions.Fraction(14, 2)]


@pytest.mark.parametrize("seven", WHOLE, ids=repr)
def test_a_whole_number_of_any_type_is_a_step(make_run, points, seven):
    run = make_run(total_steps=seven)
    run.step = seven
    run.load_state_dict({"step": seven})
    run.log({"x": 1}, seven)
    run.publish(evbus.Metric(values={"y": 1}, step=seven))
    assert type(run.step) is int
    assert points(run) == {"x": {7: 1}, "y": {7: 1}}


NOT_WHOLE = [np.float32(7.5), torch.tensor(7.5), decimal.Decimal("7.5"), fractions.Fraction(15, 2)]
NOT_WHOLE += [math.inf, np.float32("nan"), 7 + 0j, np.True_, torch.ones(2), np.str_("7")]


@pytest.mark.parametrize("step", NOT_WHOLE, ids=repr)
def test_anything_else_raises(run, step):
    with pytest.raises(TypeError, match=r"step=.* is not a whole number"):
        run.log({"x": 1}, step)


def evaluate_in_steps(run, off, split="train"):
    with off():
        for _ in run.steps(range(3), split=split):
            run.log({"loss": 5.0})


def evaluate_in_the_body(run, off, split="train"):
    for _ in run.steps(range(3), split=split):
        with off():
            run.log({"loss": 5.0}, split=split)


def evaluate_in_batches(run, off, split="train"):
    for _ in range(3):
        with off(), run.batch(split=split):
            run.log({"loss": 5.0})


EVALUATIONS = [evaluate_in_steps, evaluate_in_the_body, evaluate_in_batches]


@pytest.mark.parametrize("evaluate", EVALUATIONS)
@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("at", [(1,), (2, 3)], ids=["first", "later"])
def test_an_evaluation_inside_a_step_warns_once(run, evaluate, off, at):
    with warns_once("'train/loss'.*split='train_eval'"):
        for _ in run.steps(range(3)):
            if run.step in at:
                evaluate(run, off)
            run.log({"loss": 1.0})


@pytest.mark.parametrize("evaluate", [evaluate_in_steps, evaluate_in_batches])
def test_an_evaluation_between_steps_warns_too(run, evaluate):
    with warns_once("split='train_eval'"):
        for _ in range(2):
            with run.batch():
                run.log({"loss": 1.0})
            evaluate(run, torch.no_grad)


@pytest.mark.parametrize("evaluate", EVALUATIONS)
def test_the_split_that_it_names_keeps_them_apart(run, points, evaluate):
    for _ in run.steps(range(1)):
        run.log({"loss": 1.0})
        evaluate(run, torch.no_grad, "train_eval")
    found = points(run)
    assert (found["train/loss"], found["train_eval/loss"]) == ({1: 1}, {1: 5})


def test_ppo_gets_no_warning(run, points):
    with torch.no_grad():
        for _ in run.steps(range(1)):  # to fill a buffer
            run.log({"buffer": 1.0})
    for _ in run.steps(range(1)):
        run.log({"loss": 1.0, "buffer": 2.0})
        with torch.no_grad():
            for reward in run.steps([1, 3]):
                run.log({"reward": reward})
        for _ in run.steps(range(3)):
            run.log({"loss": 5.0})
            with torch.no_grad():
                run.log({"kl": 0.5})
    found = points(run)
    assert [found[f"train/{name}"] for name in ("loss", "reward", "kl")] == [
        {2: 4},
        {2: 2},
        {2: 0.5},
    ]


@torch.no_grad()
def test_training_without_gradients_gets_no_warning(run, points):
    for _ in range(2):
        for _ in run.steps(range(1)):
            run.log({"loss": 1.0})
            evaluate_in_steps(run, torch.no_grad)
    assert points(run)["train/loss"] == {1: 4, 2: 4}


def in_steps(run, count, **arguments):
    return run.steps(range(count), **arguments)


def in_batches(run, count, **arguments):
    for index in range(count):
        with run.batch(**arguments):
            yield index


loops = pytest.mark.parametrize("loop", [in_steps, in_batches])


@loops
def test_a_stride_puts_times_values_and_the_eta_on_one_axis(clock, make_run, points, loop):
    run = make_run(total_steps=100 * 2048, window=10)
    for index in loop(run, 100, stride=2048):
        clock.sleep(1)
        run.log({"return": 1.0}, step=index * 2048 + 7)  # an episode that ended on the way
        run.log({"loss": 1.0}, step=(index + 1) * 2048)
    found, steps = points(run), list(range(2048, 101 * 2048, 2048))
    assert list(found["train/loss"]) == list(found["time/train/step"]) == steps
    assert list(found["train/return"]) == [step - 2041 for step in steps]
    assert (found["time/eta"][40 * 2048], found["time/eta"][100 * 2048]) == (pytest.approx(60), 0)


def test_values_within_a_stride_reach_a_sink_in_the_order_of_their_steps(make_run):
    with make_run(sinks=[sink := CaptureSink()]) as run:
        for _ in run.steps(range(3), stride=10):
            for step in run.step - 4, run.step:
                run.log({"return": 1.0}, step=step)
    steps = [row.step for row in sink.rows if "train/return" in row.values]
    assert steps == [6, 10, 16, 20, 26, 30]


def test_a_stride_goes_with_accumulation_passes_and_a_resume(run, points):
    run.load_state_dict({"step": 5})
    for _ in run.steps(range(3), accumulate=2, stride=10):
        list(run.steps(range(2), stride=1000))
    evaluate_in_steps(run, torch.no_grad, "val")
    assert run.state_dict() == {"step": 25}
    found = points(run)
    assert (list(found["time/train/step"]), found["val/loss"]) == ([15, 25], {25: 5})


def rollouts(run, loop, at, stride=100):
    """An episode ends `at` steps into each rollout, and that is its return too."""
    for _ in loop(run, 3, stride=stride):
        run.log({"return": at}, step=run.step - stride + at)


@loops
@pytest.mark.parametrize("is_new_attempt", [False, True], ids=["rollback", "resume"])
@pytest.mark.parametrize(
    ("done", "stride", "expected"),
    [(100, 100, [20, 140, 240, 340]), (0, 100, [40, 140, 240]), (0, 200, [40, 240, 440])],
)
def test_going_back_hides_all_of_the_first_stride(
    make_run, points, loop, is_new_attempt, done, stride, expected
):
    rollouts(run := make_run(), loop, 20)
    if is_new_attempt:
        run.close()
        run = make_run()
    if done or not is_new_attempt:
        run.load_state_dict({"step": done})
    rollouts(run, loop, 40, stride)
    assert list(points(run)["train/return"]) == expected


@loops
def test_a_step_that_is_set_to_zero_and_then_moved_on_hides_nothing(make_run, points, loop):
    for done in (0, 3):
        run = make_run()
        run.step = 0
        for step in range(done + 1, done + 4):
            if loop is in_batches:
                run.publish(evbus.StepStart(step=step))
                run.log({"loss": step})
                run.publish(evbus.BatchEnd(step=step))
            else:
                run.log({"lr": 1}, step=step - 1)
                for _ in loop(run, 1):
                    run.log({"loss": step})
        found = points(run)
        run.close()
    assert list(found["train/loss"]) == [1, 2, 3, 4, 5, 6]


def test_each_batch_may_have_its_own_stride(run):
    seen = [run.batch(stride=stride)(lambda: run.step)() for stride in (30, 1, 12)]
    run.publish(evbus.StepStart(step=50))
    assert [*seen, run.step] == [30, 31, 43, 50]


def test_throttling_and_progress_follow_the_stride(clock, make_run, tmp_path):
    capture = CaptureSink()
    run = make_run(sinks=[Throttled(capture, every_steps=1000), LogFile()], window=10)
    for index in run.steps(range(30), stride=100):
        run.log({"loss": index % 2})
    run.close()
    assert capture.points("train/loss")[2000] == 0.5
    assert list(capture.points("train/loss")) == [100, 1000, 2000, 2900, 3000]
    lines = re.findall(r"\[train\] step (\S+)  loss (\S+)", (tmp_path / "train.log").read_text())
    assert lines == [("1,000", "0.5"), ("2,000", "0.5"), ("3,000", "0.5")]


@pytest.mark.parametrize("stride", [0, -1, 1.5, None])
def test_a_wrong_stride_raises(run, stride):
    for call in (run.batch, lambda **arguments: run.steps([], **arguments)):
        with pytest.raises((TypeError, ValueError), match=f"stride={stride}"):
            call(stride=stride)


@loops
@pytest.mark.parametrize(
    "counter",
    [lambda i: 2048 * i, lambda i: 2 * i, lambda i: 5000 + i, lambda i: i // 4, lambda i: i // 2],
    ids=["frames", "two environments", "resumed alone", "optimizer steps", "half as many"],
)
def test_a_second_axis_warns_once(run, loop, counter):
    with warns_once(r"far from its own.*stride="):
        for index in loop(run, 100):
            run.log({"reward": 1.0}, step=counter(index))


def test_a_counter_that_has_resumed_alone_is_told_to_load_the_state(run):
    with warns_once("; to resume, call run.load_state_dict"):
        for index in run.steps(range(20)):
            run.log({"loss": 1.0}, step=60 + index)


def test_a_second_axis_is_seen_in_rare_calls_and_through_a_wrong_stride(run):
    with warns_once("stride="):
        for index in run.steps(range(100), stride=128):
            for _ in run.steps(range(index % 10 == 0)):
                run.log({"return": 1.0}, step=512 * index)


@pytest.mark.parametrize(
    "named",
    [lambda i: i, lambda i: i + 2, lambda i: max(i - 50, 0), lambda i: 3, lambda i: i // 30 * 30],
    ids=["from zero", "just ahead", "late", "one step", "checkpoints"],
)
def test_naming_steps_on_the_loops_own_axis_does_not_warn(run, points, named):
    for index in run.steps(range(300)):
        run.log({"x": 1.0}, step=named(index))
    assert set(points(run)["train/x"]) == set(map(named, range(300)))


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_result_has_only_what_was_logged_for_the_loops_own_step(run, points, split):
    run.step = 10
    batches = run.steps([1, 3], split=split)
    for loss in batches:
        run.log({"loss": loss}, step=run.step)
        run.log({"loss": 100, "bleu": 30}, step=3)
        run.publish(evbus.Metric(values={"loss": 100}, step=run.step + 5))
        with run.batch():
            run.log({"other": 100}, step=4)
    assert batches.result() == {"loss": 2}
    assert points(run)[f"{split}/bleu"] == {3: 30}


def test_a_result_covers_each_steps_whole_stride(run):
    batches = run.steps([1, 3], stride=10)
    for value in batches:
        run.log({"return": value}, step=run.step - 9)
        run.log({"return": 100}, step=run.step - 10)
    assert batches.result() == {"return": 2}


@pytest.mark.parametrize("names", [("loss", "/loss"), ("/loss", "loss")])
def test_a_name_with_no_prefix_does_not_hide_the_passes_own(run, names):
    val = run.steps([1], split="val")
    for _ in val:
        run.log({name: len(name) for name in names})
    assert val.result() == {"loss": 4, "/loss": 5}


def test_a_result_that_is_empty_for_that_reason_says_so(run):
    val = run.steps([1], split="val")
    for _ in val:
        run.log({"loss": 1}, step=7)
    with warns_once("another step.*without step="):
        assert val.result() == {}


@pytest.mark.parametrize("place", ["pass", "pause"])
def test_a_probe_that_trains_in_a_break_gets_one_warning_whose_advice_works(run, place):
    def probe(split):
        for _ in run.steps(range(1)):
            run.log({"loss": 1})
        with run.paused("probe") if place == "pause" else run.batch(split="val"):
            for _ in run.steps(range(2), split=split):
                run.log({"loss": 100})

    probe("probe")
    with warns_once("in a pass or pause.*for a probe"):
        probe("train")
    probe("train")


def test_accumulation_by_hand_needs_a_start_for_each_batch(run, points):
    def step(number, starts):
        for loss, size in [(1, 10), (4, 2)][:starts]:
            run.publish(evbus.StepStart(step=number))
            run.publish(evbus.Metric(values={"loss": loss}))
            run.publish(evbus.BatchEnd(step=number, size=size))

    step(1, starts=2)
    for _ in range(2):  # a program that never tells of a start
        run.publish(evbus.BatchEnd(step=2))
    step(3, starts=1)
    with warns_once("publish StepStart before each batch"):
        run.publish(evbus.BatchEnd(step=3))
    assert points(run)["train/loss"] == {1: 1.5, 3: 1}


def test_a_name_that_is_counted_and_logged_gets_one_warning(run):
    run.log({"lr": 1}, reduce="last")
    run.log({"lr": 1})
    val = run.steps(range(2), split="val")
    for _ in val:
        run.count({"tokens": 5})
    run.log(val.result(), split="val")
    run.count({"tokens": 30, "frames": 1})
    run.log({"tokens": 30}, reduce="sum")
    with warns_once("'tokens' is summed.*a name of its own"):
        run.log({"tokens": 1_000})
    run.log({"frames": 1})


def test_a_validation_iterator_that_takes_in_trainings_values_gets_one_warning(run):
    val = iter(run.steps(itertools.count(), split="val"))

    def train(*, validates_last):
        for _ in run.steps(range(3)):
            if validates_last:
                run.log({"loss": 1})
            for _ in itertools.islice(val, 2):
                run.log({"loss": 100})
            if not validates_last:
                run.log({"loss": 1})

    train(validates_last=True)
    with warns_once("'val' iterator was left unfinished"):
        train(validates_last=False)


@pytest.mark.parametrize("lengths", [(3, 5), (5, 3), (4, 4)])
def test_two_loaders_that_each_start_again_make_one_step(run, points, lengths):
    def forever(length):
        while True:
            yield from run.steps(range(length))

    for step, _, _ in zip(range(1, 31), *map(forever, lengths), strict=False):
        run.log({"loss": step})
    assert points(run)["train/loss"] == {step: step for step in range(1, 31)}


def test_a_rollback_keeps_its_first_step_though_a_pass_goes_out_before_it(clock, run, points):
    for _ in run.steps(range(5)):
        clock.sleep(1)
        run.log({"loss": 9})
    run.step = 2
    for _ in range(3):
        with run.batch():
            clock.sleep(1)
            run.log({"loss": 1})
        val = run.steps(range(2), split="val")
        for _ in val:
            clock.sleep(1)
        val.result()
    assert points(run)["train/loss"] == {1: 9, 2: 9, 3: 1, 4: 1, 5: 1}


def test_a_loader_that_starts_inside_a_pause_is_no_probe(run, points):
    for _ in range(2):
        with run.paused("workers"):
            batches = iter(run.steps(range(2)))
            first = next(batches)
        for loss in itertools.chain([first], batches):
            run.log({"loss": loss})
    assert points(run)["train/loss"] == {1: 0, 2: 1, 3: 0, 4: 1}


def test_an_inner_iterator_that_is_kept_over_epochs_keeps_its_result(run):
    unlabelled = run.steps(range(6))
    batches = iter(unlabelled)
    for _ in range(3):
        for _ in run.steps(range(2)):
            run.log({"loss": next(batches)})
    assert (run.step, unlabelled.result()) == (6, {"loss": 2.5})


def test_short_passes_that_name_their_epoch_make_one_point(run, points):
    run.step = 10
    for loss in range(4):
        with run.batch():
            pass
        with run.batch(split="val"):
            run.log({"loss": loss}, step=9)
    assert points(run)["val/loss"] == {9: 1.5}
