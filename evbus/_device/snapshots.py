"""Copying one device's scalars to the host in stream order, and seeing that they have arrived.

Only the thread that logs may call the driver: a query from another one can ruin a graph capture.
So arrival is read from memory. The last copy is made twice, and the second, the *echo*, cannot
begin until all the values are there.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from evbus._device.arena import FORMATS, Arena, Block, arena_for
from evbus._device.backends import Device

# What the slots hold beforehand. A value may look like an unwritten echo, but then the two are
# equal, which they never are until the value is written.
_NO_VALUE: Final = b"\xa5"
_NO_ECHO: Final = b"\xdb"

_ALIGN: Final = 8
_MANY_IN_FLIGHT: Final = 64


class Capturing(Exception):
    """The stream is recording a graph, so the tensors hold no values yet."""


class NoRoom(Exception):
    """The arena is full of values that have not arrived."""


class _Group(NamedTuple):
    """The tensors of one dtype."""

    positions: list[int]  # among the snapshot's tensors
    code: str  # for `struct`
    start: int  # in the block
    end: int


class Snapshot:
    """`has_arrived` and `values` read plain memory, and so are safe on any thread."""

    __slots__ = ("_arena", "_block", "_echo", "_groups", "_raw", "_sources")

    def __init__(self, arena: Arena, block: Block, groups: list[_Group], sources: object) -> None:
        self._arena, self._block, self._groups = arena, block, groups
        self._echo = block.start + _aligned(groups[-1].end)
        self._sources = sources  # memory from another stream could be reused under the copy
        self._raw: bytes | None = None

    def has_arrived(self) -> bool:
        if self._raw is None:
            memory, start, last = self._arena.memory, self._block.start, self._groups[-1]
            size = last.end - last.start
            echo = bytes(memory[self._echo : self._echo + size])
            if echo == _NO_ECHO * size and echo != memory[start + last.start : start + last.end]:
                return self._raw is not None
            raw = bytes(memory[start : start + last.end])
            if self._raw is None:  # else another thread was faster, and the block may be reused
                self._raw = raw
        return True

    def values(self) -> list[float]:
        """Once they have arrived, in the order of the tensors."""
        values = [0.0] * sum(len(group.positions) for group in self._groups)
        for positions, code, start, _ in self._groups:
            count = len(positions)
            numbers = struct.unpack_from(f"={count}{code}", self._raw or b"", start)
            if code == FORMATS["bfloat16"]:
                widened = struct.pack(f"={count}I", *[bits << 16 for bits in numbers])
                numbers = struct.unpack(f"={count}f", widened)
            for position, number in zip(positions, numbers, strict=True):
                values[position] = float(number)
        return values

    def _launch(self, stacks: list[Any]) -> None:
        memory, start, last = self._arena.memory, self._block.start, self._groups[-1]
        memory[start : start + last.end] = _NO_VALUE * last.end
        memory[self._echo : self._echo + last.end - last.start] = _NO_ECHO * (last.end - last.start)
        places = [start + group.start for group in self._groups]
        for launched, (at, stack) in enumerate(
            zip([*places, self._echo], [*stacks, stacks[-1]], strict=True)
        ):
            try:
                typed, first = self._arena.tensors[stack.dtype], at // stack.element_size()
                slot = typed[first : first + stack.numel()] if stack.ndim else typed[first]
                slot.copy_(stack, non_blocking=True)
            except Exception:
                if not launched:  # else the device may yet write to the block
                    self._release()
                raise

    def _release(self) -> None:
        self._sources = None
        self._arena.give_back(self._block)


_in_flight: deque[Snapshot] = deque()


def take(device: Device, tensors: Sequence[Any]) -> Snapshot:
    """One copy for each dtype, after a `stack` if it has several, and one copy more."""
    with device.selected():
        if device.is_capturing():
            raise Capturing
        release_arrived()
        arena = arena_for(device.kind)
        by_dtype: dict[Any, tuple[list[int], list[Any]]] = {}
        for position, tensor in enumerate(tensors):
            source = tensor.detach()
            if source.dtype not in arena.tensors:
                source = source.float() if source.is_floating_point() else source.long()
            positions, sources = by_dtype.setdefault(source.dtype, ([], []))
            positions.append(position)
            sources.append(source.reshape(()) if source.ndim else source)

        groups, stacks, end = [], [], 0
        for dtype, (positions, sources) in by_dtype.items():
            stacks.append(_stacked(sources))
            start = _aligned(end)
            end = start + len(sources) * sources[0].element_size()
            groups.append(_Group(positions, FORMATS[str(dtype)[len("torch.") :]], start, end))
        size = _aligned(end) + end - groups[-1].start
        if (block := arena.take(size)) is None:
            raise NoRoom
        snapshot = Snapshot(arena, block, groups, (by_dtype, stacks))
        snapshot._launch(stacks)
    _in_flight.append(snapshot)
    return snapshot


def release_arrived() -> None:
    """Let go of the tensors that have been copied. Freeing one may call the driver."""
    with contextlib.suppress(IndexError):
        while _in_flight:
            snapshot = _in_flight.popleft()
            if not snapshot.has_arrived():
                # One stream that is stuck must not keep the tensors of all the others.
                is_stuck = len(_in_flight) > _MANY_IN_FLIGHT
                (_in_flight.append if is_stuck else _in_flight.appendleft)(snapshot)
                return
            snapshot._release()


def _stacked(sources: list[Any]) -> Any:
    if len(sources) == 1:
        return sources[0]
    torch = sys.modules["torch"]
    with torch._C._DisableAutocast():  # which may cast the inputs, or refuse them
        return torch.stack(sources)


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


_of_parent: list[Snapshot] = []


def _in_forked_child() -> None:
    """Pinned memory may not be mapped here, and the tensors cannot be freed from here."""
    _of_parent.extend(_in_flight)
    _in_flight.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
