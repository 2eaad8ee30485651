"""Look one level into any object that a config may hold.

No configuration library is imported: an object is recognised by what its class offers, or through
a module that the script has loaded already. Hooks are looked up on the class, because attribute
dicts and mocks answer to any name.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import io
import logging
import numbers
import os
import sys
import types
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from typing import Any

from evbus._core.arrays import is_a
from evbus._core.text import counted, strict

_MAX_ELEMENTS = 64  # in an array that is written out
_MAX_BYTES = 1_000

# Hugging Face, ml_collections and MMEngine; W&B; absl flags; named tuples.
_EXPORTERS = ("to_dict", "as_dict", "flag_values_dict", "_asdict")
_BEST_AS_TEXT = (
    BaseException,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    io.IOBase,
    logging.Logger,
    numbers.Complex,
    range,
    uuid.UUID,
)


def simplify(value: Any, *, nested: bool) -> Any:
    """One level of `value`, as a JSON scalar, a mapping or a sequence."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name or str(value)
    if isinstance(value, str):
        return value
    if is_a(value, "numpy", "ndarray", "generic", "dtype"):
        return _from_numpy(value)
    if isinstance(value, numbers.Real):
        return _number(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_bytes(value)
    if isinstance(value, _BEST_AS_TEXT):
        return str(value)
    if isinstance(value, Mapping):
        return value
    if is_a(value, "torch", "Tensor"):
        return _from_tensor(value)
    if is_a(value, "torch.nn", "Module"):
        return _from_module(value)
    if is_a(value, "torch.optim", "Optimizer"):
        return {"_type": type(value).__name__, **value.defaults}
    if all(hasattr(type(value), name) for name in ("shape", "__len__", "__getitem__")):
        # Data frames and data sets have a `to_dict` too, which would load all of them.
        return f"<{type(value).__name__} {value.shape}>"
    if (fields := _declared_fields(value)) is not None:
        return fields
    if isinstance(value, Sequence):
        return value
    if isinstance(value, Set | ValuesView):
        return _in_order(value)
    return _from_object(value, nested=nested)


def item(container: Any, key: object) -> object:
    """`container[key]`, or the best account of why there is no such value."""
    try:
        return container[key]
    except Exception as error:
        if is_a(container, "omegaconf", "Container"):  # `???`, or a `${...}` that leads nowhere
            return sys.modules["omegaconf"].OmegaConf.to_container(container)[key]
        return f"<{type(error).__name__}>"


def _number(value: Any) -> int | float | str:
    if isinstance(value, numbers.Integral):
        whole = int(value)
        return whole if -(2**63) <= whole < 2**63 else str(whole)
    return strict(float(value))


def _from_bytes(value: bytes | bytearray | memoryview) -> str:
    if len(value) > _MAX_BYTES:
        return f"<{counted(len(value), 'byte')}>"
    return bytes(value).decode("utf-8", "backslashreplace")


def _in_order(values: Iterable[Any]) -> list[Any]:
    """Sets are sorted where that is safe, so that equal configs give equal records."""
    items = list(values)
    if isinstance(values, Set) and all(isinstance(each, str | int | float) for each in items):
        items.sort(key=lambda each: (isinstance(each, str), each))
    return items


def _from_numpy(value: Any) -> Any:
    if is_a(value, "numpy", "dtype"):
        return str(value)
    if value.size > _MAX_ELEMENTS:
        return f"<array {value.dtype} {list(value.shape)}>"
    if value.ndim:
        return value.tolist()
    convert = {"b": bool, "i": int, "u": int, "f": float}.get(value.dtype.kind, str)
    return simplify(convert(value), nested=True)


def _from_tensor(tensor: Any) -> Any:
    # Reading another device's tensor waits for it, and reading a subclass may start a collective.
    readable = tensor.device.type == "cpu" and type(tensor).__name__ in ("Tensor", "Parameter")
    if readable and tensor.numel() <= _MAX_ELEMENTS and str(tensor.layout) == "torch.strided":
        return simplify(tensor.tolist(), nested=True)
    return f"<tensor {tensor.dtype} {list(tensor.shape)} on {tensor.device}>"


def _from_module(module: Any) -> str:
    name = type(module).__name__
    size = sum(parameter.numel() for parameter in module.parameters())
    is_loss = is_a(module, "torch.nn.modules.loss", "_Loss")  # whose buffer has classes' weights
    if size or (not is_loss and any(True for _ in module.buffers())):
        return f"<{name} with {counted(size, 'parameter')}>"
    if (said := repr(module)) != f"{name}()":
        return said
    # A loss or an activation, whose settings are what matters. A loss's `repr` has none.
    settings = [
        f"{key}={value!r}"
        for key, parameter in inspect.signature(type(module).__init__).parameters.items()
        if isinstance(value := vars(module).get(key), str | int | float)
        and repr(value) != repr(parameter.default)
    ]
    settings += [f"{key}={_from_tensor(each)}" for key, each in module.named_buffers()]
    return f"{name}({', '.join(settings)})"


def _declared_fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of an object whose class says what they are."""
    cls = type(value)
    for exporter in _EXPORTERS:
        if callable(getattr(cls, exporter, None)):
            with contextlib.suppress(Exception):
                if isinstance(fields := getattr(value, exporter)(), Mapping):
                    return fields
    if is_a(value, "ml_collections", "ConfigDict"):  # whose `to_dict` raises for an unset value
        return {key: item(value, key) for key in value}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if is_a(value, "pydantic", "BaseModel") or is_a(value, "pydantic.v1", "BaseModel"):
        return dict(value)
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        # Scripts leave fields unannotated and attach more later, and mean those too.
        return _attributes(value)
    return None


def _from_object(value: Any, *, nested: bool) -> Any:
    if isinstance(value, functools.partial):
        arguments = {"_args": value.args} if value.args else {}
        return {"_type": _qualified(value.func), **arguments, **value.keywords}
    if inspect.isroutine(value) or (nested and _is_code(value)):
        return _qualified(value)
    if attributes := _attributes(value):
        named = nested and not isinstance(value, type)
        return {"_type": type(value).__name__, **attributes} if named else attributes
    if not any({"__repr__", "__str__"} & vars(base).keys() for base in type(value).__mro__[:-1]):
        return f"<{type(value).__name__}>"  # an address would make equal configs differ
    return _qualified(value) if isinstance(value, type) else str(value)


def _is_code(value: object) -> bool:
    """A module, or a class with behaviour, as against a class that only groups settings."""
    if isinstance(value, type):
        bases = (base for base in value.__mro__ if base is not object)
        return any(inspect.isroutine(member) for base in bases for member in vars(base).values())
    return inspect.ismodule(value)


def _qualified(code: Any) -> str:
    name = getattr(code, "__name__", type(code).__name__)
    module = getattr(code, "__module__", None)
    return name if module in (None, "builtins", "__main__") else f"{module}.{name}"


def _attributes(value: object) -> dict[str, object]:
    """Public data of an object and its classes. Properties are left alone: they run code."""
    cls = value if isinstance(value, type) else type(value)
    found: dict[str, object] = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and "__slots__" in vars(base):
                with contextlib.suppress(AttributeError):  # a slot that was never set
                    found[name] = getattr(value, name)
            elif not hasattr(type(member), "__get__"):
                found[name] = member
    if value is not cls:
        found.update(getattr(value, "__dict__", {}))
    return {
        name: member
        for name, member in found.items()
        if not name.startswith("_") and not inspect.ismodule(member)
    }
