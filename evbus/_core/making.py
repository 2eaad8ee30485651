# cython: boundscheck=False, wraparound=False
"""A quicker way to make the events that a loop publishes at every step.

Python calls a class by putting the keywords in a dict, and taking them out again for `__init__`.
That costs more than publishing the event. The classes cannot be compiled, as `torch.compile` must
be able to trace them. So they stay ordinary dataclasses, and compiled code only takes their calls.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Final, TypeVar

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets these from the .pxd
    new, set_field = object.__new__, object.__setattr__

    def send_calls_to_make(kind: Any) -> None:
        """Only compiled code can. It sets the class's `tp_vectorcall`, which is not inherited."""


T = TypeVar("T")

_MISSING: Final = dataclasses.MISSING
# Each class's `__init__`, and the name, default and default factory of each of its fields.
_classes: Final[dict[object, tuple[object, list[tuple[str, Any, Any]]]]] = {}


def made_quickly(kind: T) -> T:
    """For an event class with no `__post_init__`."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    defaults = [(field.name, field.default, field.default_factory) for field in fields]
    _classes[kind] = vars(kind)["__init__"], defaults
    send_calls_to_make(kind)
    return kind


def make(kind: Any, keywords: tuple[str, ...], arguments: list[Any]) -> Any:
    """What `kind(...)` gives. The arguments are any positional ones, then one for each keyword."""
    init, defaults = _classes[kind]
    if len(arguments) > len(keywords) or kind.__init__ is not init:
        return _as_usual(kind, keywords, arguments)
    event, used = new(kind), 0
    for name, value, factory in defaults:
        for place in range(len(keywords)):
            if keywords[place] is name:  # Python interns a keyword that is written in the call
                value, used = arguments[place], used + 1
        if value is _MISSING:
            if factory is _MISSING:
                return _as_usual(kind, keywords, arguments)
            value = factory()
        set_field(event, name, value)
    return event if used == len(keywords) else _as_usual(kind, keywords, arguments)


def _as_usual(kind: Any, keywords: tuple[str, ...], arguments: list[Any]) -> Any:
    """Any other call goes to `__init__`, which also words the error for a wrong one."""
    first = len(arguments) - len(keywords)
    named = dict(zip(keywords, arguments[first:], strict=True))
    return type.__call__(kind, *arguments[:first], **named)
