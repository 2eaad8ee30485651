"""Measure what logging costs a training loop, for evbus and its peers.

Exits with 1 if a contender fails or its output lacks a point. A missed target is only reported.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import display, page, report, runner
from benchmarks.contenders import CONTENDERS
from benchmarks.document import Document
from benchmarks.plan import FULL, QUICK
from benchmarks.targets import targets
from benchmarks.workloads import WORKLOADS

_WORKLOADS = [*WORKLOADS, "ranks"]
_NOT_QUICK = ("memory-long", "ranks")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")
    document = args.saved or _measure(parser, args)
    if args.json:
        document.save(args.json)

    parts = list(report.render(document))
    rank_parts = []
    if document.ranks:
        from benchmarks import ranks

        rank_parts = ranks.report(document.ranks)
    display.show([*rank_parts, *parts])
    if args.markdown and not document.is_evbus_failed:
        page.rewrite(args.markdown, "figures", report.summary(document))
        found = targets(document.results, document.plan)
        page.rewrite(args.markdown, "targets", [display.targets_table(found)])
    if args.chart:
        from benchmarks import chart

        if not chart.draw(document, args.chart):
            print("No chart was drawn: it needs the workload log or call.", file=sys.stderr)
            return 1
    return 1 if document.failures else 0


def _measure(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Document:
    plan = QUICK if args.quick else FULL
    if args.repeats is not None:
        if args.repeats < 1:
            parser.error(f"--repeats must be 1 or more, not {args.repeats}")
        plan = replace(plan, repeats=args.repeats)
    named = [contender for name, contender in CONTENDERS.items() if name in args.contenders]
    present = [contender for contender in named if contender.is_installed()]
    absent = [contender for contender in named if contender not in present]
    if not present:
        parser.error(f"install {', '.join(m for c in absent for m in c.requires)} first")

    chosen = args.workloads or [w for w in _WORKLOADS if not (args.quick and w in _NOT_QUICK)]
    jobs = runner.schedule(present, [w for w in WORKLOADS if w in chosen], plan.repeats, args.all)
    has_ranks = "ranks" in chosen and "evbus" in args.contenders
    if not jobs and not has_ranks:
        names = ", ".join(args.contenders)
        parser.error(f"{names} cannot run {', '.join(chosen)}: add evbus, or try --all")

    document = Document.begin(plan, args.directory, present, absent)
    for job in display.tracked(jobs):
        for sample in runner.run(job, plan, args.directory):
            document.samples.append(sample)
            if args.json:
                document.save(args.json)
    if has_ranks:
        from benchmarks import ranks

        try:
            document.ranks = ranks.measure(
                ranks.QUICK if args.quick else ranks.FULL, args.directory
            )
        except Exception as error:
            document.samples.append(runner.failed("evbus", "ranks", 0, error))
    return document


def _output(argument: str) -> Path:
    path = Path(argument)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(
            f"cannot write in {path.parent}: create that directory, or name another"
        )
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a directory: name a file in it")
    return path


def _picture(argument: str) -> Path:
    if Path(argument).suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{argument} must end in .svg or .png")
    return _output(argument)


def _saved(argument: str) -> Document:
    try:
        return Document.load(Path(argument))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(
            f"cannot read {argument} ({error}): name a file that --json wrote"
        ) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="one short, noisy round; no memory-long or ranks"
    )
    parser.add_argument(
        "--repeats",
        type=int,
        metavar="N",
        help=f"rounds of measurements (default: {FULL.repeats}, or {QUICK.repeats} with --quick)",
    )
    parser.add_argument(
        "--all", action="store_true", help="give each contender every workload, in every round"
    )
    parser.add_argument("--json", type=_output, metavar="PATH", help="save results as they come")
    parser.add_argument("--chart", type=_picture, metavar="PATH", help="draw them, as SVG or PNG")
    parser.add_argument(
        "--from",
        type=_saved,
        dest="saved",
        metavar="JSON",
        help="measure nothing: use these results",
    )
    parser.add_argument(
        "--markdown",
        type=page.marked,
        metavar="PATH",
        help="unless evbus fails, put the main table and the targets in this page",
    )
    display.add_directory(parser, "1 GB")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        metavar="NAME",
        help="some of: %(choices)s",
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=_WORKLOADS, metavar="NAME", help="some of: %(choices)s"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
