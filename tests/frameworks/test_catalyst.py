import json
import os
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import evbus

# Catalyst imports every tracker that is installed.
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from catalyst import dl

    from evbus.integrations.catalyst import EvbusCallback

EXAMPLE = Path(__file__).parents[2] / "examples" / "catalyst_example.py"
pytestmark = pytest.mark.filterwarnings("ignore:::catalyst")


@pytest.fixture(autouse=True)
def _own_accelerator():
    """Accelerate keeps one state for the whole process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Engine(dl.CPUEngine):
    def mean_reduce_ddp_metrics(self, metrics):
        return metrics


class Batches(dl.Callback):
    def __init__(self, fails_at=None):
        super().__init__(order=dl.CallbackOrder.external)
        self.seen, self.fails_at = {"train": [], "valid": []}, fails_at

    def on_batch_end(self, runner):
        metrics = {k: torch.as_tensor(v).item() for k, v in runner.batch_metrics.items()}
        self.seen[runner.loader_key].append(metrics)
        if runner.batch_step == self.fails_at:
            raise OSError("no disk")


@pytest.fixture
def train(clock):
    """A sample takes 0.25 s to load. Forward takes 2 s, backward 4 s and the optimizer 8 s."""

    class Data(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            clock.sleep(0.25)
            return super().__getitem__(index)

    def loader(size):
        return torch.utils.data.DataLoader(Data(torch.randn(size, 3), torch.randn(size, 1)), 4)

    def train(*callbacks, num_epochs=2):
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.register_forward_hook(lambda *_: clock.sleep(2))
        model.weight.register_hook(lambda _: clock.sleep(4))
        optimizer.register_step_post_hook(lambda *_: clock.sleep(8))
        runner = dl.SupervisedRunner()
        runner.train(
            engine=Engine(),
            model=model,
            criterion=torch.nn.MSELoss(),
            optimizer=optimizer,
            loaders={"train": loader(12), "valid": loader(6)},
            num_epochs=num_epochs,
            hparams={"width": 3},
            callbacks=list(callbacks),
        )
        return runner

    return train


def manifest(directory):
    return json.loads((directory / "run.json").read_text())


def test_its_numbers_are_the_runners(train, tmp_path):
    batches = Batches()
    runner = train(batches, EvbusCallback(tmp_path, sinks=[]))

    history = evbus.read(tmp_path)
    assert list(history["train/loss"].steps) == [1, 2, 3, 4, 5, 6]
    for name in "loss", "lr":
        expected = [metrics[name] for metrics in batches.seen["train"]]
        assert list(history[f"train/{name}"].values) == pytest.approx(expected)
    for name, key in ("valid/loss", "valid"), ("epoch/train/loss", "train"):
        assert list(history[name].steps) == [3, 6]
        expected = [runner.experiment_metrics[epoch][key]["loss"] for epoch in (1, 2)]
        assert list(history[name].values) == pytest.approx(expected)
    assert manifest(tmp_path)["status"] == "finished"
    assert manifest(tmp_path)["config"] == {"width": 3}
    assert history["time/eta"].steps[-1] == 6


def test_the_values_of_a_whole_epoch_are_recorded(train, tmp_path):
    class Gap(dl.Callback):
        def on_epoch_end(self, runner):
            runner.epoch_metrics["_epoch_"]["gap"] = runner.epoch_step / 4

    train(EvbusCallback(tmp_path, sinks=[]), Gap(dl.CallbackOrder.metric))
    gap = evbus.read(tmp_path)["epoch/gap"]
    assert (gap.steps, gap.values) == ([3, 6], [0.25, 0.5])


def test_backward_and_the_optimizer_are_model_time(train, tmp_path):
    batches = Batches()
    train(batches, EvbusCallback(tmp_path, sinks=[]))

    # Accelerate's loader fetches one batch ahead.
    history, data = evbus.read(tmp_path), [m["_timer/data_time"] for m in batches.seen["train"]]
    assert sum(data) == 6
    for timer, name, expected in [
        ("data_time", "time/train/data", data),
        ("model_time", "time/train/model", [14] * 6),
        ("batch_time", "time/train/step", [14 + wait for wait in data]),
        ("_fps", "rate/train/samples", [4 / (14 + wait) for wait in data]),
    ]:
        assert [m[f"_timer/{timer}"] for m in batches.seen["train"]] == pytest.approx(expected)
        assert list(history[name].values) == pytest.approx(expected)
    assert {m["_timer/model_time"] for m in batches.seen["valid"]} == {2}


def test_a_resume_goes_on_from_its_epoch(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    saver = dl.CheckpointCallback(str(tmp_path / "saved"), mode="runner", topk=2)
    train(saver, EvbusCallback(tmp_path, sinks=[]))
    last = str(tmp_path / "saved" / "runner.last.pth")
    loader = dl.CheckpointCallback(str(tmp_path / "again"), resume_runner=last)
    train(loader, EvbusCallback(tmp_path, sinks=[]), num_epochs=3)
    assert list(evbus.read(tmp_path)["train/loss"].steps) == list(range(1, 10))
    assert list(evbus.read(tmp_path, attempt=2)["train/loss"].steps) == [7, 8, 9]


def test_an_exception_fails_its_own_run(train, tmp_path):
    with pytest.raises(OSError, match="no disk"):
        train(Batches(fails_at=2), EvbusCallback(tmp_path, sinks=[]))
    assert manifest(tmp_path)["status"] == "failed"
    assert list(evbus.read(tmp_path)["train/loss"].steps) == [1, 2]


def test_a_given_run_stays_open(train, run, points):
    train(EvbusCallback(run))
    run.log({"after": 1})
    assert points(run)["after"] == {6: 1}


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))
    first, second = evbus.read("runs/catalyst")["valid/loss"].values
    assert second < first


def test_a_later_evaluation_replaces_nothing(train, tmp_path):
    callback = EvbusCallback(tmp_path, sinks=[])
    runner = train(callback)
    before = dict(evbus.read(tmp_path))
    data = torch.utils.data.TensorDataset(torch.randn(4, 3), torch.randn(4, 1))
    scorer = dl.CriterionCallback("logits", "targets", "loss")
    runner.train(
        engine=Engine(),
        model=runner.model,
        criterion=torch.nn.MSELoss(),
        loaders={"valid": torch.utils.data.DataLoader(data, 4)},
        callbacks=[scorer, callback],
    )
    history = evbus.read(tmp_path)
    assert {name: history[name] for name in before} == before
    later = history["valid/later/loss"]
    assert (later.steps, later.values) == ([6], pytest.approx([runner.loader_metrics["loss"]]))
    train(callback, num_epochs=1)
    assert evbus.read(tmp_path)["train/loss"].steps == [1, 2, 3]
