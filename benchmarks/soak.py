"""Kill a run at random moments, resume it from its checkpoint, and check the record each time.

Exits with 1, at the first record that is wrong. The seed fixes the signals and their delays.
"""

import argparse
import itertools
import logging
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.text import Text
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

import evbus
from benchmarks import display, store
from benchmarks import soak_trainee as trainee

_ASKING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_STATUSES = {signal.SIGKILL: "killed"} | {signal.Signals[name]: "interrupted" for name in _ASKING}
_MAY_LOSE_S = {1: 1.0, 2: 5.0}  # by the number of ranks
_LONGEST_DELAY_S = {1: 1.5, 2: 6.0}  # more than that, or a kill could never lose too much
_TIMEOUT_S = 60
_NAMES = ("train/loss", "val/loss")


Point = tuple[int, float]


class Wrong(Exception):
    """The record is not what was promised."""


class Kill(NamedTuple):
    signal: signal.Signals
    delay_s: float  # from the attempt's first step

    def __str__(self) -> str:
        return f"{self.signal.name} after {self.delay_s:.2f} s"


@dataclass
class Soak:
    scratch: Path
    world: int
    port: int  # of the ranks' store
    attempt: int = 0
    shown: dict[str, dict[int, float]] = field(default_factory=lambda: {n: {} for n in _NAMES})
    lone: dict[tuple[str, int, float], float] = field(default_factory=dict)  # each with its mean
    losses: list[tuple[Kill, int, float]] = field(default_factory=list)  # steps and seconds

    def kill(self, kill: Kill) -> None:
        start = trainee.checkpoint_step(self.scratch)
        with self._started(steps=10**9) as processes:
            give_up = time.monotonic() + _TIMEOUT_S
            while not all(path.stat().st_size for path in self._witnesses()):
                if any(each.poll() is not None for each in processes) or time.monotonic() > give_up:
                    raise Wrong("it never began to train")
                time.sleep(0.005)
            time.sleep(kill.delay_s)
            killed_at = time.time()
            for process in processes:
                process.send_signal(kill.signal)
            exit_statuses = {process.wait(_TIMEOUT_S) for process in processes}
        if exit_statuses != {-kill.signal}:
            raise Wrong(f"its exit status is {exit_statuses}")
        lost = self._check(start, _STATUSES[kill.signal])
        lost_s = max(killed_at - min(lost), 0.0) if lost else 0.0
        if lost and (kill.signal != signal.SIGKILL or lost_s > _MAY_LOSE_S[self.world]):
            raise Wrong(f"it lost {len(lost)} steps, the last {lost_s:.2f} s")
        self.losses.append((kill, len(lost), lost_s))

    def finish(self) -> None:
        start = trainee.checkpoint_step(self.scratch)
        with self._started(steps=2 * trainee.CHECKPOINT_EVERY) as processes:
            exit_statuses = {process.wait(_TIMEOUT_S) for process in processes}
        if exit_statuses != {0} or self._check(start, "finished"):
            raise Wrong(f"the last attempt lost steps, or failed (exit status {exit_statuses})")
        logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns at each resume
        folder = str(self.scratch / "run" / "tensorboard")
        events = EventAccumulator(folder, size_guidance={SCALARS: 0}).Reload()
        for name in _NAMES:
            found = [(point.step, point.value) for point in events.Scalars(name)]
            _compare(f"TensorBoard's {name}", found, _points(self._read(), name))

    def _witnesses(self) -> list[Path]:
        return [trainee.witness(self.scratch, rank) for rank in range(self.world)]

    @contextmanager
    def _started(self, steps: int) -> Iterator[list[subprocess.Popen[bytes]]]:
        self.attempt += 1
        for path in self._witnesses():
            path.write_bytes(b"")
        command = [sys.executable, "-m", trainee.__name__, self.scratch, self.attempt, steps]
        with (self.scratch / "console.txt").open("wb") as console:
            processes = [
                subprocess.Popen(
                    [*map(str, command)],
                    cwd=Path(__file__).parent.parent,
                    env={**os.environ, **store.variables(self.port, rank, self.world)},
                    stdin=subprocess.DEVNULL,
                    stdout=console,
                    stderr=console,
                    start_new_session=True,
                )
                for rank in range(self.world)
            ]
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.wait()

    def _read(self) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "evbus: skipped")  # SIGKILL may tear a line
            return evbus.read(self.scratch / "run")

    def _as_if_whole(self, history: Any, name: str, start: int, last: int) -> list[Point]:
        """One rank's value may stand alone at the last step, or after a kill if the row says so."""
        offsets = {trainee.offset(rank, self.world) for rank in range(self.world)}
        for step, value in _points(history, name):
            is_excused = step >= last or (
                history.status == "killed" and step in history[name].partial
            )
            if step > start and is_excused and value - self._loss(step) in offsets:
                self.lone[name, step, value] = self._loss(step)
        return [(at, self.lone.get((name, at, x), x)) for at, x in _points(history, name)]

    def _check(self, start: int, status: str) -> list[float]:
        """Check an attempt that resumed after `start`. Give the times of the steps that it lost."""
        history = self._read()
        if history.status != status:
            raise Wrong(f"its status is {history.status}, not {status}")
        lines = min((path.read_text().splitlines() for path in self._witnesses()), key=len)
        logged = {int(step): float(at) for step, at in map(str.split, lines)}
        found = {name: self._as_if_whole(history, name, start, max(logged)) for name in _NAMES}
        own = [s for s, value in found["train/loss"] if s > start and value == self._loss(s)]
        last = max(own, default=start)
        if last > max(logged) + 1:  # the signal may fall between a log and its witness
            raise Wrong(f"it shows step {last}, which was never trained")
        for name, every in zip(_NAMES, (1, trainee.VALIDATE_EVERY), strict=True):
            new = [(s, self._loss(s)) for s in range(start + 1, last + 1) if s % every == 0]
            if name == "val/loss" and new[-1:] == [(last, self._loss(last))] != found[name][-1:]:
                new.pop()  # the signal came before that step's validation
            old = list(self.shown[name].items())
            kept = [point for point in old if point[0] <= start]
            # An attempt that was killed before its first row may or may not have hidden the rest.
            wanted = old if not own and found[name] == old else kept + new
            _compare(name, found[name], wanted)
            self.shown[name] = dict(wanted)
        return [at for step, at in logged.items() if step > last]

    def _loss(self, step: int) -> float:
        return trainee.loss(self.attempt, step)


def _points(history: Any, name: str) -> list[Point]:
    series = history.get(name)
    return list(zip(series.steps, series.values, strict=True)) if series else []


def _compare(what: str, found: Sequence[object], wanted: Sequence[object]) -> None:
    for point, right in itertools.zip_longest(found, wanted):
        if point != right:
            raise Wrong(f"{what} has the step and value {point} in place of {right}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=100, metavar="N", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--ranks", type=int, choices=_MAY_LOSE_S, default=1)
    display.add_directory(parser, "50 MB")
    args = parser.parse_args(argv)
    if args.kills < 1:
        parser.error(f"--kills must be 1 or more, not {args.kills}")
    rng = random.Random(args.seed)
    signals = list(itertools.islice(itertools.cycle(_STATUSES), args.kills))
    rng.shuffle(signals)
    longest_s = _LONGEST_DELAY_S[args.ranks]
    kills = [Kill(each, rng.uniform(0, longest_s)) for each in signals]
    server = store.serve() if args.ranks > 1 else None

    with TemporaryDirectory(prefix="evbus-soak-", dir=args.directory) as scratch:
        soak, doing = Soak(Path(scratch).resolve(), args.ranks, server.port if server else 0), ""
        try:
            for kill in display.tracked(kills):
                doing = str(kill)
                soak.kill(kill)
            doing = "left to finish"
            soak.finish()
        except (Wrong, subprocess.TimeoutExpired, OSError, ValueError) as error:
            said = Path(scratch, "console.txt").read_text(errors="replace").splitlines()[-20:]
            failure = f"FAILED at attempt {soak.attempt}, {doing}: {error}"
            display.show([_table(soak, args.seed), Text("\n".join(said)), Text(failure, "red")])
            return 1
    points = sum(map(len, soak.shown.values()))
    verdict = f"{soak.attempt} records right. The last has {points:,} points, as TensorBoard does."
    display.show([_table(soak, args.seed), Text(verdict, "green")])
    return 0


def _table(soak: Soak, seed: int) -> RenderableType:
    table = display.table(
        f"Kills and resumes, seed {seed}", "kills", "status", "most steps lost", "most seconds lost"
    )
    for each, status in _STATUSES.items():
        if losses := [lost for lost in soak.losses if lost[0].signal == each]:
            _, steps, seconds = zip(*losses, strict=True)
            table.add_row(
                each.name, f"{len(losses)}", status, f"{max(steps)}", f"{max(seconds):.2f}"
            )
    return table


if __name__ == "__main__":
    sys.exit(main())
