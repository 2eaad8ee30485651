"""`Vector`: the elements of a 1-d tensor or array, each as a series of its own."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any


class Vector:
    """Log it as a value, and each element becomes the series `<name>/<label or index>`.

    It is read when it is logged, as a scalar is, and a device's tensor is copied in one piece.
    """

    __slots__ = ("_data", "_labels")

    def __init__(self, tensor: Any, labels: Iterable[str | int] | None = None) -> None:
        # `torch.compile` traces this, so it is plain Python that never looks at an element.
        if not isinstance(tensor, (list, tuple)):
            _check(tensor)
        self._data = tensor
        self._labels = None if labels is None else _checked_labels(labels, len(tensor))


def _check(array: Any) -> None:
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise TypeError(
            f"Vector() cannot take a {type(array).__name__}; pass a 1-d tensor, array or list"
        )
    if len(array.shape) != 1:
        raise ValueError(
            f"Vector() got the shape {tuple(array.shape)}; pass one dimension, as with .flatten()"
        )
    if array.is_complex() if hasattr(array, "is_complex") else array.dtype.kind in "cmMSU":
        raise TypeError(f"Vector() cannot take the dtype {array.dtype}; pass real numbers")


def _checked_labels(labels: Any, count: int) -> tuple[str, ...]:
    if isinstance(labels, (str, Mapping, Set)) or not isinstance(labels, Iterable):
        raise TypeError(
            f"labels is a {type(labels).__name__}; pass a list with a name for each element"
        )
    names = tuple([label if type(label) is str else _name(label) for label in labels])
    if len(names) != count:
        raise ValueError(f"there are {len(names)} labels for {count} elements; pass one for each")
    if len(set(names)) != count:
        twice = next(name for index, name in enumerate(names) if name in names[:index])
        raise ValueError(f"labels has {twice!r} twice; give each element a name of its own")
    return names


def _name(label: object) -> str:
    if isinstance(label, enum.Enum):
        return label.value if isinstance(label.value, str) else label.name
    if isinstance(label, (str, numbers.Integral)):
        return str(label)
    raise TypeError(f"labels has a {type(label).__name__}; pass strings or whole numbers")
