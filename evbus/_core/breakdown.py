"""How the summary, `show`, `compare` and `report` list where the time went."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

MOST_LISTED: Final = 8


def longest_first(times: Mapping[str, float]) -> list[str]:
    """The names that took any time."""
    return sorted(filter(times.get, times), key=times.__getitem__, reverse=True)
