"""The public names, signatures and flags. A release may add to them, and never change or remove."""

import argparse
import re
from collections.abc import Mapping, Sequence

import pytest

import evbus
import evbus.compat
import evbus.integrations
import evbus.testing
from evbus._cli import _parser
from evbus.sinks import Console, LogFile, TensorBoard, Throttled
from evbus.testing import CaptureSink
from tests.surface import API_PAGE, members, public, signature

LOG = "(values, step=None, *, n=None, reduce='mean', across=None, split=None)"
COUNT = "(values, *, across='sum')"
EVERY = "every_steps=None, every_samples=None, every_s=None"
SINK = {"open(info)", "write(rows)", "note(note)", "close()"}
SHARED = {
    "Note": "(kind, step, text, data=<factory>)",
    "Row": "(step, time, values, weights=<factory>, reducers=<factory>, media=<factory>)",
    "Sink": "()",
}
MODULES = {
    evbus: {
        **SHARED,
        "Run": "(directory, *, sinks=None, total_steps=None, config=None, window=50, ranks='auto', "
        "strict=False, stall_after_s=600, close_timeout_s=30)",
        "log": LOG,
        "count": COUNT,
        "span": "(name)",
        "timed": "(name=None)",
        "read": "(directory, attempt=None, *, before_rollback=None)",
        "read_all": "(directory)",
        "AverageMeter": "(name=None, fmt=None, summary_type='average', *, window=None)",
        "Bus": "()",
        "Event": "(*, time=<factory>)",
        "StepStart": "(*, time=<factory>, step, split='train')",
        "BatchEnd": "(*, time=<factory>, step, split='train', size=None)",
        "Metric": "(*, time=<factory>, values, step=None)",
        "Span": "(*, time=<factory>, name, duration_s, step)",
        "Message": "(*, time=<factory>, text)",
        "Alert": "(*, time=<factory>, kind, text, step)",
        "RunEnded": "(*, time=<factory>, status, error, step)",
        "Image": "(data, *, caption=None, layout=None, value_range=None)",
        "Audio": "(data, sample_rate, *, caption=None)",
        "Histogram": "(data, *, bins=64)",
        "Text": "(text)",
        "Vector": "(tensor, labels=None)",
        "sinks": None,
        "__version__": None,
    },
    evbus.sinks: {
        **SHARED,
        "RunInfo": "(directory, config, attempt=1, world_size=1, total_steps=None, "
        "extra_notes=<factory>)",
        "defaults": "()",
        "Console": "(*, names=None)",
        "LogFile": "(*, names=None)",
        "TensorBoard": "()",
        "Webhook": "(url, kinds=None)",
        "Throttled": f"(sink, *, {EVERY}, per_minute=None)",
        "Comet": "(project=None, *, workspace=None, api_key=None, experiment_key=None, mode=None, "
        f"online=None, name=None, experiment=None, offline_directory=None, {EVERY})",
        "WandB": "(project=None, *, entity=None, run_id=None, name=None, online=None, run=None, "
        f"directory=None, {EVERY})",
        "MLflow": "(experiment=None, *, tracking_uri=None, run_id=None, name=None, run=None, "
        f"{EVERY})",
    },
    evbus.compat: {
        # Its methods are compared with torch's own in test_summary_writer.py.
        "SummaryWriter": "(log_dir=None, comment='', purge_step=None, max_queue=10, "
        "flush_secs=120, filename_suffix='')",
        "TrainingTracker": "(*, writer=None, log_file=None, rank=0)",
        "accuracy": "(output, target, topk=(1,), *, ignore_index=-100)",
        "reduce_tensor": "(tensor, *, n=None)",
        "fix_random_seed": "(random_seed, rank=0)",
    },
    evbus.testing: {"CaptureSink": "()"},
    evbus.integrations: {"Driver": "(run, **arguments)"},
}
BUS = {"publish(event)", "on(event_type)", "flush(timeout_s=None)"}
STATE = {"state_dict()", "load_state_dict(state)"}
MEMBERS = {
    "Run": {
        *BUS,
        *STATE,
        "steps(iterable, *, split='train', accumulate=1, size=None, total=None, stride=1)",
        "batch(*, split='train', size=None, stride=1)",
        f"log{LOG}",
        f"count{COUNT}",
        "span(name)",
        "paused(name)",
        "print(message)",
        "step",
        "meters",
        "update_config(values)",
        "watch(model, optimizer=None, *, every=10, activations=(), updates=False)",
        "stats()",
        "close(status=None)",
    },
    "steps": {"is_boundary", "result(*, local=False, timeout_s=600)"},
    "batch": set(),
    "span": set(),
    "pause": set(),
    "meters": set(),
    "meter": {"last", "mean", "min", "max", "quantile(q)", "nonfinite", "run_mean", "count"},
    "rows": set(),
    "throttled rows": set(),
    "Row": {"step", "time", "values", "weights", "reducers", "media"},
    "Note": {"kind", "step", "text", "data"},
    "RunInfo": {"directory", "config", "attempt", "world_size", "total_steps", "extra_notes"},
    "history": {"config", "status", "error", "alerts", "to_pandas()"},
    "series": {"steps", "times", "values", "partial"},
    "Bus": {*BUS, "close()"},
    "AverageMeter": {
        *("update(val, n=1)", "reset()", "val", "avg", "sum", "count", "nonfinite"),
        *("name", "fmt", "summary()", "all_reduce()"),
    },
    "Image": {"pixels()", "caption"},
    "Audio": {"samples()", "sample_rate", "caption"},
    "Histogram": {"buckets()"},
    "buckets": {"edges", "counts", "total", "total_of_squares"},
    "Text": {"text"},
    "Sink": SINK,
    "Console": SINK,
    "LogFile": SINK,
    "TensorBoard": SINK,
    "Throttled": SINK,
    "CaptureSink": {*SINK, "points(name)", "media(name)", "rows", "notes", "info", "closed"},
    "Driver": {
        *("run", "directory", "expect(total_steps)", "guard()", "is_guarded", "clock()"),
        *("start(split, total=None, *, replaces=False)", "enter(split)", "stop(split)"),
        "begin(split, batch=None, *, size=None, step=None)",
        "end(split, *, ends_step=True, size=None)",
        "leave_out(name, seconds, *, is_pause=False)",
        "close(error=None, *, status=None)",
        *("train_from(step=None)", "evaluate_at(step)"),
        "log(values, step=None, *, split=None, **options)",
    },
    "TrainingTracker": {
        *STATE,
        *("print(message)", "log_metrics(metrics, split)", "done(split, message)", "live()"),
        *("step", "writer", "log_file", "rank"),
    },
}
FLAGS = {
    "demo": "directory --epochs",
    "ls": "directories -s --sort -r --reverse -w --where --json -n --names",
    "show": "directory -f --follow --json --attempt -n --names",
    "compare": "a b --fail-slower -n --names",
    "report": "directory -o --output --attempt",
    "export": "directory --to -o --output --attempt --project --workspace --experiment --name",
}


class Keeper(CaptureSink):
    def write(self, rows):
        self.given = rows


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    import numpy as np

    directory, sink, throttled = tmp_path_factory.mktemp("run"), Keeper(), Keeper()
    with evbus.Run(directory, sinks=[sink, Throttled(throttled, every_steps=1)]) as run:
        steps = run.steps([1])
        for _ in steps:
            run.log({"loss": 1})
        run.print("a note")
        run.flush()
        found = {"batch": run.batch(), "span": run.span("a"), "pause": run.paused("a")}
    with evbus.Bus() as bus:
        history, histogram = evbus.read(directory), evbus.Histogram([1, 2])
    named = [
        *(run, bus, sink.given[0], sink.notes[0], sink.info, evbus.AverageMeter()),
        *(evbus.Image(np.zeros((2, 2))), evbus.Audio(np.zeros(4), 8), histogram, evbus.Text("a")),
        *(evbus.Sink(), Console(), LogFile(), TensorBoard(), Throttled(Keeper(), every_s=1)),
        *(CaptureSink(), evbus.compat.TrainingTracker(), evbus.integrations.Driver(run)),
    ]
    return {
        **found,
        **{type(each).__name__: each for each in named},
        "steps": steps,
        "meters": run.meters,
        "meter": run.meters["train/loss"],
        "rows": sink.given,
        "throttled rows": throttled.given,
        "history": history,
        "series": history["train/loss"],
        "buckets": histogram.buckets(),
    }


def commands():
    [action] = [a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return action.choices


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_names_and_signatures(module):
    exported = {name: getattr(module, name) for name in module.__all__}
    found = {name: signature(each) if callable(each) else None for name, each in exported.items()}
    assert found == MODULES[module]


@pytest.mark.parametrize("name", MEMBERS)
def test_members(objects, name):
    thing = objects[name]
    standard = [n for kind in (Mapping, Sequence) if isinstance(thing, kind) for n in public(kind)]
    assert members(thing, standard) == MEMBERS[name]


@pytest.mark.parametrize("name", ["Comet", "WandB", "MLflow"])
def test_a_tracker_has_only_the_methods_of_a_sink(name):
    assert public(getattr(evbus.sinks, name)) == public(evbus.Sink)


def test_the_keys_of_stats_and_state(objects):
    stats = objects["Run"].stats()
    assert set(stats) == {"published", "dropped", "rejected", "overhead_s", "sinks"}
    assert set(stats["sinks"]["Keeper"]) == {"written", "dropped", "errors"}
    assert objects["Run"].state_dict()["step"] == 1


def test_the_commands_and_their_flags():
    found = {
        name: {flag for a in parser._actions for flag in a.option_strings or [a.dest]}
        for name, parser in commands().items()
    }
    assert found == {name: {"-h", "--help", *flags.split()} for name, flags in FLAGS.items()}
    [to] = [action for action in commands()["export"]._actions if action.dest == "to"]
    assert set(to.choices) == {"csv", "trace", "tensorboard", "comet", "wandb", "mlflow"}
    assert "--version" in _parser().format_usage()


def test_the_api_page_lists_every_name():
    names = {
        each.partition("(")[0] for group in (MODULES, MEMBERS) for v in group.values() for each in v
    }
    names |= {flag for flags in FLAGS.values() for flag in flags.split() if flag.startswith("--")}
    code = " ".join(re.findall(r"`([^`]+)`", API_PAGE))
    assert names - set(re.findall(r"[\w-]+", code)) == set()
