"""Users' own sinks."""

import re
import threading
import time

import anyio
import pytest

import evbus
from evbus.sinks import Console, LogFile, TensorBoard
from evbus.testing import CaptureSink
from tests.children import until
from tests.own_sinks import FORMS, Wrapper
from tests.tensorboard_readers import accumulator

EXTRA_KINDS = ("tick", "status", "flush", "losses")
CURVE = [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 2), (7, 3), (8, 3)]  # of `two_attempts`


class Keep(evbus.Sink):
    def __init__(self):
        self.calls, self.rows, self.got_rows = [], [], threading.Event()

    def open(self, info):
        self.calls.append("open")
        self.info = info

    def write(self, rows):
        self.batch = rows
        self.rows += rows
        self.got_rows.set()

    def note(self, note):
        self.calls.append(note.kind)

    def close(self):
        self.calls.append("close")


def test_a_sink_is_opened_fed_and_closed(make_run, tmp_path):
    sink = Keep()
    with make_run(sinks=[sink], config={"lr": 0.1, "api_key": "secret"}) as run:
        run.print("hello")
        run.log({"a": 1}, 3, n=8)
        run.log({"b": 2}, 3, reduce="max")
    assert sink.calls == ["open", "message", "progress", "summary", "end", "close"]
    assert (sink.info.directory, sink.info.attempt, sink.info.world_size) == (tmp_path, 1, 1)
    assert sink.info.config == {"lr": 0.1, "api_key": "[redacted]"}
    (row,) = sink.rows
    assert (row.step, row.values, row.media) == (3, {"a": 1, "b": 2}, {})
    assert (row.weights, row.reducers) == ({"a": 8, "b": 1}, {"a": "mean", "b": "max"})
    assert run.stats()["sinks"]["Keep"] == {"written": 1, "dropped": 0, "errors": 0}


def test_rows_are_a_sequence_that_no_sink_can_spoil_for_another(make_run, points):
    sink = Keep()
    run = make_run(sinks=[sink])
    run.log({"a": 1})
    run.close()
    assert list(sink.batch) == sink.batch[:] == [sink.batch[-1]]
    sink.batch[0].values["a"] = 5
    assert sink.batch[0].values == {"a": 1}
    with pytest.raises(IndexError):
        sink.batch[1]


def test_an_async_sink_keeps_one_event_loop(make_run):
    class Async(evbus.Sink):
        async def open(self, info):
            self.threads, self.steps = {threading.get_ident()}, []

        async def write(self, rows):
            await anyio.sleep(0)
            self.threads.add(threading.get_ident())
            self.steps += [row.step for row in rows]

    sink = Async()
    with make_run(sinks=[sink]) as run:
        for _ in range(3):
            run.log({"a": 1})
            run.flush()
    assert sink.steps == [0, 1, 2]
    assert len(sink.threads) == 1


def test_a_row_goes_out_with_no_flush(make_run):
    sink = Keep()
    make_run(sinks=[sink]).log({"a": 1}, 5)
    assert sink.got_rows.wait(10)


def test_a_flushed_step_is_replaced_by_its_whole_point(make_run):
    sink = Keep()
    with make_run(sinks=[sink]) as run:
        run.log({"a": 1, "b": 1}, 1)
        run.flush()
        run.flush()
        run.log({"a": 4}, 1, n=2)
    assert [row.values for row in sink.rows] == [{"a": 1, "b": 1}, {"a": 3}]


def test_a_blocked_sink_delays_neither_the_loop_nor_its_neighbour(make_run):
    release = threading.Event()

    class Blocked(Keep):
        def write(self, rows):
            release.wait()
            super().write(rows)

    blocked, neighbour = Blocked(), Keep()
    with make_run(sinks=[blocked, neighbour]) as run:
        for _ in run.steps(range(500)):
            run.log({"loss": 1.0})
        assert neighbour.got_rows.wait(10)
        assert not run.flush(0.05)
        release.set()
    assert blocked.rows == neighbour.rows
    assert len(blocked.rows) == 500


def test_a_wrapper_can_pass_its_own_rows_to_a_builtin_sink(make_run, tmp_path):
    class EvenSteps(evbus.Sink):
        def __init__(self, inner):
            self.open, self.close, self.inner = inner.open, inner.close, inner

        def write(self, rows):
            self.inner.write([row for row in rows if row.step % 2 == 0])

    with make_run(sinks=[EvenSteps(TensorBoard())]) as run:
        for step in range(5):
            run.log({"a": step})
    assert accumulator(tmp_path / "tensorboard") == {"a": [(0, 0), (2, 2), (4, 4)]}


def test_without_a_directory_no_file_is_written(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with make_run(None, sinks=None) as run:
        run.log({"a": 1})
    assert run.meters["a"].last == 1
    assert not list(tmp_path.iterdir())


# Notes


def two_attempts(make_run, directory, new_sinks, sleep=lambda seconds: None):
    """The second resumes at step 5, goes back to step 7, and fails after step 8."""

    def train(run, done, count, loss):
        run.step = done
        for _ in run.steps(range(count)):
            sleep(1)
            run.log({"loss": loss})

    with make_run(directory, sinks=new_sinks(), config={"lr": 1}, window=2) as run:
        train(run, 0, 6, 1.0)
    run = make_run(directory, sinks=new_sinks(), config={"lr": 1}, window=2, total_steps=20)
    run.update_config({"lr": 2, "api_key": "secret"})
    train(run, 4, 6, 2.0)
    run.flush()
    train(run, 6, 2, 3.0)
    run.print("hello")
    run.publish(evbus.Alert(kind="mine", text="look", step=8))
    run.flush()
    with pytest.raises(KeyError), run:
        raise KeyError("out of luck")


@pytest.mark.parametrize("wrap", [lambda sink: sink, Wrapper], ids=["plain", "wrapped"])
def test_every_sink_hears_of_a_resume_a_rollback_the_config_and_the_end(make_run, tmp_path, wrap):
    sink, began = CaptureSink(), time.time()
    two_attempts(make_run, tmp_path, lambda: [wrap(sink)])
    kinds = ("config", "resume", "rollback", "end")
    notes = [note for note in sink.notes if note.kind in kinds]
    assert [note.kind for note in notes] == ["end", *kinds]
    finished, config, resume, rollback, failed = notes
    assert (finished.step, finished.data) == (6, {"status": "finished", "error": None})
    assert finished.text == "The run has ended as finished."
    assert config.data == {"config": {"lr": 2, "api_key": "[redacted]"}, "total_steps": 20}
    assert config.text == "The config has new values for lr, api_key."
    assert (resume.step, rollback.step) == (5, 7)
    assert resume.text.startswith("Resuming at step 5.")
    assert rollback.text.startswith("Going back to step 7.")
    assert began < resume.data["time"] < rollback.data["time"] < time.time()
    assert (failed.step, failed.data["status"]) == (8, "failed")
    assert "out of luck" in failed.data["error"]
    assert failed.text == f"The run has ended as failed: {failed.data['error']}"
    (alert,) = [note for note in sink.notes if note.kind == "alert"]
    assert (alert.data["kind"], alert.data["text"]) == ("mine", "look")


def test_a_resume_or_rollback_comes_ahead_of_the_rows_that_replace_others(make_run, tmp_path):
    class Curve(evbus.Sink):
        def write(self, rows):
            shown.extend((r.step, r.values["train/loss"]) for r in rows if "train/loss" in r.values)

        def note(self, note):
            if note.kind in ("resume", "rollback"):
                shown[:] = [point for point in shown if point[0] < note.step]

    shown = []
    two_attempts(make_run, tmp_path, lambda: [Curve()])
    assert shown == CURVE


class Broken(evbus.Sink):
    def write(self, rows):
        raise ValueError("no")


class Asking(CaptureSink):
    def __init__(self, *kinds):
        super().__init__()
        self.kinds = kinds

    def open(self, info):
        info.extra_notes.update(self.kinds)

    def extras(self):
        return {note.kind: note for note in self.notes[:] if note.kind in EXTRA_KINDS}


def test_only_the_sink_that_asks_gets_an_extra_kind_of_note(make_run):
    plain, asking = Asking(), {kind: Asking(kind) for kind in EXTRA_KINDS}
    sinks = [plain, Broken(), *map(Wrapper, asking.values())]
    with make_run(sinks=sinks, total_steps=9) as run:
        for _ in run.steps(range(3)):
            run.log({"loss": 0.25})
        run.flush()
        until(lambda: asking["tick"].extras())
        until(lambda: any(note.data.get("values") for note in asking["status"].extras().values()))
        status = asking["status"].extras()["status"]
    assert plain.extras() == {}
    for kind, sink in asking.items():
        assert list(sink.extras()) == [kind]
        assert sink.extras()[kind].text
        assert sink.closed
    (loop,) = status.data["loops"]
    assert set(loop) == {"split", "done", "total", "eta_s", "pace"}
    assert (loop["split"], loop["total"]) == ("train", 9)
    assert dict(status.data["values"]) == {"loss": "0.25"}
    assert "Broken left 3 of 3 rows undelivered" in asking["losses"].extras()["losses"].text


# Wrappers and subclasses of the built-in sinks


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_tensorboard_hides_what_was_trained_again(make_run, tmp_path, form):
    two_attempts(make_run, tmp_path, lambda: [FORMS[form](TensorBoard)])
    assert accumulator(tmp_path / "tensorboard")["train/loss"] == CURVE
    series = evbus.read(tmp_path)["train/loss"]
    assert list(zip(series.steps, series.values, strict=True)) == CURVE


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_console_and_log_file_says_the_same(make_run, tmp_path, clock, capsys, form):
    def said(directory, make):
        two_attempts(make_run, directory, lambda: [make(Console), make(LogFile)], clock.sleep)
        log = re.sub(r"(?m)^.{19}  ", "", (directory / "train.log").read_text())
        varying = rf"{re.escape(str(directory))}|.* of CPU.*"
        return [re.sub(varying, "", text) for text in (*capsys.readouterr(), log)]

    out, err, log = said(tmp_path / "a", FORMS[form])
    assert [out, err, log] == said(tmp_path / "b", lambda kind: kind())
    for words in "[train] step", "Resuming at step 5", "Going back to step 7", "hello":
        assert words in out
        assert words in log
    assert (err, "out of luck" in log) == ("evbus [mine] look\n", True)
    assert not re.search("The config has|The run has ended as|waiting for its sinks", out + log)


@pytest.mark.parametrize("form", FORMS)
def test_a_loss_is_told_once_on_stderr_and_once_in_the_log(make_run, tmp_path, capsys, form):
    both = Wrapper(FORMS[form](Console), FORMS[form](LogFile))
    with make_run(sinks=[both, Broken()]) as run:
        run.log({"a": 1})
    out, err = capsys.readouterr()
    for words in "sink Broken raised", "Broken left 1 of 1 row undelivered":
        log = (tmp_path / "train.log").read_text()
        assert [text.count(words) for text in (out, err, log)] == [0, 1, 1]
