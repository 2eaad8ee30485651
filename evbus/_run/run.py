"""`Run`: starting, asking and ending. What a loop calls is in `_loop/calls.py`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final, TypeVar

from evbus._bus.compact import LoopInfo
from evbus._core import checks
from evbus._core.clock import Deadline
from evbus._core.events import Event
from evbus._core.notebook import follow_cells
from evbus._core.streams import write_line
from evbus._core.warn import warn
from evbus._exit import endings, outcome
from evbus._loop import compiling, current
from evbus._loop.calls import Calls
from evbus._loop.cells import Cells
from evbus._loop.device_values import wait_for_devices
from evbus._loop.loop import Loop
from evbus._loop.loop import current as current_scope
from evbus._run.meter import Meter
from evbus._values.config import snapshot
from evbus.sinks import Sink, defaults

if TYPE_CHECKING:
    from evbus._watch.watch import Watch

F = TypeVar("F", bound=Callable[[Any], object])
R = TypeVar("R", bound="Run")

_URL: Final = re.compile(r"://|^[a-zA-Z][\w+.-]+:[/\\]")  # a `Path` keeps one slash of the two
_CELL_FLUSH_S: Final = 2.0
_DEVICE_TIMES_S: Final = 3.0  # at the close. Values get longer, when the bus closes.


class Run(Calls):
    """One attempt at a training run. It starts at once; `with`, `close()` or the exit ends it.

    Args:
        directory: Where the files go, or None for no files.
        sinks: Replaces `evbus.sinks.defaults()`. `run.json` and `metrics.jsonl` are always written.
        total_steps: The step at which training ends, for the ETA.
        config: The hyperparameters, in any form. Credentials are redacted.
        window: How many points a meter covers, and how many steps a progress line.
        ranks: `"auto"`, `"local"`, or the ranks whose values are merged.
        strict: Raise for a value that cannot be logged, instead of warning.
        stall_after_s: How long without progress counts as a stall, or None for never.
        close_timeout_s: How long closing waits for the sinks.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        *,
        sinks: Iterable[Sink] | None = None,
        total_steps: int | None = None,
        config: object = None,
        window: int = 50,
        ranks: str | Iterable[int] = "auto",
        strict: bool = False,
        stall_after_s: float | None = 600,
        close_timeout_s: float | None = 30,
    ) -> None:
        path = _checked_directory(directory)
        total_steps = checks.optional_whole("total_steps", total_steps, least=0)
        window = _checked_window(window)
        ranks = _checked_ranks(ranks)
        stall_after_s = checks.seconds("stall_after_s", stall_after_s, zero=False)
        self._close_timeout_s = checks.seconds("close_timeout_s", close_timeout_s)
        chosen = defaults() if sinks is None else _checked_sinks(sinks)
        self._config = snapshot(config)

        if path is not None:
            endings.close_run_in(path)
        current.warn_of_many()
        self._build(
            path,
            total_steps=total_steps,
            window=window,
            ranks=ranks,
            strict=strict,
            stall_after_s=stall_after_s,
        )
        self._parts.start(chosen, self._config)
        cells = Cells(self._state, lambda: self.flush(_CELL_FLUSH_S))
        self._stop_following = follow_cells(cells.begin, cells.end)
        current.enter(self)
        try:
            self._ending.watch()
        except OSError as error:  # such as no descriptors left
            self._ending.close("failed", error)
            raise

    def _build(self, path: Path | None, **settings: Any) -> None:
        from evbus._run.wiring import Parts  # which loads NumPy, as `import evbus` must not

        parts = self._parts = Parts(path, **settings)
        self._bus, self._state, self._recorder = parts.bus, parts.state, parts.recorder
        self._spans = {}
        self._number = compiling.NO_RUN
        self._watch: Watch | None = None
        self._handled_at_start = id(sys.exc_info()[1])  # as for a retry within an `except`
        self._ending = endings.Ending(self._end, self._disown, path)

    @property
    def meters(self) -> Mapping[str, Meter]:
        """By full name, a snapshot of the last `window` points. It never waits, and may lag."""
        return self._parts.meter_view

    def on(self, event_type: type[Event]) -> Callable[[F], F]:
        """Subscribe a `def` or an `async def`, which runs on a thread of its own."""
        return self._bus.on(event_type)

    def watch(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        every: int = 10,
        activations: str | Iterable[str] = (),
        updates: bool = False,
    ) -> Watch:
        """Record the norms of each layer, and name the layer where a NaN begins. It never waits.

        Args:
            model: A `torch.nn.Module`, wrapped or not.
            optimizer: With it, or a list, each step also gets the spans `forward`, `backward` and
                `optimizer`.
            every: How many steps apart the norms are.
            activations: Patterns for the modules whose outputs are measured, such as `"blocks.*"`.
            updates: Also record the size of each parameter's update, over that of its weights.
        """
        from evbus._watch.watch import Watch  # which loads torch

        watch = Watch(self._state, self._spans, model, optimizer, every, activations, updates)
        if self._watch is not None:
            if self._watch._is_on and self._watch._model is not model:
                warn(
                    "this model replaces the one that was watched, as their names would clash; "
                    "watch both in one nn.ModuleDict, or remove() the first handle"
                )
            self._watch.remove()
        if not self._state.dispatcher.is_stopped:
            self._watch = watch
            watch._start()
        return watch

    def update_config(self, values: object) -> None:
        """Add to the config. A key that is there already gets the new value."""
        self._config = {**self._config, **snapshot(values)}
        self._parts.configure(self._config)

    def flush(self, timeout_s: float | None = None) -> bool:
        """Wait until all that was published, the open step included, is with its sinks.

        False on a time-out, or if a sink is failing.
        """
        deadline = Deadline(checks.seconds("timeout_s", timeout_s))
        self._bus._refuse_own_workers("flush")
        if self._state.dispatcher.is_stopped:
            return True
        return self._wait_for_devices(deadline) and self._parts.flush(deadline)

    def stats(self) -> dict[str, Any]:
        """`published`, `dropped`, `rejected`, `overhead_s`, and each sink's counts of rows."""
        return self._parts.accounts.stats()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs. Small and JSON-safe."""
        state = self._state
        if state.bare_steps is None or state.bare_logs == state.step:
            return {"step": state.step}
        return {"step": state.step, "bare_logs": state.bare_logs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict()` was taken."""
        if not (isinstance(state, Mapping) and "step" in state):
            found = f"keys {list(state)[:8]}" if isinstance(state, Mapping) else repr(state)
            raise ValueError(f"the state has no 'step' ({found}); pass what state_dict() returned")
        self._state.restore(
            checks.whole("state['step']", state["step"], least=0),
            checks.optional_whole("state['bare_logs']", state.get("bare_logs"), least=0),
        )

    def close(self, status: str | None = None) -> None:
        """Deliver everything and end the run as `finished`, `failed` or `interrupted`."""
        outcome.check_status(status)
        self._bus._refuse_own_workers("close")
        error = None if status or self._state.dispatcher.is_stopped else sys.exc_info()[1]
        self._ending.close(status or "finished")
        is_expected = isinstance(error, StopIteration | StopAsyncIteration)
        is_expected = is_expected or id(error) == self._handled_at_start
        if outcome.status_after(error) == "failed" and not is_expected:
            said = (
                f"evbus: the run is recorded as finished, though close() came during a "
                f"{type(error).__name__}; use a `with` block, or pass 'failed' or 'finished'"
            )
            write_line(sys.stderr, said)  # a warning could be raised in the exception's place

    def __enter__(self: R) -> R:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._bus._refuse_own_workers("close")
        self._ending.close(outcome.status_after(error), error)

    def __copy__(self: R) -> R:
        return self

    def __deepcopy__(self: R, memo: object) -> R:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickled run keeps its step, takes every call, and records nothing."""
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._config = {}
        self._build(None, ranks="local")
        self._ending.disown()
        self._state.step = state["step"]
        self._state.bare_steps = None

    def _result(self, loop: LoopInfo, local: bool, timeout_s: float) -> dict[str, float]:
        deadline = Deadline(timeout_s)
        self._wait_for_devices(deadline, needs_times=False)
        return self._parts.result(loop, local, deadline, timeout_s)

    def _end(self, status: str, error: BaseException | None) -> None:
        try:
            if self._watch is not None:
                self._watch.remove()
                self._watch = None
            self._end_loops()
            self._wait_for_devices(Deadline(min(self._close_timeout_s / 10, _DEVICE_TIMES_S)))
        finally:
            current.leave(self)
            try:
                self._parts.close(status, error, self._close_timeout_s)
            finally:
                current.forget(self)
                self._stop_following()

    def _disown(self) -> None:
        current.leave(self)
        current.forget(self)
        self._parts.disown()

    def _wait_for_devices(self, deadline: Deadline, *, needs_times: bool = True) -> bool:
        timeline = current_scope(self._state).timeline
        return wait_for_devices(timeline, deadline, needs_times=needs_times)

    def _end_loops(self) -> None:
        while isinstance(scope := current_scope(self._state), Loop):
            scope.close()
            scope.leave()
        scope.end_pass()


def _checked_directory(directory: object) -> Path | None:
    if directory is None:
        return None
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory={directory!r} is not a path; pass one, or None for no files")
    if not os.fspath(directory) or _URL.search(os.fsdecode(directory)):
        raise ValueError(
            f"directory={directory!r} is not a local folder; pass one, such as 'runs/first'"
        )
    # The program may change directory later, and a link such as `latest` may move on.
    path = Path(os.path.realpath(Path(directory).expanduser()))
    if path.is_file():
        raise NotADirectoryError(f"directory={str(directory)!r} is a file; pass a folder")
    return path


def _checked_window(window: object) -> int:
    size = checks.whole("window", window, least=1)
    if size > 1_000_000:
        raise ValueError(f"window={window!r} is too long; pass at most 1,000,000, or use run_mean")
    return size


def _checked_ranks(ranks: object) -> str | list[int]:
    if isinstance(ranks, str) and ranks in ("auto", "local"):
        return ranks
    if isinstance(ranks, Iterable) and not isinstance(ranks, str) and (chosen := list(ranks)):
        return [checks.whole("ranks", rank, least=0) for rank in chosen]
    raise ValueError(f"ranks={ranks!r} names no ranks; pass 'auto', 'local' or a list such as [0]")


def _checked_sinks(sinks: object) -> list[Sink]:
    if isinstance(sinks, str) or not isinstance(sinks, Iterable):
        raise TypeError(f"sinks={sinks!r} is not a list; pass one, such as [evbus.sinks.Console()]")
    chosen = list(sinks)
    for index, sink in enumerate(chosen):
        if isinstance(sink, type):
            raise TypeError(f"sinks has the class {sink.__name__}; pass {sink.__name__}()")
        if not isinstance(sink, Sink) or type(sink).write is Sink.write:
            raise TypeError(f"{sink!r} is not a sink; subclass evbus.Sink and define write(rows)")
        if any(sink is other for other in chosen[:index]):
            raise ValueError(f"sinks has {sink!r} twice; pass it once")
    return chosen
