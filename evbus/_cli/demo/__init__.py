"""`evbus demo`: everything around the training, which is in `training.py`."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import shlex
import subprocess
import sys
from pathlib import Path

from evbus._cli.errors import CommandError
from evbus._core.text import one_line

_EPOCHS = 30


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "demo",
        help="train a small model, to see evbus at work",
        description="Train a small convolutional network on handwritten digits, and record the "
        "run. It needs PyTorch, downloads nothing, and uses a CUDA GPU if there is one. "
        "`torchrun --nproc-per-node 2 -m evbus demo` trains it with DDP.",
    )
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="where to record the run (default: a new folder under runs/)",
    )
    parser.add_argument(
        "--epochs",
        type=_positive,
        default=_EPOCHS,
        metavar="N",
        help="passes over the training data (default: %(default)s)",
    )
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("torch") is None:
        install = _command_line("-m", "pip", "install", "torch")
        raise CommandError(f"PyTorch is not installed. Install it with: {install}")

    from evbus._cli.demo import launch, training  # load torch, which `--help` must not wait for

    with launch.joined() as place:
        directory = place.once(lambda: _create_or_explain(arguments.directory))
        if isinstance(directory, Path):
            scores = training.train(directory, training.Config(epochs=arguments.epochs), place)
    if place.rank:  # rank 0 speaks for the job
        return
    if not isinstance(directory, Path):
        raise directory
    logdir = directory / "tensorboard"
    tensorboard = _command_line("-m", "tensorboard.main", "--logdir", _shortest(logdir))
    print(f"\nThe model reads {scores['accuracy']:.1%} of the held-out digits correctly.")
    print(f"To see the curves, open TensorBoard:\n\n    {one_line(tensorboard)}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _create_or_explain(directory: Path | None) -> Path | CommandError:
    """The error is returned, so that the other ranks hear of it and stop."""
    try:
        return _create(directory)
    except OSError as error:
        return CommandError(
            f"cannot create the folder '{error.filename}' ({error.strerror}). Give another DIR."
        )


def _create(directory: Path | None) -> Path:
    if directory is not None:
        directory = directory.expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        return directory
    runs = _create(Path("runs"))
    numbers = itertools.count(1)
    while True:
        directory = runs / f"demo-{next(numbers)}"
        try:
            directory.mkdir()  # atomic, so two demos never share a folder
        except FileExistsError:
            continue
        return directory


def _command_line(*arguments: str) -> str:
    """A line to paste. It gives this Python's path, as its environment may not be activated."""
    words = [_shortest(Path(sys.executable)), *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _shortest(path: Path) -> str:
    """`path` from the working directory if it lies below, in a form that is no option's name."""
    path = path.absolute()  # not `resolve`: a virtual environment's Python is a link out of it
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    return os.path.join(os.curdir, path.relative_to(Path.cwd()))
