"""What autograd is doing, asked with no import of torch.

On an accelerator, a backward hook runs on a thread of autograd's own.
"""

from __future__ import annotations

import sys
from contextvars import Context


def is_in_backward() -> bool:
    try:
        return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)
    except (AttributeError, KeyError):
        return False


def callers_context() -> Context:
    """That of the code which called `backward()`. Empty for a torch that does not pass it on."""
    state = sys.modules["torch"]._C
    is_passed_on = hasattr(state, "_is_key_in_tls") and state._is_key_in_tls("context")
    context = state._get_obj_in_tls("context") if is_passed_on else None
    return context if isinstance(context, Context) else Context()


def gradients_are_off() -> bool:
    """On the calling thread."""
    is_enabled = getattr(sys.modules.get("torch"), "is_grad_enabled", None)
    return is_enabled is not None and not is_enabled()
