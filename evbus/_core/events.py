"""The typed events."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from time import time as _unix_time
from typing import TYPE_CHECKING, Any

from evbus._core.making import made_quickly

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """Base of all events. Subclass it and annotate fields:

        class CheckpointSaved(evbus.Event):
            path: str

    Events are immutable, built by keyword, and stamped with `time` (Unix seconds).
    """

    time: float = dataclasses.field(default_factory=_unix_time, compare=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        # People add `@dataclass(frozen=True)` out of habit, and it refuses a class that has its
        # own guards. The inherited ones cover every field.
        del cls.__setattr__, cls.__delattr__


def _refuse(event: Event, name: str, value: object = None) -> None:
    raise dataclasses.FrozenInstanceError(
        f"{type(event).__name__} is immutable; use dataclasses.replace(event, {name}=...)"
    )


Event.__setattr__ = Event.__delattr__ = _refuse  # type: ignore[method-assign, assignment]


@made_quickly
class StepStart(Event):
    """A step begins: its first batch has arrived."""

    step: int
    split: str = "train"


@made_quickly
class BatchEnd(Event):
    """The loop's body has finished with one batch."""

    step: int
    split: str = "train"
    size: int | None = None


@made_quickly
class Metric(Event):
    """Values by name. Subscribers get full names, plain floats and the step they landed on."""

    values: Mapping[str, Any]
    step: int | None = None


@made_quickly
class Span(Event):
    """A timed block has ended."""

    name: str
    duration_s: float
    step: int


class Message(Event):
    """A line for the console and `train.log`."""

    text: str


class Alert(Event):
    """Something that a person should know about. `kind` is a stable string."""

    kind: str
    text: str
    step: int


class RunEnded(Event):
    """The run's last event. `error` is the exception's type and message, if one ended the run."""

    status: str
    error: str | None
    step: int
