"""The file, such as `wandb.json`, that says which remote run a resume rejoins.

It has an entry for each place that the run was sent to. The newest is at the top level, and the
rest are listed under `others`.
"""

from __future__ import annotations

import json
import math
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from evbus.sinks._files import replace

Place = list[str | None]  # such as an entity and a project

_DAMAGE: Final = (OSError, ValueError, KeyError, TypeError, AttributeError)
_rewriting: Final = threading.Lock()  # two sinks of a kind share the file


def recall(path: Path, place: Place, attempt: int) -> str | None:
    """The id of the remote run in `place`, if there is one.

    None if a later attempt has trained from the start without replacing the entry, as happens while
    the tracker is out of reach. None too if each attempt so far has failed before its first step.
    """
    entry = _find(path, "place", place)
    with suppress(*_DAMAGE):
        earlier = json.loads(path.with_name("run.json").read_bytes())["attempts"][: attempt - 1]
        if all((each.get("error") or {}).get("step") == 0 for each in earlier):
            return None
        for number, each in enumerate(earlier, 1):
            if each.get("replaces_from") == 0 and number > entry.get("attempt", math.inf):
                return None
    return entry.get("id")


def place_of(path: Path, remote_id: str | None) -> Any:
    return _find(path, "id", remote_id).get("place")


def remember(path: Path, place: Place, remote_id: str, attempt: int) -> None:
    """If the remote run is known already, its entry keeps the attempt that began it."""
    with _rewriting, suppress(OSError):  # the run's own files report a disk that fails
        entry = {
            "id": remote_id,
            "attempt": attempt,
            **_find(path, "id", remote_id),
            "place": place,
        }
        if others := [each for each in _entries(path) if each["place"] != place]:
            entry["others"] = others
        replace(path, [json.dumps(entry).encode()])


def _find(path: Path, key: str, value: object) -> dict[str, Any]:
    return next((each for each in _entries(path) if each[key] == value), {})


def _entries(path: Path) -> list[dict[str, Any]]:
    with suppress(*_DAMAGE):
        last = json.loads(path.read_bytes())
        found = [last, *last.pop("others", [])]
        return [each for each in found if isinstance(each["id"], str) and "place" in each]
    return []
