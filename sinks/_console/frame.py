"""What the live display looks like: a `Status` as lines that fit a given size.

This uses rich's cell widths, not its tables, which cost milliseconds a frame that the
training thread would wait for. No text passes through markup.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from evbus._core.styles import BOLD, CYAN, DIM, MAGENTA, PLAIN, YELLOW, Line, painted
from evbus._core.text import duration, one_line

_NOTE_STYLES = {"alert": YELLOW, "summary": BOLD}

_MAX_METRIC_ROWS = 4
_MAX_METRICS = 40
_MAX_LABEL = 12
_MAX_NAME = 32
_VALUE_WIDTH = 9  # fits 1.234e-05, so columns stand still while values change
_GAP = "  "


class Bar(NamedTuple):
    """How far one loop has come."""

    split: str
    done: int
    total: int | None
    eta_s: float | None
    pace: str  # such as "12.3 ms/step  2,601 samples/s"; empty while unknown


class Status(NamedTuple):
    """One frame: training, any pass under way, and the user's values by name."""

    bars: Sequence[Bar]
    values: Sequence[tuple[str, str]]

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Status:
        return cls([Bar(**loop) for loop in data["loops"]], data["values"])


class Painter:
    """Lays out and styles text for one terminal."""

    def __init__(self, encoding: str, *, color: bool) -> None:
        self._encoding = encoding
        self._has_color = color
        glyphs = "━╸─…" if encoding.lower().startswith("utf") else "=>-~"
        self._full, self._half, self._empty, self._ellipsis = tuple(glyphs)
        cell_len("\u4e00")  # rich imports its width tables on first use: not on the worker thread

    def encodable(self, text: str) -> str:
        """Text as it will be written, which is what must be measured."""
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def heading(self, kind: str, text: str) -> str:
        """Style the first line of a note."""
        return painted(text, _NOTE_STYLES.get(kind, PLAIN), self._has_color)

    def frame(self, status: Status, width: int, height: int) -> list[str]:
        """A rule, the bars and the metrics, in at most `height` lines of `width` cells."""
        lines: list[Line] = [[(self._empty * width, DIM)]]
        lines += self._bars(status.bars[: height - 1], width)
        lines += self._metrics(status.values, width, min(height - len(lines), _MAX_METRIC_ROWS))
        return [self._render(line, width) for line in lines]

    def _bars(self, bars: Sequence[Bar], width: int) -> list[Line]:
        labels = self._column([bar.split for bar in bars], _MAX_LABEL)
        counts = [_count(bar) for bar in bars]
        count_width = max(map(len, counts), default=0)
        # The track's length depends on the terminal alone, so it does not twitch with the pace.
        track = min(max(width - 68, width // 6), 40)
        lines = []
        for index, bar in enumerate(bars):
            line = [(labels[index], BOLD), (_GAP, PLAIN)]
            if bar.total:
                line += self._track(bar.done, bar.total, track, MAGENTA if index else CYAN)
            line.append((counts[index].rjust(count_width if bar.total else 0), PLAIN))
            details = [] if bar.eta_s is None else [(f"ETA {duration(bar.eta_s)}", PLAIN)]
            details += [(self._text(part), DIM) for part in bar.pace.split(_GAP) if part]
            room = width - sum(cell_len(text) for text, _ in line)
            for text, style in details:
                room -= len(_GAP) + cell_len(text)
                if room >= 0:
                    line.append((_GAP + text, style))
            lines.append(line)
        return lines

    def _track(self, done: int, total: int, width: int, style: str) -> Line:
        done = max(0, min(done, total))
        full, half = divmod(2 * width * done // total, 2)
        return [
            (self._full * full + self._half * half, style),
            (self._empty * (width - full - half), DIM),
            (f" {100 * done // total:3}%{_GAP}", style),
        ]

    def _metrics(self, values: Sequence[tuple[str, str]], width: int, rows: int) -> list[Line]:
        if not values or rows < 1:
            return []
        first = values[:_MAX_METRICS]
        numbers = [self._text(value) for _, value in first]
        number_width = max(_VALUE_WIDTH, *map(cell_len, numbers))
        name_limit = max(min(_MAX_NAME, width - number_width - 1), 4)
        names = self._column([name for name, _ in first], name_limit)
        cell_width = cell_len(names[0]) + 1 + number_width + len(_GAP)
        columns = max((width + len(_GAP)) // cell_width, 1)
        shown = min(len(first), columns * rows)
        if shown < len(values):
            shown -= 1  # the last cell says how many are left out
        cells: list[Line] = [
            [(name + " ", DIM), (set_cell_size(number, number_width) + _GAP, BOLD)]
            for name, number in zip(names[:shown], numbers, strict=False)
        ]
        if shown < len(values):
            cells.append([(f"+{len(values) - shown:,} more", DIM)])
        return [
            [piece for cell in cells[start : start + columns] for piece in cell]
            for start in range(0, len(cells), columns)
        ]

    def _text(self, text: str) -> str:
        return self.encodable(one_line(text))

    def _column(self, names: Sequence[str], limit: int) -> list[str]:
        """Names at one width. A long one loses its middle, as names differ at either end."""
        texts = [self._text(name) for name in names]
        width = min(max(map(cell_len, texts), default=0), limit)
        column = []
        for text in texts:
            if cell_len(text) > width:
                head = set_cell_size(text, width // 3)
                tail = set_cell_size(text[::-1], width - width // 3 - 1)[::-1]
                text = head + self._ellipsis + tail
            column.append(set_cell_size(text, width))
        return column

    def _render(self, line: Line, width: int) -> str:
        pieces = []
        for text, style in line:
            cells = cell_len(text)
            if cells > width:
                text, cells = set_cell_size(text, width), width
            pieces.append(painted(text, style, self._has_color))
            width -= cells
        return "".join(pieces)


def _count(bar: Bar) -> str:
    if not bar.total:
        return f"{bar.done:,}"
    total = f"{bar.total:,}"
    return f"{bar.done:>{len(total)},}/{total}"
