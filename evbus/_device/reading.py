"""Filling in a list of values from tensors on any devices, with few copies and no wait."""

from __future__ import annotations

from typing import Any

from evbus._device.snapshots import Snapshot, take
from evbus._values import scalars
from evbus._values.scalars import is_behind, kind_of


class Group:
    """What one copy carries: a device's scalars of one dtype, or one vector."""

    def __init__(self, device: Any, dtype: Any) -> None:
        self.device = device
        self.dtype = dtype  # None for a vector
        self.tensors: list[Any] = []
        self.places: list[int] = []  # among the values
        self.indexes: list[int] | None = None  # in a vector, of the element for each place


class Reading:
    """`add` the tensors and `start`, on the program's thread. Then any thread may `finish`.

    A value stays None if it could not be read.
    """

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self._groups: list[Group] = []
        self._copies: list[tuple[list[Group], Snapshot]] = []

    def add(self, tensor: Any, place: int) -> None:
        """A tensor of one element."""
        device, dtype = tensor.device, tensor.dtype
        for group in self._groups:
            if group.dtype is dtype and group.device == device:
                break
        else:
            group = Group(device, dtype)
            self._groups.append(group)
        group.tensors.append(tensor.reshape(()) if tensor.ndim else tensor)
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
        left, self._groups = self._groups, []
        while left:
            groups, device = left, left[0].device
            left = []
            if len(groups) > 1:
                left = [group for group in groups if group.device != device]
                groups = [group for group in groups if group.device == device]
            self._start(device, groups, failures)
            for group in groups:
                group.tensors = []
        return failures

    def has_arrived(self) -> bool:
        for _, snapshot in self._copies:  # noqa: SIM110  (compiled, this loop makes no call)
            if not snapshot.has_arrived():
                return False
        return True

    def finish(self) -> int:
        """Fill in what has arrived. Gives the number of values that have not."""
        missing = 0
        for groups, snapshot in self._copies:
            if snapshot.has_arrived():
                for group, numbers in zip(groups, snapshot.values(), strict=True):
                    self._fill(group, numbers)
            else:
                missing += sum([len(group.places) for group in groups])
        return missing

    def _start(self, device: Any, groups: list[Group], failures: list[Any]) -> None:
        try:
            if is_behind(groups[0].tensors[0]):
                snapshot = take(kind_of(device), device.index, [each.tensors for each in groups])
                self._copies.append((groups, snapshot))
                return
            for group in groups:
                is_vector = group.indexes is not None
                numbers = group.tensors[0].tolist() if is_vector else group.tensors
                self._fill(group, [scalars.scalar(number) for number in numbers])
        except Exception as error:
            if len(groups) == 1:
                failures.append((groups[0].places, error.with_traceback(None)))
            else:  # so that a bad tensor's neighbours survive
                for group in groups:
                    self._start(device, [group], failures)

    def _fill(self, group: Group, numbers: Any) -> None:
        indexes = group.indexes
        for position, place in enumerate(group.places):
            self.values[place] = float(numbers[position if indexes is None else indexes[position]])
