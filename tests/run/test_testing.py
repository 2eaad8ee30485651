"""`evbus.testing`."""

import subprocess
import sys

import evbus
from evbus.testing import CaptureSink


def test_it_captures_a_run_without_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sink = CaptureSink()
    with evbus.Run(None, sinks=[sink], config={"lr": 0.1}) as run:
        for loss in run.steps([4.0, 2.0, 1.0, 3.0], accumulate=2):
            run.log({"loss": loss})
        run.print("done")
        run.flush()
        assert (sink.points("train/loss"), sink.closed) == ({1: 3.0, 2: 2.0}, False)
    assert sink.closed
    assert sink.info.config == {"lr": 0.1}
    assert [row.step for row in sink.rows] == [1, 2]
    assert [note.text for note in sink.notes if note.kind == "message"] == ["done"]
    assert not list(tmp_path.iterdir())


def test_points_are_in_step_order_and_a_later_row_replaces(make_run):
    sink = CaptureSink()
    with make_run(None, sinks=[sink]) as run:
        run.log({"a": 1}, 5)
        run.flush()
        run.log({"a": 3}, 5)
        run.log({"a": 7, "b": 0}, 2)
    assert list(sink.points("a").items()) == [(2, 7), (5, 2)]
    assert sink.points("never logged") == {}


def test_one_sink_can_follow_a_resume(make_run):
    sink = CaptureSink()
    for step in (1, 2):
        with make_run(sinks=[sink]) as run:
            run.log({"a": step}, step)
            run.flush()
            assert (sink.info.attempt, sink.closed) == (step, False)
    assert sink.points("a") == {1: 1, 2: 2}


def test_importing_it_loads_nothing_heavy():
    heavy = {"torch", "numpy", "tensorboard", "rich", "pytest"}
    program = f"import sys, evbus.testing; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
