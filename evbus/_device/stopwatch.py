"""Stretches of a device's time, measured by events in its streams. For one thread only."""

from __future__ import annotations

import os
import weakref
from typing import Any

from evbus._device.backends import Device


class Mark:
    """An event, and the stream that last recorded it."""

    def __init__(self, event: Any) -> None:
        self.event = event
        self.stream: Any = None
        _marks.add(self)


# A forked child, such as a loader's worker, would abort if its garbage collector freed an event.
_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
_inherited: list[Mark] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_marks))


class Sample:
    """The marks of one step, and the named stretches between them."""

    __slots__ = ("marks", "step", "stretches", "unread")

    def __init__(self) -> None:
        self.step = 0
        self.marks: list[Mark] = []
        self.stretches: list[tuple[object, Mark, Mark]] = []
        self.unread: set[object] = set()  # names that lack a stretch, so their sum would be wrong


class Stopwatch:
    """It never waits, and makes no call while a graph is captured: even a query can ruin that."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._spare: list[Mark] = []  # an event belongs to the device that first recorded it

    def mark(self, sample: Sample, stream: Any = None) -> Mark | None:
        """Where `stream`, by default the current one, has got to. None during a capture."""
        device = self.device
        with device.selected():
            if device.is_capturing():
                return None
            mark = self._spare.pop() if self._spare else Mark(device.api.Event(enable_timing=True))
            mark.stream = device.api.current_stream(device.number) if stream is None else stream
            mark.event.record(mark.stream)
        sample.marks.append(mark)
        return mark

    def is_capturing(self) -> bool:
        with self.device.selected():
            return self.device.is_capturing()

    def read(self, sample: Sample) -> dict[object, float] | None:
        """The seconds by name, or None if it is too early. A sample can be read once."""
        with self.device.selected():
            if self.device.is_capturing():
                return None
            if not all(mark.event.query() for mark in reversed(sample.marks)):
                return None
            seconds: dict[object, float] = {}
            for name, start, end in sample.stretches:
                if name not in sample.unread:
                    elapsed_s = max(start.event.elapsed_time(end.event), 0.0) / 1000
                    seconds[name] = seconds.get(name, 0.0) + elapsed_s
        self._spare += sample.marks
        return seconds
