"""Copying tables into a Markdown page, between its markers."""

import argparse
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rich.console import RenderableType
from rich.table import Table

_SECTIONS = ("figures", "targets")


def marked(argument: str) -> Path:
    """The page is checked at once, and not after minutes of measuring."""
    path = Path(argument)
    is_writable = path.is_file() and os.access(path, os.W_OK)
    for section in _SECTIONS:
        if not (is_writable and _between(section).search(path.read_text("utf-8", "replace"))):
            markers = " and ".join(_markers(section))
            raise argparse.ArgumentTypeError(
                f"{argument} is not a writable page with the markers {markers}; add them"
            )
    return path


def rewrite(path: Path, section: str, parts: Iterable[RenderableType]) -> None:
    begin, end = _markers(section)
    content = "\n\n".join([begin, *map(_markdown, parts), end])
    page = _between(section).sub(lambda _: content, path.read_text("utf-8"), count=1)
    path.write_text(page, "utf-8")


def _markers(section: str) -> tuple[str, str]:
    return f"<!-- begin {section} -->", f"<!-- end {section} -->"


def _between(section: str) -> re.Pattern[str]:
    return re.compile(".*?".join(map(re.escape, _markers(section))), re.S)


def _markdown(part: RenderableType) -> str:
    if not isinstance(part, Table):
        return str(part).strip().replace("\n", "\n\n")
    columns = [
        [column.header, "--:" if column.justify == "right" else "---", *column.cells]
        for column in part.columns
    ]
    rows = (
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    )
    return "\n".join([f"**{part.title}**", "", *rows])
