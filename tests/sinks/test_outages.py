"""A sink that fails for a while: what is tried again, and what the run says."""

import errno
import sys
import threading

import pytest

import evbus
from evbus._bus import retry, worker
from evbus.sinks import Throttled
from evbus.testing import CaptureSink
from tests.children import until


class Flaky(CaptureSink):
    error = None

    def write(self, rows):
        if self.error:
            raise self.error
        super().write(rows)


def said(sink):
    kinds = [note.data["kind"] for note in sink.notes[:] if note.kind == "alert"]
    return [kind for kind in kinds if kind.startswith("sink_")]


def outage(run, sink, step):
    sink.error = ConnectionError("down")
    run.log({"x": 1.0}, step)
    assert not run.flush()
    sink.error = None
    until(run.flush)


@pytest.mark.parametrize(("gap_s", "told"), [(600, 1), (0, 3)])
def test_an_outage_is_told_when_it_begins_and_ends(make_run, monkeypatch, capsys, gap_s, told):
    monkeypatch.setattr(worker, "_OUTAGE_GAP_S", gap_s)
    with make_run(sinks=[sink := Flaky(), neighbour := CaptureSink()]) as run:
        for step in (1, 2, 3):
            outage(run, sink, step)
        run.flush()
    assert said(neighbour) == ["sink_failed", "sink_back"] * told
    assert capsys.readouterr().err.count("[sink_back] sink Flaky works again, after") == told
    assert list(sink.points("x")) == [1, 2, 3]


def test_a_call_of_another_kind_does_not_show_that_a_sink_is_back(make_run, monkeypatch):
    class Mute(CaptureSink):
        def note(self, note):
            if note.kind == "message":
                raise ConnectionError("down")

    monkeypatch.setattr(retry, "for_notes", retry.never)
    with make_run(sinks=[Mute(), neighbour := CaptureSink()]) as run:
        run.print("hello")
        run.flush()
        run.update_config({"lr": 1})
        run.log({"x": 1.0})
        run.flush()
        run.flush()
    assert said(neighbour) == ["sink_failed"]


def test_a_bug_does_not_hide_a_later_outage(make_run):
    with make_run(sinks=[sink := Flaky(), neighbour := CaptureSink()]) as run:
        sink.error = ValueError("bad")
        run.log({"x": 1.0}, 1)
        run.flush()
        outage(run, sink, 2)
        run.flush()
    assert said(neighbour) == ["sink_failed", "sink_failed", "sink_back"]


def test_a_sink_that_hung_is_said_to_be_back(make_run, monkeypatch):
    class Stuck(evbus.Sink):
        def write(self, rows):
            freed.wait()

    def stuck():
        return [n.data["kind"] for n in neighbour.notes[:] if "sink Stuck" in n.text]

    freed = threading.Event()
    monkeypatch.setattr(worker, "_HANG_S", 0.3)
    run = make_run(sinks=[Stuck(), neighbour := CaptureSink()])
    run.log({"x": 1.0}, 1)
    until(stuck)
    freed.set()
    until(lambda: "sink_back" in stuck())
    assert stuck()[:2] == ["sink_failed", "sink_back"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="ExceptionGroup")
@pytest.mark.parametrize("nests", [False, True])
def test_a_passing_fault_is_found_anywhere_in_a_group(make_run, nests):
    group = ExceptionGroup("upload", [ValueError("cut short"), OSError("reset")])  # noqa: F821
    faults = [ExceptionGroup("all", [KeyError(), group]) if nests else group]  # noqa: F821

    class Grouped(CaptureSink):
        def write(self, rows):
            if rows[-1].step == 25 and faults:
                raise faults.pop()
            super().write(rows)

    with make_run(sinks=[Throttled(sink := Grouped(), every_steps=10)]) as run:
        for step in range(1, 26):
            run.log({"x": 1.0}, step)
    assert not faults
    assert list(sink.points("x")) == [1, 10, 20, 24, 25]


def test_a_full_disk_behind_a_librarys_own_error_is_waited_for(make_run, monkeypatch):
    monkeypatch.setattr(retry, "_ROWS_PATIENCE_S", 0)
    with make_run(sinks=[sink := Flaky()]) as run:
        sink.error = RuntimeError("cannot save")
        sink.error.__cause__ = OSError(errno.ENOSPC, "full")
        run.log({"x": 1.0}, 1)
        assert not run.flush()
        sink.error = None
    assert sink.points("x") == {1: 1.0}


def test_a_sink_that_is_down_until_it_closes_is_not_said_to_be_back(make_run, capsys):
    class Down(evbus.Sink):
        def open(self, info):
            info.extra_notes.add("tick")

        def write(self, rows):
            pass

        def note(self, note):
            if note.kind == "tick":
                failed.set()
                raise ConnectionError

        def close(self):
            ticks = dispatcher.ticks
            until(lambda: dispatcher.ticks > ticks + 1)

    failed = threading.Event()
    with make_run(sinks=[Down(), evbus.sinks.Console()]) as run:
        dispatcher = run._state.dispatcher
        until(failed.is_set)
    err = capsys.readouterr().err
    assert ("[sink_failed]" in err, "[sink_back]" in err) == (True, False)
