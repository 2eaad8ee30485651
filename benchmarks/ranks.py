"""What logging ten metrics a step costs two DDP ranks, with Gloo on loopback.

Exits with 1 if a merged point is missing or wrong.
"""

import argparse
import os
import socket
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from rich.console import RenderableType
from rich.text import Text
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import evbus
from benchmarks import display, readback, runner
from benchmarks.display import cell
from benchmarks.loops import Loop, Metrics, in_turn
from benchmarks.results import spread
from benchmarks.values import Values

_WORLD = 2
_HOST = "127.0.0.1"
_TIMEOUT = timedelta(seconds=60)
_WIDTH, _BATCH_SIZE = 128, 256

_CONTENDERS = {
    "none": "no logging",
    "each": "all_reduce, .item() each",
    "stacked": "one stacked all_reduce",
    "evbus": "evbus",
}


@dataclass(frozen=True)
class Sizes:
    steps: int
    rounds: int


FULL = Sizes(steps=300, rounds=4)
QUICK = Sizes(steps=100, rounds=2)


class Block(NamedTuple):
    """One contender's turn on one rank."""

    wall_ms: float  # per step
    cpu_ms: float
    logged: list[Values]
    reduced: list[Values]  # what a contender that uses collectives got


Blocks = dict[tuple[str, int], Block]  # by contender and round


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    display.add_directory(parser, "50 MB")
    args = parser.parse_args(argv)
    try:
        measured = measure(QUICK if args.quick else FULL, args.directory)
    except readback.ReadBackError as error:
        print(f"FAILED: {error}")
        return 1
    parts = [Text(display.machine()), *report(measured)]
    display.show(parts)
    return 0


def measure(sizes: Sizes, directory: Path) -> dict[str, Any]:
    """Plain data for the JSON. The times are listed by contender, then rank, then round."""
    with TemporaryDirectory(prefix="evbus-ranks-", dir=directory) as scratch:
        ranks = _measure(Path(scratch), sizes)
        points = _verify(Path(scratch), ranks)
    times = {
        field: {
            name: [[getattr(rank[name, n], field) for n in range(sizes.rounds)] for rank in ranks]
            for name in _CONTENDERS
        }
        for field in ("wall_ms", "cpu_ms")
    }
    return {"steps": sizes.steps, "rounds": sizes.rounds, "points": points, **times}


def _measure(scratch: Path, sizes: Sizes) -> list[Blocks]:
    context = runner.process_context()
    with socket.create_server((_HOST, 0)) as listener, ProcessPoolExecutor(_WORLD, context) as pool:
        ranks = [pool.submit(_rank, rank, listener, scratch, sizes) for rank in range(_WORLD)]
        return [rank.result() for rank in ranks]


def _rank(rank: int, listener: socket.socket, scratch: Path, sizes: Sizes) -> Blocks:
    os.environ["RES_OPTIONS"] = "attempts:0"  # the store would wait for a name server
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    with (scratch / f"console-{rank}.txt").open("wb") as console:
        os.dup2(console.fileno(), 1)
    with listener:  # rank 0 hosts the store, so the server's work counts as its own
        port, server = listener.getsockname()[1], None if rank else listener.detach()
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        _HOST, port, _WORLD, not rank, _TIMEOUT, master_listen_fd=server
    )
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=_WORLD, timeout=_TIMEOUT
    )
    try:
        loop = Loop(torch.device("cpu"), _WIDTH, _BATCH_SIZE, rank)
        loop.model = DistributedDataParallel(loop.model)
        for contender in _CONTENDERS:
            _block(contender, loop, min(sizes.steps, 20), scratch / "warm-up")
        rounds = [f"round {n + 1}" for n in range(sizes.rounds)]
        return {
            (contender, n): _block(contender, loop, sizes.steps, scratch / f"run-{n}")
            for n, _ in enumerate(rounds if rank else display.tracked(rounds))
            for contender in in_turn([*_CONTENDERS], n)
        }
    finally:
        distributed.destroy_process_group()


def _block(contender: str, loop: Loop, steps: int, directory: Path) -> Block:
    reduced: list[Values] = []
    run = evbus.Run(directory) if contender == "evbus" else None
    distributed.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    if run:
        with run:
            loop.train_with(run, steps)
    elif contender == "none":
        loop.train(steps)
    else:
        reduce = _each if contender == "each" else _stacked
        loop.train(steps, lambda metrics: reduced.append(reduce(metrics)))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    distributed.barrier()
    return Block(wall / steps * 1e3, cpu / steps * 1e3, loop.logged(), reduced)


def _each(metrics: Metrics) -> Values:
    means = {}
    for name, value in metrics.items():
        distributed.all_reduce(total := value.clone())
        means[name] = total.item() / _WORLD
    return means


def _stacked(metrics: Metrics) -> Values:
    distributed.all_reduce(totals := torch.stack([*metrics.values()]))
    return {name: total / _WORLD for name, total in zip(metrics, totals.tolist(), strict=True)}


def _verify(scratch: Path, ranks: list[Blocks]) -> int:
    """Returns the number of evbus's points that were checked."""
    points = 0
    for contender, n in ranks[0]:
        blocks = [rank[contender, n] for rank in ranks]
        means = [
            {name: fmean(row[name] for row in rows) for name in rows[0]}
            for rows in zip(*(block.logged for block in blocks), strict=True)
        ]
        expected = readback.Expected(len(means), means)
        if contender == "evbus":
            run = scratch / f"run-{n}"
            points += readback.verify(readback.jsonl(run / "metrics.jsonl"), expected)
            points += readback.verify(readback.tensorboard(run / "tensorboard"), expected)
        elif contender != "none":
            rows = enumerate(blocks[0].reduced, 1)
            readback.verify(readback.Output(_CONTENDERS[contender], rows, float32=True), expected)
    return points


def report(measured: dict[str, Any]) -> list[RenderableType]:
    parts: list[RenderableType] = [
        Text(
            f"Two ranks: {measured['rounds']} rounds of {measured['steps']:,} steps. "
            f"All {measured['points']:,} merged points were read back and right.\n"
        )
    ]
    for title, field in (("Step time", "wall_ms"), ("CPU per step, all threads", "cpu_ms")):
        columns = [f"rank {rank}{kind}" for rank in range(_WORLD) for kind in ("", ", added")]
        table = display.table(f"{title}, in ms, closing included", *columns)
        for contender, label in _CONTENDERS.items():
            cells = []
            for own, plain in zip(measured[field][contender], measured[field]["none"], strict=True):
                added = [a - b for a, b in zip(own, plain, strict=True) if contender != "none"]
                cells += [cell(spread(own)), cell(spread(added))]
            table.add_row(label, *cells)
        parts.append(table)
    return parts


if __name__ == "__main__":
    sys.exit(main())
