"""What a large job costs its busiest rank, at ten full steps a second.

The figure is the CPU time of rank 0's background threads, as a share of one core, while the job is
in its stride. The store is a real one, in a process of its own, as under torchrun.

Up to 64 ranks are real processes. For more, one real rank also writes each of its mailboxes under
the keys of all the others, so rank 0 reads, merges and answers as much as it would in such a job.
Exits with 1 if a limit is passed, or if a merged point is missing or wrong.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
from rich.text import Text
from torch import distributed

import evbus
from benchmarks import display, readback, runner, store, values
from benchmarks.contenders import Evbus
from benchmarks.torch_step import SPANS

_STEP_S = 0.1
_MOST_REAL = 64
_LIMITS = {2: None, 64: 2.0, 1024: 5.0}  # percent of a core, by the number of ranks
_TIMEOUT_S = 120


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crowd", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[*_LIMITS], metavar="N")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    display.add_directory(parser, "20 MB")
    args = parser.parse_args(argv)
    table, passed = display.table("Rank 0's background threads", "of a core", "limit", ""), True
    for world in display.tracked(args.ranks):
        with TemporaryDirectory(prefix="evbus-crowd-", dir=args.directory) as scratch:
            percent = measure(Path(scratch), world, args.steps)
        limit = _LIMITS.get(world)
        passed &= limit is None or percent <= limit
        table.add_row(
            f"{world:,} ranks, {'real' if world <= _MOST_REAL else 'simulated'}",
            f"{percent:.2f}%",
            f"{limit:g}%" if limit else "",
            display.verdict(percent <= limit) if limit else "",
        )
    display.show([Text(f"{display.machine()}. Every merged point was right.\n"), table])
    return 0 if passed else 1


def measure(scratch: Path, world: int, steps: int, settling: int = 50) -> float:
    context, real = runner.process_context(), world if world <= _MOST_REAL else 2
    server, ready = store.serve(), context.Barrier(real)
    port = server.port
    processes = [
        context.Process(
            target=_rank, args=(scratch, rank, world, port, (settling, steps), ready), daemon=True
        )
        for rank in range(real)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(_TIMEOUT_S + steps * _STEP_S)
    if any(process.exitcode != 0 for process in processes):
        raise ChildProcessError((scratch / "console.txt").read_text()[-2000:])

    share = (world - 1) / world  # of the ranks that log twice what rank 0 does
    means = [{name: x * (1 + share) for name, x in row.items()} for row in values.pool()]
    history = evbus.read(scratch / "run")  # as a row that went out early is written again
    for name in means[0]:
        wanted = [row[name] for _, row in values.numbered(means, settling + steps)]
        found = history[name].values
        if len(found) != len(wanted) or not np.allclose(found, wanted, rtol=1e-12, atol=0):
            raise readback.ReadBackError(f"{name} is not the mean of all {world:,} ranks")
    return float((scratch / "percent.txt").read_text())


def _rank(
    scratch: Path, rank: int, world: int, port: int, sizes: tuple[int, int], ready: Any
) -> None:
    settling, steps = sizes
    os.environ.update(store.variables(port, rank, world))
    with (scratch / "console.txt").open("ab") as console:
        os.dup2(console.fileno(), 1)
        os.dup2(console.fileno(), 2)
    if rank and world > _MOST_REAL:
        mock.patch.object(distributed, "TCPStore", _Chorus).start()
    rows = [{name: x * (2 if rank else 1) for name, x in row.items()} for row in values.pool()]
    evbus.Run(None, sinks=[], ranks="local").close()  # so that no rank is late with its imports
    ready.wait(_TIMEOUT_S)
    logger, began = Evbus(scratch / "run"), time.perf_counter()
    for step, row in logger.steps(values.numbered(rows, settling + steps), size=32):
        if step == settling + 1:
            wall_s, cpu_s = time.perf_counter(), time.process_time() - time.thread_time()
        for name in SPANS:
            with logger.span(name):
                time.sleep(max(began + step * _STEP_S - time.perf_counter(), 0))
        logger.log_in_loop(row)
    wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - time.thread_time() - cpu_s
    logger.close()
    if rank == 0:
        (scratch / "percent.txt").write_text(str(100 * cpu_s / wall_s))


class _Chorus:
    """The store, as rank 1 sees it when it speaks for all ranks but 0."""

    _connect = distributed.TCPStore  # type: ignore[attr-defined]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._store: Any = self._connect(*arguments, **keywords)
        self._ranks = range(1, int(os.environ["WORLD_SIZE"]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def set(self, key: str, data: bytes) -> None:
        for each in self._of_all(key):
            self._store.set(each, data)

    def get(self, key: str) -> Any:
        """A letter is sent again until rank 0 has acknowledged it to all."""
        from evbus._ranks import wire

        if not key.endswith("/to/1"):
            return self._store.get(key)
        replies = [self._store.get(each) for each in self._of_all(key)]
        return min(replies, key=lambda data: wire.decode_reply(data).ack if data.strip() else -1)

    def _of_all(self, key: str) -> list[str]:
        return [f"{key.removesuffix('1')}{rank}" for rank in self._ranks]


if __name__ == "__main__":
    sys.exit(main())
