"""Runs each contender in a fresh process, one at a time, round after round.

Each process is forked from a server that has imported torch and run nothing. So all contenders live
beside torch, as they would in training, where its many objects make the garbage collector slow.
A process runs one contender's workloads of one round, each with a new logger, since some libraries
take seconds to import. The order of the contenders rotates from round to round.

A process first runs a workload at a tiny size on a logger that it throws away, which gets lazy
imports done. Its output goes to a file, so a console sink prints plain lines, as in a batch job,
and not its live display. After a failure, a new process takes the workloads that are left.
"""

import gc
import multiprocessing
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import readback
from benchmarks.contenders import Contender
from benchmarks.plan import WARM_UP, Plan
from benchmarks.results import Sample
from benchmarks.workloads import OWN, WORKLOADS

_PATIENCE_S = 180  # for one workload
_EXIT_S = 5


@dataclass(frozen=True)
class Job:
    contender: type[Contender]
    workloads: tuple[str, ...]
    round: int

    def __str__(self) -> str:
        return f"round {self.round + 1}, {self.contender.name}"


def schedule(
    contenders: Sequence[type[Contender]],
    workloads: Sequence[str],
    repeats: int,
    everything: bool = False,
) -> list[Job]:
    jobs = []
    for turn in range(repeats):
        first = turn % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            due = [
                workload
                for workload in (WORKLOADS[name] for name in workloads)
                if workload.suits(contender) and (everything or workload.is_due(contender, turn))
            ]
            groups = [[w for w in due if not w.alone], *([w] for w in due if w.alone)]
            jobs += [Job(contender, tuple(w.name for w in g), turn) for g in groups if g]
    return jobs


def process_context() -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch.utils.tensorboard", __name__])
    return context


def run(job: Job, plan: Plan, directory: Path) -> Iterator[Sample]:
    """Measure and verify. A workload that fails gives a sample with an error and no figures."""
    while job.workloads:
        with TemporaryDirectory(
            prefix="evbus-benchmark-", dir=directory, ignore_cleanup_errors=True
        ) as scratch:
            for sample in _in_fresh_process(job, plan, Path(scratch).resolve()):
                job = replace(job, workloads=job.workloads[1:])
                yield _with_last_words(sample, Path(scratch, "console.txt"))


def failed(contender: str, workload: str, turn: int, error: Exception) -> Sample:
    return Sample(contender, workload, turn, error=f"{type(error).__name__}: {error}")


def _with_last_words(sample: Sample, console: Path) -> Sample:
    if not (sample.error and console.exists()):
        return sample
    said = console.read_text(errors="replace").splitlines()[-10:]
    return replace(sample, error="\n".join([sample.error, *(line[:200] for line in said)]))


def _in_fresh_process(job: Job, plan: Plan, scratch: Path) -> Iterator[Sample]:
    """Stops after the first failure. The process waits while each sample is dealt with."""
    context = process_context()
    here, there = context.Pipe()
    process = context.Process(target=_serve, args=(job, plan, scratch, there))
    process.start()
    there.close()
    try:
        for workload in job.workloads:
            try:
                here.send(workload)
                if not here.poll(_PATIENCE_S):
                    raise TimeoutError(f"no result in {_PATIENCE_S} s")
                sample = here.recv()
            except (EOFError, OSError) as error:
                cause = error if str(error) else ChildProcessError("its process died")
                sample = failed(job.contender.name, workload, job.round, cause)
            yield sample
            if sample.error:
                return
    finally:
        here.close()
        process.join(_EXIT_S)
        if process.is_alive():
            process.kill()
            process.join()


def _use_one_torch_thread() -> None:
    import torch

    torch.set_num_threads(1)


def _serve(job: Job, plan: Plan, scratch: Path, parent: Connection) -> None:
    _use_one_torch_thread()
    with (scratch / "console.txt").open("wb") as console:
        os.dup2(console.fileno(), 1)
        os.dup2(console.fileno(), 2)
    for index in range(len(job.workloads)):
        name = parent.recv()
        try:
            if plan.settles and (index == 0 or job.contender.name in OWN):
                with WORKLOADS[name].opening(job.contender, scratch / f"warm-{name}") as contender:
                    WORKLOADS[name].measure(contender, WARM_UP)
            sample = _measure(job, name, plan, scratch / name)
        except Exception as error:
            parent.send(failed(job.contender.name, name, job.round, error))
            return
        shutil.rmtree(scratch / name, ignore_errors=True)
        parent.send(sample)


def _measure(job: Job, name: str, plan: Plan, directory: Path) -> Sample:
    workload = WORKLOADS[name]
    with workload.opening(job.contender, directory) as contender:
        contender.flush()  # Some of the opening may be going on in the background.
        # A forked process copies a page when it first writes to it. A collection touches nearly
        # every object, and so pays for that, and for earlier workloads, before the clock starts.
        if plan.settles:
            gc.collect()
        measured = workload.measure(contender, plan)

    points = sum(readback.verify(output, measured.expected) for output in contender.outputs())
    return Sample(
        job.contender.name,
        name,
        job.round,
        steps=measured.expected.steps,
        points_verified=points,
        figures=measured.figures,
    )
