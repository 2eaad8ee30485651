"""A resume that counts its skipped batches as steps gets an alert, and a sound one gets none."""

import itertools

import pytest

import evbus

EPOCH = range(20)


@pytest.fixture
def resumed(clock, make_run, tmp_path):
    def alerts(done, train):
        run = make_run()
        run.load_state_dict({"step": done})
        train(run)
        run.close()
        return [(alert.kind, alert.step, alert.text) for alert in evbus.read(tmp_path).alerts]

    return alerts


def loaded(clock, batches=EPOCH):
    for batch in batches:
        clock.sleep(0.5)
        yield batch


@pytest.mark.parametrize(
    ("done", "skip", "options"),
    [
        (7, 7, {}),
        (47, 7, {"total": 20}),
        (47, 47, {"total": 20}),
        (13, 6, {"total": 20, "accumulate": 2}),
        (4700, 7, {"total": 20, "stride": 100}),
    ],
    ids=["no length", "in an epoch", "whole epochs", "accumulating", "with a stride"],
)
@pytest.mark.parametrize("flushes", [False, True])
def test_batches_that_are_skipped_with_continue(clock, resumed, done, skip, options, flushes):
    def train(run):
        seen = itertools.count(1)
        for _ in range(4):
            for _ in run.steps(loaded(clock), **options):
                clock.sleep(1e-5)
                if next(seen) <= skip:
                    continue
                clock.sleep(0.1)
                run.log({"loss": 1.0})
                if flushes:
                    run.flush()

    skipped = skip // options.get("accumulate", 1)
    ((kind, step, text),) = resumed(done, train)
    assert (kind, step) == ("skipped", done + (skipped + 1) * options.get("stride", 1))
    assert f"the first {skipped} steps after step {done:,} did no work" in text
    assert "islice" in text


@pytest.mark.parametrize(
    ("seconds", "logs"),
    [
        (lambda i: 0.1, lambda i: i >= 7),
        (lambda i: 10 if i == 7 else 0.1, lambda i: True),
        (lambda i: 10 if i == 7 else 0.002, lambda i: i >= 7),
        (lambda i: 1e-5 if i < 11 else 0.1, lambda i: i >= 11),
    ],
    ids=["it logs seldom", "one slow step", "both", "it fills a replay buffer first"],
)
def test_a_sound_resume_gets_no_alert(clock, resumed, seconds, logs):
    def train(run):
        for index in run.steps(EPOCH):
            clock.sleep(seconds(index))
            if logs(index):
                run.log({"loss": 1.0})

    assert resumed(7, train) == []


def test_a_counter_that_is_logged_before_the_continue_is_no_work(clock, resumed):
    def train(run):
        for index in run.steps(EPOCH):
            run.log({"epoch": 0})
            if index >= 7:
                clock.sleep(0.1)
                run.log({"loss": 1})

    assert [alert[:2] for alert in resumed(7, train)] == [("skipped", 15)]
