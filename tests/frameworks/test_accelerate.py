import os
import runpy
from pathlib import Path

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState

import evbus
from evbus._ranks import job
from evbus.integrations.accelerate import EvbusTracker
from evbus.testing import CaptureSink


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def tracked(tracker, config=None):
    accelerator = Accelerator(cpu=True, log_with=tracker)
    accelerator.init_trackers("project", config=config)
    return accelerator


def test_training_records_the_tensors_that_were_logged(tmp_path):
    accelerator = tracked(EvbusTracker(tmp_path, sinks=[]), {"lr": 0.1})
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    losses = []
    for step, x in enumerate(torch.randn(5, 8, 4), 1):
        loss = model(x).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss}, step=step)
        losses.append(loss.item())
    accelerator.end_training()
    history = evbus.read(tmp_path)
    assert (history["loss"].steps, history["loss"].values) == ([1, 2, 3, 4, 5], losses)
    assert (history.status, history.config) == ("finished", {"lr": 0.1})


def test_a_given_run_gets_the_tensor_itself_and_stays_open(run, points, monkeypatch):
    accelerator = tracked(EvbusTracker(run))
    assert accelerator.get_tracker("evbus", unwrap=True) is run
    loss, seen = torch.tensor(2.0), []
    with monkeypatch.context() as patch:
        patch.setattr(run, "log", lambda values, step: seen.append(values["loss"]))
        accelerator.log({"loss": loss})
    assert seen[0] is loss
    accelerator.end_training()
    run.log({"after": 1}, step=3)
    assert points(run) == {"after": {3: 1}}


def test_options_text_and_a_missing_step(tmp_path):
    sink = CaptureSink()
    accelerator = tracked(EvbusTracker(tmp_path, sinks=[sink]))
    accelerator.log({"a": 5, "sample": "hello"})
    accelerator.log({"a": 6})
    for value, n in [(1, 3), (5, 1)]:
        accelerator.log({"b": value}, step=4, log_kwargs={"evbus": {"n": n, "split": "val"}})
    accelerator.end_training()
    history = evbus.read(tmp_path)
    assert (history["a"].steps, history["val/b"].values) == ([0, 1], [2])
    assert [row.media["sample"].text for row in sink.rows if row.media] == ["hello"]


def test_ending_while_an_exception_passes_is_a_failure(tmp_path):
    accelerator = tracked(EvbusTracker(tmp_path, sinks=[]))

    def train():
        try:
            raise KeyError("lost")
        finally:
            accelerator.end_training()

    with pytest.raises(KeyError):
        train()
    assert evbus.read(tmp_path).status == "failed"


def test_it_never_looks_for_other_ranks(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(job, "identity", lambda: looks.append("identity"))
    monkeypatch.setattr(job, "find", lambda: looks.append("find"))
    accelerator = tracked(EvbusTracker(tmp_path, sinks=[]))
    accelerator.log({"loss": 1.0}, step=1)
    accelerator.end_training()
    assert (looks, evbus.read(tmp_path)["loss"].values) == ([], [1.0])
    with pytest.raises(ValueError, match="ranks='auto' would wait"):
        EvbusTracker(tmp_path, ranks="auto")


def test_another_process_leaves_the_directory_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(PartialState, "is_main_process", False)
    with EvbusTracker(tmp_path / "run").tracker as run:
        assert list(run.steps(range(3))) == [0, 1, 2]
    assert not (tmp_path / "run").exists()


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/accelerate_example.py"))
    history = evbus.read("runs/accelerate")
    assert history["train/loss"].steps == history["rate/train/samples"].steps == [*range(1, 41)]
    assert history.status == "finished"


def test_what_is_logged_after_the_end_replaces_nothing(tmp_path):
    accelerator = tracked(EvbusTracker(tmp_path, sinks=[]))
    for step in range(20):
        accelerator.log({"loss": step})
    accelerator.end_training()
    accelerator.log({"loss": -1, "bleu": 3})
    accelerator.log({"loss": -2}, step=5)
    history = evbus.read(tmp_path)
    assert history["loss"].values == list(range(20))
    assert (history["later/loss"].steps, history["later/loss"].values) == ([5, 19], [-2, -1])
    assert (history["bleu"].steps, history.status) == ([19], "finished")

    accelerator = tracked(accelerator.trackers[0])
    accelerator.log({"loss": 7})
    accelerator.end_training()
    assert evbus.read(tmp_path, attempt=4)["loss"].steps == [0]


@pytest.mark.parametrize("is_given", [True, False])
def test_a_loop_of_the_programs_own_after_the_end(make_run, tmp_path, is_given):
    tracker = EvbusTracker(make_run()) if is_given else EvbusTracker(tmp_path, sinks=[])
    accelerator = tracked(tracker)
    accelerator.log({"train/loss": 1}, step=5)
    accelerator.end_training()
    with tracker.tracker as run:
        test = run.steps([0.0, 1.0, 2.0], split="test")
        for loss in test:
            accelerator.log({"loss": loss})
        assert test.result() == {"loss": 1}
    found = evbus.read(tmp_path)["test/loss"]
    assert (found.steps, found.values) == ([5], [1])


def test_an_iterator_that_training_has_left_takes_no_later_result(run, points):
    accelerator = tracked(EvbusTracker(run))
    kept = iter(run.steps(range(3)))
    next(kept)
    accelerator.log({"loss": 1})
    accelerator.end_training()
    accelerator.log({"loss": 5})
    found = points(run)
    assert (found["train/loss"], found["loss"]) == ({1: 1}, {1: 5})


def test_a_tracker_warns_if_the_last_one_in_its_directory_has_not_ended(tmp_path):
    first = tracked(EvbusTracker(tmp_path, sinks=[]))
    first.log({"loss": 1.0}, step=3)
    with pytest.warns(RuntimeWarning, match="is added to its attempt; call end_training"):
        second = tracked(EvbusTracker(tmp_path, sinks=[]))
    second.log({"loss": 2.0}, step=4)
    first.end_training()
    second.end_training()
    assert evbus.read(tmp_path)["loss"].values == [1, 2]


def test_a_tracker_that_was_only_looked_at_after_its_end_gives_no_warning(tmp_path):
    first = tracked(tracker := EvbusTracker(tmp_path, sinks=[]))
    first.log({"loss": 1.0}, step=3)
    first.end_training()
    assert tracker.tracker.step == 3
    second = tracked(EvbusTracker(tmp_path, sinks=[]))
    tracker.finish()
    second.end_training()
    assert evbus.read(tmp_path)["loss"].values == [1]
