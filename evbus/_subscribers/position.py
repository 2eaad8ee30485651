"""How far the run has come. `Steps` keeps it up to date, and other subscribers read it."""

from __future__ import annotations

from evbus._bus.compact import LoopInfo


class PassProgress:
    def __init__(self, loop: LoopInfo) -> None:
        self.loop = loop
        self.done = 0  # batches
        self.first = self.last = 0.0  # when the first and the last of them ended

    def add_batch(self, time: float) -> None:
        self.first = self.first if self.done else time
        self.done, self.last = self.done + 1, time
        if self.loop.total is not None and self.done > self.loop.total:
            self.loop.total = None  # it was only a hint, and the end is now unknown

    @property
    def left_s(self) -> float | None:
        """The first batch is left out: it waits for the loader's workers to start."""
        if self.loop.total is None or self.done < 2:
            return None
        return max(self.loop.total - self.done, 0) * (self.last - self.first) / (self.done - 1)


class Position:
    def __init__(self) -> None:
        self.step = 0  # the latest that has begun
        self.current = 0  # where an event with no step lands: after a bare `log`, the next step
        self.in_step = False  # a training step has begun and not ended
        self.is_counted = False  # the latest step is a bare `log` call's
        self.was_set_back = False  # by the latest `StepSet`
        self.has_ended = False  # this process has no more values
        self.training: LoopInfo | None = None  # the latest training loop
        self.passes: dict[LoopInfo, PassProgress] = {}  # those under way

    def stride(self) -> int:
        """How far a step of the latest training loop advances the step."""
        return 1 if self.training is None else self.training.stride
