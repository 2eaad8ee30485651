"""Keeping `torch.compile` out of evbus, with no import of torch and no cost to eager calls.

Dynamo meets a function in two ways. Where it traces a call, it takes the function's
`_torchdynamo_inline` instead, which here does nothing. Where the caller has fallen back to eager,
it would compile the function as a frame of its own, unless the code is marked to be skipped.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, Final, TypeVar

from evbus._core.warn import warn

F = TypeVar("F", bound=Callable[..., Any])

_ENTERED: Final = ("evbus._loop.", "evbus._run.run", "evbus._values.", "evbus._core.checks")
_CALL_THE_PROGRAM: Final = ("called", "awaited", "resumed")  # the wrappers in `wrapping`

_was_warned = False
_is_shielded = False


def _warn_once() -> bool:
    global _was_warned
    shield()
    if not _was_warned:
        _was_warned = True
        warn(
            "calls inside a function that torch.compile traces record nothing; "
            "return the values and log them outside it, and put spans around it"
        )
    return True


_warn_once._dynamo_marked_constant = True  # type: ignore[attr-defined]  # it runs while tracing


def _nothing(*arguments: Any, **keywords: Any) -> None:
    _warn_once()


def _empty_context(*arguments: Any, **keywords: Any) -> contextlib.nullcontext[None]:
    _warn_once()
    return contextlib.nullcontext()


def traced_as_nothing(function: F) -> F:
    function._torchdynamo_inline = _nothing  # type: ignore[attr-defined]
    return function


def traced_as_empty_context(function: F) -> F:
    function._torchdynamo_inline = _empty_context  # type: ignore[attr-defined]
    return function


def not_traced(function: F) -> F:
    """The graph breaks at a call of it, and it runs as usual."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def shield() -> None:
    """Mark the code that a program calls, once torch is loaded. Such calls then record as usual."""
    global _is_shielded
    if _is_shielded or "torch" not in sys.modules:
        return
    _is_shielded = True
    with contextlib.suppress(AttributeError, TypeError):  # these names are private to torch
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        for name in [n for n in [*sys.modules] if n.startswith(_ENTERED) and n != __name__]:
            for code in _code_in(sys.modules[name], name):
                callees = default if code.co_name in _CALL_THE_PROGRAM else skip
                frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))


def _code_in(holder: object, module: str) -> Iterator[CodeType]:
    for member in [*vars(holder).values()]:
        for each in (member.fget, member.fset) if isinstance(member, property) else (member,):
            if isinstance(each, FunctionType) and each.__module__ == module:
                yield from _nested(each.__code__)
            elif isinstance(each, type) and each.__module__ == module:
                yield from _code_in(each, module)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
