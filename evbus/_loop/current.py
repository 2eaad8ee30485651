"""The module-level calls, for code that is not handed a run."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Final, TypeVar, overload

from evbus._bus import caller
from evbus._core import checks
from evbus._core.warn import warn
from evbus._loop import compiling
from evbus._loop.calls import Calls
from evbus._loop.compiling import traced_as, traced_as_empty_context
from evbus._loop.in_graph import in_graph
from evbus._loop.wrapping import wrap

F = TypeVar("F", bound=Callable[..., Any])

_MANY_RUNS: Final = 32

_open: list[tuple[threading.Thread, Calls]] = []  # with the thread that opened each
_numbers: dict[int, Calls] = {}  # of those, and of the runs that are closing
_module = compiling.targets[compiling.CURRENT_RUN] = sys.modules[__name__]


class _Nothing:
    """A faster `nullcontext`, whose methods are both C functions.

    `"".__init__` takes any arguments, as `ExitStack` passes the instance too, and gives None.
    """

    __slots__ = ()
    __enter__ = __exit__ = staticmethod("".__init__)  # type: ignore[misc]


_NOTHING: AbstractContextManager[None] = _Nothing()


def warn_of_many() -> None:
    if len(_open) == _MANY_RUNS:
        warn(
            f"{_MANY_RUNS} runs are open, and each keeps threads and files, and gets its status "
            "only at exit; open each trial in a `with` block, or close it"
        )


def enter(run: Calls) -> None:
    """It takes over the number of a closed run, so that code compiled for that one serves it."""
    run._number = next(n for n in itertools.count(1) if _numbers.setdefault(n, run) is run)
    if (closed := compiling.targets.get(run._number)) is not None:
        closed._number = compiling.NO_RUN
    compiling.targets[run._number] = run
    _open.append((threading.current_thread(), run))


def leave(run: Calls) -> None:
    for entry in _open[:]:
        if entry[1] is run:
            _open.remove(entry)


def forget(run: Calls) -> None:
    """From `leave` until now, its own subscribers could still find it."""
    if _numbers.get(run._number) is run:
        del _numbers[run._number]


def _find() -> Calls | None:
    """The calling thread's innermost run, else the one that it serves, else the only open one."""
    runs = _open[::-1]
    if len(runs) == len(_numbers) == 1:
        return runs[0][1]
    this_thread = threading.current_thread()
    for thread, run in runs:
        if thread is this_thread:
            return run
    for run in [*_numbers.values()]:
        if caller.serves(run._bus):
            return run
    return runs[0][1] if len(runs) == 1 else None


def _log_in_graph(*arguments: Any, **keywords: Any) -> None:
    in_graph(compiling.CURRENT_RUN, "log", arguments, keywords)


def _count_in_graph(*arguments: Any, **keywords: Any) -> None:
    in_graph(compiling.CURRENT_RUN, "count", arguments, keywords)


@traced_as(_log_in_graph)
def log(
    values: Mapping[str, Any],
    step: int | None = None,
    *,
    n: Any = None,
    reduce: str = "mean",
    across: str | None = None,
    split: str | None = None,
) -> None:
    """`Run.log` on the current run. Does nothing when there is none."""
    if _numbers and (run := _find()):
        run.log(values, step, n=n, reduce=reduce, across=across, split=split)


@traced_as(_count_in_graph)
def count(values: Mapping[str, Any], *, across: str = "sum") -> None:
    """`Run.count` on the current run. Does nothing when there is none."""
    if _numbers and (run := _find()):
        run.count(values, across=across)


@traced_as_empty_context
def span(name: str) -> AbstractContextManager[None]:
    """`Run.span` on the current run. Does nothing when there is none."""
    if _numbers and (run := _find()):
        return run.span(name)
    return _NOTHING


@overload
def timed(name: F) -> F: ...
@overload
def timed(name: str | None = None) -> Callable[[F], F]: ...
def timed(name: Any = None) -> Any:
    """Time a function's body as a span, by default under its name. So too if it runs later."""
    if callable(name) or isinstance(name, classmethod):
        return _timed(name, None)
    label = None if name is None else checks.label("name", name, "forward")
    return lambda function: _timed(function, label)


def _timed(function: F, label: str | None) -> F:
    name: str = label or getattr(function, "__name__", type(function).__name__)

    def context() -> AbstractContextManager[None] | None:
        if _module._numbers and (run := _find()):  # cloudpickle would copy a plain global
            return run.span(name)
        return None

    return wrap(function, context)
