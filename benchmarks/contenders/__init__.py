"""The loggers under test: evbus as it comes, and each peer in its best documented configuration.

To add your own, subclass `Contender` and put it in the list at the end of this file:

    import json

    from benchmarks import readback
    from benchmarks.contenders.base import Contender, as_floats

    class Mine(Contender):
        name, title, rough_cost_us = "mine", "my logger", 15

        def __init__(self, directory):
            super().__init__(directory)
            directory.mkdir(parents=True, exist_ok=True)
            self.file = open(directory / "mine.jsonl", "w")

        def log(self, values, step):
            print(json.dumps({"_step": step, **as_floats(values)}), file=self.file)

        def flush(self):
            self.file.flush()

        def close(self):
            self.file.close()

        def outputs(self):
            return [readback.jsonl(self.directory / "mine.jsonl")]

Import its library in `__init__`, so that no other contender's process loads it, and name it in
`requires`. For a format of your own, give `readback.Output` the pairs of step and values.

Only a `LoopContender` runs the full-step workloads. SummaryWriter has no notion of a step's parts,
so evbus's full step, with all the timing series it adds, is held against SummaryWriter writing the
ten floats alone.
"""

from benchmarks.contenders.base import Contender, LoopContender
from benchmarks.contenders.evbus_runs import Evbus, EvbusComet, EvbusPure
from benchmarks.contenders.frameworks import LightningCSV, MMEngineHub
from benchmarks.contenders.references import Floor, NoLogging, OrjsonLine
from benchmarks.contenders.summary_writers import (
    DropInWriter,
    InlinePattern,
    SummaryWriterInline,
    SummaryWriterThreaded,
    TensorboardX,
)
from benchmarks.contenders.traceml import TraceML
from benchmarks.contenders.trackers import CometDirect, MLflowAsync, Trackio, WandB

__all__ = [
    "CONTENDERS",
    "CometDirect",
    "Contender",
    "DropInWriter",
    "Evbus",
    "EvbusComet",
    "EvbusPure",
    "Floor",
    "InlinePattern",
    "LightningCSV",
    "LoopContender",
    "MLflowAsync",
    "MMEngineHub",
    "NoLogging",
    "OrjsonLine",
    "SummaryWriterInline",
    "SummaryWriterThreaded",
    "TensorboardX",
    "TraceML",
    "Trackio",
    "WandB",
]

_LISTED: list[type[Contender]] = [
    NoLogging,
    Floor,
    OrjsonLine,
    SummaryWriterInline,
    SummaryWriterThreaded,
    DropInWriter,
    InlinePattern,
    TensorboardX,
    CometDirect,
    WandB,
    MLflowAsync,
    Trackio,
    LightningCSV,
    MMEngineHub,
    TraceML,
    Evbus,
    EvbusPure,
    EvbusComet,
]
CONTENDERS = {contender.name: contender for contender in _LISTED}
