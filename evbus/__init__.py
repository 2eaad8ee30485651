"""Log every step of a PyTorch training loop for almost nothing."""

from evbus import _compiled  # noqa: F401  (first, as it chooses how the other modules load)

# isort: split
from evbus import sinks
from evbus._bus.bus import Bus
from evbus._core.events import Alert, BatchEnd, Event, Message, Metric, RunEnded, Span, StepStart
from evbus._core.media import Audio, Histogram, Image, Text
from evbus._core.version import VERSION as __version__
from evbus._loop.current import count, log, span, timed
from evbus._run.average import AverageMeter
from evbus._run.run import Run
from evbus._rundir import read, read_all
from evbus._values.vector import Vector
from evbus.sinks import Note, Row, Sink

__all__ = [
    "Alert",
    "Audio",
    "AverageMeter",
    "BatchEnd",
    "Bus",
    "Event",
    "Histogram",
    "Image",
    "Message",
    "Metric",
    "Note",
    "Row",
    "Run",
    "RunEnded",
    "Sink",
    "Span",
    "StepStart",
    "Text",
    "Vector",
    "__version__",
    "count",
    "log",
    "read",
    "read_all",
    "sinks",
    "span",
    "timed",
]
