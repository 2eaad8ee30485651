"""What was asked for, and where its output may go."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from evbus._cli.errors import CommandError
from evbus._core.text import one_line

_STDOUT: Final = Path("-")
_OWN_FILE: Final = re.compile(
    r"(run|summary|comet|mlflow|wandb|trace-\d+)\.json"
    r"|(metrics|alerts|unfinished-\d+)\.jsonl|train\.log|\.lock"
)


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
        if self.output == _STDOUT or (self.output and os.path.isfile(self.output)):
            raise CommandError(f"{self.output} is not a folder; pass one to -o")
        return self.output

    @contextlib.contextmanager
    def file(self, default: str, what: str) -> Iterator[BinaryIO]:
        """An export that fails or is interrupted leaves an earlier file as it was."""
        path = self.output or self.directory / default
        if path == _STDOUT:
            with _stdout() as file:
                yield file
            return
        with writing(path):
            if path.is_dir():
                raise CommandError(f"{path} is a folder; pass a file, such as {path / default}")
            if path.exists() and not path.is_file():  # a pipe or a device
                with path.open("wb") as file:
                    yield file
                return
            real = Path(os.path.realpath(path))
            if _OWN_FILE.fullmatch(real.name) and real.with_name("run.json").exists():
                raise CommandError(f"{path} is one of a run's own files; pass another to -o")
            real.parent.mkdir(parents=True, exist_ok=True)
            temporary = real.with_name(f".{real.name}.{os.getpid()}.tmp")
            try:
                with temporary.open("wb") as file:
                    yield file
                temporary.replace(real)
            finally:
                temporary.unlink(missing_ok=True)
        say(f"Wrote {what} to {path}")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CommandError(f"cannot write {path} ({reason}); pass another path to -o") from None


def say(line: str) -> None:
    print(one_line(line))


@contextlib.contextmanager
def _stdout() -> Iterator[BinaryIO]:
    with writing(_STDOUT):
        try:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        except BrokenPipeError:  # as with `| head`; the flush at exit would complain again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
