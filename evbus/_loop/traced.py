"""A call inside `torch.compile`, as an operator in the graph that makes the call when it runs.

It imports torch, so only traced code imports it. The operator gets the call's tensors and whole
numbers as inputs, and all the rest as text, so a cached graph means the same in every process.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from evbus._core.media import Media
from evbus._loop import autograd, compiling
from evbus._values.vector import Vector

_serials = itertools.count()
_forward_names: set[str] = set()


@compiling.while_tracing
def _serial() -> int:
    """Makes each call differ from all others, as the compiler folds two that are alike into one."""
    return next(_serials)


def call(target: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Dynamo traces this."""
    tensors: list[Any] = []
    numbers: list[int] = []
    plan = repr((_serial(), method, _packed([target, arguments, keywords], tensors, numbers)))
    torch.ops.evbus.call_v1(tensors, numbers, plan)


def _packed(value: Any, tensors: list[Any], numbers: list[int]) -> Any:
    """Constants as they are, and all else as a tuple that begins with its kind."""
    if value is None or isinstance(value, (bool, str)):
        return _key(value)
    if isinstance(value, int):
        numbers.append(value)
        return ("number",)
    if isinstance(value, (float, np.ndarray, torch.Tensor)):
        tensor = _tensor(value)
        if tensor is not None:
            tensors.append(tensor)
        return None if tensor is None else ("tensor",)
    if isinstance(value, Vector):
        return ("vector", _packed(value._data, tensors, numbers), value._labels)
    if isinstance(value, (list, tuple)):
        return ("list", *[_packed(item, tensors, numbers) for item in value])
    if isinstance(value, Mapping):
        return ("dict", *[(_key(k), _packed(v, tensors, numbers)) for k, v in value.items()])
    if isinstance(value, Media) and compiling.can_break_graph():
        torch._dynamo.graph_break()  # so the whole call runs outside the graph
    return ("other", type(value).__name__)


def _key(key: Any) -> Any:
    key = getattr(key, "value", key)  # of an enum
    return key if isinstance(key, (str, int)) else None


def _tensor(value: Any) -> Any:
    if isinstance(value, float):  # as a constant, each new value would be compiled anew
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if not hasattr(value, "placements"):  # no DTensor. Dynamo cannot trace the compiled test.
        return value.detach()
    if all(placement.is_replicate() for placement in value.placements):
        return value.to_local().detach()
    _warn_of_split()
    return None


@compiling.while_tracing
def _warn_of_split() -> bool:
    compiling.warn_once(
        "a DTensor that is split between ranks is not recorded inside torch.compile; "
        "return it and log it outside"
    )
    return True


def _run(tensors: list[Any], numbers: list[int], plan: str) -> None:
    cuda: Any = torch.cuda
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        compiling.warn_once(
            "calls inside a CUDA graph, as with mode='reduce-overhead', record nothing; "
            "return the values and log them outside it"
        )
        return
    method, packed, names = _parsed(plan)
    if not autograd.is_in_backward():
        _forward_names.update(names)
    elif not _forward_names.isdisjoint(names):  # checkpointing is running the forward pass again
        return
    number, arguments, keywords = _unpacked(packed, iter(tensors), iter(numbers))
    target = compiling.targets.get(number if type(number) is int else number.tolist())
    if target is not None:
        getattr(target, method)(*arguments, **keywords)


@functools.lru_cache(4096)
def _parsed(plan: str) -> tuple[str, Any, set[str]]:
    """With the names of the call's values, or its method if they have none."""
    _, method, packed = ast.literal_eval(plan)
    _, _, (_, *arguments), (_, *keywords) = packed
    values: Any = arguments[0] if arguments else dict(keywords).get("values")
    return method, packed, {*_names_in(values, "")} if _is_dict(values) else {method}


def _names_in(packed: Any, outer: str) -> Iterator[str]:
    for key, value in packed[1:]:
        name = f"{outer}/{key}"
        yield from _names_in(value, name) if _is_dict(value) else [name]


def _is_dict(packed: Any) -> bool:
    return type(packed) is tuple and packed[0] == "dict"


def _unpacked(packed: Any, tensors: Iterator[Any], numbers: Iterator[int]) -> Any:
    if type(packed) is not tuple:
        return packed
    kind = packed[0]
    if kind == "tensor":
        return next(tensors)
    if kind == "number":
        return next(numbers)
    if kind == "list":
        return [_unpacked(item, tensors, numbers) for item in packed[1:]]
    if kind == "dict":
        return {key: _unpacked(item, tensors, numbers) for key, item in packed[1:]}
    if kind == "vector":
        data = _unpacked(packed[1], tensors, numbers)
        return None if data is None else Vector(data, packed[2])
    return type(packed[1], (), {})()  # for the call to reject by the name of its type


# A change to what the inputs mean needs a new name, as compile caches outlive an upgrade.
_library: Any = torch.library.Library("evbus", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("call_v1(Tensor[] tensors, SymInt[] numbers, str plan) -> ()")
_library.impl("call_v1", _run, "CompositeExplicitAutograd")
torch.library.register_fake("evbus::call_v1", compiling.ignore, lib=_library)
torch.fx.node.has_side_effect(torch.ops.evbus.call_v1)
torch.fx.node.has_side_effect(torch.ops.evbus.call_v1.default)
