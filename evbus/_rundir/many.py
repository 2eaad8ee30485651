"""The runs below a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from evbus._rundir import manifest, reader
from evbus._rundir.history import History


def find(folder: Path) -> Iterator[Path]:
    """The folder itself if it is a run, or else the runs below it, in the order of their names."""
    for parent, folders, files in os.walk(folder):
        folders.sort()
        if manifest.NAME in files:
            folders.clear()
            yield Path(parent)


class Runs(Mapping[str, History]):
    """By relative path, what `read` gives. A run is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._paths = {path.relative_to(folder).as_posix(): path for path in find(folder)}

    def __getitem__(self, name: str) -> History:
        return reader.load(self._paths[name], None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
