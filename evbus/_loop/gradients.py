"""Whether the calling thread has gradients on, with no import of torch."""

from __future__ import annotations

import sys


def are_off() -> bool:
    is_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_enabled is not None and not is_enabled()
