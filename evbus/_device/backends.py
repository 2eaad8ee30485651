"""Which devices run behind the host, and which of them the program uses."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple

from evbus._values.scalars import ASYNCHRONOUS


class Device(NamedTuple):
    kind: str
    number: int

    @property
    def api(self) -> Any:
        return getattr(sys.modules["torch"], self.kind)

    def selected(self) -> Any:
        """Every call to the driver goes inside this, or it may put a context on GPU 0."""
        return self.api.device(self.number)

    def is_capturing(self) -> bool:
        """Whether the current stream is recording a graph. Call it inside `selected`."""
        check = getattr(self.api, "is_current_stream_capturing", None)
        return bool(check and check())

    def memory(self) -> tuple[int, int]:
        """Allocated and reserved bytes, from the allocator's own books."""
        stats = self.api.memory_stats_as_nested_dict(self.number)
        return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]


def is_capturing(where: Any) -> bool:
    """Whether work for this `torch.device` would go into a graph."""
    if where.type not in ASYNCHRONOUS:
        return False
    device = Device(where.type, where.index)
    if device.api.current_device() == device.number:
        return device.is_capturing()
    with device.selected():
        return device.is_capturing()


def unseen() -> Any:
    """For work that a recomputed block may not repeat exactly.

    Selective checkpointing counts a block's operations, and fails if the second count differs.
    """
    torch = sys.modules["torch"]
    if not torch._C._len_torch_dispatch_stack():  # the call below imports much of the compiler
        return contextlib.nullcontext()
    return torch.utils._python_dispatch._disable_current_modes()


def fault() -> RuntimeError | None:
    """The error that has stopped the device in use, after which no copy will ever arrive."""
    try:
        if device := in_use():
            with device.selected():
                if not device.is_capturing():
                    device.api.current_stream(device.number).query()
    except RuntimeError as error:
        return error
    return None


def in_use() -> Device | None:
    """The current device if the program has memory there, else the first where it has."""
    torch = sys.modules.get("torch")
    for kind in ASYNCHRONOUS if torch else ():
        try:
            api = getattr(torch, kind)
            if api.is_initialized():
                for number in (api.current_device(), *range(api.device_count())):
                    if Device(kind, number).memory()[1]:
                        return Device(kind, number)
        except Exception:  # an older torch, or an allocator that keeps no books
            continue
    return None
