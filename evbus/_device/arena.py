"""The pinned memory that device values are copied into."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from typing import Any, Final, NamedTuple

# How `struct` reads each dtype. bfloat16 is the upper half of a float32.
FORMATS: Final = {
    "float64": "d",
    "float32": "f",
    "float16": "e",
    "bfloat16": "H",
    "bool": "?",
    "int64": "q",
    "int32": "i",
    "int16": "h",
    "int8": "b",
    "uint8": "B",
}

_BLOCK_BYTES: Final = tuple(64 * 4**power for power in range(8))
_SHARE_BYTES: Final = 2**20  # of the arena, for each size of block


class Block(NamedTuple):
    start: int
    size: int


class Arena:
    """Allocated once and never freed, since the driver may wait for the device at either.

    It takes no lock: each operation on a deque is atomic.
    """

    def __init__(self) -> None:
        torch, size = sys.modules["torch"], _SHARE_BYTES * len(_BLOCK_BYTES)
        with torch.inference_mode(False):  # or it could be written only in that mode
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            dtypes = [getattr(torch, name) for name in FORMATS]
            self.tensors: dict[Any, Any] = {dtype: pinned.view(dtype) for dtype in dtypes}
        self.memory = memoryview((ctypes.c_ubyte * size).from_address(pinned.data_ptr())).cast("B")
        self._free = {
            each: deque(range(share * _SHARE_BYTES, (share + 1) * _SHARE_BYTES, each))
            for share, each in enumerate(_BLOCK_BYTES)
        }

    def take(self, size: int) -> Block | None:
        """The block that has been free longest, so that no copy can still be on its way to it."""
        for each, free in self._free.items():
            if each >= size:
                try:
                    return Block(free.popleft(), each)
                except IndexError:
                    continue
        return None

    def give_back(self, block: Block) -> None:
        self._free[block.size].append(block.start)
