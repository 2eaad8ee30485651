"""The Weights & Biases sink."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Final

from evbus.sinks._trackers import child, sdks, wandb_settings
from evbus.sinks._trackers.base import Tracker
from evbus.sinks._trackers.wandb_client import WandBClient

_EVERY_S: Final = 0.1  # 600 rows a minute, of the 1,000 that W&B advises
_RESEND_S: Final = 30.0  # its service sends in batches, and exits at once when the SDK has gone


class WandB(Tracker):
    """Sends scalars, the config, media and the final status to Weights & Biases.

    What is left as None comes from W&B's own environment variables and settings files.

    Args:
        run_id: The W&B run to log to. Without it, a resume rejoins its own.
        name: The run's name.
        online: False writes files for `wandb sync`, and needs no API key.
        run: One that the program has started. The sink does not finish it.
        directory: Where the SDK's `wandb/` folder goes. By default, the run's directory.
        every_steps: Send a name at most once in this many steps.
        every_samples: The same, in samples.
        every_s: The same, in seconds. With none of the three, it is 0.1.
    """

    _NAME = "wandb"
    _PER_MINUTE = 100_000
    _PER_NAME = 100_000

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        run_id: str | None = None,
        name: str | None = None,
        online: bool | None = None,
        run: Any = None,
        directory: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        every_samples: int | None = None,
        every_s: float | None = None,
    ) -> None:
        texts = {"project": project, "entity": entity, "run_id": run_id, "name": name}
        arguments: dict[str, Any] = {}
        place = None
        if run is None:
            sdks.check_texts(texts)
            sdks.require("wandb", extra="wandb")
            child.check_python("run")
            _check_characters("project", project, "/\\#?%:")
            _check_characters("run_id", run_id, ":;,#?/'")
            folder = directory or os.environ.get("WANDB_DIR")
            arguments = {
                "mode": _mode(online),
                "project": project or wandb_settings.configured("project"),
                "entity": entity or wandb_settings.configured("entity"),
                "id": run_id or os.environ.get("WANDB_RUN_ID"),
                "name": name,
                "dir": Path(folder).expanduser().absolute() if folder else None,
            }
            place = None if arguments["id"] else (arguments["entity"], arguments["project"])
        else:
            is_run = callable(getattr(run, "define_metric", None)) and hasattr(run, "id")
            others = {**texts, "online": online, "directory": directory}
            sdks.check_given(run, is_run, "wandb.init()", others)
        if every_steps is None and every_samples is None and every_s is None:
            every_s = _EVERY_S
        is_online = arguments.get("mode") == "online"
        super().__init__(
            WandBClient(arguments, run),
            is_limited=is_online or run is not None,
            resend_s=_RESEND_S if is_online else math.inf,  # offline, its files are buffered
            place=place,
            every_steps=every_steps,
            every_samples=every_samples,
            every_s=every_s,
        )

    def _replay(self, started: float | None = None, ended: float | None = None) -> None:
        super()._replay(started, ended)
        self._make_throttle.keywords["every_s"] = None  # an export has no limit on rows a minute


def _mode(online: object) -> str:
    if online is not None and not isinstance(online, bool):
        raise TypeError(f"online is {online!r}; pass True, False or None")
    mode = wandb_settings.configured("mode")
    if mode == "disabled":
        return mode
    if online is False or (online is None and mode in ("offline", "dryrun")):
        return "offline"
    if not wandb_settings.has_key():
        raise ValueError(
            "W&B has no API key; set WANDB_API_KEY or run `wandb login`. "
            "With no network, pass online=False"
        )
    return "online"


def _check_characters(argument: str, value: str | None, refused: str) -> None:
    if value and set(value) & set(refused):
        raise ValueError(f"{argument} is {value!r}; W&B takes none of {' '.join(refused)} in it")
