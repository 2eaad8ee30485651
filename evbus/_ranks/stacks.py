"""Other ranks' tracebacks and stacks, as rank 0 logs them."""

from __future__ import annotations

from collections import Counter
from typing import Final

from evbus._subscribers.alerts.stall import STACK

_COPIES: Final = 3
_REMEMBERED: Final = 1_000


class Traces:
    """When all ranks hang, most have one stack, and the one that differs tells why."""

    def __init__(self) -> None:
        self._stacks: Counter[int] = Counter()

    def label(self, rank: int, trace: str) -> str | None:
        """A traceback or a stall's stack with its rank, or None for one copy too many."""
        if not trace.startswith(STACK):
            return f"rank {rank} raised:\n{trace}"
        if len(self._stacks) > _REMEMBERED:
            self._stacks.clear()
        self._stacks[hash(trace)] += 1
        return f"rank {rank}: {trace}" if self._stacks[hash(trace)] <= _COPIES else None
