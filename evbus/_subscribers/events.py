"""What evbus's own subscribers publish for each other. They also publish `Note`s, for sinks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evbus._core.cause import Cause
from evbus._values.rows import StepRow
from evbus.sinks._base import Note, Row

# Rows. Each event has at least one.


@dataclass(slots=True)
class OwnRows:
    """This process's finished rows."""

    rows: list[StepRow]


@dataclass(slots=True)
class RankRows:
    """The ranks' own rows, as rank 0 has them before the merge."""

    batches: list[tuple[int, list[StepRow]]]  # each with its rank
    world: int = 1


@dataclass(slots=True)
class SinkRows:
    """Rows for the sinks."""

    rows: list[StepRow]


@dataclass(slots=True)
class MergedRows(SinkRows):
    """The run's rows, over all ranks."""

    world: int = 1  # the job's size, or 1 until another rank has opened the run
    # These points go out twice, so nothing counts this copy: it is early, for a `flush()` on rank
    # 0, or it is for another rank's own record.
    is_repeat: bool = False


@dataclass(slots=True)
class MediaRows:
    rows: list[Row]
    nbytes: int


# The step.


@dataclass(slots=True)
class RowsGoOn:
    """A `StepSet`, in its place among the merged rows, which may have waited for other ranks."""

    step: int
    is_declared: bool


# Text.


@dataclass(slots=True)
class Line:
    """A note for people. The lines of one stretch of events go out in the order of their steps."""

    note: Note


@dataclass(slots=True)
class Traceback:
    """Of an exception, or the stack of a thread that has stalled."""

    step: int
    text: str


# For the run's own files.


@dataclass(slots=True)
class Opened:
    """The run has its sinks now. `curves` is what `Curves` last said in an earlier attempt."""

    curves: Mapping[str, Any]
    attempt: int | None = None  # None without a directory


@dataclass(slots=True)
class Curves:
    curves: Mapping[str, Any]


@dataclass(slots=True)
class Diagnosed:
    diagnosis: Mapping[str, Any]
    is_last: bool = False


@dataclass(slots=True)
class Draft:
    """What a long step or pass holds so far. No rows means that there is no draft any more."""

    rows: list[StepRow]


@dataclass(slots=True)
class Traced:
    """The newest steps and spans. `encode` makes the file's content, on any thread."""

    encode: Callable[[], bytes]
    events: int


# The end.


@dataclass(slots=True)
class Ending:
    """This process has no more values."""

    status: str


@dataclass(slots=True)
class Ended:
    """No more rows will come from any rank."""

    status: str
    cause: Cause | None
