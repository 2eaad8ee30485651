"""A client in a process of its own, which keeps an SDK's threads, hooks and CPU out of training.

Each call is a pickle on the child's standard input, and is answered by one on its standard output.
The child exits when its input closes, which the system sees to however this process ends.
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

# Not `multiprocessing`, which runs the program's script again, and refuses in a daemonic process.
_MAIN: Final = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# A scheduler signals every process of a job, and the run still has its last rows to send.
_IGNORED: Final = (signal.SIGINT, *signals.NUMBERS)
_EXIT_S: Final = 5.0


def check_python(instead: str) -> None:
    if not sys.executable or getattr(sys, "frozen", False):
        raise RuntimeError(
            "this program has no Python to run the tracker's SDK in; "
            f"start the remote run yourself, and pass it as {instead}"
        )


class Child:
    """Stands in for `client`, as far as `call` goes."""

    def __init__(self, client: Client, folder: str | None) -> None:
        self._title, self._unanswered = client.TITLE, 0
        its_input, self._calls = descriptors.pipe()
        self._answers, its_output = descriptors.pipe()
        environment = {**client.ENVIRONMENT, **os.environ}
        environment.pop("WANDB_SERVICE", None)  # the program's own, which it may stop at any time
        try:
            with descriptors.no_fork():
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _MAIN, *map(os.path.abspath, sys.path)],
                    stdin=its_input,
                    stdout=its_output,
                    cwd=folder if folder and os.path.isdir(folder) else None,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            descriptors.close(self._calls)
            descriptors.close(self._answers)
            raise ConnectionError(f"the process for {self._title} did not start: {error}") from None
        finally:
            descriptors.close(its_input)
            descriptors.close(its_output)
        self._reader = open(self._answers, "rb", closefd=False)  # noqa: SIM115
        self._send(client)

    def call(self, method: str, *arguments: object) -> Any:
        self._send((method, arguments))
        self._unanswered += 1
        while self._unanswered:  # more than one if Ctrl-C cut a call short
            try:
                answer = pickle.load(self._reader)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._mourn()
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
        _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
        if self._process.poll() is not None:  # first, as a program may let SIGPIPE end it
            self._mourn()
        try:
            write_all(self._calls, buffer.tell().to_bytes(8, "big"))
            write_all(self._calls, buffer.getbuffer())
        except OSError:
            self._mourn()

    def _mourn(self) -> NoReturn:
        self.stop()
        code = self._process.returncode
        how = f"by signal {-code}" if code < 0 else f"with status {code}"
        raise Died(f"the process of {self._title}'s SDK ended {how}") from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """The child could not import the program's own subclass of a kind of media."""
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
    while (nothing := os.open(os.devnull, os.O_RDWR)) <= 2:  # the program may have no stderr
        pass
    calls, answers = os.dup(0), os.dup(1)
    os.dup2(nothing, 0)
    os.dup2(2, 1)  # for what an SDK prints
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, inbox), daemon=True).start()
    try:
        client: Client = pickle.loads(inbox.get())
        while True:
            write_all(answers, pickle.dumps(_answer(client, inbox.get())))
    finally:
        os._exit(1)  # an SDK's exit handlers may wait for hours


def _listen(calls: int, inbox: queue.SimpleQueue[bytes]) -> None:
    """On a thread of its own, so that the parent's end is seen while a call hangs."""
    with suppress(OSError, MemoryError), open(calls, "rb") as reader:
        while size := int.from_bytes(reader.read(8), "big"):
            inbox.put(reader.read(size))
    os._exit(0)


def _end_services() -> None:
    """One that is ending may go on uploading, over what its successor sends."""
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
