import json
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import evbus
from tests.attempts import statuses

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from mmengine.evaluator import BaseMetric
    from mmengine.hooks import CheckpointHook, Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner, ValLoop

    from evbus.integrations.mmengine import EvbusHook

EXAMPLE = Path(__file__).parents[2] / "examples" / "mmengine_example.py"
pytestmark = pytest.mark.filterwarnings("ignore:::mmengine")


@pytest.fixture(autouse=True)
def _quick_start(monkeypatch):
    """Describing the machine runs a compiler, for each runner."""
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


class Eta(Hook):
    priority = "LOW"

    def __init__(self):
        self.seen = {"train": [], "val": [], "test": []}

    def _after_iter(self, runner, batch_idx, data_batch=None, outputs=None, mode="train"):
        self.seen[mode].append(runner.message_hub.get_info("eta"))


class Error(BaseMetric):
    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results.extend(float(sample) for sample in data_samples)

    def compute_metrics(self, results):
        return {"error": sum(results) / len(results), "table": torch.eye(2)}


class TwoLoaders(ValLoop):
    total_length = 4

    def run_iter(self, idx, data_batch):
        super().run_iter(2 * idx, data_batch)
        super().run_iter(2 * idx + 1, data_batch)


@pytest.fixture
def make_runner(tmp_path, clock):
    """A batch of 4 takes 1 s to load and 2 s in the model. A checkpoint takes 100 s."""

    class Data(torch.utils.data.Dataset):
        def __init__(self, size):
            self.x = torch.randn(size, 3)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            clock.sleep(0.25)
            return {"inputs": self.x[index]}

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def forward(self, inputs, mode):
            clock.sleep(2)
            errors = self.layer(torch.stack(inputs)).square()
            return {"loss": errors.mean()} if mode == "loss" else list(errors)

    class SlowSave(Hook):
        priority = "LOW"

        def before_save_checkpoint(self, runner, checkpoint):
            clock.sleep(100)

    def loader(size):
        sampler = {"type": "DefaultSampler", "shuffle": False}
        return {"dataset": Data(size), "batch_size": 4, "sampler": sampler}

    def make(train_cfg, *, hooks=(), val_cfg=None, wrapper=None, **arguments):
        eta = Eta()
        default_hooks = {
            "timer": {"type": "EvbusHook", "run": str(tmp_path / "run"), "sinks": []},
            "logger": {"type": "LoggerHook", "interval": 1},
            "checkpoint": CheckpointHook(interval=3, by_epoch=False),
        }
        runner = Runner(
            model=Model(),
            work_dir=str(tmp_path),
            train_dataloader=loader(20 if train_cfg["by_epoch"] else 40),
            train_cfg=train_cfg,
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}, **(wrapper or {})},
            param_scheduler={"type": "ExponentialLR", "gamma": 0.9, "by_epoch": False},
            val_dataloader=loader(8),
            val_cfg=val_cfg or {},
            val_evaluator=[Error()],
            test_dataloader=loader(12),
            test_cfg={},
            test_evaluator=[Error()],
            custom_hooks=[eta, SlowSave(), *hooks],
            experiment_name=f"{tmp_path.name}{id(eta)}",
            **{"default_hooks": default_hooks, **arguments},
        )
        return runner, eta.seen

    return make


def hub(runner, name):
    return list(runner.message_hub.get_scalar(name).data[0])


def test_as_the_timer_its_numbers_are_the_runners(make_runner, tmp_path):
    runner, eta = make_runner({"by_epoch": True, "max_epochs": 2})
    runner.train()
    tested = runner.test()

    history = evbus.read(tmp_path / "run")
    assert list(history["train/loss"].steps) == list(range(1, 11))
    for name in "train/loss", "train/lr", "val/toy/error":
        assert list(history[name].values) == pytest.approx(hub(runner, name))
    assert list(history["val/toy/error"].steps) == [5, 10]
    assert list(history["test/toy/error"].steps) == [10]
    assert history["test/toy/error"].values[0] == pytest.approx(tested["toy/error"])
    for mode in "train", "val", "test":
        assert {*history[f"time/{mode}/step"].values, *hub(runner, f"{mode}/time")} == {3}
        assert {*history[f"time/{mode}/data"].values, *hub(runner, f"{mode}/data_time")} == {1}
    assert list(history["rate/train/samples"].values) == pytest.approx([4 / 3] * 10)
    assert set(history["span/checkpoint"].values) == {100}
    assert eta == {"train": list(range(27, -1, -3)), "val": [3, 0] * 2, "test": [6, 3, 0]}
    assert "time/eta" in history
    log = next(tmp_path.glob("*/2*.log")).read_text()
    assert "eta: 0:00:27  time: 3.0000  data_time: 1.0000" in log
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "finished"


def test_a_resume_with_validation_over_two_loaders_within_training(make_runner, tmp_path):
    loop = {"by_epoch": False, "max_iters": 8, "val_interval": 4}
    first, _ = make_runner(dict(loop))
    first.train()
    checkpoint = str(tmp_path / "iter_3.pth")
    runner, eta = make_runner(loop, val_cfg={"type": TwoLoaders}, resume=True, load_from=checkpoint)
    runner.train()

    history = evbus.read(tmp_path / "run")
    assert list(history["train/loss"].steps) == list(range(1, 9))
    losses = hub(first, "train/loss")[:3] + hub(runner, "train/loss")[-5:]
    assert list(history["train/loss"].values) == pytest.approx(losses)
    assert list(history["time/train/step"].values) == [3, 3, 3, 2, 3, 3, 3, 3]
    assert eta["train"] == [8, 9, 6, 3, 0]
    assert eta["val"][:4] == [9, 4, 2.5, 0]


def test_beside_the_stock_timer_with_a_run_that_stays_open(make_runner, make_run, tmp_path):
    run = make_run(tmp_path / "run")
    loop = {"by_epoch": True, "max_epochs": 1}
    runner, _ = make_runner(loop, hooks=[EvbusHook(run)], default_hooks={"checkpoint": None})
    runner.train()
    run.log({"after": 1})
    run.close()
    assert len(hub(runner, "train/time")) == 5
    assert list(evbus.read(tmp_path / "run")["after"].steps) == [5]


def test_the_hubs_values_are_recorded_at_the_iterations_that_gave_them(make_runner, tmp_path):
    loop = {"by_epoch": False, "max_iters": 8}
    wrapper = {"clip_grad": {"max_norm": 1}, "accumulative_counts": 3}
    first, _ = make_runner(dict(loop), wrapper=wrapper)
    first.train()
    norms = evbus.read(tmp_path / "run")["train/grad_norm"]
    assert (norms.steps, norms.values) == ([3, 6, 8], hub(first, "train/grad_norm"))

    checkpoint = str(tmp_path / "iter_3.pth")  # which holds the hub, with the norm of step 3
    make_runner(loop, wrapper=wrapper, resume=True, load_from=checkpoint)[0].train()
    history = evbus.read(tmp_path / "run")
    assert history["train/grad_norm"].steps == [3, 6, 8]
    logged = {name for name in history if name.startswith("train/")}
    assert logged == {"train/loss", "train/lr", "train/grad_norm"}


def test_an_update_that_the_scaler_skips_is_no_alarm(make_runner, tmp_path, monkeypatch):
    amp = "mmengine.optim.optimizer.amp_optimizer_wrapper"
    monkeypatch.setattr(f"{amp}.is_cuda_available", lambda: True)
    monkeypatch.setattr(f"{amp}.GradScaler", lambda **given: torch.amp.GradScaler("cpu", **given))
    scale = {"init_scale": 3e38, "backoff_factor": 1e-30}
    wrapper = {"type": "AmpOptimWrapper", "clip_grad": {"max_norm": 1}, "loss_scale": scale}
    runner, _ = make_runner({"by_epoch": False, "max_iters": 3}, wrapper=wrapper)
    runner.model.layer.bias.data.fill_(10)
    runner.train()
    history = evbus.read(tmp_path / "run")
    assert (history["train/grad_norm"].steps, history.alerts) == ([2, 3], [])


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE))
    losses = evbus.read("runs/mmengine/evbus")["train/loss"].values
    assert len(losses) == 40
    assert losses[-1] < losses[0]


def test_a_later_result_is_at_its_weights_step_and_replaces_nothing(make_runner, tmp_path):
    loop = {"by_epoch": False, "max_iters": 6, "val_interval": 3}
    runner, _ = make_runner(dict(loop))
    runner.train()
    before = dict(evbus.read(tmp_path / "run"))
    earlier, _ = make_runner(dict(loop), load_from=str(tmp_path / "iter_3.pth"))
    results = [earlier.val()["toy/error"], make_runner(dict(loop))[0].val()["toy/error"]]
    history = evbus.read(tmp_path / "run")
    assert {name: history[name] for name in before} == before
    later = history["val/later/toy/error"]
    assert (later.steps, later.values) == ([3, 6], pytest.approx(results))
    assert history["time/val/later/step"].steps == [3, 6]


def test_a_training_after_a_caught_crash_is_a_new_attempt(make_runner, tmp_path):
    class Breaks(Hook):
        def after_train_iter(self, runner, **kwargs):
            if runner.iter == 4:
                raise RuntimeError("broke")

    loop = {"by_epoch": False, "max_iters": 8, "val_interval": 100}
    with pytest.raises(RuntimeError, match="broke"):
        make_runner(dict(loop), hooks=[Breaks()])[0].train()
    runner, _ = make_runner(loop)
    runner.train()

    history = evbus.read(tmp_path / "run")
    assert list(history["train/loss"].steps) == list(range(1, 9))
    assert list(history["train/loss"].values) == pytest.approx(hub(runner, "train/loss"))
    assert statuses(tmp_path / "run") == ["failed", "finished"]


@pytest.mark.parametrize("has_its_own_runner", [False, True])
def test_a_test_after_each_epoch_is_part_of_training(make_runner, tmp_path, has_its_own_runner):
    loop = {"by_epoch": True, "max_epochs": 2}

    class Tests(Hook):
        priority = "LOW"

        def after_train_epoch(self, runner):
            (make_runner(dict(loop))[0] if has_its_own_runner else runner).test()

    make_runner(dict(loop), hooks=[Tests()])[0].train()

    history = evbus.read(tmp_path / "run")
    assert list(history["train/loss"].steps) == list(range(1, 11))
    assert list(history["time/val/step"].steps) == [5, 10]
    tests = [name for name in history if name.startswith("test/") and name.endswith("error")]
    assert [step for name in tests for step in history[name].steps] == [5, 10]
    assert statuses(tmp_path / "run") == ["finished"]


@pytest.mark.parametrize("has_its_own_runner", [False, True])
def test_a_training_after_a_caught_crash_in_a_test(
    make_runner, tmp_path, clock, has_its_own_runner
):
    class Breaks(Hook):
        def before_test_iter(self, runner, **kwargs):
            raise RuntimeError("broke")

    loop = {"by_epoch": False, "max_iters": 3, "val_interval": 100}
    runner, _ = make_runner(dict(loop), hooks=[Breaks()])
    with pytest.raises(RuntimeError, match="broke"):
        runner.test()
    clock.sleep(10_000)
    (make_runner(loop)[0] if has_its_own_runner else runner).train()

    history = evbus.read(tmp_path / "run")
    assert history.status == "finished"
    assert history["train/loss"].steps == history["time/train/step"].steps == [1, 2, 3]
    assert max(history["time/test/step"].values) < 10
    assert statuses(tmp_path / "run") == ["failed", "finished"]


@pytest.mark.parametrize("place", ["before_train_iter", "before_save_checkpoint"])
def test_a_validation_after_a_caught_crash_in_training(make_runner, tmp_path, clock, place):
    def breaks(runner, **kwargs):
        if runner.iter == 2:
            raise RuntimeError("broke")

    hook = Hook()
    setattr(hook, place, breaks)
    runner, _ = make_runner({"by_epoch": False, "max_iters": 8, "val_interval": 100}, hooks=[hook])
    with pytest.raises(RuntimeError, match="broke"):
        runner.train()
    clock.sleep(10_000)
    runner.val()
    make_runner({"by_epoch": False, "max_iters": 1, "val_interval": 100})[0].train()

    assert statuses(tmp_path / "run") == ["failed", "finished"]
    history = evbus.read(tmp_path / "run", attempt=1)
    assert history["val/toy/error"].steps == [3 if place == "before_save_checkpoint" else 2]
    times = [history[name].values for name in history if name.startswith(("time/train", "span/"))]
    assert max(map(max, times)) < 1000


@pytest.mark.parametrize("has_its_own_runner", [False, True])
def test_training_goes_on_if_a_hook_catches_a_tests_crash(
    make_runner, tmp_path, has_its_own_runner
):
    loop = {"by_epoch": True, "max_epochs": 2}

    class Tests(Hook):
        priority = "LOW"

        def before_test_iter(self, runner, **kwargs):
            raise RuntimeError("broke")

        def after_train_epoch(self, runner):
            with pytest.raises(RuntimeError, match="broke"):
                (
                    make_runner(dict(loop), hooks=[Tests()])[0] if has_its_own_runner else runner
                ).test()

    make_runner(dict(loop), hooks=[Tests()])[0].train()

    assert evbus.read(tmp_path / "run")["train/loss"].steps == list(range(1, 11))
    assert statuses(tmp_path / "run") == ["finished"]


def test_a_hook_finds_the_loops_as_they_were(make_runner):
    class Looks(Hook):
        def before_train(self, runner):
            self.own_runs = ["run" in vars(loop) for loop in (runner.train_loop, runner.val_loop)]

    hook = Looks()
    make_runner({"by_epoch": False, "max_iters": 1, "val_interval": 100}, hooks=[hook])[0].train()
    assert hook.own_runs == [False, False]
