"""Sinks, subscribers and disks that fail."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import urllib.error

import anyio
import pytest

import evbus
from evbus._bus import retry, worker
from evbus.sinks import LogFile, TensorBoard, _files
from evbus.testing import CaptureSink
from tests.tensorboard_readers import accumulator


class Faulty(CaptureSink):
    """Calls `fault` before each call of one method."""

    def __init__(self, fault, method="write"):
        super().__init__()
        self.calls, works = 0, getattr(self, method)

        def faulty(*args):
            self.calls += 1
            fault()
            works(*args)

        faulty.__name__ = method
        setattr(self, method, faulty)


class Raises:
    def __init__(self, error, times=float("inf")):
        self.error, self.times = error, times

    def __call__(self, *args):
        if self.times > 0:
            self.times -= 1
            raise self.error


class Disk:
    """`os`, as the run's files see it. While `error` is set, a write stops halfway and fails."""

    def __init__(self):
        self.error, self.truncates, self._is_halfway = None, True, threading.local()

    def __getattr__(self, name):
        return getattr(os, name)

    def write(self, fd, data):
        if self.error is None:
            return os.write(fd, data)
        self._is_halfway.now = not getattr(self._is_halfway, "now", False)
        if self._is_halfway.now:
            return os.write(fd, data[: len(data) // 2])
        raise OSError(self.error, os.strerror(self.error))

    def ftruncate(self, fd, size):
        if self.error is not None and not self.truncates:
            raise OSError(self.error, os.strerror(self.error))
        os.ftruncate(fd, size)


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(_files, "os", fake := Disk())
    return fake


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def train(run, steps):
    for _ in run.steps(range(steps)):
        run.log({"loss": run.step})


def curve(steps):
    return {step: step for step in range(1, steps + 1)}


def alerts(sink, kind):
    return [note.text for note in sink.notes if note.text.startswith(f"evbus [{kind}]")]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def counts(run, name="Faulty"):
    stats = run.stats()["sinks"][name]
    return stats["written"], stats["dropped"]


def assert_whole(directory, steps):
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["_step"] for line in lines] == list(curve(steps))
    history = evbus.read(directory)
    assert (history.status, history["train/loss"].values) == ("finished", list(curve(steps)))
    assert accumulator(directory / "tensorboard")["train/loss"] == list(curve(steps).items())


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError

    def __bool__(self):
        return False


@pytest.mark.parametrize("method", ["open", "write", "note", "close"])
@pytest.mark.parametrize("error", [ValueError("bad"), OSError("down"), SystemExit(), Unprintable()])
def test_a_sink_that_raises_is_reported_once_and_costs_only_its_own_rows(
    make_run, points, monkeypatch, method, error
):
    monkeypatch.setattr(worker, "_LAST_WAIT_S", 0)
    neighbour = CaptureSink()
    run = make_run(sinks=[Faulty(Raises(error), method), neighbour], window=5)
    for _ in range(3):
        train(run, 10)
        run.flush()
    assert points(run)["train/loss"] == neighbour.points("train/loss") == curve(30)
    assert counts(run) == ((0, 30) if method in ("open", "write") else (30, 0))
    if method != "close":  # by when the neighbour has closed too
        (said,) = alerts(neighbour, "sink_failed")
        assert f"Faulty raised in {method}(): {type(error).__name__}" in said


def test_losses_are_said_at_the_end_even_with_no_console(make_run, capsys):
    with make_run(sinks=[Faulty(Raises(ValueError("bad"), times=1))]) as run:
        train(run, 10)
        assert run.flush()
        train(run, 5)
    said = capsys.readouterr().err
    assert said.count("ValueError: bad") == 1
    written, dropped = counts(run)
    assert (written + dropped, run.stats()["dropped"]) == (15, dropped)
    assert f"sink Faulty left {dropped} of 15 rows undelivered" in said


@pytest.mark.parametrize("method", ["open", "write"])
def test_delivery_resumes_in_order_after_an_outage_with_no_flush(make_run, method):
    outage = Raises(ConnectionError())
    sink = Faulty(outage, method)
    run = make_run(sinks=[sink])
    train(run, 40)
    assert not run.flush()
    train(run, 60)
    outage.times = 0
    until(lambda: len(sink.rows) == 100)
    assert [row.step for row in sink.rows] == list(curve(100))


def test_the_wait_between_tries_doubles_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(retry, "Deadline", lambda seconds: seconds)
    for error, longest in [(ConnectionError(), 30), (OSError(errno.ENOSPC, "full"), 2)]:
        backoff = retry.Backoff()
        waits = [backoff.wait_longer(error) or backoff.due for _ in range(10)]
        assert waits == [min(0.25 * 2**n, longest) for n in range(10)]


def test_a_failing_sink_is_not_called_while_it_backs_off(make_run, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT_S", 1000)
    sink, neighbour = Faulty(Raises(OSError(), times=1)), CaptureSink()
    run = make_run(sinks=[sink, neighbour])
    train(run, 1)
    until(lambda: sink.calls)
    train(run, 1)
    until(lambda: len(neighbour.rows) == 2)
    assert sink.calls == 1
    run.close()
    assert counts(run) == (2, 0)


def caused_by(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (TimeoutError(), True),
        (caused_by(ConnectionResetError()), True),
        (caused_by(KeyError()), False),
        (type("Http", (urllib.error.URLError,), {"code": 429})(""), True),
        (type("Http", (urllib.error.URLError,), {"code": 401})(""), False),
    ],
)
def test_only_what_may_pass_is_retried_even_while_closing(make_run, error, is_retried):
    with make_run(sinks=[Faulty(Raises(error, times=1))]) as run:
        run.log({"a": 1})
    assert counts(run) == ((1, 0) if is_retried else (0, 1))


def test_a_batch_that_never_goes_through_is_given_up(make_run, monkeypatch):
    monkeypatch.setattr(retry, "_ROWS_PATIENCE_S", 0)
    run = make_run(sinks=[Faulty(Raises(OSError(), times=1))])
    for _ in range(3):
        train(run, 1)
        assert run.flush()
    assert counts(run) == (2, 1)


def test_a_slow_sink_gets_what_piled_up_in_one_call(make_run, release):
    sink, neighbour = Faulty(release.wait), CaptureSink()
    run = make_run(sinks=[sink, neighbour], window=1000)
    assert run.flush()
    for step in range(1, 11):
        train(run, 1)
        until(lambda: not run.flush(0.01) and len(neighbour.rows) == step)  # noqa: B023
    release.set()
    assert run.flush()
    assert sink.rows == neighbour.rows
    assert sink.calls <= 2


@pytest.mark.parametrize("method", ["open", "write"])
def test_a_sink_that_hangs_is_reported_once_and_its_backlog_is_bounded(
    make_run, points, monkeypatch, release, capsys, method
):
    monkeypatch.setattr(worker, "_HANG_S", 0.2)
    neighbour = CaptureSink()
    run = make_run(sinks=[Faulty(release.wait, method), neighbour], close_timeout_s=20)
    train(run, 100)
    until(lambda: any("Faulty" in said for said in alerts(neighbour, "sink_failed")))
    until(lambda: len(neighbour.rows) == 100)
    run._parts._sinks.outlets["Faulty"].worker._capacity = 20_000
    for steps in (200, 300):
        train(run, 100)
        until(lambda: not run.flush(0.01) and len(neighbour.rows) == steps)  # noqa: B023
    release.set()
    assert points(run)["train/loss"] == neighbour.points("train/loss") == curve(300)
    assert counts(run) == (100, 200)
    said = capsys.readouterr().err
    assert said.count(f"Faulty has not returned from {method}()") == 1
    assert said.count("Faulty is too far behind") == 1


def test_a_sink_and_a_subscriber_that_block_their_event_loops_hold_up_no_other(make_run, release):
    class Blocks(evbus.Sink):
        async def write(self, rows):
            release.wait()

    class Awaits(CaptureSink):
        async def write(self, rows):
            await anyio.sleep(0)
            super().write(rows)

    neighbour, seen = Awaits(), []
    run = make_run(sinks=[Blocks(), neighbour])

    @run.on(evbus.Metric)
    async def blocks(event):
        release.wait()

    @run.on(evbus.Metric)
    async def keeps(event):
        seen.append(event.step)

    train(run, 100)
    until(lambda: len(seen) == len(neighbour.rows) == 100)
    assert counts(run, "Blocks") == (0, 0)
    release.set()
    run.close()
    assert counts(run, "Blocks") == (100, 0)


def test_a_sink_that_burns_cpu_costs_the_files_nothing(make_run, tmp_path, release):
    def burn():
        while not release.is_set():
            pass

    sink = Faulty(burn, "open")
    with make_run(sinks=[sink, TensorBoard()], window=1000) as run:
        train(run, 3000)
        until(lambda: counts(run, "TensorBoard") == counts(run, "metrics.jsonl") == (3000, 0))
        release.set()
    assert_whole(tmp_path, 3000)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit(), Unprintable()])
def test_a_subscriber_that_raises_is_reported_once_and_counted(make_run, capsys, error, is_async):
    seen = []

    def plain(event):
        if event.step % 2:
            raise error
        seen.append(event.step)

    async def awaited(event):
        plain(event)

    with make_run() as run:
        run.on(evbus.Metric)(awaited if is_async else plain)
        train(run, 10)
    assert (seen, run.stats()["dropped"]) == ([2, 4, 6, 8, 10], 5)
    said = capsys.readouterr().err
    assert said.count("[sink_failed]") == said.count("did not handle 5 events") == 1


def test_a_subscriber_that_hangs_is_reported_once_and_its_backlog_is_bounded(
    make_run, monkeypatch, release
):
    monkeypatch.setattr(worker, "_HANG_S", 0)
    sink, seen = CaptureSink(), []
    run = make_run(sinks=[sink])
    assert run.flush()
    monkeypatch.setattr(worker, "_CAPACITY_BYTES", 1)
    run.on(evbus.Metric)(lambda event: release.wait() and seen.append(event))
    for steps in (10, 20, 30):
        train(run, 10)
        until(lambda: not run.flush(0.01) and len(sink.rows) == steps)  # noqa: B023
    release.set()
    run.close()
    assert len(seen) + run.stats()["dropped"] == 30
    assert len(seen) <= 10
    assert sum("subscriber" in said for said in alerts(sink, "sink_failed")) == 1
    assert sum("too far behind" in said for said in alerts(sink, "dropped")) == 1


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.ESTALE])
def test_writing_resumes_after_a_disk_fault_with_no_damage(make_run, tmp_path, disk, capsys, error):
    with make_run(sinks=[LogFile(), TensorBoard()]) as run:
        train(run, 100)
        assert run.flush()
        disk.error, disk.truncates = error, error != errno.ESTALE
        for _ in range(3):
            train(run, 100)
            run.print("still training")
            assert not run.flush()
        disk.error = None
        train(run, 600)
    assert_whole(tmp_path, 1000)
    assert run.stats()["dropped"] == 0
    assert (tmp_path / "train.log").read_text().count("  still training\n") == 3
    assert capsys.readouterr().err.count("sink metrics.jsonl raised") == 1


def test_a_disk_that_stays_full_loses_counted_rows_and_tears_none(make_run, tmp_path, disk, capsys):
    with make_run() as run:
        train(run, 10)
        run.flush()
        disk.error = errno.ENOSPC
        train(run, 90)
    assert counts(run, "metrics.jsonl") == (10, 90)
    assert evbus.read(tmp_path)["train/loss"].steps == list(curve(10))
    assert "metrics.jsonl left 90 of 100 rows undelivered" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("limit", [0, 30_000])
def test_the_kernel_itself_refuses_writes_for_a_while(tmp_path, limit):
    program = f"""
import resource, evbus
with evbus.Run({str(tmp_path)!r}) as run:
    run.flush()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, usual[1]))
    for _ in run.steps(range(1000)):
        run.log({{"loss": run.step}})
    assert not run.flush()
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
"""
    subprocess.run([sys.executable, "-B", "-c", program], check=True, capture_output=True)
    assert_whole(tmp_path, 1000)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_removed_directory_comes_back_whole(make_run, tmp_path, disk, is_full):
    directory = tmp_path / "run"
    with make_run(directory, sinks=[LogFile(), TensorBoard()], config={"lr": 1}) as run:
        train(run, 50)
        run.print("before")
        run.publish(evbus.Alert(kind="mine", text="early", step=1))
        run.flush()
        directory.rename(tmp_path / "gone")
        shutil.rmtree(tmp_path / "gone")
        disk.error = errno.ENOSPC if is_full else None
        train(run, 25)
        assert run.flush() != is_full
        disk.error = None
        train(run, 25)
        assert run.flush()
        assert evbus.read(directory).status == "running"
    assert_whole(directory, 100)
    history = evbus.read(directory)
    assert (history.config, history.alerts[0].text) == ({"lr": 1}, "early")
    assert "before" in (directory / "train.log").read_text()


def test_a_directory_removed_during_a_long_step_comes_back(make_run, tmp_path):
    directory = tmp_path / "run"
    run = make_run(directory)
    shutil.rmtree(directory)
    with run.batch():
        run.log({"loss": 1})
        until((directory / "unfinished-1.jsonl").exists)
    run.close()
    assert evbus.read(directory)["train/loss"].values == [1]
    assert run.stats()["sinks"]["metrics.jsonl"]["errors"] == 0


def test_a_removed_file_that_cannot_be_read_back_is_reported(make_run, tmp_path, disk, capsys):
    with make_run() as run:
        train(run, 5)
        run.flush()
        (tmp_path / "metrics.jsonl").unlink()
        disk.read = Raises(OSError(errno.ESTALE, "Stale file handle"), times=1)
        train(run, 5)
        run.flush()
        del disk.read
    assert evbus.read(tmp_path)["train/loss"].steps == [6, 7, 8, 9, 10]
    assert "what it held is lost" in capsys.readouterr().err


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_the_loop_never_waits_for_a_disk_that_hangs(make_run, disk, monkeypatch, release, call):
    monkeypatch.setattr(worker, "_BEHIND_BYTES", 0)
    run, hangs = make_run(), threading.Event()

    def hang(*args, works=getattr(os, call)):  # noqa: B008
        hangs.set()
        release.wait()
        return works(*args)

    monkeypatch.setattr(disk if call == "write" else os, call, hang)
    train(run, 10)
    assert hangs.wait(30)
    until(lambda: not any(is_behind() for is_behind in run._state.dispatcher.laggards))
    release.set()
    run.close()
    assert counts(run, "metrics.jsonl") == (10, 0)
