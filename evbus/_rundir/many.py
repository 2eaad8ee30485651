"""The runs below a folder: finding them, and what each one's manifest and summary say."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from evbus._core import cause, text
from evbus._core.warn import warn
from evbus._rundir import lines, manifest, reader, summary, summary_files
from evbus._rundir.history import History
from evbus._values.best import Summary
from evbus.sinks._config import flatten

if TYPE_CHECKING:
    import pandas

_OWN_FOLDERS: Final = ("ranks", "tensorboard", "comet", "wandb")  # of a run, and not searched
_FIRST_BYTES: Final = b'{"_step":'


def find(folder: Path) -> list[Path]:
    """The runs at and below `folder`, in the order of their names, with `run2` before `run10`.

    Hidden folders are left out. A link counts if it leads straight to a run that was not found
    otherwise. No other link is followed, as it may lead to a data set or in a circle.
    """
    found: list[Path] = []
    links: list[Path] = []
    waiting = [folder]
    while waiting:
        parent = waiting.pop()
        try:
            with os.scandir(parent) as listing:
                inside = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError as error:
            if parent is folder:
                raise
            warn(f"cannot look for runs in {parent} ({error.strerror})")
            continue
        if is_run := _is_run(parent):
            found.append(parent)
        for entry in inside:
            if entry.is_symlink():
                links.append(parent / entry.name)
            elif entry.is_dir() and not (is_run and entry.name in _OWN_FOLDERS):
                waiting.append(parent / entry.name)
    if links := sorted(filter(_is_run, links)):
        found = distinct(found + links)
    return sorted(found, key=lambda path: [text_order(part) for part in path.parts])


def distinct(paths: Sequence[Path]) -> list[Path]:
    """The first path to each folder."""
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


def text_order(name: str) -> list[tuple[str, float]]:
    """A sort key that compares the numbers in a name as numbers."""
    pieces = re.findall(r"([^0-9]*)([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?|\Z)", name)
    return [(word, float(number or -1)) for word, number in pieces] + [(name, 0)]


def _is_run(folder: Path) -> bool:
    """A run that has lost its `run.json` counts too, so that it is listed as damaged."""
    if os.path.exists(folder / manifest.NAME):
        return True
    try:
        with (folder / lines.NAME).open("rb") as file:
            return file.read(len(_FIRST_BYTES)) == _FIRST_BYTES
    except OSError:
        return False


class Entry(NamedTuple):
    """A run in a list. One that cannot be read has the status `damaged`, and `damage` says why."""

    path: Path
    status: str
    error: cause.Cause | None
    config: dict[str, Any]
    attempts: list[dict[str, Any]]
    summaries: Mapping[str, Summary]
    step: int | None
    damage: str | None = None

    @property
    def last(self) -> dict[str, float]:
        return {name: each.last for name, each in self.summaries.items()}

    def best(self, name: str) -> tuple[float, int] | None:
        """The best value and its step, if the run has the name and it tells which way is better."""
        return self.summaries[name].best(name) if name in self.summaries else None


def entry(path: Path) -> Entry:
    try:
        run = reader.with_true_status(path)
        summaries = summary.load(path)
    except (OSError, ValueError, RuntimeError) as error:
        return Entry(path, "damaged", None, {}, [], {}, None, str(error))
    summary_files.warn_of_changes(path, run, lambda: summary.last_steps(summaries))
    return Entry(
        path,
        run.get("status", "killed"),
        cause.stored(run.get("error")),
        run.get("config", {}),
        run["attempts"],
        summaries,
        max((each.last_step for each in summaries.values()), default=0),
    )


def records(entries: Sequence[Entry], taken: Collection[str]) -> list[dict[str, Any]]:
    """Each run's config and last values in one flat dict, whose keys mean the same in all.

    A name that is `taken` gets `last.` in front. A config key that is taken, or that some run has
    logged as a name, gets `config.`.
    """
    names = {*taken, *(name for each in entries for name in each.summaries)}
    return [
        {f"config.{key}" if key in names else key: value for key, value in flatten(each.config)}
        | {f"last.{name}" if name in taken else name: value for name, value in each.last.items()}
        for each in entries
    ]


class Runs(Mapping[str, History]):
    """By relative path, what `read` gives. A run is read each time that it is asked for."""

    def __init__(self, folder: Path) -> None:
        if not folder.exists():
            raise FileNotFoundError(f"{folder} does not exist; pass a folder that holds runs")
        if not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file; pass a folder that holds runs")
        self._folder = folder
        self._paths = {p.relative_to(folder).as_posix(): p.absolute() for p in find(folder)}

    def __getitem__(self, name: str) -> History:
        if name not in self._paths:
            hint = text.suggest(name, list(self), "a key is a path relative to it, as a str")
            raise KeyError(f"{self._folder} has no run {name!r}{hint}")
        return reader.load(self._paths[name], None)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<{text.counted(len(self), 'run')} in {self._folder}>"

    def to_pandas(self) -> pandas.DataFrame:
        """A row per run, indexed by path: `status`, `step`, `error`, its config and last values."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas() needs pandas; run: pip install pandas") from None
        entries = [entry(path) for path in self._paths.values()]
        index = pandas.Index(list(self), name="path")
        own: dict[str, Any] = {
            "status": [each.status for each in entries],
            "step": pandas.array([each.step for each in entries], "Int64"),
            "error": [
                cause.describe(each.error) if each.error else each.damage for each in entries
            ],
        }
        exact = pandas.DataFrame(records(entries, ["path", *own]), index, dtype=object)
        rest = exact.apply(lambda each: each if _has_long_int(each) else each.infer_objects())
        logged = {name for each in entries for name in each.summaries}
        config_first = sorted(rest.columns, key=lambda key: key.removeprefix("last.") in logged)
        return pandas.concat([pandas.DataFrame(own, index), rest[config_first]], axis=1)


def _has_long_int(values: Iterable[object]) -> bool:
    """Whether a float would round one of the values, such as a 64-bit seed.

    pandas makes floats of a column of integers if some run lacks a value.
    """
    return any(isinstance(value, int) and float(value) != value for value in values)
