"""What was asked for, and where its output may go."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from evbus._cli.errors import CommandError
from evbus._cli.output import discard_stdout, output_file, say, writing

STDOUT: Final = Path("-")


@dataclass(frozen=True, slots=True)
class Job:
    directory: Path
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
        if path == STDOUT:
            with _stdout() as file:
                yield file
            return
        with output_file(path, default) as file:
            yield file
        say(f"Wrote {what} to {path}")


@contextlib.contextmanager
def _stdout() -> Iterator[BinaryIO]:
    with writing(STDOUT):
        try:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            discard_stdout()
