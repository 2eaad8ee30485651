"""The time that the garbage collector holds the process."""

from __future__ import annotations

import contextlib
import gc
import operator
import time
from collections import deque
from functools import partial
from itertools import accumulate, repeat


class GcPauses:
    """The callback is made of built-ins alone, so that no bytecode runs in it.

    Python handles signals between bytecodes, and ignores what a `gc` callback raises. A callback
    written in Python would therefore swallow any Ctrl-C that is pressed during a collection.
    """

    def __init__(self) -> None:
        now = iter(time.perf_counter, None)
        began = deque([time.perf_counter()], maxlen=1)
        self._total = deque([0.0], maxlen=1)
        pauses = map(operator.sub, now, map(operator.getitem, repeat(began), repeat(0)))
        actions = {
            "start": map(began.append, now),
            "stop": map(self._total.append, accumulate(pauses)),
        }
        # `callback(phase, info)` reads the property named `phase`, which advances its iterator.
        properties = {phase: property(partial(next, each)) for phase, each in actions.items()}
        self._callback = partial(getattr, type("Phases", (), properties)())

    @property
    def total_s(self) -> float:
        return self._total[0]

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)
