"""What differs among the configs of several runs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from evbus.sinks._config import flatten

MISSING: Final = object()  # not None, which a config may hold


class Difference(NamedTuple):
    key: str  # with dots, as in `optimizer.lr`
    values: list[Any]  # one for each config, and MISSING where it lacks the key

    def worded(self) -> list[str | None]:
        """Each value as text, or None for MISSING.

        Strings go without their quotes, unless that would hide the difference, as of 1 and "1".
        """
        is_text = all(isinstance(v, str) and v for v in self.values if v is not MISSING)
        return [None if v is MISSING else v if is_text else spelled(v) for v in self.values]


def differences(configs: Iterable[dict[str, Any]]) -> list[Difference]:
    """The keys whose value is not the same in all configs, in the order that they first appear."""
    flat = [dict(flatten(each)) for each in configs]
    found = []
    for key in dict.fromkeys(key for config in flat for key in config):
        values = [config.get(key, MISSING) for config in flat]
        first = repr(values[0])  # quicker than `spelled`, which most keys then never need
        if any(repr(v) != first for v in values) and len(set(map(spelled, values))) > 1:
            found.append(Difference(key, values))
    return found


def spelled(value: object) -> str:
    """The value as JSON, which tells 1 from "1" and from true. It is not yet escaped."""
    return "-" if value is MISSING else json.dumps(value, ensure_ascii=False, sort_keys=True)
