"""`TrainingTracker`, which writes its lines at once and its scalars in the background."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, Final

from evbus._bus.bus import print_alert
from evbus._core import checks, clock, text
from evbus._core.streams import write_line
from evbus._exit import endings
from evbus._values import scalars
from evbus.compat._background_writer import BackgroundWriter, Entry, add_scalars
from evbus.sinks._files import AppendFile

_HANDLER_WAIT_S: Final = 2.0


class TrainingTracker:
    """VoxCPM's tracker. Only rank 0 writes.

    `writer` stays the caller's: it is flushed, and never closed.
    """

    _background: BackgroundWriter | None = None

    def __init__(
        self, *, writer: Any = None, log_file: str | os.PathLike[str] | None = None, rank: int = 0
    ) -> None:
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer={writer!r} has no add_scalar; pass a SummaryWriter, or None")
        self.writer = writer
        self.log_file = Path(log_file) if log_file else None
        self.rank = checks.whole("rank", rank, least=-1)
        self.step = 0
        self._clock = clock.source()
        self._logged_at: dict[str, float] = {}
        self._failing: set[str] = set()
        if self.rank == 0:
            if self.log_file:
                self.log_file.parent.mkdir(parents=True, exist_ok=True)
            if writer is not None:
                self._start_background()

    def print(self, message: object) -> None:
        """Write to stderr and the log file. In a signal handler, also wait for the scalars."""
        if self.rank != 0:
            return
        self._write(text.printable(str(message)))
        if self._background and _in_signal_handler():  # which may well end in `os._exit`
            self._background.flush(_HANDLER_WAIT_S)

    def log_metrics(self, metrics: Mapping[str, Any], split: str) -> None:
        """One line, and a scalar `split/key` at `self.step` for each value that is a number."""
        if self.rank != 0:
            return
        captured = {k: v if type(v) is float else _capture(v) for k, v in metrics.items()}
        now, before = self._clock(), self._logged_at.get(split)
        self._logged_at[split] = now
        step = int(self.step)
        shown = ", ".join(f"{key}: {_shown(value)}" for key, value in captured.items())
        interval = "" if before is None else f", log interval: {now - before:.2f}s"
        self._write(text.one_line(f"[{split}] step {step}: {shown}{interval}"))
        if self.writer is not None:
            tagged = {f"{split}/{k}": v for k, v in captured.items() if not isinstance(v, str)}
            self._post(Entry(self.writer, tagged, step, time.time()))

    def done(self, split: str, message: object) -> None:
        self.print(f"[{split}] {message}")

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = int(state.get("step", 0))

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        """On leaving, all is written and the threads have ended. A later call starts them again."""
        try:
            yield
        finally:
            if background := self._background:
                background.close()
                self._background = None

    def __del__(self) -> None:
        if self._background:
            self._background.abandon()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_background": None, "_logged_at": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _failing=set())

    def _write(self, line: str) -> None:
        write_line(sys.stderr, line)
        if self.log_file:
            with self._reporting_failure("log_file"):
                file = AppendFile(Path(self.log_file), of_lines=True)
                try:
                    file.append(f"{line}\n".encode())
                finally:
                    file.close()

    def _start_background(self) -> None:
        if not endings.is_over:
            with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter exits
                self._background = BackgroundWriter()

    def _post(self, entry: Entry) -> None:
        if self._background is None:
            self._start_background()
        if (background := self._background) and background.is_open:
            background.post(entry)
            return
        # After the exit handlers, or in a forked child, there is no thread, so write here. Do not
        # flush the writer, as that would wait for ever.
        with self._reporting_failure("writer"):
            add_scalars(entry.writer, [entry])

    @contextlib.contextmanager
    def _reporting_failure(self, target: str) -> Iterator[None]:
        """Swallow an error, and report it unless the last write to `target` failed too."""
        try:
            yield
            self._failing.discard(target)
        except Exception as error:
            if target not in self._failing:
                self._failing.add(target)
                said = f"TrainingTracker cannot write to its {target}: {text.describe(error)}"
                print_alert("sink_failed", said)


def _shown(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.6e}" if 0 < abs(value) <= 5e-7 else f"{value:.6f}"


def _capture(value: object) -> float | str:
    try:
        return scalars.scalar(value)
    except Exception:
        return str(value) if isinstance(value, str) else scalars.brief(value)


def _in_signal_handler() -> bool:
    """Python has no flag for this, so look for a handler's code among the callers."""
    handlers = map(signal.getsignal, range(1, signal.NSIG))
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code not in codes:
        frame = frame.f_back
    return frame is not None
