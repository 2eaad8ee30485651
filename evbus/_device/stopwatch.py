"""Stretches of a device's time, measured by events in its streams. For one thread only."""

from __future__ import annotations

from typing import Any, NamedTuple

from evbus._device.backends import Device


class Mark(NamedTuple):
    event: Any
    stream: Any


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
        self._spare: list[Any] = []  # an event belongs to the device that first recorded it

    def mark(self, sample: Sample, stream: Any = None) -> Mark | None:
        """Where `stream`, by default the current one, has got to. None during a capture."""
        device = self.device
        with device.selected():
            if device.is_capturing():
                return None
            event = self._spare.pop() if self._spare else device.api.Event(enable_timing=True)
            stream = device.api.current_stream(device.number) if stream is None else stream
            event.record(stream)
        sample.marks.append(Mark(event, stream))
        return sample.marks[-1]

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
        self._spare += [mark.event for mark in sample.marks]
        return seconds
