"""A terminal's colours and weights. rich's own would draw a random number as they load."""

from __future__ import annotations

PLAIN, BOLD, DIM = "", "1", "2"
RED, GREEN, YELLOW, MAGENTA, CYAN = "31", "32", "33", "35", "36"

Piece = tuple[str, str]  # text, and its style
Line = list[Piece]


def painted(text: str, style: str, has_color: bool) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if has_color and style and text.strip() else text
