"""The table that `evbus compare` prints."""

from __future__ import annotations

import math
from typing import Final

import numpy as np

from evbus._cli import choosing, configs, families, loading, pace
from evbus._cli.incomplete import MARK
from evbus._cli.loading import COMMIT_LENGTH
from evbus._cli.overview import Overview
from evbus._cli.screen import NO_VALUE, Screen, status_style
from evbus._cli.show.page import more_names, trouble_lines
from evbus._core.breakdown import MOST_LISTED, longest_first
from evbus._core.styles import BOLD, DIM, GREEN, PLAIN, RED, Line, Piece
from evbus._core.text import duration, value_of
from evbus._rundir.arrays import Ints
from evbus._values.names import STEP_TIME

_Row = list[Piece]

_BLANK: Final = ("", PLAIN)
_LEAST_SHOWN: Final = 0.0005  # a smaller change would read as 0.0%
_NOTABLE: Final = 0.02  # a smaller change of pace gets no color
_PACE: Final = {
    "step": STEP_TIME,
    "data": "time/train/data",
    "model": "time/train/model",
    "step on the device": "device/train/step",
}


def page(a: Overview, b: Overview, screen: Screen) -> list[Line]:
    names = choosing.ordered(dict.fromkeys([*a.names, *b.names]))
    if not a.patterns:
        singles, found = families.split(choosing.logged(names))
        names = singles + families.members(found)
    step = min(a.step, b.step)
    values = f"Values at step {step:,}"
    values += ", the last that both reached" if a.step != b.step and screen.width > 55 else ""
    most = len(names) if a.patterns else choosing.MOST_NAMES
    sections = {
        "": _runs(a, b),
        "Pace of a typical step": _pace(a, b),
        values: [_value(name, a, b, step) for name in names[:most]],
        "Where the time went": _times(a, b),
    }
    # One table, so that the columns line up through all sections.
    rows = [row for section in sections.values() for row in section]
    table = iter(screen.table(rows, "<>>>", shrink=[0, 1, 2]))
    lines: list[Line] = []
    for letter, run in ("A", a), ("B", b):
        lines.append([(f"{letter}  ", DIM), (screen.fit(run.title, screen.width - 3), BOLD)])
        lines += trouble_lines(run, screen, [("   ", PLAIN)])
    for title, section in sections.items():
        if section:
            lines += screen.heading(title) if title else [[]]
            lines += [next(table) for _ in section]
            lines += more_names(len(names) - most, screen) if title == values else []
    if code := _code(a, b):
        lines += screen.heading("Code differences") + _differences(code, screen)
    config = [
        [
            (key, PLAIN),
            *(NO_VALUE if v is configs.MISSING else (configs.spelled(v), PLAIN) for v in pair),
        ]
        for key, pair in configs.differences([a.history.config, b.history.config])
    ]
    return lines + screen.heading("Config differences") + _differences(config, screen)


def _runs(a: Overview, b: Overview) -> list[_Row]:
    def column(run: Overview) -> list[Piece]:
        return [
            (run.outcome, status_style(run.outcome)),
            (f"{run.step:,}", PLAIN),
            NO_VALUE if run.elapsed_s is None else (duration(run.elapsed_s), PLAIN),
            (f"{len(run.history.alerts):,}", PLAIN),
            (run.verdict.kind, PLAIN),
        ]

    titles = ("status", "last step", "elapsed", "alerts", "verdict")
    rows = [
        [_BLANK, ("A", BOLD), ("B", BOLD), ("change", BOLD)],
        *([(t, PLAIN), x, y, _BLANK] for t, x, y in zip(titles, column(a), column(b), strict=True)),
    ]
    ranks = [run.main_attempt.get("environment", {}).get("world_size") for run in (a, b)]
    if all(ranks) and ranks[0] != ranks[1]:
        rows.append([("ranks", PLAIN), *((str(each), PLAIN) for each in ranks), _BLANK])
    if len(a.attempts) > 1 or len(b.attempts) > 1:
        which = [
            (f"{r.main_attempt.get('attempt', 1)} of {len(r.attempts)}", PLAIN) for r in (a, b)
        ]
        rows.append([("timed attempt", PLAIN), *which, _BLANK])
    return rows


def _pace(a: Overview, b: Overview) -> list[_Row]:
    rows = []
    for title, name in _PACE.items():
        x, y = (pace.typical(run.history, name) for run in (a, b))
        rows.append(_row(title, name, x, y, better=-1))
    for name in dict.fromkeys([*a.history, *b.history]):
        if name.startswith("rate/train/"):
            counted = name.removeprefix("rate/train/")
            title = "MFU" if counted == "mfu" else f"{counted} a second"
            x, y = (pace.typical_rate(run.history, name) for run in (a, b))
            rows.append(_row(title, name, x, y, better=1))
    return [row for row in rows if row[1:3] != [NO_VALUE, NO_VALUE]]


def _value(name: str, a: Overview, b: Overview, step: int) -> _Row:
    """A name's row. Its title names the steps that are compared, unless both are `step`."""
    logged = [loading.curve(run.history, name)[0] for run in (a, b) if name in run.history]
    step_a, step_b = _steps_to_compare(logged[0], logged[-1], step)
    title = name if step_a == step_b == step else f"{name} at {step_a:,}"
    title += f" and {step_b:,}" if step_a != step_b else ""
    sides = ("A", a, step_a), ("B", b, step_b)
    cut = " and ".join(letter for letter, run, at in sides if run.incomplete.has(name, at))
    title += f" ({cut} {MARK})" if cut else ""
    row = _row(title, name, _value_at(a, name, step_a), _value_at(b, name, step_b))
    return row if step_a == step_b and not cut else [*row[:-1], _BLANK]


def _steps_to_compare(steps_a: Ints, steps_b: Ints, step: int) -> tuple[int, int]:
    """The last step that both runs have, or else each run's last up to `step`, or its first."""
    step_a, step_b = (
        int(steps[max(int(steps.searchsorted(step, "right")) - 1, 0)])
        for steps in (steps_a, steps_b)
    )
    if step_a != step_b:
        shared = np.intersect1d(steps_a, steps_b, assume_unique=True)
        # Two schedules may meet only near the start, which says nothing of how the runs ended.
        if len(shared) and 2 * shared[-1] >= min(step_a, step_b):
            return int(shared[-1]), int(shared[-1])
    return step_a, step_b


def _value_at(run: Overview, name: str, step: int) -> float | None:
    if name not in run.history:
        return None
    steps, values = loading.curve(run.history, name)
    return values.item(steps.searchsorted(step))


def _row(title: str, name: str, x: float | None, y: float | None, *, better: int = 0) -> _Row:
    cells = [NO_VALUE if value is None else (value_of(name, value), PLAIN) for value in (x, y)]
    return [(title, PLAIN), *cells, _change(x, y, better=better)]


def _change(x: float | None, y: float | None, *, better: int = 0) -> Piece:
    """`better` is the sign of a change for the better, or 0 where only the user knows."""
    if not x or y is None or not _LEAST_SHOWN <= abs(change := (y - x) / abs(x)) < math.inf:
        return _BLANK
    gain = change * better
    style = GREEN if gain > _NOTABLE else RED if gain < -_NOTABLE else PLAIN
    shown = f"{change:+.1%}" if abs(change) < 10 else f"{y / x:.3g}x"
    return shown, style


def _times(a: Overview, b: Overview) -> list[_Row]:
    def cell(run: Overview, seconds: float | None) -> Piece:
        if seconds is None or not run.wall_s:
            return NO_VALUE
        return f"{duration(seconds)} {seconds / run.wall_s:>6.1%}", PLAIN

    entries = []
    for xs, ys, prefix, most in (
        (a.diagnosis.parts, b.diagnosis.parts, "", None),
        (a.diagnosis.spans, b.diagnosis.spans, "span ", MOST_LISTED),
    ):
        names = longest_first({name: xs.get(name, 0) + ys.get(name, 0) for name in {**xs, **ys}})
        entries += [(prefix + name, xs.get(name), ys.get(name)) for name in names[:most]]
    return [[(title, PLAIN), cell(a, x), cell(b, y), _change(x, y)] for title, x, y in entries]


def _code(a: Overview, b: Overview) -> list[_Row]:
    """The differences in git state and packages, where both runs have recorded them."""
    (git_a, packages_a), (git_b, packages_b) = (loading.code(run.history) for run in (a, b))
    found: list[tuple[str, object, object]] = []
    if git_a and git_b:
        if git_a["commit"] != git_b["commit"]:
            found.append(
                ("commit", git_a["commit"][:COMMIT_LENGTH], git_b["commit"][:COMMIT_LENGTH])
            )
        if git_a.get("branch") != git_b.get("branch"):
            found.append(("branch", git_a.get("branch"), git_b.get("branch")))
        if git_a.get("dirty") or git_b.get("dirty"):  # two dirty trees may differ too
            x, y = ("yes" if git.get("dirty") else "no" for git in (git_a, git_b))
            found.append(("uncommitted changes", x, y))
    if packages_a and packages_b:
        pairs = ((n, packages_a.get(n), packages_b.get(n)) for n in sorted(packages_a | packages_b))
        found += [(name, x, y) for name, x, y in pairs if x != y]
    return [[NO_VALUE if each is None else (str(each), PLAIN) for each in row] for row in found]


def _differences(rows: list[_Row], screen: Screen) -> list[Line]:
    if not rows:
        return [[("  None.", DIM)]]
    # A value that was cut to fit could lose the very part that differs.
    room = screen.width // 3 - 2
    short, long = [], []
    for row in rows:
        if all(screen.fit(text, room) == screen.text(text) for text, _ in row):
            short.append(row)
            continue
        long += screen.paragraph([("  ", PLAIN)], *row[0])
        for letter, cell in zip("AB", row[1:], strict=True):
            long += screen.paragraph([(f"    {letter}  ", BOLD)], *cell)
    header = [[_BLANK, ("A", BOLD), ("B", BOLD)]] if short else []
    return screen.table(header + short, "<<<", shrink=[0]) + long
