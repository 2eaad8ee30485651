"""A run, as the subcommands read it. It loads NumPy, so import it once a subcommand runs."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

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
    """The run as it is at each `next`, which reads only what is new."""
    with explained(directory):
        reader = Reader(directory, attempt)
    while True:
        with explained(directory), ProgressLine() as line:
            history = reader.read(lambda done, total: line.show(_share_read(done, total)))
        yield history


def arrays(history: History, name: str) -> tuple[Ints, Floats, Floats]:
    """A series' steps, times and values, with no lists built. Don't write to them."""
    return history._series.arrays(name)


def last_points(history: History) -> dict[str, Point]:
    return {name: history._series.last(name) for name in history}


def attempts(history: History) -> list[Mapping[str, Any]]:
    """Those that are shown."""
    shown = history._shown
    return list(shown["attempts"] if shown is history._manifest else [shown])


def since_restart(attempts: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """One that trained from the beginning again has hidden all that came before it."""
    restarts = [at for at, each in enumerate(attempts) if each.get("replaces_from") == 0]
    return attempts[max(restarts, default=0) :]


def described(attempts: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The attempt whose times and verdict are shown.

    It is the latest, or a finished training that only finished evaluations have followed.
    """
    for attempt in attempts[::-1]:
        if attempt.get("status") != "finished":
            break
        if has_trained(attempt):
            return attempt
    return attempts[-1] if attempts else {}


def has_trained(attempt: Mapping[str, Any]) -> bool:
    """As opposed to only adding results. Of evbus 0.1's first attempts, only the verdict tells."""
    if "training" in attempt or "replaces_from" in attempt or stored_step_s([attempt]) is not None:
        return True
    return verdict(attempt)["kind"] not in ("unknown", "failed")


def diagnosis(attempt: Mapping[str, Any]) -> dict[str, Any]:
    """What it stored, with every key present and of its type. Unknown totals are 0."""
    stored = _mapping(attempt.get("diagnosis"))
    ranks = stored.get("ranks")
    return {
        "wall_s": _seconds(stored.get("wall_s")) or 0.0,
        "overhead_s": _seconds(stored.get("overhead_s")) or 0.0,
        "parts": _times(stored.get("parts")),
        "spans": _times(stored.get("spans")),
        "ranks": [
            {"rank": each["rank"], "phases": _times(each.get("phases"))}
            for each in map(_mapping, ranks if isinstance(ranks, list) else [])
            if type(each.get("rank")) is int
        ],
        "verdict": verdict(attempt),
    }


def verdict(attempt: Mapping[str, Any]) -> dict[str, Any]:
    stored = _mapping(_mapping(attempt.get("diagnosis")).get("verdict"))
    kind, text, rank = stored.get("kind"), stored.get("text"), stored.get("rank")
    if not (isinstance(kind, str) and isinstance(text, str)):
        return {"kind": "unknown", "text": "No diagnosis is stored for this run.", "rank": None}
    return {"kind": kind, "text": text, "rank": rank if type(rank) is int else None}


def stored_step_s(attempts: Sequence[Mapping[str, Any]]) -> float | None:
    """The step time that the verdict quotes, from the latest attempt that trained."""
    stored = (_seconds(_mapping(each.get("diagnosis")).get("step_s")) for each in attempts[::-1])
    return next((seconds for seconds in stored if seconds is not None), None)


def code(history: History) -> tuple[dict[str, Any], dict[str, str]]:
    """The `git` state and the `packages` that the run stored. Each is empty if it stored none."""
    git, packages = (_mapping(history._shown.get(key)) for key in ("git", "packages"))
    return (
        dict(git) if isinstance(git.get("commit"), str) else {},
        {name: str(version) for name, version in packages.items()},
    )


def commit(history: History) -> str:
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


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _times(stored: object) -> dict[str, float]:
    times = {name: _seconds(value) for name, value in _mapping(stored).items()}
    return {name: seconds for name, seconds in times.items() if seconds is not None}


def _seconds(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e18 else None
