"""What `torch.compile` does with evbus's calls, with no import of torch.

Dynamo meets a function in two ways. Where it traces a call, it takes the function's
`_torchdynamo_inline` instead, which puts an operator in the graph (`traced.py`) or does nothing.
Where the caller has fallen back to eager, it would compile the function as a frame of its own,
unless the code is marked to be skipped.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, Final, TypeVar

from evbus._core.media import Audio, Histogram, Image
from evbus._core.warn import warn

F = TypeVar("F", bound=Callable[..., Any])

_ENTERED: Final = tuple(
    f"evbus.{name}"
    for name in ("_loop.", "_run.run", "_run.average", "_values.", "_core.checks", "_core.media")
)
_CALLED_BY_THOSE: Final = ("evbus._bus.", "evbus._core.", "evbus._device.")
_CALL_THE_PROGRAM: Final = ("called", "awaited", "resumed", "then_measure")  # wrappers

# What compiled code can call, by number. A graph can hold a number, and not an object.
targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
CURRENT_RUN: Final = 0
NO_RUN: Final = -1
_tokens = itertools.count(-2, -1)  # runs have the numbers from 1 on

_said: set[str] = set()
_shielded: set[tuple[str, ...]] = set()


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


def while_tracing(function: F) -> F:
    """Dynamo runs it at once, and takes what it returns for a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _keeps_operators() -> bool:
    """Before this was there, Inductor removed an operator that returns nothing."""
    return hasattr(sys.modules.get("torch._library.utils"), "is_impure")


@while_tracing
def can_record() -> bool:
    """Whether a call can go into the graph that is being traced."""
    shield()
    if not _keeps_operators():
        warn_once(
            "with this torch, calls inside a function that torch.compile traces record nothing; "
            "upgrade it, or return the values and log them outside"
        )
        return False
    return not sys.modules["torch"].compiler.is_exporting()  # an exported model must stand alone


@while_tracing
def can_break_graph() -> bool:
    with contextlib.suppress(AttributeError, KeyError):
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return not tracer.one_graph
    return False


@while_tracing
def needs_graph_break() -> bool:
    """Whether only that can save a call from being lost, as the torch is too old to record."""
    return not _keeps_operators() and can_break_graph()


@while_tracing
def _warn_of_nothing() -> bool:
    shield()
    warn_once(
        "spans, print and publish inside a function that torch.compile traces record nothing; "
        "put them around it"
    )
    return True


def ignore(*arguments: Any, **keywords: Any) -> None:
    """For `traced_as`."""


def _nothing(*arguments: Any, **keywords: Any) -> None:
    _warn_of_nothing()


def _empty_context(*arguments: Any, **keywords: Any) -> contextlib.nullcontext[None]:
    _warn_of_nothing()
    return contextlib.nullcontext()


def traced_as(other: Callable[..., Any]) -> Callable[[F], F]:
    def mark(function: F) -> F:
        function._torchdynamo_inline = other  # type: ignore[attr-defined]
        return function

    return mark


@traced_as(lambda: True)
def is_traced() -> bool:
    """For a method that needs its `self`, which a stand-in loses after a graph break."""
    return False


def traced_as_nothing(function: F) -> F:
    return traced_as(_nothing)(function)


def traced_as_empty_context(function: F) -> F:
    return traced_as(_empty_context)(function)


def not_traced(function: F) -> F:
    """The graph breaks at a call of it, and it runs as usual."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


for _kind in (Image, Audio, Histogram):  # Dynamo cannot trace their use of NumPy
    not_traced(_kind.__init__)


def has_compiled() -> bool:
    """Whether `torch.compile` has made any graph in this process."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))


def token_for(target: object) -> Any:
    """Its number as a tensor, so that one graph serves many targets. None until torch is loaded."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    number = next(_tokens)
    targets[number] = target
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def shield(packages: tuple[str, ...] = _ENTERED) -> None:
    """Mark the code that a program calls, once torch is loaded. Such calls then record as usual."""
    if packages in _shielded or "torch" not in sys.modules:
        return
    _shielded.add(packages)
    with contextlib.suppress(AttributeError, TypeError):  # these names are private to torch
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        if hasattr(frames, "skip_code"):  # before torch 2.7, whose mark also covers what is called
            for code in _code_of(packages + _CALLED_BY_THOSE):
                frames.skip_code(code)
            return
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        for code in _code_of(packages):
            callees = default if code.co_name in _CALL_THE_PROGRAM else skip
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))


def _code_of(packages: tuple[str, ...]) -> Iterator[CodeType]:
    for name in [name for name in [*sys.modules] if name.startswith(packages)]:
        yield from _code_in(sys.modules[name], name)


def _code_in(holder: object, module: str) -> Iterator[CodeType]:
    for member in [*vars(holder).values()]:
        for each in (member.fget, member.fset) if isinstance(member, property) else (member,):
            if isinstance(each, type) and each.__module__ == module:
                yield from _code_in(each, module)
            while isinstance(each, FunctionType) and each.__module__ == module:
                if each.__globals__["__name__"] == module:  # else it is another library's decorator
                    yield from _nested(each.__code__)
                each = getattr(each, "__wrapped__", None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
