"""Real programs for tests to start, signal and bury. `EVBUS_TEST_PYTHON` picks their Python."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import evbus

PYTHON = os.environ.get("EVBUS_TEST_PYTHON", sys.executable)
PATIENCE_S = 60

PRELUDE = """\
import multiprocessing, os, signal, sys, threading, time
import evbus
from evbus._subscribers.system import sampler as system
from evbus.sinks import Console, LogFile

system._FIRST_S = 3600  # its thread runs, and adds no rows to those that a test counts
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and under nohup, this one

def start(directory="run", *sinks, **arguments):
    return evbus.Run(directory, sinks=[Console(), LogFile(), *sinks], **arguments)

def train(run, steps=37):
    for _ in run.steps(range(steps)):
        run.log({"loss": run.step})
    return run

def ready():
    open("ready", "w").close()

def idle():
    while True:
        time.sleep(0.05)

"""


class Program:
    """A script in a session of its own. It prints to files, so no descendant can hold up `wait`."""

    def __init__(self, folder, source, python=PYTHON, **popen):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "ready").unlink(missing_ok=True)
        (folder / "program.py").write_text(PRELUDE + textwrap.dedent(source))
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
        env["OPENBLAS_NUM_THREADS"] = "1"
        env.pop("PYTHONUNBUFFERED", None)
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling would be most of each start
        with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
            self.process = subprocess.Popen(
                [python, "-Werror", "-Wignore:This process:DeprecationWarning", "program.py"],
                cwd=folder,
                env=env,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **popen},
            )

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    def until_ready(self):
        marker = self.folder / "ready"
        until(lambda: marker.exists() or self.process.poll() is not None)
        assert marker.exists(), self.err
        return self

    def send(self, number):
        self.until_ready().process.send_signal(number)
        return self

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def succeeds(self):
        assert self.wait() == 0, self.err
        return self

    def read(self, directory="run"):
        return evbus.read(self.folder / directory)

    def recorded(self, directory="run"):
        """The status and the number of steps, having checked that `train` lost none of them."""
        history = self.read(directory)
        loss = history["train/loss"]
        assert list(loss.steps) == list(loss.values) == list(range(1, len(loss.steps) + 1))
        return history.status, len(loss.steps)

    def is_asleep(self):
        """Whether its main thread is blocked. True without `/proc`."""
        stat = Path(f"/proc/{self.process.pid}/stat")
        return not stat.exists() or stat.read_bytes().rpartition(b")")[2].split()[0] == b"S"

    def session(self):
        """The live processes that it started, itself included. Empty without `/proc`."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                # `getsid` first, which is far cheaper than reading every process's file.
                if os.getsid(pid := int(folder.name)) == self.process.pid:
                    state = (folder / "stat").read_bytes().rpartition(b")")[2].split()[0]
                    found += [pid] if state != b"Z" else []
        return found

    def bury(self):
        self.process.kill()
        for pid in self.session():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def programs(folder):
    """Gives a function that starts a `Program`. None of them outlives the block."""
    started = []

    def launch(source, name="program", **arguments):
        started.append(Program(folder / name, source, **arguments))
        return started[-1]

    try:
        yield launch
    finally:
        for program in started:
            program.bury()


def until(condition):
    give_up = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
