"""Time `evbus ls` on a thousand runs, short ones and long ones, with its start-up included.

Exits with 1 if it takes 2 seconds or more.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.text import Text

import evbus
from benchmarks import display, values

_LIMIT_S = 2.0
_REPEATS = 3
_STEPS = (100, 100_000)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.listing", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000, help="default: %(default)s")
    display.add_directory(parser, "200 MB")
    args = parser.parse_args(argv)
    title = f"evbus ls --sort, {args.runs:,} runs of ten metrics (best of {_REPEATS})"
    table, passed = display.table(title, "wall", "CPU", "limit", ""), True
    for steps in display.tracked(_STEPS):
        with TemporaryDirectory(prefix="evbus-listing-", dir=args.directory) as scratch:
            _make_runs(Path(scratch), args.runs, steps)
            wall_s, cpu_s = min(_list(Path(scratch), args.runs, steps) for _ in range(_REPEATS))
        passed &= wall_s < _LIMIT_S
        table.add_row(
            f"{steps:,} steps each",
            f"{wall_s:.2f} s",
            f"{cpu_s:.2f} s",
            f"under {_LIMIT_S:g} s",
            Text("met", "green") if wall_s < _LIMIT_S else Text("FAILED", "bold red"),
        )
    display.show([Text(f"{display.machine()}. The files are in the page cache.\n"), table])
    return 0 if passed else 1


def _make_runs(folder: Path, count: int, steps: int) -> None:
    """One real run, and copies with configs of their own. Only `metrics.jsonl` is shared."""
    first = folder / "run0"
    config = {"seed": 0, "lr": 1e-3, "model": {f"option_{n}": n for n in range(30)}}
    with evbus.Run(first, sinks=[], config=config) as run:
        for _, row in run.steps(values.numbered(values.pool(), steps)):
            run.log(row)
    manifest = json.loads((first / "run.json").read_bytes())
    for number in range(1, count):
        copy = folder / f"run{number}"
        shutil.copytree(first, copy, ignore=shutil.ignore_patterns("metrics.jsonl", "trace-*"))
        os.link(first / "metrics.jsonl", copy / "metrics.jsonl")
        manifest["config"] |= {"seed": number, "lr": 10.0 ** -(number % 5)}
        (copy / "run.json").write_text(json.dumps(manifest, indent=2))


def _list(folder: Path, count: int, steps: int) -> tuple[float, float]:
    command = [sys.executable, "-m", "evbus", "ls", str(folder), "--sort", "train/loss"]
    began, before = time.perf_counter(), os.times()
    page = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    wall_s, after = time.perf_counter() - began, os.times()
    rows = sum(line.split()[1:3] == ["finished", f"{steps:,}"] for line in page.splitlines())
    if rows != count:
        raise ValueError(f"evbus ls gave {rows:,} runs at step {steps:,}, not {count:,}")
    return wall_s, sum(after[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    sys.exit(main())
