"""How the step advances: loops, accumulation, `batch()`, explicit steps and bare logs."""

import io
import itertools
import json
import threading
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from tqdm import tqdm

import evbus
from evbus.testing import CaptureSink


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(10.0))


def test_a_real_training_loop_is_recorded_exactly(run, points):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(10, 3), torch.randn(10, 1)), batch_size=4)
    model = torch.nn.Linear(3, 1)
    losses = []
    for _ in range(2):
        for x, y in run.steps(loader):
            loss = torch.nn.functional.mse_loss(model(x), y)
            model.zero_grad()
            loss.backward()
            model.weight.data -= 0.1 * model.weight.grad
            run.log({"loss": loss})
            losses.append(loss.item())
    assert points(run)["train/loss"] == dict(enumerate(losses, 1))
    assert len(losses) == 6


def test_the_items_are_yielded_untouched(run):
    items = [object(), None, {"x": torch.ones(2)}]
    assert all(a is b for a, b in zip(run.steps(items), items, strict=True))


def test_steps_has_a_length_when_its_source_has(run):
    assert len(run.steps(DataLoader(range(10), batch_size=4), accumulate=2)) == 3
    for source in (iter(range(3)), DataLoader(Stream(), batch_size=4)):
        with pytest.raises(TypeError):
            len(run.steps(source, total=3))


def test_total_does_not_end_the_loop(run):
    assert list(run.steps(iter(range(4)), total=2)) == [0, 1, 2, 3]


def test_step_is_k_from_the_start_of_step_k_until_the_next(run):
    steps = run.steps("abc")
    assert run.step == 0
    assert [run.step for _ in steps] == [1, 2, 3]
    assert run.step == 3
    assert [run.step for _ in steps] == [4, 5, 6]


def test_an_empty_loop_is_no_step(run, points):
    steps = run.steps([])
    assert (list(steps), run.step, steps.result()) == ([], 0, {})
    assert points(run) == {}


def test_a_log_after_the_loop_lands_at_its_last_step(run, points):
    for epoch in range(2):
        list(run.steps(range(3)))
        run.log({"epoch": epoch})
    assert points(run)["epoch"] == {3: 0, 6: 1}


@pytest.mark.parametrize("source", [list, iter], ids=["sized", "unsized"])
def test_a_short_last_group_is_a_step_and_does_not_dip(run, points, source):
    for _ in range(2):
        for loss in run.steps(source([2.0] * 10), accumulate=4):
            run.log({"loss": loss})
    assert points(run)["train/loss"] == dict.fromkeys(range(1, 7), 2.0)


def test_micro_batches_are_weighted_by_size(run, points):
    for x in run.steps(DataLoader(torch.arange(10.0), batch_size=4), accumulate=3):
        run.log({"x": x.mean()})
    assert points(run)["train/x"] == {1: 4.5}


@pytest.mark.parametrize("source", [list, iter], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("count", "accumulate", "expected"),
    [(10, 4, [3, 7, 9]), (8, 4, [3, 7]), (3, 1, [0, 1, 2]), (2, 5, [1])],
)
def test_is_boundary_marks_each_steps_last_batch(run, source, count, accumulate, expected):
    steps = run.steps(source(range(count)), accumulate=accumulate)
    asked_twice = [(item, steps.is_boundary, steps.is_boundary) for item in steps]
    assert asked_twice == [(item, item in expected, item in expected) for item in range(count)]
    assert run.step == len(expected)


def test_is_boundary_with_a_loader_that_has_no_length(run):
    steps = run.steps(DataLoader(Stream(), batch_size=2), accumulate=2)
    assert [steps.is_boundary for _ in steps] == [False, True, False, True, True]


def test_nothing_is_fetched_early_unless_is_boundary_is_asked(run):
    source = iter(range(10))
    for _ in run.steps(source, accumulate=4):
        break
    assert next(source) == 1


@pytest.mark.parametrize("bar", [False, True], ids=["plain", "tqdm"])
def test_break_ends_the_loop_and_keeps_its_values(run, points, bar):
    steps = run.steps(itertools.count(), accumulate=2)
    for item in tqdm(steps, file=io.StringIO()) if bar else steps:
        run.log({"x": item})
        if item == 2:
            break
    run.log({"after": 1})
    assert steps.result() == {"x": 1}
    assert [run.step for _ in run.steps(range(1))] == [3]
    found = points(run)
    assert (found["train/x"], found["after"]) == ({1: 0.5, 2: 2}, {2: 1})
    assert list(found["time/train/step"]) == [1, 2, 3]


def fail_at_two(run, items):
    for item in run.steps(items):
        run.log({"x": item})
        if item == 2:
            raise KeyError("body")


def broken_loader():
    yield from (0, 1, 3)
    raise KeyError("loader")


@pytest.mark.parametrize(("culprit", "last"), [("body", 2), ("loader", 3)])
def test_an_exception_ends_the_loop_and_keeps_its_values(run, points, culprit, last):
    with pytest.raises(KeyError, match=culprit) as held:
        fail_at_two(run, range(9) if culprit == "body" else broken_loader())
    run.log({"after": 1})  # while the traceback, and so the loop's frame, is still alive
    del held
    found = points(run)
    assert (found["train/x"], found["after"]) == ({1: 0, 2: 1, 3: last}, {3: 1})


def test_tqdm_around_steps_knows_the_length(run, points):
    screen = io.StringIO()
    for item in tqdm(run.steps(range(3)), file=screen):
        run.log({"x": item})
    assert "3/3" in screen.getvalue()
    assert points(run)["train/x"] == {1: 0, 2: 1, 3: 2}


def test_next_drives_a_loop_and_closing_keeps_its_open_step(run, points):
    batches = iter(run.steps(itertools.count()))
    for _ in range(3):
        run.log({"x": next(batches)})
    assert points(run)["train/x"] == {1: 0, 2: 1, 3: 2}


def test_rebinding_an_unfinished_iterator_ends_its_loop(run, points):
    for _ in range(2):
        batches = enumerate(run.steps(range(9)))
        for index, _ in batches:
            run.log({"x": index})
            if index == 1:
                break
    assert points(run)["train/x"] == {1: 0, 2: 1, 3: 0, 4: 1}


def test_only_the_outermost_train_loop_advances_the_step(run, points):
    for outer in run.steps([10, 20]):
        for inner in run.steps([1, 3]):
            run.log({"inner": outer + inner})
        with run.batch():
            run.log({"outer": outer})
    found = points(run)
    assert (found["train/inner"], found["train/outer"]) == ({1: 12, 2: 22}, {1: 10, 2: 20})


@pytest.mark.parametrize("lengths", [(2, 2), (2, 5), (5, 2)], ids=str)
def test_a_zip_of_two_loops_is_one_step_a_pair(run, points, lengths):
    for _ in range(2):
        for a, b in zip(*(run.steps(range(n)) for n in lengths), strict=False):
            run.log({"x": a + b})
    run.log({"after": 1})
    found = points(run)
    # zip draws one more item from a longer first loop, and that starts a step.
    second = 4 if lengths == (5, 2) else 3
    assert found["train/x"] == {1: 0, 2: 2, second: 0, second + 1: 2}
    assert "after" in found


def test_batch_is_one_step(run, points):
    for value in (5, 6):
        with run.batch():
            run.log({"x": value})
        run.log({"between": value})
    found = points(run)
    assert found["train/x"] == found["between"] == {1: 5, 2: 6}


def test_batch_decorates_a_function(run, points):
    @run.batch(size=8)
    def train_step(value):
        run.log({"x": value})
        return run.step

    assert [train_step(5), train_step(value=6)] == [1, 2]
    assert train_step.__name__ == "train_step"
    assert points(run)["train/x"] == {1: 5, 2: 6}


def test_an_exception_ends_a_batch(run, points):
    with pytest.raises(KeyError), run.batch():
        raise KeyError
    run.log({"after": 1})
    assert points(run)["after"] == {1: 1}


def test_batches_and_loops_share_one_count(run):
    seen = []
    for _ in range(2):
        with run.batch():
            seen.append(run.step)
        seen += [run.step for _ in run.steps(range(2))]
    assert seen == [1, 2, 3, 4, 5, 6]


def test_an_explicit_step_raises_the_step_and_may_lie_in_the_past(run, points):
    run.log({"x": 1}, step=10)
    run.flush()
    run.log({"x": 2, "late": 3}, step=4)
    run.log({"here": 4})
    assert run.step == 10
    assert points(run) == {"x": {4: 2, 10: 1}, "late": {4: 3}, "here": {10: 4}}


def test_inside_a_loop_an_explicit_step_moves_nothing(run, points):
    for item in run.steps(range(2)):
        run.log({"far": item}, step=100 + item)
        run.log({"x": item})
    assert run.step == 2
    found = points(run)
    assert (found["train/far"], found["train/x"]) == ({100: 0, 101: 1}, {1: 0, 2: 1})


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_step_may_be_any_whole_number(run, points, kind):
    run.log({"x": 1}, step=kind(7))
    assert points(run) == {"x": {7: 1}}


def test_setting_the_step_says_that_many_are_done(run, points):
    run.step = 50
    run.log({"here": 1})
    assert [run.step for _ in run.steps(range(2))] == [51, 52]
    assert points(run)["here"] == {50: 1}


def test_a_program_may_count_steps_by_hand(run, points):
    for _ in range(2):
        run.step += 1
        run.log({"x": 1})
        run.log({"x": 3})
    assert points(run) == {"x": {1: 2, 2: 2}}


def test_each_bare_log_is_a_step_counted_from_zero(run, points):
    for values in ({"a": 1}, {"b": 2}, {"a": 3}):
        run.log(values)
    assert points(run) == {"a": {0: 1, 2: 3}, "b": {1: 2}}


def test_a_loop_starts_at_one_after_bare_logs(run, points):
    for value in range(3):
        run.log({"setup": value})
    for item in run.steps([7, 8]):
        run.log({"x": item})
    found = points(run)
    assert (found["setup"], found["train/x"]) == ({0: 0, 1: 1, 2: 2}, {1: 7, 2: 8})


def test_a_loop_that_hides_bare_logs_says_why(make_run):
    with make_run(sinks=[sink := CaptureSink()]) as run:
        for _ in range(10):
            run.log({"train/return": -1})
        for _ in run.steps(range(3)):
            run.log({"return": 1})
        run.step = 0
        for _ in run.steps(range(3)):
            run.log({"return": 2})
    said = [note.text for note in sink.notes if note.kind == "rollback"]
    assert ["had counted as a step" in text for text in said] == [True, False]


def test_a_thread_that_moves_the_loops_step_gets_one_warning(run):
    def log_on_a_thread(step):
        thread = threading.Thread(target=run.log, args=({"return": 1}, step))
        thread.start()
        thread.join()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in run.steps(range(2)):
            log_on_a_thread(run.step)
        for _ in run.steps(range(1), split="val"):
            log_on_a_thread(4)
        log_on_a_thread(5)
        assert not caught
        for _ in run.steps(range(3)):
            log_on_a_thread(run.step + 80)
    (warning,) = caught
    assert "log(step=86) on another thread has moved the training loop" in str(warning.message)


def test_a_checkpoint_restores_the_count_of_bare_logs(make_run, points):
    first, second = make_run(None), make_run()
    for value in range(3):
        first.log({"x": value})
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    second.log({"x": 3})
    second.log({"x": 4})
    assert points(second) == {"x": {3: 3, 4: 4}}


def test_a_checkpoint_restores_the_step(make_run):
    first, second = make_run(None), make_run()
    list(first.steps(range(3)))
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    assert state["step"] == second.step == 3
    assert [second.step for _ in second.steps(range(2))] == [4, 5]


def test_flush_delivers_the_open_step_which_then_goes_on(run, points, tmp_path):
    for item in run.steps([1, 3], accumulate=2):
        run.log({"x": item})
        assert run.flush()
        assert list(evbus.read(tmp_path)["train/x"].values) == [(1 + item) / 2]
    assert points(run)["train/x"] == {1: 2}


def test_a_run_with_no_directory_writes_no_files(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = make_run(None, sinks=None)
    run.log({"x": 1})
    run.close()
    assert run.meters["x"].last == 1
    assert not list(tmp_path.iterdir())


def test_a_look_back_does_not_end_the_counting_of_bare_logs(run, points):
    for epoch in range(3):
        for index in range(10):
            run.log({"loss": 10 * epoch + index})
        run.log({"accuracy": 0.5}, step=epoch)
    series = points(run)
    assert series["loss"] == {step: step for step in range(30)}
    assert list(series["accuracy"]) == [0, 1, 2]


def test_an_iterator_left_unfinished_is_named_as_the_reason_the_step_stands_still(run):
    unfinished = iter(run.steps(range(10)))
    next(unfinished)
    with pytest.warns(RuntimeWarning, match="left unfinished") as caught:
        list(run.steps(range(1200)))
    assert len(caught) == 1


def test_closing_ends_the_step_of_a_loop_that_is_pulled_with_next(run, points):
    batches = iter(run.steps(range(10)))
    for _ in range(3):
        next(batches)
    assert list(points(run)["time/train/step"]) == [1, 2, 3]
