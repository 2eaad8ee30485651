"""What a program written for 0.1 may do with evbus's objects, besides calling them."""

import copy
import pickle

import pytest

import evbus
from evbus._cli import main
from evbus.sinks import TensorBoard, Throttled
from evbus.testing import CaptureSink
from tests.tensorboard_readers import accumulator

each_copy = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]
)


@each_copy
def test_rows_and_meters_are_copied(make_run, copied):
    kept = []

    class Keeper(evbus.Sink):
        def write(self, rows):
            kept.extend(copied(rows))

    with make_run(sinks=[Keeper()]) as run:
        run.log({"loss": 2}, 1)
    assert [(row.step, row.values) for row in kept] == [(1, {"loss": 2})]
    assert copied(run.meters)["loss"].quantile(0.5) == 2


@each_copy
def test_a_throttle_is_copied(make_run, copied):
    inner = CaptureSink()
    inner, throttled = copied((inner, Throttled(inner, every_steps=5)))
    with make_run(sinks=[throttled]) as run:
        for step in range(1, 12):
            run.log({"loss": 1}, step)
    assert [*inner.points("loss")] == [1, 5, 10, 11]


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_span_times_too(clock, make_run, points, copied):
    run = make_run()
    with copied(run.span("load")):
        clock.sleep(2)
    assert points(run)["span/load"] == {0: 2}


def test_a_subclass_of_throttled_has_its_name_in_the_stats(make_run):
    class Thinned(Throttled):
        pass

    run = make_run(None, sinks=[Thinned(CaptureSink(), every_steps=5)])
    assert [*run.stats()["sinks"]] == ["Throttled(CaptureSink)"]


def test_a_subclass_of_the_meter_has_a_name_and_a_format_of_its_own():
    class Named(evbus.AverageMeter):
        def __init__(self):
            super().__init__()
            self.name, self.fmt = "loss", "%.3f"

    meter = Named()
    meter.update(2)
    assert str(meter) == "2.0000 (avg: 2.0000)"


def test_a_wrapper_rewords_the_notes(make_run, tmp_path):
    class Tagged(TensorBoard):
        def note(self, note):
            super().note(evbus.Note(note.kind, note.step, f"job 7: {note.text}"))

    with make_run(sinks=[Tagged()]) as run:
        run.update_config({"lr": 1})
        for loss, steps in (1, 5), (2, 2):
            run.step = 1
            for _ in run.steps(range(steps)):
                run.log({"loss": loss})
    assert run.stats()["sinks"]["Tagged"]["errors"] == 0
    assert accumulator(tmp_path / "tensorboard")["train/loss"] == [(2, 2), (3, 2)]


def test_a_span_that_cannot_be_recorded_still_reaches_subscribers(run, points):
    heard, span = [], evbus.Span(name="load", duration_s=-1.0, step=0)
    run.on(evbus.Span)(heard.append)
    with pytest.warns(RuntimeWarning, match="cannot log 'load': duration_s=-1.0"):
        run.publish(span)
    assert (points(run), heard) == ({}, [span])


def test_a_report_of_a_run_leaves_out_a_run_inside_it(make_run, tmp_path, capsys):
    for name in "a", "a/b":
        with make_run(tmp_path / name) as run:
            run.log({f"metric_of_{name[-1]}": 1})
    page = tmp_path / "page.html"
    assert not main(["report", str(tmp_path / "a"), "--attempt", "1", "-o", str(page)])
    assert f"left out, unless you name them: {tmp_path / 'a/b'}" in capsys.readouterr().err
    assert "metric_of_a" in page.read_text()
    assert "metric_of_b" not in page.read_text()
