"""`evbus compare`: its arguments, and the check on speed."""

from __future__ import annotations

import argparse
import math
import sys

from evbus._cli import show
from evbus._cli.errors import CommandError
from evbus._core.text import duration


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "compare",
        help="print two runs side by side",
        description="Print two runs side by side: their pace, their values at the last step that "
        "both reached, where their time went, and what differs in their config and code. "
        "Each change is from A to B.",
        epilog="example: evbus compare runs/main runs/branch --fail-slower 5",
    )
    parser.add_argument("a", metavar="A", help="the baseline's directory")
    parser.add_argument("b", metavar="B", help="the directory of the run to judge")
    parser.add_argument(
        "--fail-slower",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if B's typical step takes over PERCENT longer than A's; warm-up and "
        "one-off hiccups don't count",
    )
    show.add_names(parser)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> None:
    # These load NumPy, which `--help` must not wait for.
    from evbus._cli import choosing, loading, pace
    from evbus._cli.compare import page
    from evbus._cli.overview import Overview
    from evbus._cli.screen import Screen
    from evbus._values.names import STEP_TIME

    a, b = (Overview(d, loading.load(d), arguments.names) for d in (arguments.a, arguments.b))
    choosing.require_match(arguments.names, [*a.history, *b.history])
    screen = Screen(sys.stdout)
    screen.print(page.page(a, b, screen))
    if (limit := arguments.fail_slower) is None:
        return
    a_s, b_s = pace.typical(a.history, STEP_TIME), pace.typical(b.history, STEP_TIME)
    if not a_s or not b_s:
        raise CommandError(
            f"{b.title if a_s else a.title} has no step times ({STEP_TIME}) for --fail-slower; "
            "record them by looping over run.steps(loader)"
        )
    slower = (b_s / a_s - 1) * 100
    outcome = (
        f"B's steps are {abs(slower):.1f}% {'slower' if slower > 0 else 'faster'} than A's "
        f"({duration(b_s)} against {duration(a_s)})"
    )
    if round(slower, 6) > limit:
        raise CommandError(f"{outcome}, over the limit of {limit:g}%")
    screen.print([[], *screen.paragraph([], f"{outcome}: within {limit:g}%.")])


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage of 0 or more, got {text!r}")
    return percent
