"""What a sink is, and what it is given."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class RunInfo:
    """What `Sink.open` learns about the run. Credentials in `config` are already redacted.

    A sink gets the notes `tick`, `status`, `flush` and `losses` only if it adds their kinds to
    `extra_notes` in `open`. That also reaches it through a wrapper, which passes `info` on.
    """

    directory: Path | None
    config: Mapping[str, Any]
    attempt: int = 1
    world_size: int = 1
    total_steps: int | None = None
    extra_notes: set[str] = field(default_factory=set, compare=False)


@dataclass(frozen=True, slots=True)
class Row:
    """Points of one step. A later row for the same step and name replaces that point."""

    step: int
    time: float
    values: Mapping[str, float]
    weights: Mapping[str, float] = field(default_factory=dict)
    reducers: Mapping[str, str] = field(default_factory=dict)
    media: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Note:
    """What a sink is told that is no row. `text` is for people, and `data` for programs."""

    kind: str
    step: int
    text: str
    data: Mapping[str, Any] = field(default_factory=dict, compare=False)


class Sink:
    """A destination for a run's rows and notes.

    Each method may be a `def` or an `async def`, and only `write` is required. All are called in
    order on a thread that belongs to this sink alone, so they may block.
    """

    def open(self, info: RunInfo) -> Awaitable[None] | None:
        """Called before anything else."""
        return None

    def write(self, rows: Sequence[Row]) -> Awaitable[None] | None:
        """Take a batch of finished rows."""
        raise NotImplementedError

    def note(self, note: Note) -> Awaitable[None] | None:
        """Take a note, such as a progress line, an alert, a resume or the end."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Called last."""
        return None


class TextSink(Sink):
    """A sink that only shows text."""

    def write(self, rows: Sequence[Row]) -> None:
        """Do nothing. The run sends no rows to a sink that has not overridden this."""


def is_for_people(note: Note) -> bool:
    """Whether it belongs in a log, as opposed to only telling a sink what to do."""
    return note.kind not in ("config", "end", "tick", "status", "flush")


def tells_of_lost_data(note: Note) -> bool:
    """The run prints these on stderr itself, so that none goes unseen."""
    alert = note.data.get("kind") if note.kind == "alert" else None
    return note.kind == "losses" or alert in ("dropped", "sink_failed", "sink_back")
