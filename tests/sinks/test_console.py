"""The console in pipes, on a pseudo-terminal with pyte as its screen, and in a Jupyter kernel."""

import contextlib
import gzip
import io
import os
import re
import select
import struct
import subprocess
import sys
import time
from pathlib import Path

import pyte
import pytest
from rich.cells import cell_len

from evbus._core.streams import write_line
from evbus.sinks import Console, Note, RunInfo
from evbus.sinks._console.frame import Bar, Painter, Status

fcntl = pytest.importorskip("fcntl")
termios = pytest.importorskip("termios")

PRELUDE = """
import os, signal, subprocess, sys
from evbus.sinks import Console, Note, RunInfo

def opened(info=None):
    console = Console()
    console.open(info or RunInfo(None, {}))
    return console

def loop(split, done, total, eta_s, pace):
    return {"split": split, "done": done, "total": total, "eta_s": eta_s, "pace": pace}

def status(done, *passes):
    train = loop("train", done, 100, 7.0, "12.3 ms/step  2,601 samples/s")
    values = [("loss", "0.25"), ("lr", "1e-07")]
    return Note("status", done, f"step {done}", {"loops": [train, *passes], "values": values})

def pause(name):
    os.write(1, f"\\x1b]2;{name}\\x07".encode())  # the window title, which the test waits for
    os.read(0, 100)
"""


def piped(code, env=None, **streams):
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        env={**os.environ, "PYTHONUNBUFFERED": "", **(env or {})},
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
        timeout=60,
    )


class Window:
    """A Python program whose controlling terminal is a pyte screen."""

    def __init__(self, code, columns=80, lines=24, env=None):
        self.screen = pyte.HistoryScreen(columns, lines, history=1000)
        self.output = b""
        self._stream = pyte.ByteStream(self.screen)
        self._fd, self._child_fd = os.openpty()
        self.resize(columns, lines)
        modes = termios.tcgetattr(self._child_fd)
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(self._child_fd, termios.TCSANOW, modes)
        attach = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"
        self.process = subprocess.Popen(
            [sys.executable, "-c", attach + PRELUDE + code],
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1", **(env or {})},
            stdin=self._child_fd,
            stdout=self._child_fd,
            stderr=self._child_fd,
            start_new_session=True,
        )

    def resize(self, columns, lines):
        fcntl.ioctl(self._fd, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        self.screen.resize(lines, columns)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def until(self, condition):
        deadline = time.monotonic() + 30
        while True:
            done = condition()
            if select.select([self._fd], [], [], 0.02)[0]:
                data = os.read(self._fd, 65536)
                self.output += data
                self._stream.feed(data)
            elif done:
                return
            assert time.monotonic() < deadline, "\n".join(self.text)

    def paused_at(self, name):
        self.until(lambda: self.screen.title == name)

    def finish(self):
        self.type("\n")
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode == 0, "\n".join(self.text)

    def close(self):
        os.close(self._fd)
        os.close(self._child_fd)
        self.process.kill()
        self.process.wait()

    @property
    def scrolls_whole(self):
        return self.screen.margins in (None, (0, self.screen.lines - 1))

    @property
    def display(self):
        """The lines under the scroll region."""
        if self.scrolls_whole:
            return []
        return [line.rstrip() for line in self.screen.display[self.screen.margins.bottom + 1 :]]

    @property
    def text(self):
        """All other lines, the scrollback included."""
        columns = range(self.screen.columns)
        lines = ["".join(line[x].data for x in columns) for line in self.screen.history.top]
        lines += self.screen.display[: self.screen.lines - len(self.display)]
        return "\n".join(line.rstrip() for line in lines).rstrip().splitlines()


@pytest.fixture
def window():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kw: stack.enter_context(contextlib.closing(Window(*args, **kw)))


# Pipes, files and stand-in streams


def test_alerts_go_to_stderr_and_the_rest_to_stdout_as_plain_text(capsys):
    console = Console()
    console.open(info := RunInfo(None, {}))
    assert not info.extra_notes
    for kind in ("progress", "message", "alert", "summary"):
        console.note(Note(kind, 1, f"{kind} [red]:smile:\x1b[2J\r"))
    console.close()
    out, err = capsys.readouterr()
    rest = r"[red]:smile:\x1b[2J\r"
    assert out == f"progress {rest}\nmessage {rest}\nsummary {rest}\n"
    assert err == f"alert {rest}\n"


def test_a_pipe_keeps_the_order_of_prints_and_loads_no_rich():
    done = piped("""
console = opened()
print("before")
console.note(status(1))
console.note(Note("progress", 1, "step 1"))
print("after", "rich" in sys.modules, "numpy" in sys.modules)
""")
    assert done.stdout == b"before\nstep 1\nafter False False\n"


def test_a_closed_pipe_leaves_the_exit_status_alone():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe:
        done = piped("opened().note(Note('message', 1, 'unread'))", stdout=pipe)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("damage", ["sys.stdout = None", "sys.stdout.close()", "os.close(1)"])
def test_a_missing_stdout_is_harmless(damage):
    done = piped(f"""
{damage}
console = opened()
console.note(Note("message", 1, "unread"))
console.note(Note("alert", 1, "read"))
console.close()
""")
    assert (done.returncode, done.stderr) == (0, b"read\n")


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"caf\xe9"), ("utf-16", "café")])
def test_lines_are_written_in_the_encoding_of_the_stream(tmp_path, encoding, shown):
    with open(tmp_path / "out", "w", encoding=encoding) as stream:
        write_line(stream, "café")
        write_line(stream, "café")
    assert (tmp_path / "out").read_text(encoding) == f"{shown}\n{shown}\n"


def test_a_stream_that_transforms_its_text_is_not_bypassed(tmp_path):
    with gzip.open(tmp_path / "out.gz", "wt", encoding="ascii") as stream:
        write_line(stream, "café")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"caf\\xe9\n"


def test_stdout_is_looked_up_at_each_write():
    console = Console()
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        console.note(Note("message", 1, "hello"))
    assert stream.getvalue() == "hello\n"


# The frame


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize(("width", "height"), [(29, 3), (45, 5), (79, 8), (250, 20)])
def test_a_frame_fits_and_accounts_for_every_metric(encoding, width, height):
    bars = (Bar("train", 12, 10, 1e7, "1 ms/step"), Bar("検証\n" * 9, 10**9, None, None, ""))
    values = tuple((f"損失\x1b[2J\n{'long/' * 20}{index}", "=1") for index in range(500))
    lines = Painter(encoding, color=False).frame(Status(bars, values), width, height)
    assert len(lines) <= min(height, 7)
    assert max(map(cell_len, lines)) == width
    text = "".join(lines)
    assert text.encode(encoding).decode().isprintable()
    assert "100%" in text
    if height > 3:
        assert text.count("=1") + int(re.search(r"\+(\d+) more", text)[1]) == 500


def test_names_are_not_markup():
    status = Status((), (("[bold]a[/]:smile:", "1"),))
    assert "[bold]a[/]:smile:" in Painter("utf-8", color=True).frame(status, 79, 8)[1]


# A terminal


def test_the_display_is_shown_and_then_removed_before_the_summary(window):
    term = window("""
console = opened(info := RunInfo(None, {}))
assert info.extra_notes == {"status"}
descriptors = len(os.listdir("/dev/fd"))
console.note(Note("progress", 1, "step 1"))
console.note(status(50, loop("val", 1, 4, 3.0, "")))
pause("validating")
console.note(status(51))
console.note(Note("alert", 51, "loss is NaN"))
pause("training")
console.note(Note("summary", 51, "Finished\\n  51 steps"))
console.note(status(52))
pause("summed up")
console.close()
assert len(os.listdir("/dev/fd")) == descriptors - 1
try:
    print("a child is left:", os.waitpid(-1, os.WNOHANG))
except ChildProcessError:
    pass
""")
    term.paused_at("validating")
    assert term.display == [
        "─" * 79,
        "train  ━━━━━━╸──────  50%   50/100  ETA 7 s  12.3 ms/step  2,601 samples/s",
        "val    ━━━──────────  25%      1/4  ETA 3 s",
        "loss 0.25       lr   1e-07",
    ]
    term.type("\n")
    term.paused_at("training")
    assert (len(term.display), term.text) == (3, ["loss is NaN"])
    term.type("\n")
    term.paused_at("summed up")
    assert term.scrolls_whole
    term.finish()
    assert term.text == ["loss is NaN", "Finished", "  51 steps"]


def test_prints_children_tqdm_and_notes_all_stay_intact(window):
    term = window("""
from tqdm import tqdm
console = opened()
for step in range(30):
    print("half", end="", flush=True)
    console.note(status(step, *[loop("val", 1, 4, None, "")] * (step % 2)))
    console.note(Note("message", step, f"note {step}"))
    print(" a line", step)
subprocess.run(["echo", "child"])
for step in tqdm(range(10), mininterval=0, bar_format="tqdm {n}/{total}"):
    console.note(status(step))
    console.note(Note("message", step, str(step) * 100))
pause("done")
console.close()
""")
    expected = [line for step in range(30) for line in (f"note {step}", f"half a line {step}")]
    expected += ["child", *(str(step) * n for step in range(10) for n in (80, 20)), "tqdm 10/10"]
    term.paused_at("done")
    assert (len(term.display), term.text) == (3, expected)
    term.finish()
    assert (term.display, term.text) == ([], expected)


def test_the_display_follows_a_resize_and_leaves_a_tiny_terminal(window):
    term = window("""
console = opened()
for name in ("first", "larger", "tiny"):
    console.note(status(1))
    console.note(Note("progress", 1, name))
    pause(name)
""")
    term.paused_at("first")
    term.resize(100, 30)
    term.type("\n")
    term.paused_at("larger")
    assert (term.display[0], term.text) == ("─" * 99, [])
    term.resize(20, 30)
    term.type("\n")
    term.paused_at("tiny")
    assert (term.display, term.text) == ([], ["tiny"])


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), 9)", "os.killpg(0, 9)", "os._exit(1)", "sys.exit()"]
)
def test_the_terminal_is_repaired_after_a_death_while_a_forked_worker_lingers(window, ending):
    term = window(f"""
if os.fork():  # stands in for the shell, whose exit would hang the terminal up
    signal.pause()
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
os.setpgid(0, 0)
os.tcsetpgrp(0, os.getpid())
console = opened()
print("kept")
console.note(status(1))
if not os.fork():
    import select
    hangup = select.poll()
    hangup.register(0, select.POLLHUP)
    hangup.poll(60_000)
    os._exit(0)
pause("drawn")
{ending}
""")
    term.paused_at("drawn")
    assert term.display
    term.type("\n")
    term.until(lambda: term.scrolls_whole)
    assert term.text == ["kept"]


def test_ctrl_z_frees_the_terminal_and_only_a_foreground_job_draws(window):
    term = window("""
import time
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
job = os.fork()
if not job:
    os.setpgid(0, 0)
    os.tcsetpgrp(0, os.getpid())
    console = opened()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT, signal.SIGHUP])
    for step in range(3):
        console.note(status(step))
        console.note(Note("progress", step, f"step {step}"))
        time.sleep(0.2)  # nothing tells when the guardian has set its trap
        os.write(1, f"\\x1b]2;{step}\\x07".encode())
        signal.sigwait([signal.SIGCONT, signal.SIGHUP])
    os._exit(0)
os.waitpid(job, os.WUNTRACED)
os.tcsetpgrp(0, os.getpid())
pause("stopped")
os.killpg(job, signal.SIGCONT)  # bg
os.read(0, 100)
os.tcsetpgrp(0, job)  # fg
os.killpg(job, signal.SIGCONT)
os.wait()
""")
    term.paused_at("0")
    assert term.display
    term.type("\x1a")
    term.paused_at("stopped")
    term.until(lambda: term.scrolls_whole)
    term.type("\n")
    term.paused_at("1")
    assert (term.display, term.text) == ([], ["step 1"])
    term.type("\n")
    term.paused_at("2")
    assert "2/100" in term.display[1]
    assert term.text == ["step 1"]


def test_one_run_draws_at_a_time_in_this_process_or_another(window):
    other = PRELUDE + "c = opened(); c.note(status(3)); c.note(Note('progress', 3, 'third'))"
    term = window(f"""
first, second = opened(), opened()
first.note(status(1))
second.note(status(2))
second.note(Note("progress", 2, "second"))
subprocess.run([sys.executable, "-c", {other!r}])
pause("first")
first.close()
second.note(status(2))
pause("second")
""")
    term.paused_at("first")
    assert "1/100" in term.display[1]
    assert term.text == ["second", "third"]
    term.type("\n")
    term.paused_at("second")
    assert "2/100" in term.display[1]


SHORT_RUN = """
console = opened()
console.note(status(50))
console.note(Note("progress", 1, "step 1"))
console.note(Note("alert", 1, "careful"))
console.close()
"""


def test_a_dumb_terminal_gets_plain_lines(window):
    term = window(SHORT_RUN, env={"TERM": "dumb"})
    term.finish()
    assert term.output == b"step 1\r\ncareful\r\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_is_honoured(window, no_color):
    term = window(SHORT_RUN, env={"NO_COLOR": no_color})
    term.finish()
    assert b"50/100" in term.output
    assert bool(re.search(rb"\x1b\[3\dm", term.output)) is not bool(no_color)


def test_the_display_leaves_a_seeded_sequence_alone(window):
    seeded = "import random; random.seed(0); state = random.getstate()\n"
    term = window(f"{seeded}{SHORT_RUN}\nassert random.getstate() == state")
    term.finish()
    assert b"50/100" in term.output


def test_notes_follow_a_redirection_and_frames_do_not(window, tmp_path):
    term = window(f"""
console = opened()
screen = os.dup(1)
os.dup2(os.open({str(tmp_path / "out")!r}, os.O_WRONLY | os.O_CREAT), 1)
console.note(status(1))
console.note(Note("progress", 1, "step 1"))
os.dup2(screen, 1)
pause("done")
""")
    term.paused_at("done")
    assert term.display
    assert (tmp_path / "out").read_text() == "step 1\n"


# A notebook


def test_lines_from_the_worker_land_under_the_running_cell(cell):
    cell(f"""{PRELUDE}
import concurrent.futures, contextvars
from evbus._core.notebook import follow_cells

console, pending = opened(), []
worker = concurrent.futures.ThreadPoolExecutor(1)
inherited = contextvars.copy_context()  # as a thread started in this cell may have it

def flush(has_failed):
    while pending:
        worker.submit(inherited.run, console.note, Note("progress", 1, pending.pop(0))).result()

undo = follow_cells(tuple, flush)
""")
    assert cell("pending += ['one', 'two']") == "one\ntwo\n"
    assert cell("pending += ['three']") == "three\n"
    assert cell("undo(); undo(); pending += ['four']") == ""


def test_following_cells_does_not_import_ipython():
    done = piped("""
from evbus._core.notebook import follow_cells
follow_cells(print, print)()
print("IPython" in sys.modules)
""")
    assert done.stdout == b"False\n"


# Whole runs


@pytest.mark.parametrize(
    "sinks",
    ["None", "[Wrapper(Console())]", "[subclass(Console)()]", "[Throttled(Console(), every_s=9)]"],
)
def test_a_run_on_a_terminal_shows_its_metrics_live_and_ends_with_a_summary(window, sinks):
    term = window(f"""
import evbus
from evbus.sinks import Throttled
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.own_sinks import Wrapper, subclass

with evbus.Run(None, total_steps=100, window=10, sinks={sinks}) as run:
    for step in run.steps(range(1, 101)):
        run.log({{"loss": 0.25, "lr": 1e-7}})
        if step % 10 == 0:
            print("at", step)
        if step == 50:
            pause("halfway")
""")
    term.paused_at("halfway")
    term.until(lambda: re.search(r"/100.*lr +1e-07", " ".join(term.display)))
    term.finish()
    assert term.display == []
    assert term.text[:10] == [f"at {step}" for step in range(10, 101, 10)]
    assert "finished" in term.text[10].lower()


def test_a_run_in_a_pipe_prints_one_plain_line_a_window():
    done = piped("""
import evbus
with evbus.Run(None, total_steps=10_000, window=1000) as run:
    for _ in run.steps(range(10_000)):
        run.log({"loss": 0.25})
""")
    assert (done.returncode, done.stderr) == (0, b"")
    steps = re.findall(r"(?m)^\[train\] step +([\d,]+)", done.stdout.decode())
    assert steps == [f"{step:,}" for step in range(1000, 10_001, 1000)]
    assert not re.search(b"[\r\x1b]", done.stdout)


def test_a_run_made_in_one_cell_prints_under_the_cell_that_trains(cell):
    cell("import evbus; run = evbus.Run(None, window=10)")
    shown = cell("for _ in run.steps(range(30)): run.log({'loss': 0.25})")
    assert re.findall(r"(?m)^\[train\] step +(\d+)", shown) == ["10", "20", "30"]
    assert "finished" in cell("run.close()").lower()


def test_the_live_display_shows_the_chosen_names(window):
    term = window("""
import evbus
with evbus.Run(None, sinks=[Console(names=["layers/*/b", "lr"])]) as run:
    for step in run.steps(range(3)):
        run.log({"loss": 0.25, "lr": 1e-7, "/layers/norm/a": 1, "/layers/norm/b": 2})
    pause("done")
""")
    term.paused_at("done")
    term.until(lambda: re.search(r"layers/norm/b +2 +lr +1e-07 *$", " ".join(term.display)))
    assert "loss" not in " ".join(term.display)
    term.finish()
