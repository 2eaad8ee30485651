"""The signals that schedulers and closed terminals send, and what SIGKILL loses."""

import signal
from signal import SIGHUP, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU

import pytest

from tests.children import until
from tests.exit.test_endings import STUCK, launch  # noqa: F401

# ruff: noqa: F811


def by_signal(number, step):
    return {"type": None, "message": None, "signal": number.name, "step": step, "rank": 0}


def test_each_signal_stops_the_loop_loses_nothing_and_is_recorded_on_any_python(launch):
    numbers = [SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU]
    program = launch(f"""
        import numpy, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        def work(number):
            run = start(str(number))
            for _ in run.steps(range(10**9)):
                run.log({{"loss": run.step}})
                if run.step == 37:
                    signal.raise_signal(number)

        for number in {[*map(int, numbers)]}:
            child = multiprocessing.get_context("fork").Process(target=work, args=(number,))
            child.start(), child.join()
            assert child.exitcode == -number
    """).succeeds()
    for number in numbers:
        directory = str(number.value)
        assert program.recorded(directory) == ("interrupted", 37)
        assert program.read(directory).error == by_signal(number, 37)
    assert program.err == ""


def test_a_signal_is_told_from_the_others_in_native_code(launch):
    program = launch(STUCK.format(library="CDLL", before="pass")).until_ready()
    until(program.is_asleep)
    assert program.send(SIGUSR2).wait() == -SIGUSR2
    assert program.recorded() == ("interrupted", 37)
    assert program.read().error == by_signal(SIGUSR2, 37)


def test_the_signals_look_free_and_any_later_handler_keeps_them_on_any_python(launch):
    program = launch("""
        import faulthandler
        calls = []
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
        with train(start()):
            for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
                assert signal.getsignal(number) is signal.SIG_DFL
            previous = signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
            assert previous is signal.SIG_DFL
            faulthandler.register(signal.SIGUSR2, all_threads=False)
            for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                signal.raise_signal(number)
            time.sleep(0.7)  # longer than evbus's thread waits for a handler
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.raise_signal(number)
        assert calls == [1, 1]
    """).succeeds()
    assert program.recorded() == ("finished", 37)
    assert program.read().error is None
    assert program.err.count("most recent call first") == 2


def test_a_signal_is_default_again_after_the_close(launch):
    program = launch("""
        import ctypes
        train(start()).close()
        get = ctypes.pythonapi.PyOS_getsig
        assert not any(map(get, [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU]))
        ready(), idle()
    """).send(SIGHUP)
    assert program.wait() == -SIGHUP
    assert program.recorded() == ("finished", 37)


def test_an_exception_is_recorded_and_the_next_attempt_forgets_it(launch):
    program = launch("""
        try:
            with train(start()):
                raise MemoryError("CUDA out of memory: tried 2 GiB")
        except MemoryError:
            print(evbus.read("run").error)
        train(start())
    """).succeeds()
    error = {"type": "MemoryError", "message": "CUDA out of memory: tried 2 GiB", "signal": None}
    assert str({**error, "step": 37, "rank": 0}) in program.out
    assert program.read().error is None


@pytest.mark.parametrize(("hold_s", "steps", "may_lose"), [(0.7, 6, 2), (0.2, 16, 6)])
def test_sigkill_loses_little_when_each_step_holds_the_gil(launch, hold_s, steps, may_lose):
    program = launch(f"""
        import ctypes
        from evbus._bus import dispatcher, worker
        dispatcher._LONGEST_SLEEP_S = worker._STALLED_S = 30  # for a busy machine
        run = start()
        for _ in run.steps(range(100)):
            ctypes.PyDLL(None).usleep({int(hold_s * 1e6)})
            run.log({{"loss": run.step}})
            if run.step == {steps}:
                ctypes.PyDLL(None).kill(os.getpid(), {signal.SIGKILL})
    """)
    assert program.wait() == -SIGKILL
    status, kept = program.recorded()
    assert status == "killed"
    assert kept >= steps - may_lose


@pytest.mark.parametrize("ends_by_signal", [True, False])
def test_a_loaders_worker_that_is_killed_does_not_cut_the_close_short(launch, ends_by_signal):
    pytest.importorskip("torch")
    program = launch(f"""
        import torch, traceback

        class Last(evbus.Event): ...

        def is_closing():
            stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
            return any(frame.name == "close" for frame in stack)

        def kill(_):
            while not is_closing():
                time.sleep(0.01)
            time.sleep(0.2)
            os.kill(worker.pid, signal.SIGKILL)
            time.sleep(0.5)
            run.log({{"late": 1}})

        loader = torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="fork")
        next(batches := iter(loader))
        [worker] = multiprocessing.active_children()
        run = train(start())
        run.on(Last)(kill)
        run.publish(Last())
        if {ends_by_signal}:
            os.kill(os.getpid(), signal.SIGTERM)
        try:
            run.close()
            idle()
        except RuntimeError as error:
            print(error)
    """)
    assert program.wait() == (-signal.SIGTERM if ends_by_signal else 0)
    assert program.recorded() == ("interrupted" if ends_by_signal else "finished", 37)
    assert "late" in program.read()
    assert ends_by_signal or "DataLoader worker" in program.out


def test_a_signal_within_a_print_does_not_hold_up_the_console(launch):
    program = launch("""
        import io

        class Signalling(io.FileIO):
            def write(self, data):
                if bytes(data) == b"now\\n":
                    os.kill(os.getpid(), signal.SIGTERM)
                    idle()
                return super().write(data)

        sys.stdout = io.TextIOWrapper(io.BufferedWriter(Signalling(1, "w")))
        run = train(start(close_timeout_s=600))
        print("now", flush=True)
    """)
    assert program.wait() == -signal.SIGTERM
    assert program.recorded() == ("interrupted", 37)
    assert "Run interrupted at step 37" in program.out


def test_a_signal_keeps_what_the_program_has_printed_to_a_buffer(launch):
    program = launch("""
        sys.stdout = open(1, "w")
        run = train(start())
        run.flush()
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
        print("last words")
        os.kill(os.getpid(), signal.SIGTERM)
        idle()
    """)
    assert program.wait() == -signal.SIGTERM
    assert program.out.index("last words") < program.out.index("Run interrupted")


@pytest.mark.parametrize(
    ("ending", "status"),
    [("signal.raise_signal(signal.SIGUSR2)", "interrupted"), ("sys.exit(-1)", "failed")],
)
def test_a_handler_that_exits_has_interrupted_the_run(launch, ending, status):
    program = launch(f"""
        import contextlib, sys

        class Requeuer:
            def handle(self, number, frame):
                sys.exit(-1)

        signal.signal(signal.SIGUSR2, Requeuer().handle)
        with contextlib.suppress(SystemExit), train(start()):
            {ending}
    """).succeeds()
    assert program.recorded() == (status, 37)
