"""The rate limit on evbus's own diagnostic alerts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from evbus._bus.internal import Handlers, Tick
from evbus._core import text
from evbus._core.clock import Clock
from evbus._core.events import Alert
from evbus._subscribers.events import Ending

KINDS: Final = frozenset(
    {"nonfinite", "spike", "slowdown", "stall", "straggler"}
    | {"cut_short", "skipped", "mixed", "no_step"}
)

_BURST: Final = 5
_RESERVE: Final = 2  # kept from repeats, so that one restless name cannot hide a NaN loss
_REFILL_S: Final = 300.0
_GATHER_S: Final = 30.0  # before the count of what was held back is said


@dataclass(slots=True)
class _Held:
    count: int
    latest: Alert
    due: float


class AlertGate:
    """Alerts are raised by calling it. Each of `KINDS` has a token bucket, and others always pass.

    An alert about rows should carry their time. The bus may get to those rows after a rollback,
    which hides alerts by their time.
    """

    def __init__(self, say: Callable[[Alert], None], clock: Clock) -> None:
        self._say, self._clock = say, clock
        self._buckets: dict[str, tuple[float, float]] = {}  # tokens, and when
        self._held: dict[str, _Held] = {}
        self._counted_at: dict[str, float] = {}

    def handlers(self) -> Handlers:
        return {Tick: lambda _: self.say_counts(), Ending: lambda _: self.say_counts(is_last=True)}

    def __call__(self, alert: Alert, *, was_reported: bool = False) -> bool:
        """Whether the alert was let through. `was_reported` says that its name has had one."""
        kind, now = str(alert.kind), self._clock()
        tokens, then = self._buckets.get(kind, (_BURST, now))
        tokens = min(tokens + (now - then) / _REFILL_S, _BURST)
        has_room = tokens >= 1 + _RESERVE * was_reported
        if kind in KINDS:
            self._buckets[kind] = tokens - has_room, now
        if has_room:
            self._say(alert)
        else:
            due = max(now + _GATHER_S, self._counted_at.get(kind, -math.inf) + _REFILL_S)
            held = self._held.setdefault(kind, _Held(0, alert, due))
            held.count, held.latest = held.count + 1, alert
        return has_room

    def say_counts(self, *, is_last: bool = False) -> None:
        """An alert for each kind that has some held back, when that is due."""
        for kind, held in [*self._held.items()]:
            if is_last or self._clock() >= held.due:
                del self._held[kind]
                self._counted_at[kind] = self._clock()
                more, latest = text.counted(held.count, "more alert"), held.latest
                words = f"held back {more} of this kind; the latest: {latest.text}"
                self._say(Alert(kind=kind, step=latest.step, text=words, time=latest.time))
