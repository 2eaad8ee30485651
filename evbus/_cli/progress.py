"""A line on stderr that says how far a long job has come."""

from __future__ import annotations

import sys
from typing import Final

from evbus._core.clock import Deadline

_QUIET_S = 0.5  # shorter work shows no progress
_TERMINAL_S: Final = 0.1  # between two lines
_PIPE_S: Final = 10.0


class ProgressLine:
    """On a terminal, the line is redrawn, and erased at the end.

    A pipe gets it only if `is_logged`. The cursor waits at the start of the line, so that a warning
    is written over it.
    """

    def __init__(self, *, is_logged: bool = False) -> None:
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._is_logged = is_logged
        self._next = Deadline(_QUIET_S)
        self._width = 0

    def show(self, line: str) -> None:
        if not self._next.passed:
            return
        if self._is_terminal:
            self._next, self._width = Deadline(_TERMINAL_S), max(len(line), self._width)
            print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        elif self._is_logged:
            self._next = Deadline(_PIPE_S)
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
