"""`evbus export`. Each target has a module of this package with an `export(job)` function."""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path
from typing import Final

from evbus._cli.errors import CommandError
from evbus._cli.export.job import Job

# By the name after --to: the module, which is loaded only when chosen, and its line in --help.
_TARGETS: Final = {
    "csv": ("table", "a row per step and a column per name (default: DIR/metrics.csv)"),
    "trace": ("perfetto", "recent steps and spans, for Perfetto (default: DIR/perfetto.json)"),
    "tensorboard": ("events", "the scalars, in a folder with no event files yet"),
    "comet": ("trackers", "a replay into Comet; with -o, an archive for `comet upload`"),
    "wandb": ("trackers", "a replay into W&B; with -o, an offline run for `wandb sync`"),
    "mlflow": ("trackers", "a replay into MLFLOW_TRACKING_URI; with -o, into PATH/mlflow.db"),
}
_TRACKER_OPTIONS: Final = {
    "project": "the project to send it to (MLflow: the experiment)",
    "workspace": "the workspace that has the project (W&B: the entity)",
    "experiment": "the key of an experiment or run to fill in (default: a new one)",
    "name": "the name of that experiment or run",
}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    formats = "".join(f"\n  {name:<13}{about}" for name, (_, about) in _TARGETS.items())
    parser = commands.add_parser(
        "export",
        help="write a run as CSV, a timeline or event files, or send it to a tracker",
        description="Write a run in another format, or send it to a tracker. The run may be live.",
        epilog=f"formats:{formats}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="the run's directory")
    parser.add_argument(
        "--to", required=True, choices=_TARGETS, metavar="FORMAT", help=", ".join(_TARGETS)
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="PATH", help="the file or folder to write; - is stdout"
    )
    parser.add_argument(
        "--attempt", type=int, metavar="N", help="this attempt alone (default: the run as resumed)"
    )
    group = parser.add_argument_group("for trackers", "The API key comes from their own settings.")
    for option, about in _TRACKER_OPTIONS.items():
        metavar = "KEY" if option == "experiment" else "NAME"
        group.add_argument(f"--{option}", metavar=metavar, help=about)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> None:
    module, _ = _TARGETS[arguments.to]
    options = {option: getattr(arguments, option) for option in _TRACKER_OPTIONS}
    given = [option for option, value in options.items() if value is not None]
    if given and module != "trackers":
        raise CommandError(f"--{given[0]} is for trackers, not --to {arguments.to}; leave it out")
    output = arguments.output and arguments.output.expanduser()
    job = Job(arguments.directory.expanduser(), arguments.to, output, arguments.attempt, **options)
    importlib.import_module(f"{__name__}.{module}").export(job)
