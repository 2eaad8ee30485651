"""What was asked for, and where its output may go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from evbus._cli.errors import CommandError
from evbus._cli.output import STDOUT, output_file, say


@dataclass(frozen=True, slots=True)
class Job:
    directory: Path
    target: str
    output: Path | None
    attempt: int | None
    project: str | None
    workspace: str | None
    experiment: str | None
    name: str | None

    @property
    def folder(self) -> Path | None:
        """`output`, for a target that writes several files."""
        if self.output == STDOUT or (self.output and os.path.isfile(self.output)):
            raise CommandError(f"{self.output} is not a folder; pass one to -o")
        return self.output

    @contextlib.contextmanager
    def file(self, default: str, what: str) -> Iterator[BinaryIO]:
        """Open `output`, or else `default` in the run's directory. Then say `what` was written."""
        path = self.output or self.directory / default
        with output_file(path, default) as file:
            yield file
        if path != STDOUT:
            say(f"Wrote {what} to {path}")
