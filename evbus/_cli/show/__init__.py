"""`evbus show`: its arguments, and what it prints once or for as long as a run goes on."""

from __future__ import annotations

import argparse
import sys


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "show",
        help="print a run's status, curves, alerts and verdict",
        description="Print a run's status or cause of failure, its curves, its last and best "
        "values, where its time went, its alerts and its verdict. The run may still be going on.",
        epilog="example: evbus show runs/a --follow --names loss 'val/*'",
    )
    parser.add_argument("directory", metavar="DIR", help="the directory that was given to Run")
    parser.add_argument(
        "-f",
        "--follow",
        action="store_true",
        help="update every second, and exit when the run ends",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one line of JSON with status, step, last, alerts, verdict and any error; "
        "with --follow, a line for each change",
    )
    parser.add_argument(
        "--attempt",
        type=int,
        metavar="N",
        help="show one attempt alone, counted from 1 (default: all, joined as they were resumed)",
    )
    add_names(parser)
    parser.set_defaults(execute=_execute)


def add_names(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--names",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="only the names that contain this text, or match it with * and ?; '*' lists all",
    )


def _execute(arguments: argparse.Namespace) -> None:
    # These load NumPy, which `--help` must not wait for.
    from evbus._cli import choosing, loading
    from evbus._cli.overview import Overview
    from evbus._cli.screen import Screen
    from evbus._cli.show import follow, page

    screen = Screen(sys.stdout)
    runs = (
        Overview(arguments.directory, history, arguments.names)
        for history in loading.readings(arguments.directory, arguments.attempt)
    )
    if arguments.follow:
        follow.follow(runs, screen, as_json=arguments.json)
        return
    run = next(runs)
    choosing.require_match(run.patterns, list(run.history))
    if arguments.json:
        print(run.json)
    else:
        screen.print(page.page(run, screen))
