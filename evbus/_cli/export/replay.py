"""Sending a stored run through a tracker's sink."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Final

from evbus._cli.errors import CommandError
from evbus._cli.export.job import Job
from evbus._cli.export.stored import Stored
from evbus._cli.output import say, writing
from evbus.sinks._base import Note, RunInfo
from evbus.sinks._rows import Rows
from evbus.sinks._trackers.base import Tracker
from evbus.sinks._trackers.client import TrackerError

_POINTS: Final = 2_000  # at a time; under a rate limit, this many already take seconds


def replay(job: Job, make: Callable[[], Tracker], place: str) -> None:
    """Send the run to the sink that `make` gives. `place` names it in the closing line."""
    run = Stored(job)
    if folder := job.folder:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
    try:
        _send(run, make(), job)
    except (TrackerError, OSError, ValueError, ImportError) as error:
        raise CommandError(str(error)) from None
    say(f"Replayed {run} into {place}")


def _send(run: Stored, sink: Tracker, job: Job) -> None:
    sink._replay(*run.period())
    sink.open(RunInfo(job.directory, run.history.config, total_steps=run.last_step or None))
    try:
        for rows in run.batches(_POINTS):
            sink.write(Rows(rows))
    except BaseException:
        sink.note(_end(run, "interrupted"))
        with contextlib.suppress(TrackerError, OSError):
            sink.close()
        raise
    sink.note(_end(run, run.history.status))
    sink.close()


def _end(run: Stored, status: str) -> Note:
    said = f"The run has ended as {status}."
    return Note("end", run.last_step, said, {"status": status, "error": None})
