"""The floats of one call as packed doubles, which is how they wait in the queue.

Float objects would have left the cache by the time that the bus reads and frees them, and the list
that held them would set off the garbage collector.
"""

from __future__ import annotations

from typing import Any

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets these from the .pxd, as new bytes and a pointer

    def room_for(count: int) -> Any:
        return bytearray(8 * count)

    def doubles(packed: bytes) -> Any:
        """To read or write by index, with no check of the bounds."""
        return memoryview(packed).cast("d")


def pack(values: list[float]) -> bytes:
    packed: bytes = room_for(len(values))
    numbers = doubles(packed)
    for place in range(len(values)):
        numbers[place] = values[place]
    return packed


def unpack(packed: bytes) -> list[Any]:
    return memoryview(packed).cast("d").tolist()
