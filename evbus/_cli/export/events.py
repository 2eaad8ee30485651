"""`--to tensorboard`."""

from __future__ import annotations

import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Final

from evbus._cli.errors import CommandError
from evbus._cli.export.job import Job
from evbus._cli.export.stored import Stored
from evbus._cli.output import say, writing
from evbus.sinks._rows import Rows
from evbus.sinks._tensorboard.writer import Writer

_POINTS: Final = 100_000  # at a time


def export(job: Job) -> None:
    """The folder must have no event files, as TensorBoard would take new ones for a restart."""
    run = Stored(job)
    folder = job.folder or _free_folder(job.directory)
    with writing(folder):
        if _event_files(folder):
            raise CommandError(f"{folder} has event files already; pass another folder to -o")
        folder.mkdir(parents=True, exist_ok=True)
        writer = Writer(folder, run.history.config)
        try:
            for rows in run.batches(_POINTS):
                writer.write(Rows(rows))
            writer.finish()
            writer.log.close()
        except BaseException:  # half a run would pass for a whole one
            if file := writer.log.file:
                with contextlib.suppress(OSError):
                    writer.log.close()
                file.path.unlink(missing_ok=True)
            raise
    say(f"Wrote {run}. To see them: tensorboard --logdir {shlex.quote(str(folder))}")


def _free_folder(directory: Path) -> Path:
    names = itertools.chain(["tensorboard"], (f"tensorboard-{n}" for n in itertools.count(2)))
    return next(directory / name for name in names if not _event_files(directory / name))


def _event_files(folder: Path) -> list[Path]:
    return list(folder.glob("*tfevents*"))
