"""Turning whatever was logged into floats, at the moment of the call.

torch and NumPy are never imported here: a value of theirs proves that they are loaded.
"""

from __future__ import annotations

import decimal
import enum
import math
import numbers
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

from evbus._core import text
from evbus._core.media import Media
from evbus._values.vector import Vector

# These devices run behind the host, and have pinned memory, streams and events of one shape. A
# tensor on any other device is read at once.
ASYNCHRONOUS: Final = ("cuda", "xpu")

_MAX_DEPTH: Final = 16
_MAX_READERS: Final = 256

_readers: dict[type, Any] = {}
_kinds: dict[Any, str] = {}  # by device
_plain_tensor: Any = None  # `torch.Tensor`, once a tensor has been logged


class NotScalar(Exception):
    """Why a value cannot be logged, and the fix."""


class Element:
    """One element of a `Vector` that is not read yet."""

    def __init__(self, vector: Any, index: int) -> None:
        self.vector = vector
        self.index = index


Reject = Callable[[object, Exception], None]  # told the key and the reason


def flatten(
    values: Any, reject: Reject, keeps_media: bool, keeps_tensors: bool, depth: int = 0
) -> dict[Any, Any]:
    """The scalars in `values` as floats, with nested keys joined by `/`. `None` is skipped.

    `keeps_tensors` leaves DTensors and the tensors of other devices than the CPU unread. A `Vector`
    of those gives an `Element` under each of its names.
    """
    if not isinstance(values, (dict, Mapping)):
        raise TypeError(f"values={brief(values)} is not a dict; pass one, such as {{'loss': loss}}")
    flat: dict[Any, Any] = {}
    for key, value in values.items():
        read = _reader(type(value))
        if read is _refuse and keeps_media and isinstance(value, Media):
            flat[key] = value
        elif read is not None:
            try:
                number = read(value)
                is_done = keeps_tensors or type(number) is float
                flat[key] = number if is_done else _read_now(value)
            except Exception as error:
                reject(key, error)
        elif value is not None and depth >= _MAX_DEPTH:
            reject(key, NotScalar("the dict contains itself or is nested too deeply; flatten it"))
        elif value is not None:
            if isinstance(value, Vector):
                inner = _elements(key, value, reject, keeps_tensors)
            else:
                inner = flatten(_joined(key, value), reject, keeps_media, keeps_tensors, depth + 1)
            for name, number in inner.items():
                if name in flat or values.get(name) is not None:
                    reject(name, NotScalar("the dict has it twice once flattened; rename one"))
                else:
                    flat[name] = number
    return flat


def _elements(key: object, vector: Any, reject: Reject, keeps_tensors: bool) -> dict[Any, Any]:
    data, outer = vector._data, spelled(key)
    names = [f"{outer}/{label}" for label in vector._labels or range(len(data))]
    try:
        if _reader(type(data)) is _read_tensor:
            if keeps_tensors and (is_dtensor(data) or is_behind(data)):
                return {name: Element(data, index) for index, name in enumerate(names)}
            data = (data.to_local() if is_dtensor(data) else data).cpu()
        items = data if isinstance(data, (list, tuple)) else data.tolist()
        named = dict(zip(names, items, strict=True))
    except Exception as error:
        reject(key, error)
        return {}
    return flatten(named, reject, False, keeps_tensors, _MAX_DEPTH)


def _joined(key: object, inner: Any) -> dict[str, Any]:
    outer = spelled(key)
    return {f"{outer}/{k if type(k) is str else spelled(k)}": v for k, v in inner.items()}


def spelled(key: object) -> object:
    """A member of an enum of strings stands for its string."""
    return key.value if isinstance(key, enum.Enum) and isinstance(key.value, str) else key


def scalar(value: Any) -> float:
    """Raises for anything that is not one number. It waits for a device."""
    number = (_reader(type(value)) or _refuse)(value)
    return number if type(number) is float else _read_now(value)


def captured(value: Any, is_likely_0d: bool) -> Any:
    """One number as a float, or as a tensor that is not to be read yet. Else None.

    If it `is_likely_0d`, a plain CPU tensor is read without a look at its shape, to save time.
    """
    try:
        if type(value) is _plain_tensor and is_likely_0d and value.is_cpu:
            number = value.tolist()
            if type(number) is float:
                return number
        read = _reader(type(value))
        return None if read is None or read is _refuse else read(value)
    except Exception:
        return None


def has_unread(values: list[Any]) -> bool:
    for value in values:  # noqa: SIM110  (compiled, this loop makes no call)
        if type(value) is not float:
            return True
    return False


def weight(n: Any, late: bool = False) -> Any:
    """The `n` of `log`, as a float. If `late`, one on a device stays a tensor, to be read later."""
    try:
        number = (_reader(type(n)) or _refuse)(n)
    except Exception:
        raise TypeError(
            f"n={brief(n)} is not a weight; pass one number, such as the batch size"
        ) from None
    if type(number) is not float:
        whole = _whole_weight(n)
        return whole.reshape(()) if late and is_behind(whole) else weight(_read_now(whole))
    if not 0 <= number < math.inf:
        raise ValueError(f"n={number!r} is not a weight; pass a finite number, 0 or more")
    return number


def _whole_weight(n: Any) -> Any:
    if not is_dtensor(n):
        return n
    if is_split(n):
        raise TypeError(
            f"n={brief(n)} is split between ranks; pass n.to_local() for this rank's share"
        )
    return n.to_local().detach()


def is_split(dtensor: Any) -> bool:
    placed = zip(dtensor.device_mesh.shape, dtensor.placements, strict=True)
    return any(size > 1 and not placement.is_replicate() for size, placement in placed)


def is_dtensor(value: object) -> bool:
    return hasattr(value, "placements") and hasattr(type(value), "to_local")


def is_behind(tensor: Any) -> bool:
    """Whether its device may not have computed it yet."""
    return is_behind_on(kind_of(tensor.device), tensor)


def is_behind_on(kind: str, tensor: Any) -> bool:
    """`is_behind`, given its kind of device. A fake tensor names a device, and is not on it."""
    return kind in ASYNCHRONOUS and not hasattr(tensor, "fake_mode")


def kind_of(device: Any) -> str:
    """Its `type`, which torch would spell out anew each time."""
    kind = _kinds.get(device)
    if kind is None:
        kind = _kinds[device] = device.type
    return kind


def brief(value: object) -> str:
    """For an error message. A tensor's `repr` would wait for its device."""
    if hasattr(value, "shape"):
        return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
    if isinstance(value, (list, tuple)) and any(hasattr(item, "shape") for item in value[:8]):
        return f"[{brief(value[0])}, ...]"
    return reprlib.repr(value)


def explain(error: Exception) -> str:
    if isinstance(error, NotScalar):
        return str(error)
    fix = "log a plain number, outside any vmap, trace or export"
    return f"it cannot be read as a float ({text.describe(error)}); {fix}"


def _reader(kind: Any) -> Any:
    """The function that reads a value of this type. None for `None`, mappings and vectors."""
    try:
        return _readers[kind]
    except KeyError:
        if len(_readers) >= _MAX_READERS:  # a program can make new classes without end
            _readers.clear()
        return _readers.setdefault(kind, _choose_reader(kind))


def _choose_reader(kind: type) -> Callable[[Any], Any] | None:
    global _plain_tensor
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if kind is type(None) or issubclass(kind, (Mapping, Vector)):
        return None
    if issubclass(kind, tensor):
        _plain_tensor = tensor
        return _read_tensor
    if issubclass(kind, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        return _read_masked
    if hasattr(kind, "dtype") and hasattr(kind, "item"):
        return _read_array
    if issubclass(kind, (numbers.Real, decimal.Decimal)):
        return float
    return _refuse


def _read_tensor(tensor: Any) -> Any:
    """A float, or a 0-d tensor if reading it would wait, or a DTensor as it is."""
    if not tensor.ndim:
        if not tensor.is_cpu:
            return tensor
        number = _as_python(tensor)
        if isinstance(number, (float, int)):
            return float(number)
    if (not tensor.is_cpu or is_dtensor(tensor)) and tensor.numel() == 1:
        return tensor if is_dtensor(tensor) else tensor.reshape(())
    return _read_now(tensor)


def _as_python(tensor: Any) -> Any:
    try:
        return tensor.tolist()  # `item()` would give up the GIL
    except (RuntimeError, TypeError):  # some subclasses refuse
        return None


def _read_now(tensor: Any) -> float:
    return _only_element(tensor.detach(), tensor.numel())


def _read_array(array: Any) -> float:
    if getattr(array.dtype, "kind", "f") in "mMSU":
        return _refuse(array)
    return _only_element(array, math.prod(array.shape))


def _read_masked(array: Any) -> float:
    number = _read_array(array)
    return math.nan if array.mask.any() else number


def _only_element(array: Any, size: int) -> float:
    if size != 1:
        raise NotScalar(
            f"it has shape {tuple(array.shape)}, not one element; reduce it first, as with .mean(),"
            " or wrap it in evbus.Vector (if 1-d), evbus.Histogram, evbus.Image or evbus.Audio"
        )
    element = array.item()
    if type(element).__name__.startswith("Sym"):
        raise TypeError("it is only a symbol")
    if not isinstance(element, numbers.Real):
        raise NotScalar(f"its dtype {array.dtype} is not real; log a real number")
    return float(element)


def _refuse(value: object) -> float:
    fix = "log a number, or a tensor or array of one element"
    if isinstance(value, str):
        fix = "use run.print() for text, or wrap it in evbus.Text"
    elif isinstance(value, Media):
        fix = "pass media to a run's log()"
    elif type(value).__module__.startswith(("PIL.", "matplotlib.figure")):
        fix = "wrap it in evbus.Image"
    elif callable(getattr(type(value), "compute", None)):  # as a metric of torchmetrics has
        fix = "log what its compute() returns"
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Media):
        fix = "log a dict of them, or wrap a list of images in one evbus.Image"
    elif isinstance(value, (list, tuple)):
        fix = "log one element, or a dict of them, or wrap it in evbus.Vector"
    raise NotScalar(f"{brief(value)} is a {type(value).__name__}, not a scalar; {fix}")
