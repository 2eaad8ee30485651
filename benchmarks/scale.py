"""Check evbus at sizes far above real use: a flood of steps, endless names, and a long record.

Exits with 1 if a point is lost, memory is over its limit, reading is not linear, or `evbus show`
is slow.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

from rich.text import Text

import evbus
from benchmarks import display, values
from benchmarks.memory import peak_mib

T = TypeVar("T")

_MB_PER_MIB = 2**20 / 1e6
_PEAK_MB = 200
_FLAT_MB = 10
_LINEAR = 2  # how much more a step may cost to read in a record ten times as long
_READS = 3
_SHOW_S = 1.0  # on the shorter record
_PARSE = "import orjson, sys\nfor line in open(sys.argv[1], 'rb'): orjson.loads(line)"
_RESUME = """
import sys, evbus
from benchmarks import values
directory, steps, times = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
rows = values.pool()
for _ in range(times):
    with evbus.Run(directory) as run:
        for step in range(steps - 99, steps + 1):
            run.log(rows[step % len(rows)], step)
    assert not run.stats()["dropped"]
"""


@dataclass(frozen=True)
class Sizes:
    flood_steps: int
    name_steps: int
    read_steps: int  # and a tenth of it
    resumes: int
    wide_steps: int
    wide_names: int = 5_000


FULL = Sizes(
    flood_steps=5_000_000, name_steps=500_000, read_steps=1_000_000, resumes=200, wide_steps=2_000
)
QUICK = Sizes(
    flood_steps=200_000, name_steps=100_000, read_steps=100_000, resumes=20, wide_steps=100
)


class Line(NamedTuple):
    title: str
    measured: str
    limit: str = ""
    is_met: bool = True


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller sizes")
    display.add_directory(parser, "4 GB")
    args = parser.parse_args(argv)
    sizes = QUICK if args.quick else FULL
    checks = {
        f"A loop that only logs, {sizes.flood_steps:,} steps": _flood,
        f"A new name each step, {sizes.name_steps:,} steps": _names,
        f"A resume that trains over 100 steps, start-up included (best of {_READS})": _resuming,
        f"{sizes.wide_names:,} names at {sizes.wide_steps:,} steps, start-up included": _wide,
        f"evbus.read, with every series built (best of {_READS})": _reading,
        f"evbus show, ten metrics and three spans, start-up included (best of {_READS})": _showing,
    }

    tables, passed = [], True
    for title in display.tracked(list(checks)):
        tables.append(display.table(title, "measured", "limit", ""))
        with TemporaryDirectory(prefix="evbus-scale-", dir=args.directory) as scratch:
            try:
                lines = list(checks[title](Path(scratch), sizes))
            except Exception as error:
                lines = [Line(f"{type(error).__name__}: {error}", "", is_met=False)]
        for line in lines:
            verdict = Text("met" if line.limit else "", "green")
            tables[-1].add_row(
                *map(Text, line[:3]), verdict if line.is_met else Text("FAILED", "bold red")
            )
            passed &= line.is_met
    heading = Text(f"{display.machine()}. Default sinks, and no torch loaded.\n")
    display.show([heading, *tables])
    return 0 if passed else 1


def _flood(scratch: Path, sizes: Sizes) -> Iterator[Line]:
    from benchmarks import readback  # here, as the measured processes import this module too

    steps, directory = sizes.flood_steps, scratch / "run"
    seconds, peak_mb, dropped = _in_fresh_process(_log, directory, steps)
    yield Line("seconds, closing included", f"{seconds:.1f}")
    yield Line("peak memory, MB", f"{peak_mb:.0f}", f"under {_PEAK_MB}", peak_mb < _PEAK_MB)
    yield Line("rows dropped", f"{dropped:,}", "0", not dropped)
    for output in (
        readback.jsonl(directory / "metrics.jsonl"),
        readback.tensorboard(directory / "tensorboard"),
    ):
        points = readback.verify(output, readback.Expected(steps, values.pool()))
        yield Line(f"points read back from {output.name}", f"{points:,}", "all")


def _names(scratch: Path, sizes: Sizes) -> Iterator[Line]:
    steps = sizes.name_steps
    half_mb, peak_mb, rejected, warned = _in_fresh_process(_invent_names, scratch / "run", steps)
    history = evbus.read(scratch / "run")
    kept = sum(name.startswith("sample/") for name in history)
    growth = peak_mb - half_mb
    yield Line(
        "new names kept + rejected", f"{kept:,} + {rejected:,}", "all", kept + rejected == steps
    )
    yield Line("warnings", f"{warned}", "1", warned == (rejected > 0))
    is_whole = history["loss"].values == list(range(steps))
    yield Line("points of the name that stays", f"{len(history['loss']):,}", "all", is_whole)
    yield Line("peak memory, MB", f"{peak_mb:.0f}", f"under {_PEAK_MB}", peak_mb < _PEAK_MB)
    yield Line(
        "added in the second half, MB", f"{growth:.1f}", f"under {_FLAT_MB}", growth < _FLAT_MB
    )


def _resuming(scratch: Path, sizes: Sizes) -> Iterator[Line]:
    def resume(directory: Path, steps: int, times: int = 1) -> float:
        return _cpu_of("-c", _RESUME, directory, steps, times)

    costs, short = [], sizes.read_steps // 100
    for steps, resumes in (short, 0), (sizes.read_steps, 0), (short, sizes.resumes):
        directory = scratch / f"run-{steps}-{resumes}"
        _in_fresh_process(_log, directory, steps)
        resume(directory, steps, resumes)
        costs.append(min(resume(directory, steps) for _ in range(_READS)))
        title = f"after {steps:,} steps" + f" and {resumes} resumes" * bool(resumes)
        ratio = costs[-1] / costs[0]
        limit = f"under {_LINEAR}x" * (len(costs) > 1)
        yield Line(title, f"{costs[-1]:.2f} s of CPU, {ratio:.2f}x", limit, ratio < _LINEAR)


def _wide(scratch: Path, sizes: Sizes) -> Iterator[Line]:
    directory = scratch / "run"
    names = [f"block{number // 10}/norm{number % 10}" for number in range(sizes.wide_names)]
    with evbus.Run(directory, sinks=[]) as run:
        for step in range(1, sizes.wide_steps + 1):
            run.log({name: (step + at) / 7 for at, name in enumerate(names)}, step)
    one = (
        f"import evbus, sys; assert len(evbus.read(sys.argv[1])['{names[0]}']) == int(sys.argv[2])"
    )
    floor_s = _cpu_of("-c", _PARSE, directory / "metrics.jsonl")
    yield Line("orjson parsing each line", f"{floor_s:.2f} s of CPU")
    for title, command in {
        "reading one series": ("-c", one, directory, sizes.wide_steps),
        "evbus show": ("-m", "evbus", "show", directory),
        "evbus report": ("-m", "evbus", "report", directory, "-o", scratch / "report.html"),
    }.items():
        seconds = _cpu_of(*command)
        yield Line(title, f"{seconds:.2f} s of CPU, {seconds / floor_s:.1f}x")


def _cpu_of(*arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _reading(scratch: Path, sizes: Sizes) -> Iterator[Line]:
    costs = []
    for steps in (sizes.read_steps // 10, sizes.read_steps):
        directory = scratch / f"run-{steps}"
        _in_fresh_process(_log, directory, steps)
        seconds, peak_mb = _in_fresh_process(_read, directory, steps)
        costs.append(seconds / steps)
        yield Line(f"{steps:,} steps", f"{seconds:.2f} s of CPU, {peak_mb:,.0f} MB")
    ratio = costs[1] / costs[0]
    yield Line(
        "time per step, long over short", f"{ratio:.2f}x", f"under {_LINEAR}x", ratio < _LINEAR
    )


def _showing(scratch: Path, sizes: Sizes) -> Iterator[Line]:
    short, long = sizes.read_steps // 10, sizes.read_steps
    short_s, long_s = (_show(scratch / f"run-{steps}", steps) for steps in (short, long))
    yield Line(f"{short:,} steps", f"{short_s:.2f} s", f"under {_SHOW_S:g} s", short_s < _SHOW_S)
    yield Line(f"{long:,} steps", f"{long_s:.2f} s")
    yield Line("long over short", f"{long_s / short_s:.1f}x", "under 10x", long_s < 10 * short_s)


def _show(directory: Path, steps: int) -> float:
    _train(directory, steps)
    command, seconds = [sys.executable, "-m", "evbus", "show", str(directory)], []
    for _ in range(_READS):
        began = time.perf_counter()
        page = subprocess.run(command, capture_output=True, check=True).stdout
        seconds.append(time.perf_counter() - began)
        if f"step {steps:,}".encode() not in page:
            raise ValueError(f"evbus show did not reach step {steps:,}")
    return min(seconds)


def _train(directory: Path, steps: int) -> None:
    with evbus.Run(directory, sinks=[]) as run:
        for _, row in run.steps(values.numbered(values.pool(), steps)):
            for name in "forward", "backward", "optimizer":
                with run.span(name):
                    pass
            run.log(row)


def _log(directory: Path, steps: int) -> tuple[float, float, int]:
    rows = values.pool()
    began = time.perf_counter()
    with evbus.Run(directory) as run:
        for step, row in values.numbered(rows, steps):
            run.log(row, step)
    return time.perf_counter() - began, peak_mib() * _MB_PER_MIB, run.stats()["dropped"]


def _invent_names(directory: Path, steps: int) -> tuple[float, float, int, int]:
    peaks = []
    with warnings.catch_warnings(record=True) as warned, evbus.Run(directory) as run:
        warnings.simplefilter("always", RuntimeWarning)
        for half in (range(steps // 2), range(steps // 2, steps)):
            for step in half:
                run.log({"loss": step, f"sample/{step}": 1.0}, step)
            run.flush()
            peaks.append(peak_mib() * _MB_PER_MIB)
    return peaks[0], peaks[1], run.stats()["rejected"], len(warned)


def _read(directory: Path, steps: int) -> tuple[float, float]:
    names, seconds = list(values.pool()[0]), []
    for _ in range(_READS):
        began = time.process_time()
        history = evbus.read(directory)
        lengths = {len(history[name]) for name in names}
        seconds.append(time.process_time() - began)
        del history
        if lengths != {steps}:
            raise ValueError(f"read gave series of {sorted(lengths)} points, not {steps}")
    return min(seconds), peak_mib() * _MB_PER_MIB


def _in_fresh_process(function: Callable[[Path, int], T], directory: Path, steps: int) -> T:
    context = multiprocessing.get_context("spawn")
    console = directory.with_name("console.txt")
    with ProcessPoolExecutor(1, context, _print_to, (console,)) as process:
        return process.submit(function, directory, steps).result()


def _print_to(path: Path) -> None:
    with path.open("wb") as console:
        os.dup2(console.fileno(), 1)
        os.dup2(console.fileno(), 2)


if __name__ == "__main__":
    sys.exit(main())
