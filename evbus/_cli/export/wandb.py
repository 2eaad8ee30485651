"""`--to wandb`."""

from __future__ import annotations

from evbus._cli.errors import CommandError
from evbus._cli.export.job import Job
from evbus._cli.export.replay import replay
from evbus.sinks._trackers import memory
from evbus.sinks._trackers.wandb import WandB
from evbus.sinks._trackers.wandb_settings import configured, has_key


def export(job: Job) -> None:
    def make() -> WandB:
        if job.folder is None and not has_key():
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

    if configured("mode") == "disabled":
        raise CommandError("W&B is disabled; unset WANDB_MODE, or run `wandb enabled`")
    if job.folder is None and configured("mode") in ("offline", "dryrun"):
        raise CommandError("W&B is set to offline; pass -o FOLDER, or set WANDB_MODE=online")
    replay(job, make, f"an offline run in {job.folder / 'wandb'}" if job.folder else "W&B")
