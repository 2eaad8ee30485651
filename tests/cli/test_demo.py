import json
import os
import shlex
import signal
import subprocess
import sys
import types

import numpy as np
import pytest

import evbus
from evbus._cli import main
from evbus._core.version import VERSION
from tests import tensorboard_readers
from tests.children import until
from tests.jobs import TORCHRUN, Jobs, free_port, jobs, training_forker  # noqa: F401

EPOCHS = 3
STEPS_PER_EPOCH = 45

# `None` in `sys.modules` is how Python itself marks a module as not importable.
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('evbus', run_name='__main__')"
)

# A job that a shell put in the background inherits an ignored SIGINT.
INTERRUPTIBLE = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("evbus", run_name="__main__")
"""

# The demo's own training, with a run that records each value inline, as `.item()` would.
INLINE_RECORD = """
import json, sys, evbus
from evbus._cli import main

calls, log = [], evbus.Run.log

def spy(run, values):
    calls.append({name: getattr(value, "item", lambda: value)() for name, value in values.items()})
    log(run, values)

evbus.Run.log = spy
status = main(sys.argv[1:])
with open("inline.json", "w") as file:
    json.dump(calls, file)
sys.exit(status)
"""

# The demo as one rank. Each rank then scores its own model on the whole held-out set.
RANK_WITH_REFERENCE = """
import json, os, sys, torch
from evbus._cli import main
from evbus._cli.demo import launch, training

models, network = [], training.network
training.network = lambda channels: models.append(network(channels)) or models[-1]
status = main(sys.argv[1:])

_, held_out, _ = training.loaders(training.Config(1), launch.Place(torch.device("cpu")))
images, labels = held_out.dataset.tensors
logits = models[0](images)
loss, accuracy = training.cross_entropy(logits, labels), training.accuracy(logits, labels)
with open(f"reference-{os.environ['RANK']}.json", "w") as file:
    json.dump({"loss": loss.item(), "accuracy": accuracy.item()}, file)
sys.exit(status)
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module")
def demo(tmp_path_factory, forker):
    """One short demo with no DIR, in a folder where an earlier demo has been."""
    cwd = tmp_path_factory.mktemp("demo")
    (cwd / "runs" / "demo-1").mkdir(parents=True)
    started = Jobs(cwd.parent, forker)
    try:
        job = started.alone(INLINE_RECORD, "demo", "--epochs", str(EPOCHS), name=cwd.name)
        assert job.succeeds().err == ""
    finally:
        started.bury()
    return types.SimpleNamespace(cwd=cwd, directory=cwd / "runs" / "demo-2", stdout=job.out)


def test_the_demo_learns_and_validates_every_epoch(demo):
    run = evbus.read(demo.directory)
    assert run.status == "finished"
    assert run.config["epochs"] == EPOCHS
    assert list(run["train/loss"].steps) == list(range(1, EPOCHS * STEPS_PER_EPOCH + 1))
    assert list(run["val/accuracy"].steps) == [45, 90, 135]
    assert run["val/accuracy"].values[-1] > 0.85
    assert f"{run['val/accuracy'].values[-1]:.1%} of the held-out digits" in demo.stdout


def test_the_demo_leaves_an_earlier_folder_alone(demo):
    assert list((demo.cwd / "runs" / "demo-1").iterdir()) == []


def test_the_record_matches_an_inline_one(demo):
    run = evbus.read(demo.directory)
    calls = json.loads((demo.cwd / "inline.json").read_text())
    for name in ("loss", "accuracy", "lr"):
        inline = [call[name] for call in calls if "lr" in call]
        assert list(run[f"train/{name}"].values) == pytest.approx(inline, rel=1e-12)
    batch_sizes = [32] * 11 + [5]
    losses = np.reshape([call["loss"] for call in calls if "lr" not in call], (EPOCHS, -1))
    inline = np.average(losses, axis=1, weights=batch_sizes)
    assert list(run["val/loss"].values) == pytest.approx(inline, rel=1e-12)


def test_the_last_line_opens_tensorboard_on_the_same_numbers(demo):
    *command, option, logdir = shlex.split(demo.stdout.strip().splitlines()[-1])
    no_environment = {**os.environ, "PATH": ""}
    subprocess.run([*command, "--version"], cwd=demo.cwd, env=no_environment, check=True)
    assert option == "--logdir"

    run = evbus.read(demo.directory)
    shown = tensorboard_readers.server(demo.cwd / logdir, rust=True)["."]
    assert shown.keys() == set(run)
    for name, points in shown.items():
        assert points == list(zip(run[name].steps, np.float32(run[name].values), strict=True)), name


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_torchrun_trains_one_model_and_keeps_one_exact_record(tmp_path, jobs):  # noqa: F811
    (tmp_path / "rank.py").write_text(RANK_WITH_REFERENCE)
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    script = "rank.py", "demo", "--epochs", "1"

    job = jobs.alone(TORCHRUN, *launch, *script, name=".", variables={"CUDA_VISIBLE_DEVICES": ""})

    job.succeeds()
    assert "evbus" not in job.err
    for once in ("Training on 2 CPU processes", "of the held-out digits", "--logdir"):
        assert job.out.count(once) == 1
    [directory] = (tmp_path / "runs").iterdir()
    run = evbus.read(directory)
    assert run.status == "finished"
    assert list(run["train/loss"].steps) == list(range(1, STEPS_PER_EPOCH + 1))
    assert "_ranks" not in (directory / "metrics.jsonl").read_text()
    for rank in (0, 1):
        reference = json.loads((tmp_path / f"reference-{rank}.json").read_text())
        recorded = {name: run[f"val/{name}"].values[-1] for name in reference}
        assert recorded == pytest.approx(reference, rel=1e-5)
    assert f"{recorded['accuracy']:.1%} of the held-out digits" in job.out


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_ends_the_demo_quietly(jobs):  # noqa: F811
    job = jobs.alone(INTERRUPTIBLE, "demo", "run", "--epochs", "10000")
    [process], metrics = job.ranks, job.folder / "run" / "metrics.jsonl"
    until(lambda: process.code is not None or (metrics.exists() and metrics.stat().st_size))
    process.send(signal.SIGINT)
    assert process.wait() == 130
    record = job.read()
    # The signal may land in a validation, which must then be reported. Nothing else is said.
    cut_short = [alert.text for alert in record.alerts if alert.kind == "cut_short"]
    assert process.err == "".join(f"evbus [cut_short] {text}\n" for text in cut_short)
    assert record.status == "interrupted"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "demo"), (["--help"], "demo"), (["demo", "--help"], "DIR"), (["--version"], VERSION)],
)
def test_help_and_version_need_no_torch(tmp_path, arguments, expected):
    process = python("-c", WITHOUT_TORCH, *arguments, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert expected in process.stdout


def test_missing_torch_is_one_line_with_the_fix(tmp_path):
    process = python("-c", WITHOUT_TORCH, "demo", cwd=tmp_path)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert line.endswith(" -m pip install torch")
    assert list(tmp_path.iterdir()) == []


def test_a_file_in_place_of_the_folder_is_one_line(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert main(["demo", str(tmp_path / "notes.txt")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "notes.txt" in line
    assert "Give another DIR" in line


@pytest.mark.parametrize("epochs", ["0", "-1", "1.5", "many"])
def test_bad_epochs_are_named(epochs, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--epochs", epochs])
    assert f"1 or more, got {epochs!r}" in capsys.readouterr().err
