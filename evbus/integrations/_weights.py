"""The step that a model's weights were trained to, for as long as nothing has changed them.

A framework's own step counter stays where training ended when other weights are loaded.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_known: weakref.WeakKeyDictionary[Any, tuple[int | None, list[int]]] = weakref.WeakKeyDictionary()


def remember(model: Any, step: int | None) -> None:
    """The model's present weights are those of `step`. `model` may be a dict of models."""
    for part in _parts(model):
        with suppress(AttributeError, RuntimeError, TypeError):  # it then stays unknown
            _known[part] = step, _versions(part)


def step_of(model: Any) -> int | None:
    """The step that was remembered, or None if there is none or the weights have changed since."""
    with suppress(AttributeError, KeyError, RuntimeError, TypeError):
        known = [(part, *_known[part]) for part in _parts(model)]
        steps = {step if then == _versions(part) else None for part, step, then in known}
        return steps.pop() if len(steps) == 1 else None
    return None


def _parts(model: Any) -> list[Any]:
    return list(model.values()) if isinstance(model, Mapping) else [model]


def _versions(model: Any) -> list[int]:
    """torch counts each change to a tensor, as by `load_state_dict`. This reads no device."""
    return [parameter._version for parameter in model.parameters()]
