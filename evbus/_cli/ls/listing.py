"""Which runs `evbus ls` lists, and in what order."""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

from evbus._cli import choosing, configs, loading, pace, trouble
from evbus._cli.attempts import latest_step_s, since_restart
from evbus._cli.errors import CommandError
from evbus._core import text
from evbus._rundir import many, reader
from evbus._values.names import STEP_TIME

_OWN_KEYS: Final = ("path", "status", "step", "age", "pace")
_EXPONENT: Final = re.compile(r"\d+e-\d+")  # which PyYAML reads as text
_FLOAT32_ROUNDING: Final = 2.0**-24


class Listed(NamedTuple):
    title: str
    entry: many.Entry
    trouble: trouble.Trouble | None
    outcome: str
    fields: dict[str, Any]  # what `--sort` and `--where` can name


def gather(directories: Sequence[str]) -> list[Listed]:
    folders = [Path(os.path.expanduser(each)) for each in directories]
    for folder in folders:
        if not os.path.exists(folder):
            raise CommandError(f"{folder} does not exist; give a folder that holds runs")
    if not any(map(os.path.isdir, folders)):  # but `runs/*` may well match a file or two
        raise CommandError(f"{folders[0]} is a file; give a folder that holds runs")
    with loading.explained(folders[0]):
        paths = [path for folder in folders if folder.is_dir() for path in many.find(folder)]
        entries = [many.entry(p) for p in (many.distinct(paths) if len(folders) > 1 else paths)]
        paces = [_step_s(entry) for entry in entries]
    now, runs = time.time(), []
    for entry, step_s, fields in zip(entries, paces, many.records(entries, _OWN_KEYS), strict=True):
        is_inside = len(folders) == 1 and entry.path != folders[0]
        title = str(entry.path.relative_to(folders[0]) if is_inside else entry.path)
        found = trouble.find(entry.status, entry.error, entry.attempts, entry.last)
        outcome = trouble.outcome(entry.status, found)
        fields |= {"path": title, "status": outcome, "step": entry.step}
        fields |= {"age": _age_s(entry, now), "pace": step_s}
        runs.append(Listed(title, entry, found, outcome, fields))
    return runs


def chosen(runs: list[Listed], conditions: Sequence[tuple[str, str]]) -> list[Listed]:
    """A run must meet a condition on each key. Several on one key are alternatives."""
    wanted: dict[str, list[str]] = {}
    for key, value in conditions:
        # Where `lr` is both logged and configured, a condition means the config's.
        is_shadowed = any(f"config.{key}" in run.fields for run in runs) and key not in _OWN_KEYS
        key = _field_for("--where", f"config.{key}" if is_shadowed else key, runs)
        wanted.setdefault(key, []).append(value)
    return [
        run
        for run in runs
        if all(any(_has(run, key, value) for value in values) for key, values in wanted.items())
    ]


def in_order(
    runs: list[Listed], found: list[Listed], key: str | None, *, reverse: bool
) -> list[Listed]:
    """Runs that lack the key, or have a NaN there, come last either way."""
    if key is None:
        return runs[::-1] if reverse else runs
    key = _field_for("--sort", key, found)
    keyed = [(_sort_key(run.fields.get(key)), run) for run in runs]
    ordered = sorted((each for each in keyed if each[0]), key=lambda each: each[0], reverse=reverse)
    return [run for _, run in ordered] + [run for sort_key, run in keyed if not sort_key]


def names(runs: list[Listed], found: list[Listed], patterns: Sequence[str]) -> list[str]:
    """The names of `runs` that `patterns` match. Each pattern must match in some run `found`."""
    if found:
        choosing.require_match(patterns, choosing.names_of(run.entry for run in found))
    return choosing.ordered(choosing.names_of(run.entry for run in runs), patterns)


def _age_s(entry: many.Entry, now: float) -> float | None:
    started = since_restart(entry.attempts)[0].get("started") if entry.attempts else None
    return max(now - started, 0.0) if started else None


def _step_s(entry: many.Entry) -> float | None:
    stored = latest_step_s(entry.attempts)
    if stored is None and STEP_TIME in entry.summaries:
        # The run is a few seconds old, or from a release that stored no pace.
        with suppress(OSError, ValueError, RuntimeError):
            return pace.typical(reader.load(entry.path, None), STEP_TIME)
    return stored


def _field_for(option: str, key: str, runs: list[Listed]) -> str:
    """The field that the user means by `key`, or an error with a hint."""
    for each in key, key.removeprefix("config."):
        if not runs or any(each in run.fields for run in runs):
            return each
    known = list(dict.fromkeys(each for run in runs for each in run.fields))
    close = [each for each in known if each.endswith(f".{key}")]
    otherwise = "--json lists the names and the config keys"
    hint = f"; did you mean {close[0]!r}?" if close else text.suggest(key, known, otherwise)
    raise CommandError(f"no run has {key!r} for {option}{hint}")


def _has(run: Listed, key: str, wanted: str) -> bool:
    """Whether the run meets one condition of `--where`.

    `1e-3` matches 0.001, `True` matches true, and a string needs no quotes.
    """
    if key == "status" and run.trouble:  # as the table shows it, or by its kind
        error = run.entry.error
        shown = [*run.trouble.kinds, *([error["type"], error["signal"]] if error else [])]
        return wanted in (*shown, run.outcome)
    if key not in run.fields:
        return False
    value = run.fields[key]
    if value is None or isinstance(value, bool):
        return wanted.lower() in (str(value).lower(), configs.spelled(value))
    with suppress(ValueError):
        if isinstance(value, float) or (isinstance(value, str) and _EXPONENT.fullmatch(value)):
            ours, theirs = float(value), float(wanted)
            is_close = math.isclose(ours, theirs, rel_tol=_FLOAT32_ROUNDING)
            return is_close or (math.isnan(ours) and math.isnan(theirs))
    with suppress(ValueError, RecursionError):
        return value == wanted or bool(value == json.loads(wanted))
    return False


def _sort_key(value: object) -> tuple[Any, ...]:
    """Numbers come before text. The key is empty for None and NaN, which have no place."""
    if isinstance(value, str) and _EXPONENT.fullmatch(value):
        value = float(value)
    if isinstance(value, int | float):
        return () if value != value else (0, value)
    if value is None:
        return ()
    return 1, many.text_order(value if isinstance(value, str) else configs.spelled(value))
