"""`--to comet`, `wandb` and `mlflow`: a stored run, sent through the tracker's sink."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Final

from evbus._cli.errors import CommandError
from evbus._cli.export.job import Job
from evbus._cli.export.stored import Stored
from evbus._cli.output import say, writing
from evbus.sinks import Comet, MLflow, Note, RunInfo, WandB
from evbus.sinks._rows import Rows
from evbus.sinks._trackers import comet_settings, memory, wandb_settings
from evbus.sinks._trackers.base import Tracker
from evbus.sinks._trackers.client import TrackerError

_POINTS: Final = 2_000  # at a time; under a rate limit, this many already take seconds


def export(job: Job) -> None:
    by_target = {"comet": _to_comet, "wandb": _to_wandb, "mlflow": _to_mlflow}
    by_target[job.target](job)


def _to_comet(job: Job) -> None:
    def make() -> Comet:
        if job.folder is None and not comet_settings.configured("comet", "api_key"):
            raise CommandError(
                "Comet has no API key; set COMET_API_KEY or run `comet login`. "
                "With no network, pass -o FOLDER for an archive"
            )
        return Comet(
            job.project,
            workspace=job.workspace,
            experiment_key=job.experiment,
            name=job.name,
            online=job.folder is None,
            offline_directory=job.folder,
        )

    _replay(job, make, f"an archive in {job.folder}" if job.folder else "Comet")


def _to_wandb(job: Job) -> None:
    def make() -> WandB:
        if job.folder is None and not wandb_settings.has_key():
            raise CommandError(
                "W&B has no API key; set WANDB_API_KEY or run `wandb login`. "
                "With no network, pass -o FOLDER for an offline run"
            )
        place = memory.place_of(job.directory / "wandb.json", job.experiment)
        entity, project = place or (None, None)  # an id is unique only within its project
        return WandB(
            job.project or project,
            entity=job.workspace or entity,
            run_id=job.experiment,
            name=job.name,
            online=job.folder is None,
            directory=job.folder,
        )

    if wandb_settings.configured("mode") == "disabled":
        raise CommandError("W&B is disabled; unset WANDB_MODE, or run `wandb enabled`")
    if job.folder is None and wandb_settings.configured("mode") in ("offline", "dryrun"):
        raise CommandError("W&B is set to offline; pass -o FOLDER, or set WANDB_MODE=online")
    _replay(job, make, f"an offline run in {job.folder / 'wandb'}" if job.folder else "W&B")


def _to_mlflow(job: Job) -> None:
    if job.workspace is not None:
        raise CommandError("--workspace is not for --to mlflow; leave it out")
    store = job.folder and job.folder / "mlflow.db"
    uri = f"sqlite:///{store.absolute()}" if store else os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        raise CommandError(
            "MLflow has no server; set MLFLOW_TRACKING_URI, or pass -o FOLDER for a local store"
        )
    _replay(
        job,
        lambda: MLflow(job.project, tracking_uri=uri, run_id=job.experiment, name=job.name),
        str(store or "MLflow"),
    )


def _replay(job: Job, make: Callable[[], Tracker], place: str) -> None:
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
