"""The size of a batch, from its first tensor or array."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Final

_MAX_DEPTH: Final = 4
_MAX_FIELDS: Final = 32  # a long list of strings or numbers is not searched to its end


def leading_dimension(item: Any, depth: int = 0) -> int | None:
    """None if `item` holds no tensor or array. Never raises, and never reads a device."""
    try:
        if type(item) is tuple or type(item) is list:
            if shape := getattr(item[0], "shape", None):  # the usual batch, with no search
                return int(shape[0])
        else:
            shape = getattr(item, "shape", None)
            if shape is not None:
                return int(shape[0]) if shape else None
            item = _fields(item)
        if depth < _MAX_DEPTH:
            for field in itertools.islice(item, _MAX_FIELDS):
                size = leading_dimension(field, depth + 1)
                if size is not None:
                    return size
    except Exception:
        pass
    return None


def _fields(item: Any) -> Iterable[Any]:
    if isinstance(item, (int, float, str)):
        return ()
    if isinstance(item, (dict, Mapping)):
        return item.values()
    if isinstance(item, (tuple, list)):
        return item
    if dataclasses.is_dataclass(item):
        return (getattr(item, field.name) for field in dataclasses.fields(item))
    return ()
