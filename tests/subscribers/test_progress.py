"""What the console and `train.log` say, and how often."""

import itertools
import math
import re

import pytest

import evbus
from evbus.integrations import Driver


class Notes(evbus.Sink):
    def __init__(self):
        self.notes = []

    def write(self, rows):
        pass

    def note(self, note):
        self.notes.append(note)

    def texts(self, kind="progress"):
        return [note.text for note in self.notes if note.kind == kind]


@pytest.fixture
def notes():
    return Notes()


def test_a_line_per_window_and_one_for_the_rest(make_run, notes):
    with make_run(sinks=[notes], window=5) as run:
        for index in run.steps(range(7)):
            run.log({"loss": index, "lr": 1e-7})
    first, second = notes.texts()
    assert first.startswith("[train] step 5  loss 2  lr 1e-07  ")
    assert second.startswith("[train] step 7  loss 5.5  lr 1e-07  ")


def test_each_name_in_a_line_follows_its_own_rule(make_run, notes):
    with make_run(sinks=[notes], window=2) as run:
        for a, b, rate in run.steps([(1, 2, 0.1), (3, 6, 0.2)]):
            run.log({"a.loss": a, "b.loss": b, "loss": a + b})
            run.log({"rate": rate}, reduce="last")
    assert "a.loss 2  b.loss 4  loss 6  rate 0.2" in notes.texts()[0]


def test_a_line_counts_what_is_not_finite_and_the_next_line_is_clean(make_run, notes):
    with make_run(sinks=[notes], window=3) as run:
        for loss in run.steps([1, math.nan, 3, 4, 6, None, math.nan, math.nan, math.nan]):
            run.log({"loss": loss})
    spoilt, clean, lost = notes.texts()
    assert "loss 2 (1 non-finite, first at step 2)" in spoilt
    assert "loss 5  " in clean
    assert "loss NaN (3 non-finite, first at step 7)" in lost


def test_a_flush_in_mid_step_counts_no_point_twice(make_run, notes):
    with make_run(sinks=[notes], window=2) as run:
        for _ in run.steps(range(4), accumulate=2):
            run.count({"tokens": 1})
            run.flush()
    assert "tokens 2/step  " in notes.texts()[-1]
    assert len(notes.texts()) == 1


def test_piped_output_has_a_plain_line_per_window(make_run, capsys):
    with make_run(sinks=None, window=1000) as run:
        for _ in run.steps(range(10_000)):
            run.log({"loss": 1.0})
    output = capsys.readouterr().out
    assert len(re.findall(r"^\[train\] step", output, re.MULTILINE)) == 10
    assert not re.search("[\r\x1b]", output)


def test_fast_steps_do_not_flood_and_slow_ones_are_not_silent(clock, make_run, notes):
    run = make_run(sinks=[notes])
    for _ in run.steps(range(20_000)):
        clock.sleep(0.001)
    run.flush()
    assert 10 <= len(notes.texts()) <= 15
    before = len(notes.texts())
    for _ in run.steps(range(10)):
        clock.sleep(60)
        run.flush()
    assert len(notes.texts()) >= before + 8


def test_a_long_pass_over_chained_loaders_has_an_eta(clock, make_run, notes):
    run = make_run(sinks=[notes])
    for index in run.steps(itertools.chain(range(20), range(30)), split="val", total=50):
        if index == 15:
            run.flush()
        clock.sleep(2)
        run.log({"loss": 1.0})
    run.close()
    assert notes.texts()[0] == "[val] step 0  batch 15/50  eta 1m 10s"
    assert notes.texts()[-1] == "[val] step 0  loss 1  2 s/batch"


def test_results_of_one_split_and_step_are_said_once(make_run, notes):
    with make_run(sinks=[notes]) as run:
        for name in "wiki", "news":
            Driver(run).log({name: 1.0}, split="eval")
    said = " ".join(notes.texts())
    assert (said.count("wiki 1"), said.count("news 1")) == (1, 1)


def test_the_summary_says_where_the_time_went(clock, make_run, notes, tmp_path):
    def loader():
        for _ in range(10):
            clock.sleep(1)
            yield

    with make_run(sinks=[notes, evbus.sinks.LogFile()]) as run:
        for _ in run.steps(loader()):
            with run.span("forward"):
                clock.sleep(4)
            run.log({"loss": 0.25})
        for _ in run.steps([0], split="val"):
            clock.sleep(30)
        with run.paused("checkpoint"):
            clock.sleep(20)
    (summary,) = notes.texts("summary")
    assert summary.startswith("Run finished at step 10 after 1m 40s")
    for part in ("model 40 s (40%)", "val 30 s (30%)", "checkpoint (paused) 20 s (20%)"):
        assert part in summary
    for part in ("data 10 s (10%)", "forward 40 s (40%)", "train/loss 0.25", "of CPU"):
        assert part in summary
    assert "model 40 s (40%)" in (tmp_path / "train.log").read_text()


def test_users_text_stays_text(make_run, capsys, tmp_path):
    with make_run(sinks=None) as run:
        run.print("[bold]a\x1b[2J\udcff\nb")
        run.log({"x\n\x1b[31m": 1.0})
    for output in (capsys.readouterr().out, (tmp_path / "train.log").read_text()):
        assert "[bold]a\\x1b[2J\\udcff" in output
        assert "x\\n\\x1b[31m 1" in output
        assert "\x1b" not in output


def test_each_task_of_a_quick_evaluation_suite_has_its_line(make_run, notes):
    with make_run(sinks=[notes]) as run:
        for task in range(25):
            for _ in run.steps(range(2), split=f"task{task}"):
                run.log({"acc": 0.5})
    assert len(notes.texts()) == 25
