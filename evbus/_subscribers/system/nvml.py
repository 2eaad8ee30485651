"""This process's GPU, as NVML sees it. Any call here may block, and none touches the driver's
CUDA side, so no context is made.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, Final

from evbus._device.backends import Device

UTILIZATION: Final = "system/gpu/utilization_percent"
USED: Final = "system/gpu/used_bytes"
POWER: Final = "system/gpu/power_w"


class Gpu:
    def __init__(self) -> None:
        self._nvml: Any = None
        self._is_open = False
        with contextlib.suppress(Exception):
            self._nvml = importlib.import_module("pynvml")

    def open(self) -> None:
        with contextlib.suppress(Exception):  # as on any machine without NVIDIA's driver
            self._nvml.nvmlInit()
            self._is_open = True

    def read(self) -> dict[str, float]:
        """What the device will tell. A MIG slice, for one, knows only its memory."""
        values: dict[str, float] = {}
        if not self._is_open or (handle := self._find()) is None:
            return values
        nvml = self._nvml
        queries: dict[str, Callable[[], float]] = {
            UTILIZATION: lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            USED: lambda: nvml.nvmlDeviceGetMemoryInfo(handle).used,
            POWER: lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
        }
        for name, query in queries.items():
            with contextlib.suppress(Exception):
                values[name] = float(query())
        return values

    def close(self) -> None:
        if self._is_open:
            with contextlib.suppress(Exception):
                self._nvml.nvmlShutdown()

    def _find(self) -> Any:
        """At each sample, as the program may take up its device late."""
        number, uuid = _torch_device()
        # CUDA numbers devices fastest first and NVML by bus, so a UUID is the surer way.
        for prefix in ("GPU-", "MIG-") if uuid else ():
            with contextlib.suppress(Exception):
                return self._nvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
        with contextlib.suppress(Exception):
            return self._visible(number)
        return None

    def _visible(self, number: int | None) -> Any:
        nvml, listed = self._nvml, os.environ.get("CUDA_VISIBLE_DEVICES")
        everyone = range(nvml.nvmlDeviceGetCount())
        visible = [*map(str, everyone)] if listed is None else listed.split(",")
        if number is None:
            number = int(os.environ.get("LOCAL_RANK", "0")) % len(visible)
        entry = visible[number].strip()
        if entry.isdigit():
            return nvml.nvmlDeviceGetHandleByIndex(int(entry))
        if entry.startswith("GPU-"):  # CUDA accepts the start of a UUID, and NVML does not
            handles = map(nvml.nvmlDeviceGetHandleByIndex, everyone)
            return next(h for h in handles if nvml.nvmlDeviceGetUUID(h).startswith(entry))
        return nvml.nvmlDeviceGetHandleByUUID(entry) if entry.startswith("MIG-") else None


def _torch_device() -> tuple[int | None, str]:
    """Where torch has the most memory. It has read the properties when it initialised CUDA."""
    with contextlib.suppress(Exception):
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            reserved = [Device("cuda", each).memory()[1] for each in range(cuda.device_count())]
            if max(reserved):
                number = reserved.index(max(reserved))
                return number, str(getattr(cuda.get_device_properties(number), "uuid", ""))
    return None, ""
