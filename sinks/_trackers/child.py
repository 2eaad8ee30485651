"""A client in a process of its own, which keeps an SDK's threads, hooks and CPU out of training.

Each call is a pickle on the child's standard input, and is answered by one on its standard output.
A call is preceded by its length, so the child can go on after one that it cannot unpickle. The
child exits when its input closes, which the system sees to however this process ends.
"""

from __future__ import annotations

import copyreg
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Final, NoReturn

from evbus._core import descriptors
from evbus._core.media import Audio, Histogram, Image, Text
from evbus._exit import signals
from evbus.sinks._files import write_all
from evbus.sinks._trackers.client import Client, Died, TrackerError

# `multiprocessing` would run the program's script again, and a daemonic process may not use it.
_MAIN: Final = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# A scheduler signals every process of a job, and the run still has its last rows to send.
_IGNORED: Final = (signal.SIGINT, *signals.NUMBERS)
_EXIT_S: Final = 5.0


def check_python(instead: str) -> None:
    """A frozen program has no Python for a child. `instead` is the argument that needs none."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise RuntimeError(
            "this program has no Python to run the tracker's SDK in; "
            f"start the remote run yourself, and pass it as {instead}"
        )


class Child:
    """Stands in for `client`, as far as `call` goes."""

    def __init__(self, client: Client, folder: str | None) -> None:
        self._title, self._unanswered = client.TITLE, 0
        child_input, self._calls = descriptors.pipe()
        self._answers, child_output = descriptors.pipe()
        environment = {**client.ENVIRONMENT, **os.environ}
        # The child must not use the program's own W&B service, which may be stopped at any time.
        environment.pop("WANDB_SERVICE", None)
        try:
            with descriptors.no_fork():
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _MAIN, *map(os.path.abspath, sys.path)],
                    stdin=child_input,
                    stdout=child_output,
                    cwd=folder if folder and os.path.isdir(folder) else None,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            descriptors.close(self._calls)
            descriptors.close(self._answers)
            raise ConnectionError(f"the process for {self._title} did not start: {error}") from None
        finally:
            descriptors.close(child_input)
            descriptors.close(child_output)
        self._reader = open(self._answers, "rb", closefd=False)  # noqa: SIM115
        self._send(client)

    def call(self, method: str, *arguments: object) -> Any:
        self._send((method, arguments))
        self._unanswered += 1
        while self._unanswered:  # more than one if Ctrl-C cut a call short
            try:
                answer = pickle.load(self._reader)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._raise_died()
            self._unanswered -= 1
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        if self._reader.closed:
            return
        self._reader.close()
        descriptors.close(self._calls)
        descriptors.close(self._answers)
        try:
            self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _send(self, message: object) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
        # Writing to a dead child raises SIGPIPE, which a program may have set to end it.
        if self._process.poll() is not None:
            self._raise_died()
        try:
            write_all(self._calls, buffer.tell().to_bytes(8, "big"))
            write_all(self._calls, buffer.getbuffer())
        except OSError:
            self._raise_died()

    def _raise_died(self) -> NoReturn:
        self.stop()
        code = self._process.returncode
        how = f"by signal {-code}" if code < 0 else f"with status {code}"
        raise Died(f"the process of {self._title}'s SDK ended {how}") from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """Pickle the program's own media class as its base, since the child cannot import it."""
        for kind in (Audio, Histogram, Image, Text):
            if isinstance(item, kind) and type(item) is not kind:
                slots = {name: getattr(item, name) for name in kind.__slots__}
                return copyreg._reconstructor, (kind, object, None), (None, slots)  # type: ignore[attr-defined]
        return NotImplemented


# In the child.


def serve() -> None:
    del sys.argv[1:]
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    # The program may have no stderr. This fills any of the three standard descriptors that is free.
    while (devnull := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    calls, answers = os.dup(0), os.dup(1)
    os.dup2(devnull, 0)
    os.dup2(2, 1)  # so that what an SDK prints is not taken for an answer
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, inbox), daemon=True).start()
    try:
        client: Client = pickle.loads(inbox.get())
        while True:
            write_all(answers, pickle.dumps(_answer(client, inbox.get())))
    finally:
        os._exit(1)  # an SDK's exit handlers may wait for hours


def _listen(calls: int, inbox: queue.SimpleQueue[bytes]) -> None:
    """Read calls on a thread of its own, so that the parent's end is seen while a call hangs."""
    with suppress(OSError, MemoryError), open(calls, "rb") as reader:
        while size := int.from_bytes(reader.read(8), "big"):
            inbox.put(reader.read(size))
    os._exit(0)


def _end_services() -> None:
    """End the SDK's own processes. A dying one may upload over what its successor sends."""
    import psutil

    for service in psutil.wait_procs(psutil.Process().children(), _EXIT_S)[1]:
        with suppress(psutil.Error):
            service.kill()


def _answer(client: Client, call: bytes) -> object:
    try:
        method, arguments = pickle.loads(call)
        return client.call(method, *arguments)
    except Died as error:
        _end_services()
        return error
    except (ConnectionError, TrackerError) as error:
        return error
    except Exception as error:
        return TrackerError(f"{client.TITLE}'s process cannot read a call: {client.reason(error)}")
