"""Keeping a background thread's output under the notebook cell that caused it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

# ipykernel tells which cell some output belongs to by a context variable. A worker thread lacks
# it, or has the value of the cell that started the thread, so writes borrow the newest cell's
# context. There is an entry for each `follow_cells` not yet undone, and any of them will do.
_cells: dict[object, Context] = {}


def cell_context() -> Context:
    """A context to write in: the running cell's in a notebook, else the caller's own."""
    cells = list(_cells.values())
    return cells[-1].copy() if cells else copy_context()


def ipython() -> Any:
    """The shell that runs the program's cells, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def follow_cells(begin: Callable[[], object], end: Callable[[bool], object]) -> Callable[[], None]:
    """Under IPython, send output to the running cell, and say when each cell begins and ends.

    Call it on the user's thread. `end` is told whether the cell has raised. The cell waits for it,
    so it needs a time limit. Returns the undo, which may be called on any thread, once the last
    line is written.
    """
    shell = ipython()
    if shell is None:
        return lambda: None
    key = object()

    def before_cell(*_: object) -> None:
        if key in _cells:
            _cells[key] = copy_context()
            begin()

    def after_cell(result: object = None) -> None:
        end(getattr(result, "error_in_exec", None) is not None)

    hooks = {"pre_run_cell": before_cell, "post_run_cell": after_cell}

    def undo() -> None:
        _cells.pop(key, None)
        for event, hook in hooks.items():
            with suppress(ValueError):  # already undone
                shell.events.unregister(event, hook)

    _cells[key] = copy_context()
    for event, hook in hooks.items():
        shell.events.register(event, hook)
    return undo
