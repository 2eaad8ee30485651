"""Argument checks whose errors name the value and the fix."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any, Final

MAX_STEP: Final = 2**53 - 1  # what a double, and so any JSON reader, holds exactly


def whole(argument: str, value: Any, *, least: int, most: int = MAX_STEP) -> int:
    """A whole number of any numeric type, such as 1e5, a NumPy scalar or a tensor of one."""
    try:
        number = value if type(value) is int else _as_int(value)
    except (TypeError, ValueError, ArithmeticError, RuntimeError):  # the last is torch's
        raise TypeError(f"{argument}={value!r} is not a whole number; pass an int") from None
    if not least <= number <= MAX_STEP:
        raise ValueError(f"{argument}={value!r} is out of range; pass {least} or more, below 2**53")
    if number > most:
        raise ValueError(f"{argument}={value!r} is out of range; pass at most {most:,}")
    return number


def _as_int(value: Any) -> int:
    number: Any = value.item() if hasattr(value, "item") else value
    if isinstance(number, bool):
        raise TypeError
    if isinstance(number, numbers.Number) and number == (floor := math.floor(number)):  # type: ignore[call-overload]
        return int(floor)
    return operator.index(number)


def optional_whole(argument: str, value: object, *, least: int) -> int | None:
    return None if value is None else whole(argument, value, least=least)


def seconds(argument: str, value: object, *, zero: bool = True) -> float:
    """A length of time; `None` means no limit."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{argument}={value!r} is not a number; pass seconds, or None for no limit")
    number = float(value)
    if not (number > 0 or (zero and number == 0)):
        raise ValueError(f"{argument}={value!r} is out of range; pass a positive number of seconds")
    return number


def label(argument: str, value: object, example: str) -> str:
    """The name of a span or a split."""
    if not isinstance(value, str):
        raise TypeError(f"{argument}={value!r} is not a name; pass a string such as {example!r}")
    if not value.strip("/"):
        raise ValueError(f"{argument}={value!r} is empty; pass a name such as {example!r}")
    return str.strip(value, "/")
