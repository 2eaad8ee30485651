# cython: boundscheck=False, wraparound=False
"""Copying one device's values to the host in stream order, and seeing that they have arrived.

Only the thread that logs may call the driver: a query from another one can ruin a graph capture.
So arrival is read from memory. The last copy is made twice, and the second, the *echo*, cannot
begin until all the values are there. No tensor is kept: its stream cannot reuse its memory before
the copy has run.
"""

from __future__ import annotations

import os
import struct
import sys
from collections import deque
from typing import Any, Final

from evbus._device import backends
from evbus._device.arena import FORMATS, Arena, Block
from evbus._values.scalars import NotScalar

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

# What a slot holds beforehand. These differ, so the last copy and its echo are equal only once the
# values are there.
_NO_VALUE: Final = b"\xa5"
_NO_ECHO: Final = b"\xdb"

_ALIGN: Final = 8
_MANY_IN_FLIGHT: Final = 64
_MAX_LAYOUTS: Final = 256

Layout = tuple[Any, ...]  # the dtype and the shape or length of each copy, one after another


class Capturing(Exception):
    """The stream is recording a graph, so the tensors hold no values yet."""


class NoRoom(Exception):
    """The arena is full of values that have not arrived."""


class Slot:
    """A block of the arena, laid out for some copies. It is used again, as its views are costly."""

    def __init__(self, pool: Pool, layout: Layout) -> None:
        self.pool, self.layout = pool, layout
        copies = [*zip(layout[::2], layout[1::2], strict=True)]
        last = len(copies) - 1
        copies.append(copies[last])  # again, as the echo
        self._parts: list[tuple[str, int, int]] = []  # each copy's format, start and length
        size = 0
        for dtype, shape in copies:
            code = FORMATS[str(dtype).removeprefix("torch.")]
            count = shape if isinstance(shape, int) else shape.numel()
            self._parts.append((code, _aligned(size), count))
            size = _aligned(size) + count * struct.calcsize(f"={code}")
        self._last_at, self._echo_at = [start for _, start, _ in self._parts[last:]]
        self.block = pool.take_block(size)
        self._memory = pool.arena.memory[self.block.start : self.block.start + size]
        self._no_echo = _NO_ECHO * (size - self._echo_at)
        self._blank = _NO_VALUE * self._echo_at + self._no_echo
        self.views: list[Any] = []
        with sys.modules["torch"].inference_mode(False):
            for (_, start, count), (dtype, shape) in zip(self._parts, copies, strict=True):
                typed = pool.arena.tensors[dtype]
                first = (self.block.start + start) // typed.element_size()
                self.views.append(typed[first : first + count].view(shape))

    def clear(self) -> None:
        self._memory[:] = self._blank

    def read(self) -> bytes | None:
        """None until the values are there."""
        raw = self._memory.tobytes()
        if not raw.startswith(raw[self._echo_at :], self._last_at):
            return None
        # Earlier copies may have landed just after their bytes were read.
        return raw if len(self._parts) == 2 else self._memory.tobytes()

    def may_await_echo(self, raw: bytes) -> bool:
        """A value can look like an echo that is still to come."""
        return raw.endswith(self._no_echo)

    def decode(self, raw: bytes, part: int) -> tuple[Any, ...]:
        code, start, count = self._parts[part]
        numbers = struct.unpack_from(f"={count}{code}", raw, start)
        if code == FORMATS["bfloat16"]:
            widened = struct.pack(f"={count}I", *[bits << 16 for bits in numbers])
            numbers = struct.unpack(f"={count}f", widened)
        return numbers


class Pool:
    """The slots of one kind of device. It takes no lock: each operation on a list is atomic."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.dtypes = frozenset(self.arena.tensors)
        self._spare: dict[Layout, list[Slot]] = {}
        # Looking these up for each copy would take as long as calling them.
        torch = sys.modules["torch"]
        self.stack, self.has_autocast = torch.stack, torch._C._is_any_autocast_enabled
        self.has_gradients, self.set_gradients = torch.is_grad_enabled, torch._C._set_grad_enabled

    def take(self, layout: Layout) -> Slot:
        spare = self._spare.get(layout)
        try:
            return spare.pop() if spare else Slot(self, layout)
        except IndexError:  # another thread was faster
            return Slot(self, layout)

    def give_back(self, slot: Slot) -> None:
        spare = self._spare.get(slot.layout)
        if spare is None:
            if len(self._spare) >= _MAX_LAYOUTS:
                self._drop_spares()
            spare = self._spare.setdefault(slot.layout, [])
        spare.append(slot)

    def take_block(self, size: int) -> Block:
        block = self.arena.take(size)
        if block is None:
            self._drop_spares()
            block = self.arena.take(size)
        if block is None:
            raise NoRoom
        return block

    def _drop_spares(self) -> None:
        spares, self._spare = self._spare, {}
        for spare in list(spares.values()):
            while spare:
                self.arena.give_back(spare.pop().block)


@cython.no_gc
@cython.cclass
class Snapshot:
    """`has_arrived` and `values` read plain memory, and so are safe on any thread."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._raw: Any = None

    def has_arrived(self) -> bool:
        if self._raw is None:
            raw = self._slot.read()
            if raw is not None and self._raw is None:  # else the slot may have been reused
                self._raw = raw
        return self._raw is not None

    def values(self, part: int) -> tuple[Any, ...]:
        """Once they have arrived: the numbers of one group."""
        return self._slot.decode(self._raw, part)

    def _release(self) -> None:
        slot = self._slot
        if slot.may_await_echo(self._raw):
            slot.pool.arena.give_back(slot.block)
        else:
            slot.pool.give_back(slot)


_pools: dict[str, Pool] = {}  # by kind of device
_in_flight: deque[Snapshot] = deque()


def take(kind: str, number: int, groups: list[list[Any]]) -> Snapshot:
    """A group is one 1-d tensor, or 0-d ones of one dtype.

    It launches a `stack` for each group of several, a copy for each group, and one copy more.
    """
    torch = sys.modules["torch"]
    if torch._C._len_torch_dispatch_stack():
        with backends.unseen():
            return take(kind, number, groups)
    api = getattr(torch, kind)
    if api.current_device() != number:  # a call to the driver would put a context there
        with api.device(number):
            return take(kind, number, groups)
    is_capturing = getattr(api, "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        raise Capturing
    pool = _pools.get(kind)
    if pool is None:
        pool = _pools.setdefault(kind, Pool())
    _release_arrived()

    # Detaching each tensor would cost as much as all the rest.
    had_gradients = pool.has_gradients()
    try:
        if had_gradients:
            pool.set_gradients(False)
        if not pool.has_autocast():
            return _launch(pool, groups)
        with torch._C._DisableAutocast():  # which may cast what is stacked, or refuse it
            return _launch(pool, groups)
    finally:
        if had_gradients:
            pool.set_gradients(True)


def _launch(pool: Pool, groups: list[list[Any]]) -> Snapshot:
    sources, layout = [], []
    for group in groups:
        source = group[0].contiguous() if len(group) == 1 else pool.stack(group)
        dtype = source.dtype
        if dtype not in pool.dtypes:
            source = _widened(source)
            dtype = source.dtype
        sources.append(source)
        layout.append(dtype)
        layout.append(source.shape if len(group) == 1 else len(group))
    sources.append(source)  # again, as the echo
    slot = pool.take(tuple(layout))
    slot.clear()
    for index in range(len(sources)):
        try:
            slot.views[index].copy_(sources[index], True)  # without blocking
        except Exception:
            if index == 0:  # else the device may yet write to the slot
                pool.give_back(slot)
            raise
    snapshot = Snapshot(slot)
    _in_flight.append(snapshot)
    return snapshot


def _widened(tensor: Any) -> Any:
    if tensor.is_complex():
        raise NotScalar(f"its dtype {tensor.dtype} is not real; log a real number")
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _release_arrived() -> None:
    """Free the slots that have been written, without waiting for the bus to get to them."""
    in_flight = _in_flight
    while in_flight:
        try:
            snapshot = in_flight.popleft()
        except IndexError:  # another thread was faster
            return
        if not snapshot.has_arrived():
            # One stream that is stuck must not keep the slots of all the others.
            is_stuck = len(in_flight) > _MANY_IN_FLIGHT
            (in_flight.append if is_stuck else in_flight.appendleft)(snapshot)
            return
        snapshot._release()


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


if hasattr(os, "register_at_fork"):  # pinned memory may not be mapped in the child
    os.register_at_fork(after_in_child=_in_flight.clear)
