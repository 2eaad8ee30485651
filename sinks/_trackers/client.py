"""The part of a tracker's sink that calls the SDK, in a child process or in this one."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Final

from evbus._core.media import Media

Values = tuple[int, float, Mapping[str, float]]  # a step, its time, and its values by name

_PASSWORD: Final = re.compile(r"(?<=://)[^/\s]+@")
_SECRETS: Final = (
    "DATABRICKS_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "WANDB_API_KEY",
)


class TrackerError(Exception):
    """A fault that another try would not mend, unlike a `ConnectionError`."""


class Died(ConnectionError):
    """The child or its SDK's own process has gone, with whatever that had not sent."""


@dataclass(frozen=True, slots=True)
class Start:
    """What a client needs to start a remote run, or to rejoin one."""

    earlier_id: str | None  # of a remote run to rejoin
    time: float
    name: str | None  # of the run's directory
    directory: Path | None  # for the SDK's files, unless the sink was given another


class Client:
    """One tracker's calls. It is pickled before `connect`, so until then it holds only settings.

    If a method raises `ConnectionError`, the sink sends the same data again later.
    """

    TITLE: ClassVar[str]
    ENVIRONMENT: ClassVar[Mapping[str, str]] = {}  # defaults for the child's environment

    # The program started the remote run, so the client runs in its process, and not in a child.
    is_given: bool

    def connect(self, start: Start) -> str:
        """Start a remote run or rejoin one, and give its id."""
        raise NotImplementedError

    def send_config(self, config: Mapping[str, Any]) -> None:
        """Take the flattened entries that are new or changed."""
        raise NotImplementedError

    def send_values(self, rows: Sequence[Values]) -> None:
        """Take at most a thousand values."""
        raise NotImplementedError

    def send_media(self, name: str, media: Media, step: int) -> None:
        raise NotImplementedError

    def check(self) -> None:
        """Raise what has gone wrong in the SDK's background. An outage is raised while it lasts."""

    def disconnect(self, status: str | None, time: float) -> None:
        """End the remote run. With None, leave its status as it was."""
        raise NotImplementedError

    def reason(self, error: BaseException) -> str:
        """An SDK's error as text. It will be in the run's files, so credentials are taken out."""
        text = _PASSWORD.sub("***@", f"{type(error).__name__}: {error}")
        for secret in filter(None, map(os.environ.get, _SECRETS)):
            text = text.replace(secret, "***")
        return text

    def is_death(self, error: Exception) -> bool:
        """Whether an SDK's error means that only a new child can go on."""
        return False

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method. Only `ConnectionError` and `TrackerError` come out, with safe text."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            if type(error) in (ConnectionError, TrackerError):
                raise
            if self.is_death(error):
                raise Died(f"{self.TITLE}'s SDK has ended: {self.reason(error)}") from None
            what = method.replace("_", " ")
            raise TrackerError(f"{self.TITLE} did not {what}: {self.reason(error)}") from None
