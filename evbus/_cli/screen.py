"""Lines of styled text that fit a terminal, a pipe or a narrow encoding.

All text goes through `Screen.text`, and nothing reads markup, so a name cannot style or move
anything. rich lends only its cell widths: loading its console would take a tenth of `show`'s time.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple, TextIO

from rich.cells import cell_len

from evbus._core.styles import BOLD, CYAN, DIM, GREEN, PLAIN, RED, YELLOW, Line, Piece, painted
from evbus._core.text import one_line

GAP: Final = 2  # before each column of a table
NO_VALUE: Final[Piece] = ("-", DIM)  # a cell of a table
_LEAST_WIDTH: Final = 40
_MOST_WIDTH: Final = 120
_BOUNDLESS: Final = 1_000_000
_NARROWEST_COLUMN: Final = 8
_STATUS_COLORS: Final = {"running": CYAN, "finished": GREEN, "interrupted": YELLOW}


class Glyphs(NamedTuple):
    rule: str
    bar: str
    half_bar: str
    axis: str
    tick: str
    dot: str
    ellipsis: str
    levels: str


_UNICODE: Final = Glyphs("─", "━", "╸", "│", "┤", " · ", "…", "▁▂▃▄▅▆▇█")
_ASCII: Final = Glyphs("-", "=", "-", "|", "+", ", ", "~", "_.-~^")


class Screen:
    def __init__(self, stream: TextIO, *, is_wide: bool = False) -> None:
        """With `is_wide`, lines may be as wide as the terminal, and of any width in a pipe."""
        self._stream, self._is_wide = stream, is_wide
        self._encoding = stream.encoding or "utf-8"
        self.is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._has_color = self.is_terminal and not os.environ.get("NO_COLOR")
        self.is_unicode = self._encoding.lower().startswith("utf")
        self.glyphs = _UNICODE if self.is_unicode else _ASCII
        self._drawn = 0  # lines that `draw` wrote, which the next output replaces
        self.measure()

    def measure(self) -> None:
        self._columns, self.height = shutil.get_terminal_size()
        self.width = min(max(self._columns, _LEAST_WIDTH), _MOST_WIDTH)
        if self._is_wide:
            self.width = max(self._columns, self.width) if self.is_terminal else _BOUNDLESS

    def text(self, text: str) -> str:
        """`text` as it will be written, which is what must be measured."""
        if text.isascii() and text.isprintable():
            return text
        line = one_line(text).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
        return line.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def fit(self, text: str, width: int) -> str:
        """Shorten to `width` cells by leaving out the middle, as names differ at both ends."""
        text = self.text(text)
        if cell_len(text) <= width:
            return text
        end = _first_cells(text[::-1], (width - 1) // 2)[::-1]
        return _first_cells(text, width - 1 - cell_len(end)) + self.glyphs.ellipsis + end

    def crop(self, text: str, width: int) -> str:
        """Shorten to `width` cells by leaving out the end, as a sentence says most at its start."""
        text = self.text(text)
        if cell_len(text) <= width:
            return text
        return _first_cells(text, width - 1) + self.glyphs.ellipsis

    def widest(self, texts: Iterable[str]) -> int:
        return max((cell_len(self.text(text)) for text in set(texts)), default=0)

    def heading(self, title: str) -> list[Line]:
        rule = self.glyphs.rule * (self.width - cell_len(title) - 1)
        return [[], [(title, BOLD), (f" {rule}", DIM)]]

    def bar(self, share: float, width: int) -> str:
        whole, half = divmod(round(min(share, 1) * width * 2), 2)
        return self.glyphs.bar * whole + self.glyphs.half_bar * half

    def table(
        self, rows: Sequence[Sequence[Piece]], align: str, shrink: Sequence[int]
    ) -> list[Line]:
        """`align` has < or > for each column. The columns in `shrink` are narrowed to fit."""
        widths = [min(self.widest(r[n][0] for r in rows), self.width) for n in range(len(align))]
        for _ in range(sum(widths) + GAP * len(widths) - self.width):
            widest = max(shrink, key=widths.__getitem__)
            if widths[widest] <= _NARROWEST_COLUMN:
                break
            widths[widest] -= 1
        lines = []
        for row in rows:
            line: Line = []
            for (text, style), width, side in zip(row, widths, align, strict=True):
                text = self.fit(text, width)
                cell = [(text, style), (" " * (width - cell_len(text)), PLAIN)]
                line += [(" " * GAP, PLAIN), *(cell if side == "<" else cell[::-1])]
            lines.append(line)
        return lines

    def paragraph(self, lead: Line, text: str, style: str = PLAIN) -> list[Line]:
        """`text` wrapped in the room to the right of `lead`."""
        indent = length(lead)
        room, rows = max(self.width - indent, _NARROWEST_COLUMN), []
        for written in text.split("\n"):
            row = ""
            for word in re.findall(" *[^ ]+", self.text(written)):
                if row and cell_len(row + word) > room:
                    rows.append(row)
                    row, word = "", word.lstrip(" ")
                while cell_len(word) > room:
                    rows.append(_first_cells(word, room))
                    word = word[len(rows[-1]) :]
                row += word
            rows.append(row)
        blank = [(" " * indent, PLAIN)]
        return [[*(blank if n else lead), (row, style)] for n, row in enumerate(rows)]

    def print(self, lines: Iterable[Line]) -> None:
        """Write in place of what `draw` has drawn."""
        # Erase from the second column. tmux copies a screen to its scrollback when it is erased
        # from its first cell.
        erase = f"\r\x1b[{self._drawn}A \x1b[J\r" if self._drawn else ""
        self._drawn = 0
        self._stream.write(erase + "".join(self._render(line) + "\n" for line in lines))
        self._stream.flush()

    def draw(self, lines: Sequence[Line]) -> None:
        """Print lines that the next call replaces.

        They are cut to the terminal's size, as a line that wrapped or scrolled away would stay.
        """
        lines = lines[: self.height - 1]
        self.print(_cropped(line, self._columns) for line in lines)
        self._drawn = len(lines)

    def _render(self, line: Line) -> str:
        pieces = [painted(self.text(text), style, self._has_color) for text, style in line]
        return "".join(pieces).rstrip(" ")


def status_style(status: str) -> str:
    return f"{BOLD};{_STATUS_COLORS.get(status, RED)}"


def length(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def _cropped(line: Line, width: int) -> Line:
    cropped: Line = []
    for text, style in line:
        cropped.append((_first_cells(text, width - length(cropped)), style))
    return cropped


def _first_cells(text: str, cells: int) -> str:
    text = text[: max(cells, 0)]
    while text and cell_len(text) > cells:
        text = text[:-1]
    return text
