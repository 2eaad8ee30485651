import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from evbus._bus import worker
from evbus.compat import TrainingTracker, _background_writer
from tests.children import programs, until
from tests.tensorboard_readers import accumulator


class Writer:
    def __init__(self):
        self.points, self.threads = [], set()
        self.gate = threading.Event()
        self.gate.set()

    def add_scalar(self, tag, value, step):
        self.threads.add(threading.current_thread())
        self.gate.wait()
        self.points.append((tag, value, step))


def test_the_lines_are_voxcpms_with_an_interval_for_each_split(tmp_path, clock, capsys):
    tracker = TrainingTracker(log_file=str(tmp_path / "new" / "train.log"))
    with tracker.live():
        tracker.print("caf\xe9 \x1b[2J")
        tracker.log_metrics({"loss/diff": 0.5, "epoch": 2}, split="train")
        clock.sleep(1)
        tracker.step = 10
        tracker.log_metrics({"a": None, "b": "x", "c": torch.ones(2)}, "val")
        clock.sleep(0.5)
        tracker.log_metrics({"lr": 1e-7, "wd": 1e-5, "loss": float("nan")}, "train")
        tracker.done("train", "finished")
    expected = (
        "caf\xe9 \\x1b[2J\n"
        "[train] step 0: loss/diff: 0.500000, epoch: 2.000000\n"
        "[val] step 10: a: None, b: x, c: <Tensor of shape (2,)>\n"
        "[train] step 10: lr: 1.000000e-07, wd: 0.000010, loss: nan, log interval: 1.50s\n"
        "[train] finished\n"
    )
    assert tracker.log_file.read_text("utf-8") == capsys.readouterr().err == expected


def test_every_kind_of_number_reaches_the_shared_writer_which_stays_open(tmp_path):
    numbers = {"a": torch.tensor([1.0], requires_grad=True), "b": np.float32(1), "c": np.int64(1)}
    with SummaryWriter(tmp_path) as writer:
        tracker = TrainingTracker(writer=writer)
        with tracker.live():
            tracker.step = 3
            tracker.log_metrics({**numbers, "d": True, "text": "x"}, "val")
        assert accumulator(tmp_path) == {f"val/{key}": [(3, 1.0)] for key in "abcd"}
        assert tracker.writer is writer
        assert writer.file_writer is not None


def test_a_blocked_writer_holds_up_neither_the_loop_nor_the_file(tmp_path):
    writer, threads = Writer(), set(threading.enumerate())
    writer.gate.clear()
    tracker = TrainingTracker(writer=writer, log_file=tmp_path / "log")
    metrics = {"loss": torch.zeros(())}
    with tracker.live():
        for tracker.step in range(100):
            metrics["loss"].fill_(tracker.step)
            tracker.log_metrics(metrics, "train")
        until(lambda: tracker.log_file.exists() and "step 99:" in tracker.log_file.read_text())
        writer.gate.set()
    assert writer.points == [("train/loss", step, step) for step in range(100)]
    with pytest.raises(KeyError), tracker.live():  # noqa: PT012
        tracker.log_metrics({"again": 1}, "train")
        raise KeyError
    assert writer.points[-1] == ("train/again", 1, 99)
    assert threading.current_thread() not in writer.threads
    assert set(threading.enumerate()) <= threads


def test_a_stuck_writer_is_bounded_and_given_up_on(monkeypatch, capsys):
    monkeypatch.setattr(worker, "_CAPACITY_BYTES", 1)
    monkeypatch.setattr(_background_writer, "_PATIENCE_S", 0.5)
    writer = Writer()
    writer.gate.clear()
    tracker = TrainingTracker(writer=writer)
    with tracker.live():
        for _ in range(2):
            tracker.log_metrics({"loss": 1.0}, "train")
            until(lambda: writer.threads)
    writer.gate.set()
    err = capsys.readouterr().err
    assert "TrainingTracker's writer is too far behind" in err
    assert "did not write 2 calls to its writer" in err


def test_trackers_that_are_let_go_keep_no_threads_and_lose_nothing():
    writer = Writer()
    with TrainingTracker(writer=writer).live():
        with_one = threading.active_count()
    for value in range(20):
        TrainingTracker(writer=writer).log_metrics({"loss": value}, "train")
    with TrainingTracker(writer=writer).live():
        assert threading.active_count() <= with_one
    assert writer.points == [("train/loss", value, 0) for value in range(20)]


def test_the_blocked_writer_of_a_tracker_that_was_let_go_is_not_given_up_on(capsys):
    blocked, threads = Writer(), set(threading.enumerate())
    blocked.gate.clear()
    TrainingTracker(writer=blocked).log_metrics({"loss": 1.0}, "train")
    with TrainingTracker(writer=Writer()).live():
        blocked.gate.set()
        until(lambda: blocked.points)

    def have_threads_ended():
        with TrainingTracker(writer=Writer()).live():
            pass
        return set(threading.enumerate()) <= threads

    until(have_threads_ended)
    assert "evbus [dropped]" not in capsys.readouterr().err


def test_a_failing_file_is_reported_once_and_survived(tmp_path, capsys):
    tracker = TrainingTracker(writer=Writer(), log_file=tmp_path)
    with tracker.live():
        for _ in range(3):
            tracker.log_metrics({"loss": 1.0}, "train")
    err = capsys.readouterr().err
    assert err.count("evbus [sink_failed]") == 1
    assert "cannot write to its log_file: IsADirectoryError" in err
    assert len(tracker.writer.points) == 3


def test_other_ranks_write_nothing_and_keep_their_state(tmp_path, capsys):
    tracker = TrainingTracker(writer=Writer(), log_file=tmp_path / "new" / "log", rank=1)
    with tracker.live():
        tracker.print("x")
        tracker.log_metrics({"loss": 1.0}, "train")
    assert (tracker.writer.points, capsys.readouterr().err, [*tmp_path.iterdir()]) == ([], "", [])
    tracker.load_state_dict({"step": 7})
    assert tracker.state_dict() == {"step": 7}
    tracker.load_state_dict({})
    assert tracker
    assert tracker.step == 0


def test_a_tracker_can_be_pickled():
    tracker = TrainingTracker()
    with tracker.live():
        tracker.step = 4
        assert pickle.loads(pickle.dumps(tracker)).step == 4


START = """
from evbus.compat import TrainingTracker

class Buffered:
    lines = []
    def add_scalar(self, tag, value, step):
        self.lines.append(f"{step}\\n")
    def flush(self):
        with open("scalars", "a") as file:
            file.writelines(self.lines)
        self.lines.clear()

tracker = TrainingTracker(writer=Buffered(), log_file="log")

def log():
    for tracker.step in range(37):
        tracker.log_metrics({"loss": 1.0}, "train")
"""
HANDLER = """
def handler(*_):
    log()
    tracker.print("saved")
    os._exit(0)

signal.signal(signal.SIGTERM, handler)
signal.raise_signal(signal.SIGTERM)
"""
FORK = """
log()
if not (child := os.fork()):
    tracker.print("child")
    os._exit(0)
os.waitpid(child, 0)
"""


@pytest.mark.parametrize(
    ("ending", "status", "more"),
    [
        ("log()", 0, []),
        ("log(); 1 / 0", 1, []),
        ("log(); signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, []),
        (HANDLER, 0, ["saved"]),
        (HANDLER.replace("SIGTERM", "SIGXCPU"), 0, ["saved"]),
        (HANDLER.replace("SIGTERM", "SIGALRM"), 0, ["saved"]),
        (FORK, 0, ["child"]),
    ],
    ids=["exit", "exception", "sigterm", "handler", "cpu limit", "alarm", "fork"],
)
def test_nothing_is_lost_however_the_program_ends(tmp_path, ending, status, more):
    with programs(tmp_path) as launch:
        program = launch(START + ending)
        assert program.wait() == status, program.err
    lines = (program.folder / "log").read_text().splitlines()
    assert [line for line in lines if not line.startswith("[train]")] == more
    assert len(lines) == 37 + len(more)
    assert (program.folder / "scalars").read_text().split() == [str(step) for step in range(37)]


def test_every_line_survives_an_exit_that_runs_no_handler(tmp_path):
    with programs(tmp_path) as launch:
        program = launch(START + "log(); os._exit(0)")
        assert program.wait() == 0
    assert (program.folder / "log").read_text().count("\n") == program.err.count("[train]") == 37


def test_points_reach_the_disk_while_the_program_runs(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        tracker = TrainingTracker(writer=writer)
        with tracker.live():
            tracker.log_metrics({"loss": 1.0}, "train")
            until(lambda: accumulator(tmp_path))


def test_what_a_last_exit_handler_logs_is_written():
    program = """if True:
        import atexit, time

        class Slow:
            def add_scalar(self, tag, value, step):
                time.sleep(0.1)
                print(tag, flush=True)

        @atexit.register
        def log():
            TrainingTracker(writer=Slow()).log_metrics({"final": 1.0}, "val")

        from evbus.compat import TrainingTracker
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "val/final\n", done.stderr
