# cython: boundscheck=False, wraparound=False
"""Filling in a list of values from tensors on any devices, with few copies and no wait."""

from __future__ import annotations

from typing import Any

from evbus._device.snapshots import Snapshot, take
from evbus._values import scalars
from evbus._values.scalars import is_behind_on, kind_of

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython


@cython.no_gc
@cython.cclass
class Group:
    """What one copy carries: a device's scalars of one dtype, or one vector."""

    def __init__(self, device: Any, dtype: Any) -> None:
        self.device = device
        self.dtype = dtype  # None for a vector
        self.tensors: Any = []  # None once they are copied or read
        self.places: list[int] = []  # among the values
        self.indexes: list[int] | None = None  # in a vector, of the element for each place
        self.snapshot: Snapshot | None = None  # once the copy is queued
        self.part = 0  # of that snapshot


@cython.no_gc
@cython.cclass
class Reading:
    """`add` the tensors and `start`, on the program's thread. Then any thread may `finish`.

    A value stays None if it could not be read.
    """

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self._groups: list[Group] = []
        self._last_group: Group | None = None  # that a scalar went to

    def add(self, tensor: Any, place: int) -> None:
        """A 0-d tensor."""
        device, dtype, group = tensor.device, tensor.dtype, self._last_group
        if group is None or group.dtype is not dtype or group.device != device:
            group = self._last_group = self._group(device, dtype)
        group.tensors.append(tensor)
        group.places.append(place)
        self.values[place] = None

    def add_vector(self, tensor: Any, places: list[int], indexes: list[int]) -> None:
        group = Group(tensor.device, None)
        group.tensors, group.places, group.indexes = [tensor], places, indexes
        self._groups.append(group)
        for place in places:
            self.values[place] = None

    def start(self) -> list[tuple[list[int], Exception]]:
        """Queue the copies, and let go of the tensors. Gives the places that failed, and why."""
        failures: list[tuple[list[int], Exception]] = []
        for first in self._groups:
            if first.tensors is not None:
                groups = [g for g in self._groups if g is first or g.device == first.device]
                self._start(first.device, groups, failures)
                for group in groups:
                    group.tensors = None
        return failures

    def has_arrived(self) -> bool:
        for group in self._groups:
            if group.snapshot is not None and not group.snapshot.has_arrived():
                return False
        return True

    def finish(self) -> list[int]:
        """Fill in what has arrived. Gives the places of the values that have not."""
        missing: list[int] = []
        for group in self._groups:
            if group.snapshot is None:
                continue
            if group.snapshot.has_arrived():
                self._fill(group, group.snapshot.values(group.part))
            else:
                missing += group.places
        return missing

    def _group(self, device: Any, dtype: Any) -> Group:
        for group in self._groups:
            if group.dtype is dtype and group.device == device:
                return group
        group = Group(device, dtype)
        self._groups.append(group)
        return group

    def _start(self, device: Any, groups: list[Group], failures: list[Any]) -> None:
        try:
            kind = kind_of(device)
            if is_behind_on(kind, groups[0].tensors[0]):
                snapshot = take(kind, device.index, [each.tensors for each in groups])
                for part, group in enumerate(groups):
                    group.snapshot, group.part = snapshot, part
                return
            for group in groups:
                self._read_now(group, failures)
        except Exception as error:
            if len(groups) == 1:
                failures.append((groups[0].places, error.with_traceback(None)))
            else:  # so that a bad tensor's neighbours survive
                for group in groups:
                    self._start(device, [group], failures)

    def _read_now(self, group: Group, failures: list[Any]) -> None:
        if group.indexes is not None:
            self._fill(group, [scalars.scalar(number) for number in group.tensors[0].tolist()])
            return
        for tensor, place in zip(group.tensors, group.places, strict=True):
            try:
                self.values[place] = scalars.scalar(tensor)
            except Exception as error:
                failures.append(([place], error.with_traceback(None)))

    def _fill(self, group: Group, numbers: Any) -> None:
        indexes = group.indexes
        for position, place in enumerate(group.places):
            self.values[place] = float(numbers[position if indexes is None else indexes[position]])
