"""`evbus report`: the arguments, and the file. The page itself is made in `page.py`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from evbus._cli.errors import CommandError
from evbus._cli.output import STDOUT, output_file, say
from evbus._cli.progress import ProgressLine
from evbus._core.text import listed, one_line


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "report",
        help="write a run, or several overlaid, as one HTML page",
        description="Write a run's verdict, curves, time breakdown, ranks, alerts and config as "
        "one HTML page. Several runs are overlaid, with a table of their results and of the "
        "config keys that differ. The page holds all that it needs, and makes no network request. "
        "Long curves are thinned, keeping their spikes and non-finite points. Live runs work too.",
        epilog="example: evbus report runs/sweep -o sweep.html",
    )
    parser.add_argument("directory", nargs="+", metavar="DIR", help="a run, or a folder of runs")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the page to write or replace; - is stdout (default: the name of DIR, or of the "
        "folder that several are in, with .html, in this folder)",
    )
    parser.add_argument(
        "--attempt",
        type=int,
        metavar="N",
        help="show this attempt of one run alone, counted from 1 (default: the run as resumed)",
    )
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> None:
    from evbus._cli import loading  # these load NumPy, which `--help` must not wait for
    from evbus._cli.report import one_run, page, several_runs

    given = [Path(os.path.expanduser(each)) for each in arguments.directory]
    paths = _find(given)
    absolute = [Path(os.path.abspath(path)) for path in paths]
    root = Path(os.path.abspath(given[0]) if len(given) == 1 else os.path.commonpath(absolute))
    output = Path(os.path.expanduser(arguments.output or f"{root.name or 'runs'}.html"))
    _refuse_own_file(output, absolute)
    if len(paths) > 1 and arguments.attempt is not None:
        raise CommandError(f"--attempt is for one run, and {len(paths):,} were found; give one")
    history = loading.load(paths[0], arguments.attempt) if len(paths) == 1 else None
    with output_file(output, "report.html") as file, ProgressLine() as line:
        if history is not None:
            built = one_run.build(history, absolute[0].name, line.show)
        else:
            names = (root.name if p == root else p.relative_to(root).as_posix() for p in absolute)
            runs = list(zip(names, paths, strict=True))
            built = several_runs.build(runs, root.name or "runs", line.show)
        line.show("Writing the page")
        size = file.write(page.render(built).encode())
    if output != STDOUT:
        say(f"Wrote {output} ({size / 1e6:.1f} MB)")


def _find(given: Sequence[Path]) -> list[Path]:
    """The runs to report. If there is none, the first path, whose reading will say why."""
    from evbus._cli import loading
    from evbus._rundir import many

    paths: list[Path] = []
    for each in given:
        with loading.explained(each):
            found = many.find(each) if os.path.isdir(each) else []
        if each in found and len(found) > 1:  # a run stands for itself alone
            if inside := [str(path) for path in found if path not in given]:
                said = f"Runs inside {each} are left out, unless you name them: {listed(inside, 3)}"
                print(one_line(said), file=sys.stderr)
            found = [each]
        paths += found
        # A missing path is an error. One that holds no run is not, as `runs/*` may match logs too.
        if not os.path.exists(each):
            loading.load(each)  # which says what is wrong
    return many.distinct(paths) or [given[0]]


def _refuse_own_file(output: Path, directories: Iterable[Path]) -> None:
    """Replace no file in a reported run, such as a checkpoint, unless it is an earlier report."""
    real = Path(os.path.realpath(output))
    is_inside = any(real.is_relative_to(os.path.realpath(each)) for each in directories)
    if is_inside and os.path.isfile(output) and output.suffix.lower() not in (".html", ".htm"):
        raise CommandError(f"{output} is one of the run's own files; give a name ending in .html")
