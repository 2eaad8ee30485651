"""Reading a run for the subcommands, and the parts of a `History` that are not public.

This module loads NumPy, so import it only once a subcommand runs.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from evbus._cli.attempts import Attempt, as_mapping
from evbus._cli.errors import CommandError
from evbus._cli.progress import ProgressLine
from evbus._core.text import one_line
from evbus._rundir.arrays import Floats, Ints
from evbus._rundir.columns import Point
from evbus._rundir.history import History
from evbus._rundir.reader import Reader

COMMIT_LENGTH = 10


def load(directory: str | os.PathLike[str], attempt: int | None = None) -> History:
    """`evbus.read`, with each problem as one line."""
    return next(readings(directory, attempt))


def readings(directory: str | os.PathLike[str], attempt: int | None = None) -> Iterator[History]:
    """Yield the run as it is now, again and again. Only the new lines are read each time."""
    with explained(directory):
        reader = Reader(directory, attempt)
    while True:
        with explained(directory), ProgressLine() as line:
            history = reader.read(lambda done, total: line.show(_share_read(done, total)))
        yield history


def arrays(history: History, name: str) -> tuple[Ints, Floats, Floats]:
    """A series' steps, times and values, with no lists built. Don't write to them."""
    return history._columns.arrays(name)


def curve(history: History, name: str) -> tuple[Ints, Floats]:
    """A series' steps and values."""
    steps, _, values = arrays(history, name)
    return steps, values


def last_points(history: History) -> dict[str, Point]:
    return {name: history._columns.last(name) for name in history}


def shown_attempts(history: History) -> list[Attempt]:
    """All attempts, or only the one that `--attempt` has chosen."""
    return all_attempts(history) if history._shown is history._manifest else [history._shown]


def all_attempts(history: History) -> list[Attempt]:
    return list(history._manifest["attempts"])


def code(history: History) -> tuple[dict[str, Any], dict[str, str]]:
    """The `git` state and the `packages` that the run stored. Each is empty if it stored none."""
    git, packages = (as_mapping(history._shown.get(key)) for key in ("git", "packages"))
    return (
        dict(git) if isinstance(git.get("commit"), str) else {},
        {name: str(version) for name, version in packages.items()},
    )


def commit_words(history: History) -> str:
    """Such as `commit 0123456789 on main`. It is empty if the run stored none."""
    if not (git := code(history)[0]):
        return ""
    branch = f" on {git['branch']}" if git.get("branch") else ""
    changes = ", with uncommitted changes" if git.get("dirty") else ""
    return f"commit {git['commit'][:COMMIT_LENGTH]}{branch}{changes}"


def _share_read(done: int, total: int) -> str:
    return f"reading {total / 1e6:,.0f} MB: {min(done / total, 1):.0%}"


@contextmanager
def explained(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Turn an error in reading into a `CommandError`, and each warning into a line on stderr."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            yield
        except OSError as error:
            if error.strerror is None:
                raise CommandError(str(error)) from None
            path = error.filename or directory
            raise CommandError(f"cannot read {path} ({error.strerror})") from None
        except (ValueError, RuntimeError) as error:
            raise CommandError(str(error)) from None
    for message in dict.fromkeys(str(warning.message) for warning in warned):
        print(one_line(message), file=sys.stderr)
