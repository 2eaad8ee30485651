"""One name of a run that was read."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Series:
    """One name's points in step order, one to a step. Times are Unix seconds.

    `partial` has the steps whose point lacks some ranks, each with the number that are in it.
    """

    steps: list[int]
    times: list[float]
    values: list[float]
    partial: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.steps)
