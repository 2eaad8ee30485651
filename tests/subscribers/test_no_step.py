"""Loops that only `log(step=)` drives: a call that lands on the step before gets one alert."""

import pytest

import evbus


@pytest.fixture
def alerts(run, tmp_path):
    def read():
        run.close()
        return [(alert.kind, alert.text.split()[0]) for alert in evbus.read(tmp_path).alerts]

    return read


def span(run):
    with run.span("forward"):
        pass


CALLS = {
    "span/forward": span,
    "tokens": lambda run: run.count({"tokens": 5}),
    "lr": lambda run: run.log({"lr": 0.1}),
}
each_call = pytest.mark.parametrize("name", CALLS)


@each_call
@pytest.mark.parametrize(("first", "every"), [(0, 1), (1, 1), (1, 10), (150, 1)])
def test_a_call_before_the_log_that_names_its_step(run, alerts, name, first, every):
    for step in range(first, first + 50):
        CALLS[name](run)
        if step % every == 0:
            run.log({"loss": 1.0}, step)
    assert alerts() == [("no_step", name)]


@each_call
@pytest.mark.parametrize("first", [0, 1, 150])
def test_setting_the_step_puts_it_right(run, alerts, points, name, first):
    for step in range(first, first + 20):
        run.step = step
        CALLS[name](run)
        run.log({"loss": 1.0}, step)
    found = points(run)
    assert [*found[name]] == [*found["loss"]] == [*range(first, first + 20)]
    assert alerts() == []


@each_call
def test_a_call_after_that_log_is_right(run, alerts, name):
    with run.span("load"):
        run.log({"parameters": 10})
    for step in range(1, 20):
        run.log({"loss": 1.0}, step)
        CALLS[name](run)
    assert alerts() == []


def test_a_span_that_ends_after_that_log_is_right(run, alerts):
    for step in range(1, 20):
        with run.span("step"):
            run.log({"loss": 1.0}, step)
    assert alerts() == []


def test_a_baseline_and_an_evaluation_after_each_epoch_are_right(run, alerts):
    for epoch in range(6):
        if epoch:
            run.log({"loss": 1.0}, epoch)
        with run.span("eval"):
            for _ in run.steps(range(4), split="held_out"):
                run.log({"loss": 1.0})
            for _ in range(200):
                run.log({"val_acc": 1.0})
                run.log({"loss": 1.0}, split="test")
    assert alerts() == []


def test_calls_that_were_steps_until_one_named_a_step(run, alerts):
    for epoch in 1, 2, 3:
        for _ in range(100):
            run.log({"loss": 1.0})
        run.log({"val_acc": 1.0}, 100 * epoch)
    assert alerts() == [("no_step", "loss")]


@pytest.mark.parametrize("before", [0, 10])
def test_calls_that_pile_up_on_the_only_named_step(run, alerts, before):
    for _ in range(before):
        run.log({"loss": 1.0})
    run.log({"val_acc": 1.0}, before)
    for _ in range(600):
        run.log({"loss": 1.0})
    assert alerts() == [("no_step", "loss")]


def test_a_count_before_the_first_log_does_not_turn_a_resume_into_a_restart(make_run, tmp_path):
    for steps in range(40), range(30, 60):
        with make_run() as run:
            for step in steps:
                run.count({"tokens": 5})
                run.log({"loss": 1.0}, step)
    assert evbus.read(tmp_path)["loss"].steps == [*range(60)]


def test_a_rare_value_beside_sums_is_no_curve(make_run, tmp_path):
    with make_run() as run:
        for step in range(1, 41):
            run.log({"reward": 1.0}, step, reduce="sum")
        run.log({"success": 0.5}, 40)
    with make_run() as run:
        run.log({"success": 0.6}, 40)
    assert evbus.read(tmp_path)["reward"].steps == [*range(1, 41)]


@pytest.mark.parametrize("name", ["evaluate", "checkpoint", "fid", "accuracy"])
def test_what_is_named_as_an_evaluation_may_come_before_training(run, alerts, name):
    for epoch in range(6):
        if epoch:
            run.log({"loss": 1.0}, epoch)
        with run.span(name):
            run.log({name: 1.0})
    assert alerts() == []


def test_many_calls_after_their_epoch_is_named_are_right(run, alerts):
    for epoch in range(2):
        run.log({"lr": 0.1}, epoch)
        for _ in range(600):
            run.log({"loss": 1.0})
    assert alerts() == []


def test_a_warm_up_before_the_step_is_set_is_right(run, alerts):
    span(run)
    run.step = 1
    run.log({"lr": 0.1}, 1)
    for _ in range(4):
        span(run)
    assert alerts() == []


def test_micro_batches_within_a_step_that_was_set_are_right(run, alerts):
    for step in range(1, 6):
        run.step = step
        for _ in range(4):
            span(run)
            run.log({"loss": 1.0}, step)
    assert alerts() == []


def test_many_spans_at_an_evaluations_step_are_right(run, alerts):
    run.log({"val_acc": 1.0}, 5000)
    for _ in range(600):
        span(run)
    assert alerts() == []


def test_a_program_of_sums_alone_still_resumes(make_run, tmp_path):
    for steps in range(40), range(20, 30):
        with make_run() as run:
            for step in steps:
                run.log({"reward": 1.0}, step, reduce="sum")
    assert evbus.read(tmp_path)["reward"].steps == [*range(30)]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_calls_with_no_step_after_the_step_was_set_once(run, alerts, points, is_loaded):
    if is_loaded:
        run.load_state_dict({"step": 3})
    else:
        run.step = 3
    for _ in range(500):
        run.log({"loss": 1.0})
    assert len(points(run)["loss"]) == (500 if is_loaded else 1)
    assert alerts() == ([] if is_loaded else [("no_step", "all")])


def test_a_mean_for_each_epoch(run, alerts):
    for epoch in range(2):
        run.step = epoch
        for _ in range(500):
            run.log({"loss": 1.0})
    assert alerts() == []


def test_calls_with_no_step_after_a_constant_at_step_0(run, alerts):
    run.log({"parameters": 18}, step=0)
    for _ in range(20):
        run.log({"train_loss": 1.0})
    assert alerts() == [("no_step", "all")]


@pytest.mark.parametrize(("has_loop", "name"), [(True, "loss"), (False, "dev_loss")])
def test_an_evaluations_batches_at_one_step(run, alerts, has_loop, name):
    run.step = 50
    for _ in run.steps(range(has_loop)):
        pass
    for _ in range(30):
        run.log({name: 1.0})
    assert alerts() == []
