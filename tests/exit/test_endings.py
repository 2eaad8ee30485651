"""Every way for a program to end. `make test-pythons` runs those named `any_python` on each."""

import contextlib
import json
import signal
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

import evbus
from tests.children import programs, until


@pytest.fixture
def launch(tmp_path):
    with programs(tmp_path) as launch:
        yield launch


def test_a_normal_exit_needs_no_close_on_any_python(launch):
    program = launch("""
        import asyncio, atexit

        class Slow(evbus.Sink):
            async def write(self, rows):
                await asyncio.to_thread(time.sleep, 0.01)
                print("sink got", *(row.step for row in rows))

        def linger():
            threading.main_thread().join()
            run.log({"late": 1})

        atexit.register(lambda: run.log({"last": 2}))
        run = train(start("run", Slow()))
        threading.Thread(target=linger).start()
    """).succeeds()
    assert program.recorded() == ("finished", 37)
    assert {"late", "last"} <= set(program.read())
    got = [line.split()[2:] for line in program.out.splitlines() if line.startswith("sink got")]
    assert {int(step) for steps in got for step in steps} == set(range(1, 38))
    assert program.err == ""
    until(lambda: not program.session())


def test_an_exception_keeps_its_traceback_on_any_python(launch):
    program = launch("""
        run = start()
        for _ in run.steps(range(100)):
            run.log({"loss": run.step})
            if run.step == 37:
                raise ValueError("diverged")
    """)
    assert program.wait() == 1
    assert program.recorded() == ("failed", 37)
    assert program.err.count("Traceback") == program.err.count('  File "') == 1
    assert program.err.endswith("ValueError: diverged\n")
    assert "ValueError: diverged" in (program.folder / "run/train.log").read_text()


@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
def test_a_signal_in_a_step_keeps_the_exit_status_on_any_python(launch, number):
    program = launch("""
        other, run = train(start("other"), 5), start()
        for _ in run.steps(range(100)):
            run.log({"loss": run.step})
            if run.step == 37:
                ready(), idle()
    """).send(number)
    assert program.wait() == -number
    assert program.recorded() == ("interrupted", 37)
    assert program.recorded("other") == ("interrupted", 5)
    assert program.err.endswith("KeyboardInterrupt\n") if number == SIGINT else not program.err
    until(lambda: not program.session())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_end_as_programs_do_on_any_python(launch, method):
    program = launch(f"""
        def work(how):
            train(start(how))
            if how == "raise":
                raise ValueError("diverged")
            if how == "exit":
                sys.exit(3)
            if how.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, how))
                idle()

        if __name__ == "__main__":
            import json, numpy
            train(start())
            context, codes = multiprocessing.get_context("{method}"), {{}}
            for how in ["return", "raise", "exit", "SIGINT", "SIGTERM"]:
                try:
                    raise LookupError("the parent's, and none of the child's business")
                except LookupError:
                    child = context.Process(target=work, args=(how,))
                    child.start()
                child.join()
                codes[how] = child.exitcode
            with open("codes", "w") as file:
                json.dump(codes, file)
    """).succeeds()
    codes = json.loads((program.folder / "codes").read_text())
    assert {how: (code, *program.recorded(how)) for how, code in codes.items()} == {
        "return": (0, "finished", 37),
        "raise": (1, "failed", 37),
        "exit": (3, "failed", 37),
        "SIGINT": (1, "interrupted", 37),
        "SIGTERM": (-SIGTERM, "interrupted", 37),
    }
    assert program.recorded() == ("finished", 37)
    assert program.err.count("ValueError: diverged") == 1
    assert "evbus" not in program.err.replace(str(program.folder), "")


def test_with_records_how_its_block_ended(launch):
    program = launch("""
        import asyncio
        errors = [SystemExit(0), GeneratorExit(), SystemExit(2), OSError(), SystemExit(143),
                  KeyboardInterrupt(), asyncio.CancelledError()]
        for index, error in enumerate(errors):
            try:
                with start(str(index)):
                    raise error
            except BaseException as caught:
                assert caught is error
    """).succeeds()
    statuses = [program.read(str(index)).status for index in range(7)]
    assert statuses == ["finished"] * 2 + ["failed"] * 2 + ["interrupted"] * 3


def test_a_programs_own_sigterm_handler_is_left_alone_on_any_python(launch):
    program = launch("""
        calls = []
        def mine(*arguments):
            calls.append(1)
            if callable(previous):
                previous(*arguments)

        previous = signal.signal(signal.SIGTERM, mine)
        with train(start("before")):
            assert signal.getsignal(signal.SIGTERM) is mine
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with train(start("ignored")):
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with train(start("after")):
            previous = signal.signal(signal.SIGTERM, mine)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.7)  # longer than evbus's thread waits for a handler
        signal.raise_signal(signal.SIGTERM)
        assert calls == [1, 1, 1]
    """).succeeds()
    for directory in ("before", "ignored", "after"):
        assert program.recorded(directory) == ("finished", 37)


def test_a_later_native_handler_keeps_its_flags(launch):
    launch("""
        import ctypes
        libc = ctypes.CDLL(None)
        run = start()
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.siginterrupt(signal.SIGTERM, False)  # as asyncio does
        reader, writer = os.pipe()
        run.close()

        def disturb(main=threading.get_ident()):
            time.sleep(0.1)
            signal.pthread_kill(main, signal.SIGTERM)
            time.sleep(0.1)
            os.write(writer, b"x")

        threading.Thread(target=disturb).start()
        assert libc.read(reader, ctypes.create_string_buffer(1), 1) == 1
    """).succeeds()


STUCK = """
    import ctypes
    run = start()
    for _ in run.steps(range(100)):
        run.log({{"loss": run.step}})
        if run.step == 37:
            {before}
            libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(128)
            libc.pthread_mutex_lock(mutex)
            libc.creat(b"ready", 0o600), libc.pthread_mutex_lock(mutex)
"""


def test_sigterm_ends_native_code_unless_it_holds_the_gil_on_any_python(launch):
    released = launch(STUCK.format(library="CDLL", before="pass"), "released")
    held = launch(STUCK.format(library="PyDLL", before="run.flush()"), "held")
    for program in (held, released):
        program.until_ready()
        until(program.is_asleep)
        program.send(SIGTERM)
    assert released.wait() == -SIGTERM
    assert released.recorded() == ("interrupted", 37)
    assert held.process.poll() is None
    held.send(SIGKILL)  # as a scheduler does
    assert held.wait() == -SIGKILL
    assert held.recorded() == ("killed", 37)
    until(lambda: not held.session() + released.session())


def test_a_run_that_prints_to_a_file_starts_no_process(launch):
    program = launch("""
        run = train(evbus.Run("run"))
        run.flush(), ready(), idle()
    """)
    program.until_ready()
    assert len(program.session()) == 1
    assert program.send(SIGTERM).wait() == -SIGTERM


def test_sigterm_closes_a_run_that_another_thread_opened(launch):
    program = launch("""
        thread = threading.Thread(target=lambda: train(start()))
        thread.start(), thread.join()
        ready(), idle()
    """).send(SIGTERM)
    assert program.wait() == -SIGTERM
    assert program.recorded() == ("interrupted", 37)


def test_sigterm_at_any_moment_of_a_busy_loop_loses_nothing(launch):
    program = launch("""
        import numpy

        def work(directory, done):
            run = start(directory, close_timeout_s=None)
            for _ in run.steps(range(10**9)):
                with run.span("forward"):
                    run.log({"loss": run.step})
                done.value = run.step
                if int(directory) % 2:
                    run.flush()

        context = multiprocessing.get_context("fork")
        for index in range(10):
            done = context.RawValue("q")
            child = context.Process(target=work, args=(str(index), done))
            child.start()
            while done.value <= index:
                time.sleep(0.001)
            child.terminate(), child.terminate()  # a launcher forwards what the group has had
            child.join()
            history = evbus.read(str(index))
            assert (child.exitcode, history.status) == (-signal.SIGTERM, "interrupted")
            assert list(history["train/loss"].values[: done.value]) == [*range(1, done.value + 1)]
    """).succeeds()
    assert program.err == ""


def test_a_handler_can_flush_wherever_it_interrupts_a_flush(launch):
    launch("""
        import itertools

        class Slow(evbus.Sink):
            def write(self, rows):
                time.sleep(0.003)

        def interrupt(frame, event, argument):  # stands in for a signal at one line
            if event == "line" and next(lines) == chosen:
                assert run.flush(10), frame
            return interrupt

        run = evbus.Run(None, sinks=[Slow()])
        for chosen in itertools.count():
            lines = itertools.count()
            run.log({"loss": 1})
            sys.settrace(interrupt)
            run.flush()
            sys.settrace(None)
            if next(lines) <= chosen:
                break
        assert chosen > 20
    """).succeeds()


def test_sigterm_lets_a_close_finish_and_is_default_after_it(launch):
    during = launch(
        """
        class Signalling(evbus.Sink):
            def write(self, rows): pass
            def close(self):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)
                ready()

        train(start("run", Signalling())).close()
        idle()
    """,
        "during",
    )
    after = launch(
        """
        thread = threading.Thread(target=train(start()).close)
        thread.start(), thread.join()
        ready(), idle()
    """,
        "after",
    ).send(SIGTERM)
    for program in (during, after):
        assert program.until_ready().wait() == -SIGTERM
        assert program.recorded() == ("finished", 37)


def test_a_child_terminated_at_birth_dies_alone_on_any_python(launch):
    program = launch("""
        run = train(start())
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=idle)
            child.start()
            child.terminate()
            child.join(20)
            assert child.exitcode == -signal.SIGTERM, child.exitcode
        time.sleep(0.7)  # longer than evbus's thread waits for a handler
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """).succeeds()
    assert program.recorded() == ("finished", 37)


def test_a_sudden_death_loses_at_most_a_second(launch):
    source = """
        run = start()
        for _ in run.steps(range(100)):
            run.log({"loss": run.step})
            if run.step == 37:
                time.sleep(1)
                %s
    """
    exited = launch(source % "os._exit(7)", "exited")
    killed = launch(source % "os.kill(os.getpid(), signal.SIGKILL)", "killed")
    for program, code in ((exited, 7), (killed, -signal.SIGKILL)):
        assert program.wait() == code
        assert program.recorded() == ("killed", 37)
        until(lambda program=program: not program.session())


HANGING = """
    import asyncio

    class Hung(evbus.Sink):
        def write(self, rows):
            ready(), threading.Event().wait()

    class Blocked(evbus.Sink):
        async def write(self, rows):
            threading.Event().wait()

    class Offloaded(evbus.Sink):
        async def write(self, rows):
            await asyncio.to_thread(threading.Event().wait)

    run = start("run", Hung(), Blocked(), Offloaded(), close_timeout_s=%s)
    run.on(evbus.Metric)(lambda event: threading.Event().wait())
    train(run, 100).flush(0.1)
"""


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("signal.raise_signal(15)", -SIGTERM)])
def test_a_hung_sink_cannot_keep_the_process_on_any_python(launch, ending, code):
    program = launch(f"{HANGING % 1}\n    {ending}")
    assert program.wait() == code
    assert program.recorded() == ("interrupted" if code else "finished", 100)
    (line,) = program.err.splitlines()
    for sink in ("Hung", "Blocked", "Offloaded"):
        assert f"sink {sink} did not finish in time, leaving 100 of 100 rows undelivered" in line
    assert "subscriber <lambda> did not handle 100 events" in line


def test_close_keeps_to_its_time_limit_and_ends_the_wait_of_a_flush(launch):
    launch(f"""{HANGING % 1}
    answers = []
    flusher = threading.Thread(target=lambda: answers.append(run.flush()))
    flusher.start()
    while not os.path.exists("ready"):
        time.sleep(0.01)
    began = time.monotonic()
    run.close()
    assert time.monotonic() - began < 2
    flusher.join()
    assert answers == [False]
    """).succeeds()


def test_the_files_are_whole_while_close_waits_and_ctrl_c_ends_the_wait(launch):
    program = launch(f"{HANGING % 600}\n    run.print('closing'), run.close()").until_ready()
    until(lambda: "closing" in program.out and program.is_asleep())
    until(lambda: len(getattr(program.read().get("train/loss"), "steps", ())) == 100)
    assert program.send(SIGINT).wait() == -SIGINT
    assert program.recorded() == ("interrupted", 100)
    assert "sink Hung did not finish in time" in program.err


def test_trials_that_are_left_open_get_one_warning(make_run):
    with pytest.warns(RuntimeWarning, match="32 runs are open") as said:
        _ = [make_run(None) for _ in range(35)]
    assert len(said) == 1


def test_an_exception_that_cannot_be_formatted_still_ends_the_run(make_run, tmp_path):
    class Wrapping(Exception):
        def __getattr__(self, name):  # as urllib's HTTPError has, when it was given no response
            raise KeyError(name)

    with contextlib.suppress(Wrapping), make_run() as run:
        run.log({"loss": 1})
        raise Wrapping("refused")
    history = evbus.read(tmp_path)
    assert (history.status, history.error["message"]) == ("failed", "refused")
    assert (history["loss"].values, history.alerts) == ([1], [])


def test_a_close_in_finally_says_that_it_hides_a_crash(tmp_path, capsys):
    def crash(status, error=KeyError):
        run = evbus.Run(tmp_path, sinks=[])
        try:
            raise error
        finally:
            run.close(status)

    with pytest.raises(KeyError):
        crash(None)
    assert "during a KeyError" in capsys.readouterr().err
    with pytest.raises(StopIteration):
        crash(None, StopIteration)
    try:
        crash("failed")
    except KeyError:
        evbus.Run(tmp_path, sinks=[]).close()  # a retry
    assert "close() came" not in capsys.readouterr().err
    assert evbus.read(tmp_path).status == "finished"
