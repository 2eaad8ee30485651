"""A folder of event files that every TensorBoard reader shows the same way.

The readers disagree about steps that go back. The Python ones keep everything until a START marker,
which drops all tags from its step on. The Rust one ignores markers, and lets an old step erase that
tag's later points. So the files only grow, and history is changed in three parts: an eraser for the
Rust reader, a marker for the others, and then all that should remain from the marker's step on.
"""

from __future__ import annotations

import bisect
import itertools
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Final

from evbus.sinks import _files
from evbus.sinks._tensorboard import tfevents

_STAMP: Final = re.compile(r"(?:tfevents|superseded)\.(\d+)")
_FIRST_FILE: Final = "events.out.tfevents.0000000000.evbus.hparams"
_AT_ONCE_BYTES = 4 * 1024 * 1024  # a larger change gets a file of its own
_MAX_MARKS = 64


class EventLog:
    """An *offset* counts the bytes of all files, one after another.

    A *mark* gives, for an offset, the highest step that is shown before it. So the events from some
    step on can be found without reading the files from their start.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.file: _files.AppendFile | None = None
        self._reset()

    def _reset(self) -> None:
        self.size = 0
        self.last_step: dict[str, int] = {}  # by tag; the caller of `append` must update it
        self._kinds = {tfevents.HPARAMS: "hparams"}  # by tag
        self._sizes: dict[str, int] = {}  # by file
        self._marks = {0: -1}  # by offset

    def index(self) -> dict[str, Any]:
        """What is known of the files, for a later `load`, which then need not read them."""
        self._thin_marks()
        return {
            "sizes": self._sizes,
            "marks": list(self._marks.items()),
            "tags": {tag: (self._kinds[tag], last) for tag, last in self.last_step.items()},
        }

    def load(self, index: Mapping[str, Any]) -> bool:
        """Take an earlier `index`, unless the files have been changed other than by appending."""
        known = list(index["sizes"].items())
        found = [(path.name, path.stat().st_size) for path in self._paths()][: len(known)]
        if found and known and found[-1][0] == known[-1][0]:
            found[-1] = min(found[-1], known[-1])  # the last file may have grown
        if found != known:
            return False
        self._sizes, self._marks = dict(known), dict(index["marks"])
        self.size = sum(self._sizes.values())
        for tag, (kind, last) in index["tags"].items():
            self._kinds[tag], self.last_step[tag] = kind, last
        return True

    def scan(self) -> Iterator[Any]:
        """Read the parts of the files that are not known yet, and give the events with values."""
        for path in self._paths():
            self._sizes.setdefault(path.name, 0)
            for start, end, event in tfevents.read(path, self._sizes[path.name]):
                if tfevents.is_start_marker(event):
                    self._drop_from(event.step)
                    self.last_step = {t: min(s, event.step - 1) for t, s in self.last_step.items()}
                self._grow(path, end - start, event.step)
                if tfevents.has_values(event):
                    self._record_tags(event, self.last_step)
                    yield event
            self._grow(path, path.stat().st_size - self._sizes[path.name], -1)  # a torn end

    def tag(self, name: str, kind: str) -> str:
        """The tag for a name, which has the kind added if the name is taken by another kind.

        A tag's first value fixes its kind, and the readers drop or garble any other.
        """
        other = f"{name} ({kind})"
        if self._kinds.get(other) == kind or self._kinds.setdefault(name, kind) != kind:
            return self.tag(other, kind)
        return name

    def append(self, records: bytes | bytearray, highest_step: int) -> None:
        file = self._current_file()
        file.append(records)  # which cuts off a failed write before the next one
        self._grow(file.path, len(records), highest_step)

    def append_event(self, event: Any) -> None:
        self.append(tfevents.framed(event), event.step)
        self._record_tags(event, self.last_step)

    def put_first(self, event: Any) -> None:
        """For hyperparameters, of which all readers keep the first that they meet."""
        content = tfevents.framed(tfevents.file_header()) + tfevents.framed(event)
        self.directory.mkdir(parents=True, exist_ok=True)
        _files.replace(self.directory / _FIRST_FILE, [content], temporary=".new")

    def offset_of(self, step: int) -> int:
        """An offset before which nothing is shown at `step` or later."""
        return max(offset for offset, highest in self._marks.items() if highest < step)

    def shown(self, step: int, offset: int = 0) -> Iterator[Any]:
        """The events from `step` on that no marker has dropped, of those after `offset`."""
        offset, sizes = max(offset, self.offset_of(step)), dict(self._sizes)
        markers = {
            number: event.step
            for number, event in enumerate(self._read(offset, sizes))
            if tfevents.is_start_marker(event)
        }
        numbers = list(markers)
        # An event is dropped by the lowest step among the markers that follow it.
        limits = [*itertools.accumulate([math.inf, *reversed(markers.values())], min)][::-1]
        for number, event in enumerate(self._read(offset, sizes)):
            is_shown = step <= event.step < limits[bisect.bisect(numbers, number)]
            if is_shown and tfevents.has_values(event):
                yield event

    def insert(self, events: list[Any]) -> None:
        """Insert events at steps that their tags have reached already."""
        step, highest = min(event.step for event in events), self._marks[self.size]
        self._rewrite_from(step, _merged(self.shown(step), events))
        self._marks[self.size] = max(highest, *(event.step for event in events))
        for event in events:  # one may be late for only some of its tags
            for value in event.summary.value:
                self.last_step[value.tag] = max(event.step, self.last_step.get(value.tag, -1))

    def cut(self, step: int, kept: Iterable[Any], added: list[Any]) -> None:
        """From `step` on, show only these events. Those that are `added` win."""
        tags = [tag for tag, last in self.last_step.items() if last >= step]
        last_step: dict[str, int] = {}
        events = (self._record_tags(event, last_step) for event in _merged(kept, added))
        self._rewrite_from(step, events, tfevents.eraser(step, tags))
        self.last_step |= dict.fromkeys(tags, step - 1) | last_step
        self._marks[self.size] = max([self._marks[self.size], *last_step.values()])

    def set_aside(self) -> None:
        """Start afresh, and keep the files where no reader loads them."""
        self.close()
        for path in list(self.directory.glob("*tfevents*")):
            _files.rename(path, path.with_name(path.name.replace("tfevents", "superseded")))
        self._reset()

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
            self.file = None

    def _rewrite_from(self, step: int, events: Iterable[Any], *before: Any) -> None:
        """Write a marker and `events` all at once, as a marker alone would lose history."""
        start = [*before, tfevents.start_marker(step)]
        records, first = map(tfevents.framed, itertools.chain(start, events)), bytearray()
        for record in records:
            first += record
            if len(first) > _AT_ONCE_BYTES:
                self._start_file(itertools.chain([first], records))
                break
        else:
            self.append(first, -1)
        self._drop_from(step)

    def _drop_from(self, step: int) -> None:
        self._marks = {offset: min(highest, step - 1) for offset, highest in self._marks.items()}

    def _record_tags(self, event: Any, last_step: dict[str, int]) -> Any:
        for value in event.summary.value:
            last_step[value.tag] = event.step
            if value.tag not in self._kinds:
                self._kinds[value.tag] = tfevents.kind_of(value)
        return event

    def _grow(self, path: Path, nbytes: int, highest_step: int) -> None:
        self._marks[self.size + nbytes] = max(self._marks[self.size], highest_step)
        self._sizes[path.name] = self._sizes.get(path.name, 0) + nbytes
        self.size += nbytes
        if len(self._marks) > _MAX_MARKS:
            self._thin_marks()

    def _thin_marks(self) -> None:
        self._marks = {offset: self._marks[offset] for offset in _files.thinned(list(self._marks))}

    def _read(self, offset: int, sizes: Mapping[str, int]) -> Iterator[Any]:
        for name, size in sizes.items():
            if offset < size:
                for _, _, event in tfevents.read(self.directory / name, max(offset, 0), size):
                    yield event
            offset -= size

    def _paths(self) -> list[Path]:
        found = self.directory.glob("*tfevents*")
        return sorted(path for path in found if path.name != _FIRST_FILE and path.is_file())

    def _current_file(self) -> _files.AppendFile:
        """The file to append to.

        One that was removed while it is open comes back with what it held. If it was closed, it
        comes back empty, so that its name is not used again, and a new file is started.
        """
        file = self.file
        if file is not None and (file.is_open or file.path.exists() or file.append(b"")):
            return file
        return self._start_file([])

    def _start_file(self, records: Iterable[bytes | bytearray]) -> _files.AppendFile:
        # Readers go by the order of names, so this one must come last even if a clock is behind.
        stamps = [_STAMP.search(path.name) for path in self.directory.glob("*")]
        stamp = max([int(time.time()), *(int(match[1]) + 1 for match in stamps if match)])
        path = self.directory / f"events.out.tfevents.{stamp:010}.evbus.{os.getpid()}"
        head = [tfevents.file_header()]
        if not self.size:  # the Python server ignores a run's first marker, so give it a spare one
            head.append(tfevents.start_marker(0))
        self.directory.mkdir(parents=True, exist_ok=True)
        content = itertools.chain(map(tfevents.framed, head), records)
        _files.replace(path, content, temporary=".new")
        self.close()
        self.file = _files.AppendFile(path, of_lines=False)
        self._grow(path, self.file.append(b""), -1)
        return self.file


def _merged(events: Iterable[Any], added: list[Any]) -> Iterator[Any]:
    """`events`, with the `added` points put in so that each tag's steps still rise.

    An added point replaces one that its tag has at the same step.
    """
    points: dict[str, dict[int, Any]] = defaultdict(dict)
    for event in added:
        for value in event.summary.value:
            points[value.tag][event.step] = tfevents.with_values(event, [value])
    waiting = {tag: sorted(found.items(), reverse=True) for tag, found in points.items()}
    for event in events:
        values = event.summary.value
        for index in reversed(range(len(values) if waiting else 0)):
            if queue := waiting.get(tag := values[index].tag):
                while queue and queue[-1][0] <= event.step:
                    yield queue.pop()[1]
                if event.step in points[tag]:
                    del values[index]
                if not queue:
                    del waiting[tag]
        if values:
            yield event
    for queue in waiting.values():
        yield from (event for _, event in reversed(queue))
