"""What logging ten device tensors costs a 10 ms training step on a GPU, and a tiny one.

The targets are no synchronisation, and under 1% added. Exits with 1 if one is missed, or if a point
is missing or wrong.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from rich.console import RenderableType
from rich.text import Text

import evbus
from benchmarks import display, readback
from benchmarks.display import cell
from benchmarks.loops import Loop, Metrics, in_turn
from benchmarks.results import Estimate, spread
from benchmarks.values import Values

_MAX_ADDED_PERCENT = 1.0
_RESAMPLES = 2000
_TINY = 16  # the width and batch of a step whose kernels take less time than their launches
_WIDTHS = {"cuda": 2048, "cpu": 256}
_CONTENDERS = {"none": "no logging", "item": ".item() per metric", "evbus": "evbus"}


@dataclass(frozen=True)
class Sizes:
    steps: int
    rounds: int
    step_s: float = 0.01


FULL = Sizes(steps=300, rounds=12)
QUICK = Sizes(steps=100, rounds=3)


class Measured(NamedTuple):
    step_ms: dict[str, list[float]]  # by contender, for each round
    syncs: dict[str, float]  # per step; empty on the CPU
    logged: list[Values]  # through evbus


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--cpu", action="store_true", help="only try this harness, with no GPU")
    display.add_directory(parser, "20 MB")
    args = parser.parse_args(argv)
    if not (args.cpu or torch.cuda.is_available()):
        print("Nothing was measured: PyTorch finds no CUDA GPU here.", file=sys.stderr)
        return 1
    device, sizes = torch.device("cpu" if args.cpu else "cuda"), QUICK if args.quick else FULL

    with TemporaryDirectory(prefix="evbus-gpu-", dir=args.directory) as scratch:
        loops = _loop_taking(sizes.step_s, device), Loop(device, _TINY, _TINY)
        runs = [Path(scratch, name) for name in ("run", "tiny")]
        measured, tiny = map(partial(_measure, device, sizes), runs, loops)
        try:
            points = _verify(runs[0], measured) + _verify(runs[1], tiny)
        except readback.ReadBackError as error:
            print(f"FAILED: {error}")
            return 1
    where = "The CPU, so these are no GPU figures" if args.cpu else torch.cuda.get_device_name()
    heading = Text(
        f"{where}. {display.machine()}, torch {torch.__version__}. {sizes.rounds} rounds of "
        f"{sizes.steps} steps. All {points:,} points were read back and right.\n"
    )
    tables, is_met = report(measured)
    host = display.table("Added to a step that is bound by launches", "µs")
    for name in ("item", "evbus"):
        pairs = zip(tiny.step_ms[name], tiny.step_ms["none"], strict=True)
        host.add_row(_CONTENDERS[name], cell(spread([1e3 * (own - plain) for own, plain in pairs])))
    display.show([heading, host, *tables])
    return 0 if is_met else 1


def _verify(run: Path, measured: Measured) -> int:
    expected = readback.Expected(len(measured.logged), measured.logged)
    outputs = readback.jsonl(run / "metrics.jsonl"), readback.tensorboard(run / "tensorboard")
    return sum(readback.verify(output, expected) for output in outputs)


def _measure(device: torch.device, sizes: Sizes, directory: Path, loop: Loop) -> Measured:
    measured = Measured({name: [] for name in _CONTENDERS}, {}, [])
    with (
        directory.with_name("console.txt").open("w") as console,
        redirect_stdout(console),
        redirect_stderr(console),
        evbus.Run(directory) as run,
    ):
        trainings: dict[str, Callable[[], None]] = {
            "none": partial(loop.train, sizes.steps),
            "item": partial(loop.train, sizes.steps, _items),
            "evbus": partial(loop.train_with, run, sizes.steps),
        }

        def block(name: str) -> None:
            trainings[name]()
            if name == "evbus":
                run.flush()

        for n in range(-1, sizes.rounds):  # the first warms up, and counts synchronisations
            for name in in_turn([*_CONTENDERS], n):
                if n >= 0:
                    seconds = _seconds(partial(block, name), device)
                    measured.step_ms[name].append(seconds / sizes.steps * 1e3)
                elif device.type == "cuda":
                    measured.syncs[name] = count_syncs(partial(block, name)) / sizes.steps
                else:
                    block(name)
                if name == "evbus":
                    measured.logged.extend(loop.logged())
    return measured


def _items(metrics: Metrics) -> Values:
    return {name: value.item() for name, value in metrics.items()}


def _loop_taking(step_s: float, device: torch.device) -> Loop:
    size = 64
    loop = Loop(device, _WIDTHS[device.type], size)
    for _ in range(12):
        loop.train(2)
        ratio = step_s / (_seconds(partial(loop.train, 5), device) / 5)
        if 0.95 < ratio < 1.05:
            break
        size = max(round(size * min(ratio, 4) / 8), 1) * 8
        loop.resize(size)
    return loop


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    """From an idle device to an idle device."""
    wait = getattr(torch, device.type).synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def count_syncs(work: Callable[[], None]) -> int:
    """What CUDA's sync debug mode reports, plus the explicit waits that it does not see."""
    with warnings.catch_warnings(record=True) as warned, ExitStack() as stack:
        warnings.simplefilter("always")
        spies = [
            stack.enter_context(
                mock.patch.object(
                    owner, "synchronize", autospec=True, side_effect=owner.synchronize
                )
            )
            for owner in (torch.cuda, torch.cuda.Event)
        ]
        torch.cuda.set_sync_debug_mode("warn")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        work()
    reported = sum("called a synchronizing CUDA operation" in str(w.message) for w in warned)
    return reported + sum(int(spy.call_count) for spy in spies)


def added_percent(plain: list[float], logged: list[float]) -> Estimate:
    """Total over total, so a rare pause counts in full. Its 95% interval is a bootstrap."""
    pairs = np.array([plain, logged]).T
    resampled = np.random.default_rng(0).choice(pairs, (_RESAMPLES, len(pairs))).sum(axis=1)
    low, high = np.percentile(resampled[:, 1] / resampled[:, 0], [2.5, 97.5])
    return Estimate(*(100 * (float(ratio) - 1) for ratio in (sum(logged) / sum(plain), low, high)))


def report(measured: Measured) -> tuple[list[RenderableType], bool]:
    """The tables, and whether the targets are met. Without a count of syncs, none is judged."""
    step_ms, syncs, _ = measured
    added = {name: added_percent(step_ms["none"], step_ms[name]) for name in ("item", "evbus")}
    costs = display.table("A step, the flush included", "ms", "added [95%]", "syncs")
    for name, label in _CONTENDERS.items():
        count = f"{syncs[name]:.3g}" if syncs else "-"
        costs.add_row(label, cell(spread(step_ms[name])), cell(added.get(name), "%"), count)
    if not syncs:
        return [costs], True

    checks = {
        "the count sees .item() synchronise": syncs["item"] > syncs["none"],
        "evbus never synchronises": syncs["evbus"] == 0,
        f"evbus adds under {_MAX_ADDED_PERCENT:g}%": added["evbus"].value < _MAX_ADDED_PERCENT,
    }
    targets = display.table("Targets", "")
    for title, is_met in checks.items():
        targets.add_row(title, display.verdict(is_met))
    return [costs, targets], all(checks.values())


if __name__ == "__main__":
    sys.exit(main())
