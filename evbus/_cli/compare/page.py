"""The table that `evbus compare` prints."""

from __future__ import annotations

import json
import math
from typing import Final

from evbus._cli.overview import MOST_NAMES, STEP_TIME, Overview, formatted, is_ours, ordered
from evbus._cli.screen import BOLD, DIM, GREEN, PLAIN, RED, Line, Piece, Screen
from evbus._cli.show.page import more_names
from evbus._core.breakdown import MOST_LISTED, longest_first
from evbus._core.text import duration
from evbus.sinks._config import leaves

_Row = list[Piece]

_MISSING: Final = ("-", DIM)
_BLANK: Final = ("", PLAIN)
_UNSEEN: Final = 0.0005
_NOTABLE: Final = 0.02  # a smaller change of pace gets no color
_PACE: Final = {
    "step": STEP_TIME,
    "data": "time/train/data",
    "model": "time/train/model",
    "step on the device": "device/train/step",
}


def page(a: Overview, b: Overview, screen: Screen) -> list[Line]:
    names = ordered(dict.fromkeys([*a.names, *b.names]))
    names = names if a.patterns else [name for name in names if not is_ours(name)]
    most = len(names) if a.patterns else MOST_NAMES
    sections = {
        "": _runs(a, b),
        "Pace of a typical step": _pace(a, b),
        "Last values": [_value(name, a, b) for name in names[:most]],
        "Where the time went": _times(a, b),
    }
    # One table, so that the columns line up through all sections.
    rows = [row for section in sections.values() for row in section]
    table = iter(screen.table(rows, "<>>>", shrink=[0, 1, 2]))
    lines: list[Line] = [
        [(f"{letter}  ", DIM), (screen.fit(run.title, screen.width - 3), BOLD)]
        for letter, run in (("A", a), ("B", b))
    ]
    for title, section in sections.items():
        if section:
            lines += screen.heading(title) if title else [[]]
            lines += [next(table) for _ in section]
            lines += more_names(len(names) - most, screen) if title == "Last values" else []
    return lines + screen.heading("Config differences") + _config(a, b, screen)


def _runs(a: Overview, b: Overview) -> list[_Row]:
    def column(run: Overview) -> list[Piece]:
        return [
            run.styled_status(),
            (f"{run.step:,}", PLAIN),
            _MISSING if run.elapsed_s is None else (duration(run.elapsed_s), PLAIN),
            (f"{len(run.history.alerts):,}", PLAIN),
            (run.verdict["kind"], PLAIN),
        ]

    titles = ("status", "last step", "elapsed", "alerts", "verdict")
    return [
        [_BLANK, ("A", BOLD), ("B", BOLD), ("change", BOLD)],
        *([(t, PLAIN), x, y, _BLANK] for t, x, y in zip(titles, column(a), column(b), strict=True)),
    ]


def _pace(a: Overview, b: Overview) -> list[_Row]:
    rows = [_row(t, name, a.typical(name), b.typical(name), better=-1) for t, name in _PACE.items()]
    for name in dict.fromkeys([*a.history, *b.history]):
        if name.startswith("rate/train/"):
            title = f"{name.removeprefix('rate/train/')} a second"
            rows.append(_row(title, name, a.typical_rate(name), b.typical_rate(name), better=1))
    return [row for row in rows if row[1:3] != [_MISSING, _MISSING]]


def _value(name: str, a: Overview, b: Overview) -> _Row:
    x, y = (run.last[name].value if name in run.last else None for run in (a, b))
    return _row(name, name, x, y, better=0)


def _row(title: str, name: str, x: float | None, y: float | None, *, better: int) -> _Row:
    """`better` is the sign of a change for the better, or 0 where only the user knows."""
    cells = [_MISSING if value is None else (formatted(name, value), PLAIN) for value in (x, y)]
    if not x or y is None or not _UNSEEN <= abs(change := (y - x) / abs(x)) < math.inf:
        return [(title, PLAIN), *cells, _BLANK]
    gain = change * better
    style = GREEN if gain > _NOTABLE else RED if gain < -_NOTABLE else PLAIN
    shown = f"{change:+.1%}" if abs(change) < 10 else f"{y / x:.3g}x"
    return [(title, PLAIN), *cells, (shown, style)]


def _times(a: Overview, b: Overview) -> list[_Row]:
    def cell(run: Overview, seconds: float | None) -> Piece:
        if seconds is None or not run.wall_s:
            return _MISSING
        return f"{duration(seconds)} {seconds / run.wall_s:>6.1%}", PLAIN

    entries = []
    for key, prefix, most in ("parts", "", None), ("spans", "span ", MOST_LISTED):
        xs, ys = a.diagnosis[key], b.diagnosis[key]
        names = longest_first({name: xs.get(name, 0) + ys.get(name, 0) for name in {**xs, **ys}})
        entries += [(prefix + name, xs.get(name), ys.get(name)) for name in names[:most]]
    return [
        [(title, PLAIN), cell(a, x), cell(b, y), _row(title, "", x, y, better=0)[-1]]
        for title, x, y in entries
    ]


def _config(a: Overview, b: Overview, screen: Screen) -> list[Line]:
    xs, ys = (_as_json(run.history.config) for run in (a, b))
    rows = [
        [
            (".".join(key), PLAIN),
            *((each[key], PLAIN) if key in each else _MISSING for each in (xs, ys)),
        ]
        for key in {**xs, **ys}
        if xs.get(key) != ys.get(key)
    ]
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


def _as_json(config: object) -> dict[tuple[str, ...], str]:
    """Each leaf as JSON, which tells 1 from "1" and from true."""
    found = leaves(config) if isinstance(config, dict) else [((), config)]
    return {path: json.dumps(leaf, ensure_ascii=False, sort_keys=True) for path, leaf in found}
