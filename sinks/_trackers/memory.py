"""Such a file as `wandb.json`: the remote run that a resume rejoins, for each place."""

from __future__ import annotations

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from evbus.sinks._files import replace

Place = list[str | None]  # such as an entity and a project

_rewriting: Final = threading.Lock()  # two sinks of a kind share the file


def recall(path: Path, place: Place) -> str | None:
    return next((each["id"] for each in _entries(path) if each["place"] == place), None)


def place_of(path: Path, remote_id: str | None) -> Any:
    return next((each["place"] for each in _entries(path) if each["id"] == remote_id), None)


def remember(path: Path, place: Place, remote_id: str) -> None:
    with _rewriting, suppress(OSError):  # the run's own files report a disk that fails
        entry: dict[str, object] = {"id": remote_id, "place": place}
        if others := [each for each in _entries(path) if each["place"] != place]:
            entry["others"] = others
        replace(path, [json.dumps(entry).encode()])


def _entries(path: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        last = json.loads(path.read_bytes())
        found = [last, *last.get("others", [])]
        return [{"id": e["id"], "place": e["place"]} for e in found if isinstance(e["id"], str)]
    return []
