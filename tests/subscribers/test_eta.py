import pytest

import evbus
from evbus.sinks import LogFile


def train(
    run, clock, epochs, *, batches, step_s=0.1, first_s=0.0, val_s=0.0, val_every=1, save_every=None
):
    """Gives the time at which each step ended."""
    ended = {}
    for epoch in range(1, epochs + 1):
        for _ in run.steps(range(batches)):
            clock.sleep(step_s + (0 if ended else first_s))
            ended[run.step] = clock.now
            if save_every and run.step % save_every == 0:
                with run.paused("checkpoint"):
                    clock.sleep(5)
        if val_s and epoch % val_every == 0:
            for _ in run.steps(range(4), split="val"):
                clock.sleep(val_s / 4)
    return ended


@pytest.mark.parametrize(
    "program",
    [
        {"epochs": 1, "batches": 1000},
        {"epochs": 1, "batches": 1000, "first_s": 300},
        {"epochs": 150, "batches": 7},
        {"epochs": 50, "batches": 19, "val_s": 3},
        {"epochs": 10, "batches": 100, "val_s": 30},
        {"epochs": 3, "batches": 300, "val_s": 30},
        {"epochs": 10, "batches": 100, "val_s": 30, "first_s": 60, "save_every": 70},
        {"epochs": 150, "batches": 7, "val_s": 2, "first_s": 300},
        {"epochs": 50, "batches": 19, "val_s": 3, "first_s": 300},
        {"epochs": 150, "batches": 7, "val_s": 10, "val_every": 5, "first_s": 300},
    ],
    ids=str,
)
@pytest.mark.parametrize("done", [0, 1009])
def test_the_eta_is_within_five_percent_around_mid_run(clock, make_run, points, program, done):
    steps = program["epochs"] * program["batches"]
    run = make_run(total_steps=done + steps, window=10)
    run.load_state_dict({"step": done})
    ended = train(run, clock, **program)
    eta = points(run)["time/eta"]
    middle = [step for step in eta if 0.4 <= (step - done) / steps <= 0.6]
    assert len(middle) >= steps // 50
    for step in middle:
        assert eta[step] == pytest.approx(ended[done + steps] - ended[step], rel=0.05)
    assert eta[done + steps] == 0


def test_after_a_resume_the_rate_and_the_eta_are_this_attempts(clock, make_run, points):
    run = make_run(total_steps=10_000)
    run.step = 8_000
    for _ in run.steps(range(100)):
        clock.sleep(0.5)
        run.count({"tokens": 1_000})
    series = points(run)
    assert series["time/eta"][8_100] == pytest.approx(950)
    assert min(series["time/eta"]) > 8_001
    assert run.meters["rate/train/tokens"].mean == pytest.approx(2_000)


def test_a_single_long_pause_is_not_expected_again(clock, make_run, points):
    run = make_run(total_steps=1000)
    for index in run.steps(range(500)):
        clock.sleep(0.1)
        if index == 400:
            with run.paused("profile"):
                clock.sleep(600)
    assert points(run)["time/eta"][500] == pytest.approx(50)


def test_work_between_epochs_counts_even_when_it_is_not_marked(clock, make_run, points):
    run = make_run(total_steps=1000)
    for _ in range(5):
        train(run, clock, 1, batches=100)
        clock.sleep(30)
    assert points(run)["time/eta"][450] == pytest.approx(55 + 5 * 30)


def test_there_is_an_eta_without_a_loop_and_it_is_never_negative(clock, make_run, points):
    run = make_run(total_steps=100, window=10)
    for step in range(1, 131):
        clock.sleep(0.01)
        run.log({"loss": 1.0}, step)
    eta = points(run)["time/eta"]
    assert set(eta) >= set(range(10, 131, 10))
    assert eta[50] == pytest.approx(0.5)
    assert eta[130] == min(eta.values()) == 0


def test_without_total_steps_there_is_no_eta(clock, make_run, points):
    run = make_run()
    train(run, clock, 1, batches=100)
    assert "time/eta" not in points(run)


@pytest.mark.parametrize(("steps", "stride", "lines"), [(500, 1, 0), (2, 399, 0), (1600, 1, 1)])
def test_one_line_says_when_a_loop_overruns_its_total(make_run, tmp_path, steps, stride, lines):
    with make_run(total_steps=400, sinks=[LogFile()]) as run:
        for _ in run.steps(range(steps), stride=stride):
            pass
        for label in range(1000):
            run.log({"test/accuracy_by_class": 1.0}, step=label)
    said = "Step 501 is far past total_steps=400, so the ETA is wrong"
    text = (tmp_path / "train.log").read_text()
    assert text.count("far past") == text.count(said) == lines


def test_several_bare_logs_for_each_step_overrun_the_total_too(make_run, tmp_path):
    with make_run(total_steps=100, sinks=[LogFile()]) as run:
        for _ in range(100):
            run.log({"loss": 1.0})
            run.log({"lr": 0.1})
    assert (tmp_path / "train.log").read_text().count("each log call is a step") == 1


def test_a_program_that_sets_step_0_and_logs_later_gets_no_stall(clock, make_run, tmp_path):
    with make_run(total_steps=30, stall_after_s=10) as run:
        for step in range(30):
            run.step = step
            if step % 10 == 9:
                run.log({"loss": 1.0})
        run.flush()
        clock.sleep(60)
        run.flush()
    assert evbus.read(tmp_path).alerts == []


@pytest.mark.parametrize("attempts", [[range(80)], [range(30), range(30, 80)]])
def test_a_program_that_counts_from_0_ends_with_a_fresh_eta_and_no_stall(
    clock, make_run, tmp_path, attempts
):
    for steps in attempts:
        with make_run(total_steps=80, stall_after_s=10) as run:
            for step in steps:
                clock.sleep(0.001)
                run.log({"loss": 1.0}, step)
            clock.sleep(60 * (step == 79))
            run.flush()
    history = evbus.read(tmp_path)
    assert (history["time/eta"].steps[-1], history.alerts) == (79, [])


def test_a_validation_at_uneven_intervals_counts_at_its_mean_interval(clock, make_run, points):
    run, ended = make_run(total_steps=1030), {}

    def validate():
        for _ in run.steps(range(1), split="val"):
            clock.sleep(20)

    for _ in range(10):
        for _ in run.steps(range(103)):
            clock.sleep(1)
            ended[run.step] = clock.now
            if run.step % 50 == 0:
                validate()
        validate()
    eta = points(run)["time/eta"]
    for step in range(110, 900):
        assert eta[step] == pytest.approx(ended[1030] - ended[step], rel=0.15)


def test_a_validation_that_becomes_rare_counts_at_its_new_interval(clock, make_run, points):
    run, ended = make_run(total_steps=2050), {}
    for _ in run.steps(range(2050)):
        clock.sleep(1)
        ended[run.step] = clock.now
        if run.step % 200 == 50 or (run.step < 50 and run.step % 5 == 0):
            for _ in run.steps(range(1), split="val"):
                clock.sleep(20)
    eta = points(run)["time/eta"]
    for step in range(260, 1800):
        assert eta[step] == pytest.approx(ended[2050] - ended[step], rel=0.15)
