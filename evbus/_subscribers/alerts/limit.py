"""The rate limit on evbus's own diagnostic alerts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final, Protocol

from evbus._bus.internal import Emit, Handlers, Tick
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


class Raise(Protocol):
    """Raises an alert, and says whether the limit let it through.

    One about rows takes their time. The bus may get to them after a rollback, which hides by time.
    """

    def __call__(self, alert: Alert, *, is_repeat: bool = False) -> bool: ...


@dataclass(slots=True)
class _Held:
    count: int
    latest: Alert
    due: float


class Limit:
    """A token bucket per kind. Other kinds of alert always pass."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}  # tokens, and when
        self._held: dict[str, _Held] = {}
        self._counted_at: dict[str, float] = {}

    def admits(self, alert: Alert, *, is_repeat: bool = False) -> bool:
        kind, now = str(alert.kind), self._clock()
        if kind not in KINDS:
            return True
        tokens, then = self._buckets.get(kind, (_BURST, now))
        tokens = min(tokens + (now - then) / _REFILL_S, _BURST)
        has_room = tokens >= 1 + _RESERVE * is_repeat
        self._buckets[kind] = tokens - has_room, now
        if not has_room:
            due = max(now + _GATHER_S, self._counted_at.get(kind, -math.inf) + _REFILL_S)
            held = self._held.setdefault(kind, _Held(0, alert, due))
            held.count, held.latest = held.count + 1, alert
        return has_room

    def counts(self, *, is_last: bool = False) -> list[Alert]:
        """An alert for each kind that has some held back, when that is due."""
        said = []
        for kind, held in [*self._held.items()]:
            if is_last or self._clock() >= held.due:
                del self._held[kind]
                self._counted_at[kind] = self._clock()
                more = text.counted(held.count, "more alert")
                words = f"held back {more} of this kind; the latest: {held.latest.text}"
                said.append(
                    Alert(kind=kind, step=held.latest.step, text=words, time=held.latest.time)
                )
        return said


class AlertGate:
    """This process's checks raise their alerts through it."""

    def __init__(self, emit: Emit, clock: Clock) -> None:
        self._emit = emit
        self._limit = Limit(clock)

    def handlers(self) -> Handlers:
        return {Tick: self._say_counts, Ending: self._say_counts}

    def __call__(self, alert: Alert, *, is_repeat: bool = False) -> bool:
        if is_admitted := self._limit.admits(alert, is_repeat=is_repeat):
            self._emit(alert)
        return is_admitted

    def _say_counts(self, event: Tick | Ending) -> None:
        for alert in self._limit.counts(is_last=isinstance(event, Ending)):
            self._emit(alert)
