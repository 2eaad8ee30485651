"""Where a run's rows and notes go."""

from __future__ import annotations

from evbus.sinks._base import Note, Row, RunInfo, Sink
from evbus.sinks._console.sink import Console
from evbus.sinks._logfile import LogFile
from evbus.sinks._tensorboard.sink import TensorBoard
from evbus.sinks._throttle.sink import Throttled
from evbus.sinks._trackers.comet import Comet
from evbus.sinks._trackers.mlflow import MLflow
from evbus.sinks._trackers.wandb import WandB
from evbus.sinks._webhook import Webhook

__all__ = [
    "Comet",
    "Console",
    "LogFile",
    "MLflow",
    "Note",
    "Row",
    "RunInfo",
    "Sink",
    "TensorBoard",
    "Throttled",
    "WandB",
    "Webhook",
    "defaults",
]


def defaults() -> list[Sink]:
    """New instances of the sinks that a run has when it is given none."""
    return [Console(), LogFile(), TensorBoard()]
