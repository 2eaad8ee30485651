"""What the run's own files say of its earlier attempts, in the forms that the manual gives."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from evbus._core.scan import Scan, parse
from evbus.sinks._base import Row

_FIRST_LOOK_BYTES: Final = 16 * 1024
_DAMAGE: Final = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError)


class Recorded:
    """The attempts before `attempt`, as far as they came after the time `since`."""

    def __init__(self, directory: Path, attempt: int, since: float) -> None:
        self.config: dict[str, Any] = {}
        self.cuts: list[tuple[int, float]] = []  # each hides what is older, from its step on
        self._directory, self._attempt, self._since = directory, attempt, since
        self._unfinished_files: list[Path] = []
        with contextlib.suppress(*_DAMAGE):  # the run itself reports that
            manifest = json.loads((directory / "run.json").read_bytes())
            self.config = dict(manifest["config"])
            for number, each in enumerate(manifest["attempts"][: attempt - 1], 1):
                if "replaces_from" in each:
                    self.cuts.append((int(each["replaces_from"]), float(each["started"])))
                self.cuts += [(int(c["step"]), float(c["time"])) for c in each.get("rollbacks", [])]
                if each["status"] == "killed":
                    self._unfinished_files.append(directory / f"unfinished-{number}.jsonl")
        self.cuts = [(step, time - 1e-6) for step, time in self.cuts if time > since]

    def shows(self, step: int, time: float) -> bool:
        return not any(step >= first and time < until for first, until in self.cuts)

    def rows(self) -> Iterator[Row]:
        """The rows that `evbus.read` shows. A later one replaces the points of an earlier one."""
        for path in *self._unfinished_files, self._directory / "metrics.jsonl":
            scan = Scan(path, self._offset_before_new_lines(path), warns=False)
            for _, entry in scan.entries(live=False):
                row = self._row(entry)
                if row and row.time > self._since and self.shows(row.step, row.time):
                    yield row

    def _offset_before_new_lines(self, path: Path) -> int:
        """An offset before the new lines, found without reading the many old ones."""
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            size, distance = file.seek(0, 2), _FIRST_LOOK_BYTES
            while distance < size:
                file.seek(size - distance)
                file.readline()
                lines = file.readlines(distance // 8)
                rows = (self._row(parse(line.decode(errors="replace"))) for line in lines)
                if max((row.time for row in rows if row), default=math.inf) <= self._since:
                    return size - distance
                distance *= 2
        return 0

    def _row(self, entry: Any) -> Row | None:
        with contextlib.suppress(*_DAMAGE):
            step, time = int(entry.pop("_step")), float(entry.pop("_time"))
            entry.pop("_ranks", None)
            if entry.pop("_attempt") < self._attempt:
                values = {name: float(each) for name, each in entry.items() if each is not None}
                return Row(step, time, values)
        return None
