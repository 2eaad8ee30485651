"""The Comet sink."""

from __future__ import annotations

import math
import os
from typing import Any, Final

from evbus.sinks._trackers import child, comet_settings
from evbus.sinks._trackers.base import Tracker
from evbus.sinks._trackers.comet_client import CometClient

_RESEND_S: Final = 10.0  # the SDK sends every two seconds


class Comet(Tracker):
    """Sends scalars, the config, media and the final status to Comet, within its rate limit.

    What is left as None comes from Comet's own environment variables and config files.

    Args:
        experiment_key: The experiment to log to. Without it, a resume rejoins its own.
        mode: `"get_or_create"`, `"get"` or `"create"`, as in `comet_ml.start`.
        online: False writes an archive for `comet upload`, and needs no API key.
        name: The experiment's name.
        experiment: One that the program has started. The sink does not end it.
        offline_directory: Where archives go. By default `comet/` in the run's directory.
        every_steps: Send a name at most once in this many steps.
        every_samples: The same, in samples.
        every_s: The same, in seconds.
    """

    _NAME = "comet"
    _PER_MINUTE = 12_000
    _PER_NAME = 15_000

    def __init__(
        self,
        project: str | None = None,
        *,
        workspace: str | None = None,
        api_key: str | None = None,
        experiment_key: str | None = None,
        mode: str | None = None,
        online: bool | None = None,
        name: str | None = None,
        experiment: Any = None,
        offline_directory: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        every_samples: int | None = None,
        every_s: float | None = None,
    ) -> None:
        texts = {
            "project": project,
            "workspace": workspace,
            "api_key": api_key,
            "experiment_key": experiment_key,
            "mode": mode,
            "name": name,
        }
        settings, place = None, None
        if experiment is None:
            settings = comet_settings.checked(online, offline_directory, **texts)
            child.check_python("experiment")
            if settings.experiment_key is None and settings.mode != "create":
                place = settings.workspace, settings.project
        else:
            _check_own(experiment, online=online, offline_directory=offline_directory, **texts)
        super().__init__(
            CometClient(settings, experiment),
            is_limited=settings is None or settings.online,
            # Offline, nothing is safe until the SDK writes its archive at the end.
            resend_s=_RESEND_S if settings and settings.online else math.inf,
            place=place,
            every_steps=every_steps,
            every_samples=every_samples,
            every_s=every_s,
        )


def _check_own(experiment: object, **others: object) -> None:
    if not callable(getattr(experiment, "log_metrics", None)) or isinstance(experiment, type):
        raise TypeError(
            f"experiment is a {type(experiment).__name__}, not a Comet experiment; "
            "pass what comet_ml.start() returned, or a key as experiment_key"
        )
    if given := [argument for argument, value in others.items() if value is not None]:
        raise ValueError(
            f"{given[0]} has no effect on an experiment that has started; "
            "pass it to comet_ml.start(), or leave out experiment"
        )
