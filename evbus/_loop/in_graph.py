"""The way into `traced.py`, which imports torch, for code that must not."""

from __future__ import annotations

from typing import Any

from evbus._loop import compiling


def in_graph(
    target: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    """Dynamo traces this. `target` is a number in `compiling.targets`, or a token."""
    if compiling.can_record():
        from evbus._loop import traced

        traced.call(target, method, arguments, keywords)
