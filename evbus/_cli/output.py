"""Where a command writes: the path after `-o`, and stdout."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Final

from evbus._cli.errors import CommandError
from evbus._core.streams import write_line
from evbus._core.text import one_line

STDOUT: Final = Path("-")

_OWN_FILE: Final = re.compile(
    r"(run|summary|comet|mlflow|wandb|trace-\d+)\.json"
    r"|(metrics|alerts|unfinished-\d+)\.jsonl|train\.log|\.lock"
)


@contextlib.contextmanager
def output_file(path: Path, example: str) -> Iterator[BinaryIO]:
    """Open `path` so that a command that fails or is interrupted leaves an earlier file as it was.

    `example` is the file name to suggest if `path` is a folder.
    """
    with writing(path):
        if path == STDOUT:
            try:
                yield sys.stdout.buffer
                sys.stdout.buffer.flush()
            except BrokenPipeError:
                discard_stdout()
            return
        if path.is_dir():
            raise CommandError(f"{path} is a folder; pass a file, such as {path / example}")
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
                with contextlib.suppress(OSError):  # it is new, or its file system has no modes
                    shutil.copymode(real, temporary)
                yield file
            temporary.replace(real)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an error in writing into a `CommandError`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CommandError(f"cannot write {path} ({reason}); pass another path to -o") from None


def say(line: str) -> None:
    write_line(sys.stdout, one_line(line))


def discard_stdout() -> None:
    """After its pipe was closed, as by `| head`. Python flushes it at exit, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
