"""Events that only evbus's own subscribers hear: the bus's, and the rare ones of a loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from evbus._bus.compact import LoopInfo

Handlers = Mapping[type, Any]  # each is a function of the event, or a `Taker`
Emit = Callable[[object], None]  # gives an event to its subscribers at once, on the bus's thread
Report = Callable[[str, str], None]  # raises an alert of a kind, with a text, from any thread


class Subscriber(Protocol):
    """Runs on the bus's own thread, so it needs no lock and must never block."""

    def handlers(self) -> Handlers:
        """For each type of event that it takes, the method to call. Subclasses are included."""


class Tick:
    """About twice a second, after the queue has been emptied."""


class Drained:
    """A stretch of events has been dispatched. What was collected from them can go on as one."""


class Flush:
    """The program is waiting, so whatever is held back should go out."""


@dataclass(frozen=True, slots=True)
class LoopStarted:
    loop: LoopInfo


@dataclass(frozen=True, slots=True)
class LoopEnded:
    loop: LoopInfo


@dataclass(frozen=True, slots=True)
class Break:
    """Time that was not training. Breaks never overlap."""

    name: str  # a pass's split or a pause's name; empty for the rest of the gap between two loops
    is_pause: bool
    step: int
    seconds: float
    period: int  # the steps of the training loop that it follows, if it should recur with those


@dataclass(frozen=True, slots=True)
class Idle:
    """A notebook has waited for its next cell. Unlike a break, this is no part of the work."""

    seconds: float


@dataclass(frozen=True, slots=True)
class CellEnded:
    """A notebook's cell is over, and no other task or thread is known to train on."""

    has_failed: bool


@dataclass(frozen=True, slots=True)
class StepSet:
    """The current step is now this one, which may be behind the last."""

    step: int
    is_declared: bool  # the program said that so many steps are done
