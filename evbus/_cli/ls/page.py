"""The table that `evbus ls` prints, and its JSON."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from evbus._cli import configs, loading
from evbus._cli.incomplete import Incomplete, may_have
from evbus._cli.ls.listing import Listed
from evbus._cli.results import best_run, best_value, results_to_compare
from evbus._cli.screen import GAP, NO_VALUE, Screen, status_style
from evbus._core import text
from evbus._core.styles import BOLD, DIM, GREEN, PLAIN, RED, YELLOW, Line, Piece
from evbus._rundir.many import Entry
from evbus._values import best

_MOST_RESULTS: Final = 3  # unless the user has chosen some
_CONFIG_CELLS: Final = 32
_STATUS_CELLS: Final = 24
_NOTE_CELLS: Final = 300
_MOST_NAMED: Final = 8  # of the columns that don't fit

# The priorities of columns. A narrow terminal keeps those that come first here.
_ALWAYS, _ASKED_FOR, _FIRST_RESULT, _STEP, _CONFIG, _RESULT, _CLOCK = range(7)


class _Column(NamedTuple):
    title: str
    cells: list[Piece]
    align: str
    priority: int


def as_json(runs: list[Listed], names: list[str]) -> str:
    wanted, judged = set(names), list(filter(best.direction, names))
    listed = [
        {
            "path": str(entry.path),
            "status": entry.status,
            "error": entry.error,
            "step": entry.step,
            "config": entry.config,
            "last": {name: value for name, value in entry.last.items() if name in wanted},
            "best": {
                name: {"value": point[0], "step": point[1]}
                for name in judged
                if (point := entry.best(name))
            },
            **({"damage": entry.damage} if entry.damage else {}),
        }
        for entry in (run.entry for run in runs)
    ]
    # Parsing it again turns each NaN and infinity, wherever it is, into its name as a string.
    return json.dumps(json.loads(json.dumps(listed), parse_constant=str))


def page(
    runs: list[Listed], names: list[str], screen: Screen, are_chosen: bool, sort: str | None
) -> list[Line]:
    entries = [run.entry for run in runs]
    results = names if are_chosen else results_to_compare(names, entries, _MOST_RESULTS)
    if sort is not None and any(sort in run.entry.summaries for run in runs):
        results = list(dict.fromkeys([sort, *results]))
    first, later = (_ASKED_FOR, _ASKED_FOR) if are_chosen else (_FIRST_RESULT, _RESULT)
    columns = [
        _Column(
            "run", [(screen.fit(r.title, screen.width // 2), BOLD) for r in runs], "<", _ALWAYS
        ),
        _Column("status", [_status(run, screen) for run in runs], "<", _ALWAYS),
        _field("step", runs, "{:,}".format, _STEP),
        _field("age", runs, lambda seconds: text.duration(round(seconds)), _CLOCK),
        _field("pace", runs, text.duration, _CLOCK),
        *(_result(name, runs, later if n else first) for n, name in enumerate(results)),
    ]
    columns += _config(runs, {column.title for column in columns}, screen)
    columns = [
        c._replace(priority=_ALWAYS) if sort in (c.title, f"config.{c.title}") else c
        for c in columns
    ]
    shown, left_out = _fitting(columns, screen)
    rows = [[(c.title, DIM) for c in shown], *zip(*(c.cells for c in shown), strict=True)]
    head, *body = screen.table(rows, "".join(c.align for c in shown), shrink=range(len(shown)))
    lines = [head]
    for run, line in zip(runs, body, strict=True):
        lines += _with_note(line, run, screen)
    return [*lines, [], *_footer(runs, results, left_out, screen)]


def _status(run: Listed, screen: Screen) -> Piece:
    """The cause takes the place of `failed`."""
    error = run.entry.error
    cause = error and (error["type"] or error["signal"])
    return screen.fit(cause or run.outcome, _STATUS_CELLS), status_style(run.outcome)


def _field(key: str, runs: list[Listed], worded: Callable[[Any], str], priority: int) -> _Column:
    values = [run.fields[key] for run in runs]
    return _Column(
        key, [NO_VALUE if v is None else (worded(v), PLAIN) for v in values], ">", priority
    )


def _result(name: str, runs: list[Listed], priority: int) -> _Column:
    values = [s.last if (s := run.entry.summaries.get(name)) else None for run in runs]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    top = best_value(name, finite) if len(finite) > 1 else None

    def cell(value: float) -> Piece:
        style = f"{BOLD};{GREEN}" if value == top else PLAIN if math.isfinite(value) else RED
        return text.value_of(name, value), style

    return _Column(name, [NO_VALUE if v is None else cell(v) for v in values], ">", priority)


def _config(runs: list[Listed], taken: set[str], screen: Screen) -> list[_Column]:
    """A column for each key that differs. A damaged run has no config, so it does not count."""
    readable = [run for run in runs if not run.entry.damage]
    columns = []
    for difference in configs.differences(run.entry.config for run in readable):
        key = difference.key
        cells = (
            NO_VALUE if word is None else (screen.fit(word, _CONFIG_CELLS), PLAIN)
            for word in difference.worded()
        )
        column = [NO_VALUE if run.entry.damage else next(cells) for run in runs]
        columns.append(_Column(f"config.{key}" if key in taken else key, column, "<", _CONFIG))
    return columns


def _fitting(columns: list[_Column], screen: Screen) -> tuple[list[_Column], list[str]]:
    """The columns that there is room for, and the titles of the others."""
    room, kept = screen.width, set()
    for place, column in sorted(enumerate(columns), key=lambda each: each[1].priority):
        width = GAP + screen.widest([column.title, *(said for said, _ in column.cells)])
        if width <= room or column.priority == _ALWAYS:
            room -= width
            kept.add(place)
    return (
        [column for place, column in enumerate(columns) if place in kept],
        [column.title for place, column in enumerate(columns) if place not in kept],
    )


def _with_note(line: Line, run: Listed, screen: Screen) -> list[Line]:
    """What went wrong ends the row, so that `grep` finds both. A terminal has it underneath."""
    if not (said := run.trouble.text if run.trouble else run.entry.damage):
        return [line]
    said, style = " ".join(said.split()), YELLOW if run.entry.status == "interrupted" else RED
    indent = (" " * (2 * GAP if screen.is_terminal else GAP), PLAIN)
    note = [indent, (screen.crop(said, min(screen.width - 2 * GAP, _NOTE_CELLS)), style)]
    return [line, note] if screen.is_terminal else [line + note]


def _footer(
    runs: list[Listed], results: list[str], left_out: list[str], screen: Screen
) -> list[Line]:
    kinds = Counter(run.outcome for run in runs)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    lines = screen.paragraph([], f"{text.counted(len(runs), 'run')}: {counts}.")
    if len(runs) > 1 and (name := next(filter(best.direction, results), None)):
        lines += _best(runs, name, screen)
    if left_out:
        titles = text.listed(left_out, _MOST_NAMED)
        lines += screen.paragraph([], f"No room for {titles}. A pipe gets every column.", DIM)
    return lines


def _best(runs: list[Listed], name: str, screen: Screen) -> list[Line]:
    if not (found := best_run(name, [run.entry for run in runs])):
        return []
    index, value, step = found
    run = runs[index]
    said = f"Best {name}: {text.value_of(name, value)}, at step {step:,} of {run.title}"
    if _is_cut_short(run.entry, name, step):
        said += ", where the pass was cut short and covers only some batches"
    return screen.paragraph([], text.one_line(said), BOLD)


def _is_cut_short(entry: Entry, name: str, step: int) -> bool:
    """This reads the run whole, so it looks only if something went wrong at that very step."""
    ended_there = entry.status not in ("finished", "running") and step == entry.step
    is_suspect = ended_there or may_have(entry.path, step)
    return is_suspect and Incomplete(loading.load(entry.path)).has(name, step)
