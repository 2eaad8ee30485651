import json
import runpy
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import evbus
from evbus.integrations.deepspeed import EvbusMonitor

EXAMPLE = Path(__file__).parents[2] / "examples" / "deepspeed_example.py"
LOSS, LR = "Train/Samples/train_loss", "Train/Samples/lr"


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    """On the CPU, as the only rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        patch.setenv("LOCAL_RANK", "0")
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import deepspeed
        # Or it would compile a faster all-reduce than gloo's.
        patch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        yield deepspeed
        torch.distributed.destroy_process_group()


def make_engine(deepspeed, monitor):
    """A step is two batches of 2."""
    model = torch.nn.Linear(3, 1)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        config={"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
    )
    engine.monitor = monitor
    return engine


def train(engine, steps):
    losses = []
    for _ in range(2 * steps):
        loss = engine(torch.randn(2, 3)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return [(a + b) / 2 for a, b in zip(losses[::2], losses[1::2], strict=True)]


def test_its_numbers_are_the_engines_by_samples(deepspeed, run, points):
    with EvbusMonitor(run) as monitor:
        losses = train(make_engine(deepspeed, monitor), 3)
    run.log({"after": 1})
    assert points(run) == {
        LOSS: pytest.approx(dict(zip([0, 4, 8], losses, strict=True))),
        LR: {4: 0.01, 8: 0.01, 12: 0.01},
        "after": {12: 1},
    }


@pytest.mark.parametrize("is_new_process", [True, False])
def test_loading_a_checkpoint_goes_back(deepspeed, tmp_path, is_new_process):
    engine = make_engine(deepspeed, EvbusMonitor(tmp_path, sinks=[]))
    kept = train(engine, 3)
    engine.save_checkpoint(tmp_path / "saved")
    train(engine, 4)
    if is_new_process:
        engine.monitor.close()
        engine = make_engine(deepspeed, EvbusMonitor(tmp_path, sinks=[]))
    engine.load_checkpoint(tmp_path / "saved")
    kept += train(engine, 2)
    engine.monitor.close()
    history = evbus.read(tmp_path)
    assert list(history[LOSS].values) == pytest.approx(kept)
    assert list(history[LR].steps) == [4, 8, 12, 16, 20]


@pytest.mark.parametrize("interval", [3, 20, 40])
def test_every_samples_spaces_points_as_samples_log_interval_does(deepspeed, tmp_path, interval):
    from deepspeed.monitor.comet import EventsLogScheduler

    sent = []
    experiment = SimpleNamespace(
        log_metrics=lambda values, step: sent.extend([step] * (LR in values)),
        log_other=lambda *_: None,
        alive=True,
        disabled=False,
    )
    comet = evbus.sinks.Comet(experiment=experiment, every_samples=interval)
    with EvbusMonitor(tmp_path, sinks=[comet]) as monitor:
        train(make_engine(deepspeed, monitor), 30)

    scheduler = EventsLogScheduler(interval)
    theirs = [count for count in range(0, 121, 4) if scheduler.needs_logging(LR, count)]
    # The first point goes alone. So does the last, after what was held of its interval.
    assert sent == sorted({4, *theirs[1:], 116})


def test_an_exception_fails_its_own_run(tmp_path):
    def crash():
        with EvbusMonitor(tmp_path, sinks=[]) as monitor:
            monitor.write_events([("mine", torch.tensor(2.0), 8)])
            monitor.write_events([("mine", 3.0, -1)])

    with pytest.raises(ValueError, match="count of samples=-1"):
        crash()
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    assert list(evbus.read(tmp_path)["mine"].values) == [2]


def test_only_an_enabled_monitor_on_rank_0_writes(deepspeed, tmp_path, monkeypatch):
    monitor = EvbusMonitor(tmp_path / "run")
    monitor.enabled = False
    monitor.write_events([(LOSS, 1.0, 0)])
    monitor.enabled = True
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monitor.write_events([(LOSS, 1.0, 0)])
    monitor.close()
    assert not (tmp_path / "run").exists()


def test_the_example(deepspeed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))
    losses = evbus.read("runs/deepspeed")[LOSS]
    assert list(losses.steps) == list(range(0, 640, 16))
    assert losses.values[-1] < losses.values[0]


def test_what_is_written_after_the_close_replaces_nothing(tmp_path):
    with EvbusMonitor(tmp_path, sinks=[]) as monitor:
        monitor.write_events([("Eval/loss", samples, samples) for samples in (4, 8, 12)])
    with monitor:
        monitor.write_events([("Eval/loss", -1, 4)])
    history = evbus.read(tmp_path)
    assert (history["Eval/loss"].values, history["Eval/later/loss"].values) == ([4, 8, 12], [-1])
