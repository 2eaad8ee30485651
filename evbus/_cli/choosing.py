"""Which of a run's names are shown, and in what order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Final

from evbus._cli.errors import CommandError
from evbus._core import text
from evbus._rundir.many import Entry
from evbus._subscribers.prominence import is_loss

MOST_NAMES: Final = 30  # that a page lists, unless the user has chosen some

# The first parts of the names that evbus measures itself, in the order that they are listed.
_MEASURED: Final = ("rate", "time", "span", "device", "system", "layers")


def require_match(patterns: Sequence[str], known: list[str]) -> None:
    for pattern in patterns:
        if not any(text.matches(name, [pattern]) for name in known):
            hint = text.suggest(pattern, known, "list them all with --names '*'")
            raise CommandError(f"no name matches {pattern!r}{hint}")


def is_measured(name: str) -> bool:
    """Whether evbus measured this series itself. Otherwise the program logged it."""
    group, slash, _ = name.partition("/")
    return (
        text.is_duration(name)
        if group in ("time", "device")
        else bool(slash) and group in _MEASURED
    )


def logged(names: Iterable[str]) -> list[str]:
    """The names that the program logged."""
    return [name for name in names if not is_measured(name)]


def names_of(runs: Iterable[Entry]) -> list[str]:
    """Each name that any of the runs has, in the order that they first appear."""
    return list(dict.fromkeys(name for run in runs for name in run.summaries))


def ordered(names: Iterable[str], patterns: Sequence[str] = ()) -> list[str]:
    """The program's losses, then its other names, then what evbus measured.

    Among the program's, those under `train/` come last. Ties keep the order given. With
    `patterns`, only the names that match one are kept.
    """

    def place(name: str) -> tuple[int, bool, bool, bool]:
        group = name.partition("/")[0]
        if is_measured(name):
            return 1 + _MEASURED.index(group), False, False, "/train/" not in name
        return 0, name.rpartition("/")[2].lower() != "loss", not is_loss(name), group == "train"

    return sorted((n for n in names if not patterns or text.matches(n, patterns)), key=place)
