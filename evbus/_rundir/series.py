"""One name of a run that was read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Series:
    """One name's points in step order, one to a step. Times are Unix seconds."""

    steps: list[int]
    times: list[float]
    values: list[float]

    def __len__(self) -> int:
        return len(self.steps)
