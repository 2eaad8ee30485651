"""`summary.json`, and its earlier states in the index.

Each state sums up `metrics.jsonl` as far as an offset. The lines after that can be added to it as
long as they only extend each curve. When they go back to earlier steps, an earlier state is used.
A checksum of the bytes just before the offset tells whether the file is still the same.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

import orjson

from evbus._core import text
from evbus._core.warn import warn
from evbus._rundir import lines
from evbus._values.best import Summary
from evbus.sinks import _files

NAME: Final = "summary.json"
_CHECKED_BYTES: Final = 256


class Stored(NamedTuple):
    attempt: int
    offset: int
    names: Mapping[str, Summary]


def save(directory: Path, stored: Stored, *, is_kept: bool) -> int:
    """Write `summary.json`, and give its size. With `is_kept`, a copy goes into the index."""
    names = {
        name: summary._asdict() | {"last": text.strict(summary.last)}
        for name, summary in stored.names.items()
    }
    check = _checksum(directory, stored.offset)
    content = orjson.dumps(stored._asdict() | {"check": check, "names": names})
    _files.replace(directory / NAME, [content])
    if is_kept:
        highest = max((summary.last_step for summary in stored.names.values()), default=0)
        (directory / _files.INDEX).mkdir(exist_ok=True)
        _files.replace(directory / _files.INDEX / f"{stored.offset}-{highest}.json", [content])
        earlier = _earlier(directory)
        kept = _files.thinned([offset for offset, _, _ in earlier])
        for offset, _, path in earlier:
            if offset not in kept:
                path.unlink(missing_ok=True)
    return len(content)


def drop_from(directory: Path, step: int) -> None:
    """Remove the states that may count a point from `step` on."""
    (directory / NAME).unlink(missing_ok=True)
    for _, highest, path in _earlier(directory):
        if highest >= step:
            path.unlink(missing_ok=True)


def newest_first(directory: Path) -> Iterator[Stored]:
    """The states that still match `metrics.jsonl`."""
    if stored := _load(directory, directory / NAME, is_current=True):
        yield stored
    for _, _, path in reversed(_earlier(directory)):
        if stored := _load(directory, path, is_current=True):
            yield stored


def warn_of_changes(
    directory: Path, run: Mapping[str, Any], last_steps: Callable[[], Mapping[str, int]]
) -> None:
    """Warn if a closed run's lines were changed so that a curve no longer ends where it did."""
    if run.get("status") not in ("finished", "failed", "interrupted"):
        return
    stored = _load(directory, directory / NAME, is_current=False)
    if stored is None or stored.attempt != len(run["attempts"]):
        return
    now = last_steps()
    for name, summary in stored.names.items():
        if now.get(name) != summary.last_step:
            end = f"ends at step {now[name]}" if name in now else "has no points"
            warn(
                f"{directory / lines.NAME} was changed or removed after the run: {name!r} "
                f"ended at step {summary.last_step}, and now {end}; restore the file, or "
                f"remove {NAME} and {_files.INDEX} if that is meant"
            )
            return


def _load(directory: Path, path: Path, *, is_current: bool) -> Stored | None:
    """The state at `path`, if it is readable and its checksum matches or not, as asked."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        found = orjson.loads(path.read_bytes())
        if (found["check"] == _checksum(directory, found["offset"])) == is_current:
            names = {
                name: Summary(float(entry["last"]), *(entry[key] for key in Summary._fields[1:]))
                for name, entry in found["names"].items()
            }
            return Stored(int(found["attempt"]), found["offset"], names)
    return None


def _checksum(directory: Path, offset: int) -> int | None:
    with contextlib.suppress(FileNotFoundError), (directory / lines.NAME).open("rb") as file:
        start = file.seek(max(offset - _CHECKED_BYTES, 0))
        return zlib.crc32(file.read(offset - start))
    return None


def _earlier(directory: Path) -> list[tuple[int, int, Path]]:
    """The offset, highest step and path of each state in the index, oldest first."""
    paths = (directory / _files.INDEX).glob("*-*.json")
    named = ((*path.stem.partition("-")[::2], path) for path in paths)
    return sorted((int(a), int(b), path) for a, b, path in named if a.isdecimal() and b.isdecimal())
