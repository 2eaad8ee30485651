"""What the commands have in common: a progress bar, and tables."""

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from benchmarks.results import Estimate
from benchmarks.targets import Target

T = TypeVar("T")


def tracked(jobs: Sequence[T]) -> Iterator[T]:
    """Redrawn only between jobs, so that the display never competes with one."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(jobs))
        for done, job in enumerate(jobs):
            if not console.is_terminal and done % max(len(jobs) // 10, 1) == 0:
                console.print(f"{done + 1} of {len(jobs)}: {job}")
            progress.update(task, completed=done, description=str(job), refresh=True)
            yield job


def table(title: str, *columns: str) -> Table:
    made = Table("", title=Text(title, "bold"), title_justify="left", box=box.SIMPLE, min_width=72)
    for column in columns:
        made.add_column(Text(column), justify="right")
    return made


def verdict(is_met: bool) -> Text:
    return Text("met", "green") if is_met else Text("missed", "bold red")


def targets_table(targets: Iterable[Target]) -> Table:
    made = table("Targets", "measured")
    made.add_column("target", no_wrap=True)
    made.add_column(no_wrap=True)
    for target in targets:
        made.add_row(
            target.title,
            cell(target.measured, target.unit),
            f"{target.relation} {target.limit:g}{target.unit}",
            verdict(target.verdict == "met") if target.measured else Text(target.verdict, "dim"),
        )
    return made


def cell(estimate: Estimate | None, unit: str = "") -> Text:
    if estimate is None:
        return Text("-", "dim")
    text = Text(number(estimate.value) + unit)
    if estimate.low != estimate.high:
        text.append(f" [{number(estimate.low)}, {number(estimate.high)}]", "dim")
    return text


def number(value: float) -> str:
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 else 3}f}"


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 130)
    for part in parts:
        console.print(part)


def machine() -> str:
    return f"{processor()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def add_directory(parser: argparse.ArgumentParser, needs: str) -> None:
    def writable(argument: str) -> Path:
        if not (os.path.isdir(argument) and os.access(argument, os.W_OK)):
            raise argparse.ArgumentTypeError(
                f"cannot write in {argument}: create that directory, or name another"
            )
        return Path(argument)

    parser.add_argument(
        "--directory",
        type=writable,
        default=tempfile.gettempdir(),
        metavar="DIR",
        help=f"on the disk to test; needs {needs}, and is left as it was (default: %(default)s)",
    )
