"""Stands in for the `cython` module, whose decorators mean something only to the compiler.

`no_gc` marks a class whose instances never form a cycle. Thousands of them wait in the queue, and
the garbage collector would otherwise pause the program to look at them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

compiled = False


def cclass(kind: T) -> T:
    return kind


no_gc = cclass


def freelist(size: int) -> Callable[[T], T]:
    return cclass
