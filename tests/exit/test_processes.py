"""A run among threads, signal handlers, forks, copies and other writers."""

import asyncio
import copy
import errno
import fcntl
import io
import os
import pickle
import sys
import threading
from signal import SIGKILL

import pytest

import evbus
from tests.children import programs


@pytest.fixture
def launch(tmp_path):
    with programs(tmp_path) as launch:
        yield launch


def test_threads_lose_none_of_each_others_values(run, points):
    def work(name):
        for step in range(1, 2001):
            with run.span("work"):
                run.log({name: step}, step=step)
            if step % 500 == 0:
                run.flush()

    threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    found = points(run)
    for name in "abcd":
        assert found[name] == {step: step for step in range(1, 2001)}
    assert run.stats()["dropped"] == 0


def test_closing_under_threads_that_log_flush_and_close(run, tmp_path):
    started, stop = threading.Barrier(4), threading.Event()

    def work():
        run.log({"loss": 1})
        started.wait()
        while not stop.is_set():
            run.log({"loss": 1})
            run.flush()

    workers = [threading.Thread(target=work) for _ in range(3)]
    closers = [threading.Thread(target=run.close) for _ in range(3)]
    for thread in workers:
        thread.start()
    started.wait()
    for thread in closers:
        thread.start()
    run.close()
    status = evbus.read(tmp_path).status
    stop.set()
    for thread in workers + closers:
        thread.join()
    assert status == "finished"


def test_a_signal_handler_can_log(launch):
    program = launch("""
        import itertools
        run, calls = start(), itertools.count()

        def handler(*_):
            next(calls)
            run.log({"/signals": 1}, reduce="sum")
            run.state_dict()

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        train(run, 20_000)
        signal.setitimer(signal.ITIMER_REAL, 0)
        run.close()
        assert sum(evbus.read("run")["signals"].values) == next(calls) > 0
    """).succeeds()
    assert program.recorded() == ("finished", 20_000)


def use(run):
    for _ in run.steps(range(3)):
        with run.span("forward"):
            run.log({"stray": 1})
            run.count({"tokens": 1})
    passed = run.steps(range(3), split="val")
    assert list(passed) == [0, 1, 2]
    passed.result()
    run.print("stray")
    run.update_config({"stray": 1})
    run.on(evbus.Metric)(print)
    assert run.flush()
    run.stats(), dict(run.meters), run.close("failed")


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_calls_after_close_change_nothing_and_say_so_once(run, tmp_path, capsys):
    run.log({"loss": 1})
    run.close()
    before, threads = files(tmp_path), threading.active_count()
    use(run)
    assert files(tmp_path) == before
    assert threading.active_count() <= threads
    assert capsys.readouterr().err.count("the run is closed") == 1
    assert run.stats()["dropped"] > 0


def test_a_handler_can_log_after_close_in_the_middle_of_a_print(run, monkeypatch):
    written = []

    class Interrupted(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            run.log({"loss": 1})
            written.append(bytes(data))
            return len(data)

    run.close()
    with io.TextIOWrapper(io.BufferedWriter(Interrupted())) as stream, monkeypatch.context() as m:
        m.setattr(sys, "stderr", stream)
        print("hello", file=stream, flush=True)
    assert written == [b"hello\n"]


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_subscriber_or_sink_that_waits_for_itself_gets_an_error(make_run, call):
    errors = []

    def attempt(_):
        try:
            getattr(run, call)()
        except RuntimeError as error:
            errors.append(str(error))

    async def attempt_async(event):
        attempt(event)
        await asyncio.to_thread(attempt, event)

    class Waiting(evbus.Sink):
        write = staticmethod(attempt)

    run = make_run(sinks=[Waiting()])
    run.on(evbus.Metric)(attempt)
    run.on(evbus.Metric)(attempt_async)
    run.log({"loss": 1})
    assert run.flush(30)
    assert len(errors) == 4
    assert all(error.startswith(f"{call}() would wait") for error in errors)


def test_a_copy_is_the_run_and_a_pickled_run_is_inert(run, points, capsys):
    run.log({"loss": 1}, step=5)
    assert copy.copy(run) is copy.deepcopy({"run": run})["run"] is run
    threads = threading.active_count()
    twin = pickle.loads(pickle.dumps(run))
    assert twin.step == pickle.loads(pickle.dumps(twin)).step == 5
    use(twin)
    assert threading.active_count() <= threads
    assert capsys.readouterr().err.count("a copy of a run") == 1
    evbus.log({"loss": 2}, step=6)
    assert points(run) == {"loss": {5: 1, 6: 2}}


def test_a_forked_child_never_writes_its_parents_files_on_any_python(launch):
    program = launch("""
        import gc
        with start() as run:
            async def listen(event): pass
            run.on(evbus.Metric)(listen)
            train(run, 20)
            for ending in ("exit", "close", "raise", "signal"):
                if not (pid := os.fork()):
                    train(run, 5000), run.print("stray"), run.flush(), evbus.log({"stray": 1})
                    gc.collect()
                    if ending == "close":
                        run.close("failed")
                    if ending == "signal":
                        signal.raise_signal(signal.SIGTERM)
                    sys.exit(3 if ending == "raise" else 0)
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                assert code == {"raise": 3, "signal": -signal.SIGTERM}.get(ending, 0)
                assert evbus.read("run").status == "running"
            train(run, 17)
    """).succeeds()
    assert program.recorded() == ("finished", 37)
    assert not any(b"stray" in data for data in files(program.folder / "run").values())
    assert ["a copy of a run" in line for line in program.err.splitlines()] == [True] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="it counts in /proc")
def test_many_runs_leak_nothing(launch):
    launch("""
        import atexit, gc, logging, weakref

        class Async(evbus.Sink):
            async def write(self, rows): pass

        def once(index):
            run = evbus.Run(f"run{index // 2}", sinks=[*evbus.sinks.defaults(), Async()])
            run.on(evbus.Metric)(lambda event: None)
            train(run, 3)
            if index % 2:  # the others are closed by the next, as when a cell runs again
                run.close()
            with evbus.Bus() as bus:
                bus.on(evbus.Message)(print)
            return weakref.ref(run)

        def census():
            try:
                children = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                children = None
            return (threading.enumerate(), sorted(os.listdir("/proc/self/fd")), children,
                    [signal.getsignal(number) for number in (2, 15)], sys.excepthook,
                    logging.root.handlers[:])

        before = census()
        once(0), once(1)
        callbacks = atexit._ncallbacks()
        runs = [once(index) for index in range(2, 30)]
        assert census() == before, (census(), before)
        assert atexit._ncallbacks() == callbacks
        gc.collect()
        assert not any(run() for run in runs)
    """).succeeds()


def test_a_run_that_cannot_start_raises_and_frees_its_directory(make_run, monkeypatch):
    def no_descriptors(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    threads = threading.active_count()
    with monkeypatch.context() as patch:
        patch.setattr("anyio.run", no_descriptors)
        with pytest.raises(OSError, match="Too many open files"):
            make_run()
    assert threading.active_count() <= threads
    assert make_run().flush()


def test_a_closed_stdout_pipe_is_harmless_on_any_python(launch):
    reader, writer = os.pipe()
    os.close(reader)
    program = launch("train(start(window=5)).print('hello')", stdout=writer)
    os.close(writer)
    assert program.succeeds().recorded() == ("finished", 37)
    assert program.err == ""
    assert "hello" in (program.folder / "run/train.log").read_text()


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_live_writer_is_refused_and_a_dead_one_replaced(launch, make_run, monkeypatch, has_locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    program = launch(f"""
        import errno, fcntl
        def no_locks(*_):
            raise OSError(errno.ENOLCK, "No locks available")
        if not {has_locks}:
            fcntl.flock = no_locks
        train(start()).flush()
        multiprocessing.get_context("fork").Process(target=lambda: (ready(), idle())).start()
        idle()
    """).until_ready()
    directory = program.folder / "run"
    before = files(directory)
    with pytest.raises(RuntimeError, match=rf"another process \(pid {program.process.pid} on"):
        make_run(directory)
    assert files(directory) == before
    assert program.recorded() == ("running", 37)
    resume_after_a_kill(program, make_run)


def test_loader_workers_that_linger_hold_nothing(launch, make_run):
    source = """
        import torch

        class Stuck(torch.utils.data.Dataset):
            def __len__(self):
                return 100

            def __getitem__(self, index):
                run.log({"stray": 1})
                return index if index < 37 else idle()

        run = start()
        loader = torch.utils.data.DataLoader(Stuck(), num_workers=1, multiprocessing_context="fork")
        for _ in run.steps(loader):
            run.log({"loss": run.step})
            if run.step == 37:
                run.flush(), ready()
    """
    program = launch(source, python=sys.executable).until_ready()
    resume_after_a_kill(program, make_run)
    assert "train/stray" not in program.read()


def resume_after_a_kill(program, make_run):
    assert program.send(SIGKILL).wait() == -SIGKILL
    assert program.recorded() == ("killed", 37)
    with make_run(program.folder / "run") as run:
        run.step = 37
        for _ in run.steps(range(3)):
            run.log({"loss": run.step})
    assert program.recorded() == ("finished", 40)
    assert program.session() or sys.platform != "linux", "no worker lingered"
