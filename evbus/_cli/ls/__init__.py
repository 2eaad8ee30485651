"""`evbus ls`: its arguments."""

from __future__ import annotations

import argparse
import sys

from evbus._cli import show


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "ls",
        help="list runs, with their results and the config keys that differ",
        description="Find the runs below each DIR, and print a row for each: its status or cause "
        "of failure, step, age and pace, its key results, and the config keys that differ.",
        epilog="example: evbus ls runs --sort val/loss --where optimizer.name=adam",
    )
    parser.add_argument(
        "directories",
        nargs="*",
        default=["."],
        metavar="DIR",
        help="a folder of runs, or a run (default: this folder)",
    )
    parser.add_argument(
        "-s",
        "--sort",
        metavar="NAME",
        help="sort by a name's last value, a config key, or path, status, step, age or pace; "
        "lowest first",
    )
    parser.add_argument("-r", "--reverse", action="store_true", help="highest first")
    parser.add_argument(
        "-w",
        "--where",
        action="append",
        default=[],
        type=_condition,
        metavar="KEY=VALUE",
        help="only the runs with this value of a config key, or with this status; may be repeated",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a JSON list, with each run's path, status, error, step, config, last and best",
    )
    show.add_names(parser)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> None:
    from evbus._cli.ls import listing, page  # these load NumPy, which `--help` must not wait for
    from evbus._cli.screen import Screen

    found = listing.gather(arguments.directories)
    runs = listing.chosen(found, arguments.where)
    runs = listing.in_order(runs, found, arguments.sort, reverse=arguments.reverse)
    names = listing.names(runs, found, arguments.names)
    if arguments.json:
        print(page.as_json(runs, names))
        return
    screen = Screen(sys.stdout, is_wide=True)
    if runs:
        screen.print(page.page(runs, names, screen, bool(arguments.names), arguments.sort))
    elif found:
        screen.print(screen.paragraph([], f"No run matches, of the {len(found):,} found."))
    else:
        screen.print(screen.paragraph([], f"No runs are in {', '.join(arguments.directories)}."))


def _condition(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, such as lr=0.01, got {text!r}")
    return key, value
