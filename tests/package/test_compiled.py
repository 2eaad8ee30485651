"""Choosing between compiled code and source, and that neither leaks.

The leak tests run on whichever the suite has, which in CI is the compiled code.
test_packaging.py builds and installs both.
"""

import contextlib
import gc
import importlib
import os
import re
import shutil
import subprocess
import sys
import weakref
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import pytest
import torch

import evbus
from evbus import _compiled
from evbus.compat import SummaryWriter
from evbus.sinks import LogFile, TensorBoard, Throttled

ROOT = Path(__file__).parents[2]

# A leak of one object a step is well above what caches and free lists come and go by.
STEPS = 1_000
SLACK = STEPS // 4


def version(cwd, wanted):
    env = {**os.environ, "EVBUS_COMPILED": wanted}
    command = [sys.executable, "-m", "evbus", "--version"]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def half_built(tmp_path_factory):
    """A folder with the package's source, and one compiled module that could not be loaded."""
    folder = tmp_path_factory.mktemp("half_built")
    ignore = shutil.ignore_patterns("*.so", "*.pyd")
    shutil.copytree(ROOT / "evbus", folder / "evbus", ignore=ignore)
    (folder / "evbus" / "_values" / f"rules{EXTENSION_SUFFIXES[0]}").touch()
    return folder


def test_the_source_can_always_be_chosen(tmp_path):
    assert version(tmp_path, "0").stdout == f"evbus {evbus.__version__} (pure Python)\n"


@pytest.mark.parametrize("wanted", ["yes", "2"])
def test_a_bad_choice_is_named(tmp_path, wanted):
    process = version(tmp_path, wanted)
    assert process.returncode != 0
    assert f"EVBUS_COMPILED={wanted!r} is not a choice; set it to 0 or 1" in process.stderr


def test_a_build_that_lacks_a_module_runs_as_source(half_built):
    assert version(half_built, "").stdout.endswith(" (pure Python)\n")


def test_a_build_that_lacks_a_module_cannot_be_forced(half_built):
    process = version(half_built, "1")
    assert process.returncode != 0
    assert "EVBUS_COMPILED=1, but this evbus was not compiled" in process.stderr


class Discard(evbus.Sink):
    def write(self, rows):
        for row in rows:
            dict(row.values), dict(row.weights), dict(row.reducers)


class Saved(evbus.Event):
    what: object


class Scored(evbus.Metric):
    what: object


class Things:
    """What a program hands to evbus. The texts and numbers are made here, so no code holds one."""

    def __init__(self):
        self.key, self.span, self.split = (f"{word}{0}" for word in ("loss", "forward", "val"))
        self.number, self.weight, self.whole = float("0.25"), float("3.5"), int("1000")
        self.tensor, self.scalar = torch.tensor(0.5), np.float32(0.5)
        self.values = {self.key: self.number}
        self.nested = {"inner": {"tensor": self.tensor, "scalar": self.scalar, "whole": self.whole}}
        self.batch = torch.zeros(4, 2)
        self.event = Saved(what=self.batch)

    def references(self):
        gc.collect()
        return {name: sys.getrefcount(thing) for name, thing in vars(self).items()}


def full_steps(run, things, steps):
    for _ in run.steps([things.batch] * (2 * steps), accumulate=2):
        with run.span(things.span), run.span("data"):
            run.log(things.values, n=things.weight)
        run.count({"tokens": things.whole})


def tensors(run, things, steps):
    for _ in range(steps):
        with run.batch(size=things.whole):
            run.log(things.nested, n=things.tensor, reduce="max")


def bare_logs(run, things, steps):
    for _ in range(steps):
        run.log(things.values, run.step + 1, split=things.split)


def passes(run, things, steps):
    for _ in run.steps(range(steps)):
        evaluation = run.steps([things.batch], split=things.split)
        for _ in evaluation:
            run.log(things.values)
        with run.paused(things.span):
            pass


def events(run, things, steps):
    for step in range(run.step + 1, run.step + 1 + steps):
        run.publish(evbus.StepStart(step=step))
        run.publish(evbus.Metric(values=things.values))
        run.publish(Scored(values=things.nested, what=things.batch))
        run.publish(evbus.Span(name=things.span, duration_s=things.number, step=step))
        run.publish(things.event)
        run.publish(evbus.BatchEnd(step=step, size=things.whole))


def errors(run, things, steps):
    for _ in run.steps(range(steps)):
        try:
            with run.span(things.span):
                run.log(things.values, n=things.weight, reduce=things.key)
        except ValueError:
            run.log({things.key: float("nan")}, n=0)
        with contextlib.suppress(TypeError):
            evbus.Span(name=things.span, step=things.whole)
        with contextlib.suppress(TypeError):
            evbus.Metric(things.batch, values=things.values)


def open_run(make_run, directory):
    run = make_run(
        directory, sinks=[LogFile(), TensorBoard(), Discard(), Throttled(Discard(), every_steps=10)]
    )
    run.on(evbus.Event)(lambda event: None)
    return run


def allocated():
    """Python's small blocks, and the objects that the collector tracks."""
    gc.collect()
    # The interpreter's cache of attribute lookups keeps thousands of names alive.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return np.array([sys.getallocatedblocks(), len(gc.get_objects())])


def least_growth(work):
    """A leak grows in every round, and a buffer that is still filling does not."""
    counts = []
    for _ in range(4):
        work()
        counts.append(allocated())
    return np.diff(counts, axis=0).min(axis=0)


PROGRAMS = pytest.mark.parametrize(
    "program", [full_steps, tensors, bare_logs, passes, events, errors]
)


@PROGRAMS
def test_no_reference_is_kept_or_lost(tmp_path, program):
    things = Things()

    def whole_run(name):
        with open_run(evbus.Run, tmp_path / name) as run:
            program(run, things, 200)
        assert run.stats()["dropped"] == 0
        # A context holds its last loop and span until the next.
        with evbus.Run(None, sinks=[]) as run:
            full_steps(run, Things(), 1)

    whole_run("first")
    before = things.references()
    whole_run("second")
    assert things.references() == before


@PROGRAMS
def test_steps_leave_no_objects_behind(make_run, tmp_path, program):
    run, things = open_run(make_run, tmp_path), Things()

    def work():
        program(run, things, STEPS)
        assert run.flush()

    assert max(least_growth(work)) < SLACK


def test_the_drop_in_writer_leaves_no_objects_behind(tmp_path):
    things, steps = Things(), iter(range(10**9))

    def work():
        for _ in range(STEPS):
            writer.add_scalar(things.key, things.tensor, next(steps))
        writer.flush()

    with SummaryWriter(tmp_path) as writer:
        assert max(least_growth(work)) < SLACK


def test_closed_runs_leave_no_objects_behind():
    things, runs, sinks = Things(), 20, []

    def work():
        sinks.clear()
        for _ in range(runs):
            with evbus.Run(None, sinks=[sink := Discard()]) as run:
                for program in (full_steps, passes, events):
                    program(run, things, 3)
            sinks.append(weakref.ref(sink))

    assert max(least_growth(work)) < runs
    assert [sink for sink in sinks if sink() is not None] == []


@pytest.mark.skipif(not _compiled.IS_COMPILED, reason="the collector tracks every Python class")
def test_the_collector_tracks_no_class_that_is_marked_no_gc():
    """Cython can ignore the mark, and each full collection then pauses the program."""
    has_gc, marked = 1 << 14, re.compile(r"^@cython\.no_gc.*\n(?:@.*\n)*class (\w+)", re.MULTILINE)
    classes = [
        getattr(importlib.import_module(module), name)
        for module, stem in _compiled._stems().items()
        for name in marked.findall(Path(f"{stem}.py").read_text())
    ]
    assert classes
    assert [each for each in classes if each.__flags__ & has_gc] == []


def test_the_measure_finds_a_leak_of_one_float_a_step():
    kept = []
    assert max(least_growth(lambda: kept.extend(map(float, range(STEPS))))) > SLACK
