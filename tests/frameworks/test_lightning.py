"""Real training in Lightning, against the numbers that Lightning gives a logger of its own."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import evbus

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import lightning.pytorch as pl
    import pytorch_lightning
    from lightning.fabric import Fabric

from evbus.integrations.lightning import EvbusCallback, EvbusLogger

ROOT = Path(__file__).parents[2]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
pytestmark = pytest.mark.filterwarnings(r"ignore:::(lightning|pytorch_lightning|torch)\b.*")
NEEDS_2_6 = pytest.mark.skipif(Version(pl.__version__) < Version("2.6"), reason="a new argument")


class Witness(pl.loggers.Logger):
    name = version = "witness"

    def __init__(self):
        self.points = defaultdict(dict)

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.points[name][step + 1] = value

    def log_hyperparams(self, params):
        pass


class Model(pl.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)
        self.losses, self.during_step = [], lambda: None

    def loss(self, x):
        return (self.layer(x) - 1).square().mean()

    def training_step(self, x, batch_idx):
        self.during_step()
        loss = self.loss(x)
        self.losses.append(loss.item())
        self.log("mse", loss, on_epoch=True)
        if batch_idx == 1:
            self.log("rare", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", float(batch_idx))

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.log("once", 7.0)

    def validation_step(self, x, batch_idx, dataloader_idx=0):
        self.log("error", self.loss(x))

    def test_step(self, x, batch_idx, dataloader_idx=0):
        self.log("score", self.loss(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def loader(rows=16):
    data = torch.randn(rows, 2, generator=torch.Generator().manual_seed(rows))
    return torch.utils.data.DataLoader(data, batch_size=4)


def trainer_for(target, kind="callback", callbacks=(), **arguments):
    options = {} if isinstance(target, evbus.Run) else {"sinks": []}
    ours = [EvbusCallback(target, **options)] if kind != "logger" else []
    loggers = [EvbusLogger(target, **({} if ours else options))] if kind != "callback" else []
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    arguments = {"max_epochs": 2, "log_every_n_steps": 1, **QUIET, **arguments}
    return pl.Trainer(
        callbacks=[*callbacks, *ours],
        logger=[*loggers, Witness()],
        enable_checkpointing=saves,
        **arguments,
    )


def read(directory):
    return {n: dict(zip(s.steps, s.values, strict=True)) for n, s in evbus.read(directory).items()}


KINDS = pytest.mark.parametrize("kind", ["callback", "logger", "both"])


@KINDS
def test_numbers_are_lightnings_own_and_evaluating_hides_none(tmp_path, kind):
    trainer = trainer_for(tmp_path, kind, [pl.callbacks.LearningRateMonitor("step")])
    model, loaders = Model(), [loader(6), loader(9)]
    trainer.fit(model, loader(), loaders)
    ours, theirs = read(tmp_path), trainer.loggers[-1].points
    for name in ("mse_step", "mse_epoch", "late", "once"):
        assert ours[f"train/{name}"] == pytest.approx(theirs[name])
    for name in ("error/dataloader_idx_0", "error/dataloader_idx_1"):
        assert list(theirs[name]) == [4, 8]
        assert ours[f"val/{name}"] == pytest.approx(theirs[name])
    if kind != "callback":
        assert ours["train/lr-SGD"] == pytest.approx(dict.fromkeys(range(1, 9), 0.05))
    if kind != "logger":
        assert ours["train/loss"] == pytest.approx(theirs["mse_step"])
        assert list(ours["train/rare"]) == [2, 6]
        assert list(ours["time/val/step"]) == [4, 8]
    if kind == "both":
        rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
        written = Counter((row["_step"], name) for row in rows for name in row if name[0] != "_")
        assert [point for point, times in written.items() if times > 1] == []
    assert not (tmp_path / "tensorboard").exists()

    scores = trainer.test(model, loaders, verbose=False)
    trainer.validate(model, loaders, verbose=False)
    trainer_for(tmp_path, kind).validate(model, loaders, verbose=False)
    after, history = read(tmp_path), evbus.read(tmp_path)
    assert (history.status, history.config["lr"]) == ("finished", 0.05)
    for name, points in ours.items():
        assert set(points) <= set(after[name])
    assert after["train/mse_step"] == ours["train/mse_step"]
    name = "score/dataloader_idx_1"
    assert after[f"test/{name}"] == pytest.approx({8: scores[1][name]})


@NEEDS_2_6
@pytest.mark.parametrize("kind", ["logger", "both"])
def test_a_logger_that_is_not_told_its_trainer_keeps_the_steps_and_names(tmp_path, kind):
    trainer = trainer_for(tmp_path, kind, enable_autolog_hparams=False)
    model = Model()
    trainer.fit(model, loader(), loader(8))
    [score] = trainer.test(model, loader(8), verbose=False)
    ours, theirs = read(tmp_path), trainer.loggers[-1].points
    assert ours["train/mse_step"] == pytest.approx(theirs["mse_step"])
    assert ours["val/error"] == pytest.approx(theirs["error"])
    assert ours["test/score"] == pytest.approx({8: score["score"]})
    assert not (tmp_path / "tensorboard").exists()


def test_accumulation_gives_the_undivided_loss_of_each_step(tmp_path):
    model = Model()
    trainer_for(tmp_path, max_epochs=1, accumulate_grad_batches=2).fit(model, loader(18))
    a, b, c, d, e = model.losses
    assert read(tmp_path)["train/loss"] == pytest.approx({1: (a + b) / 2, 2: (c + d) / 2, 3: e})


@pytest.mark.parametrize("weights_only", [False, True])
def test_times_leave_out_validation_and_checkpoints(tmp_path, clock, weights_only):
    class Slow(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            clock.sleep(1)
            return batch

        def on_save_checkpoint(self, checkpoint):
            clock.sleep(50)

    model = Slow()
    model.during_step = lambda: clock.sleep(2)
    saver = pl.callbacks.ModelCheckpoint(
        tmp_path / "saved", every_n_train_steps=3, save_weights_only=weights_only
    )
    trainer = trainer_for(tmp_path, callbacks=[saver], val_check_interval=2)
    trainer.fit(model, loader(), loader(8))
    ours = read(tmp_path)
    assert ours["time/train/data"] == dict.fromkeys(range(1, 9), 1)
    assert ours["time/train/model"] == dict.fromkeys(range(1, 9), 2)
    assert ours["span/checkpoint"] == {3: 50, 6: 50}
    assert ours["time/val/data"] == dict.fromkeys([2, 4, 6, 8], 1)
    assert max(ours["time/eta"].values()) > 0
    assert "save_checkpoint" not in vars(trainer)


@KINDS
@pytest.mark.parametrize("interval", [1, 3])
def test_a_validation_within_a_step_is_at_the_step_of_its_weights(tmp_path, kind, interval):
    scores = {}

    class Scores(pl.Callback):
        def on_validation_end(self, trainer, pl_module):
            if not trainer.sanity_checking:
                scores[trainer.global_step] = trainer.callback_metrics["error"].item()

    arguments = {"accumulate_grad_batches": 4, "val_check_interval": interval}
    trainer_for(tmp_path, kind, [Scores()], **arguments).fit(Model(), loader(40), loader(8))
    assert min(scores) == 0
    assert read(tmp_path)["val/error"] == pytest.approx(scores)
    assert list(read(tmp_path)["train/mse_step"]) == [1, 2, 3, 4, 5, 6]


@KINDS
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 2}], ids=["validation", "step"])
def test_a_checkpoint_keeps_its_step_with_validation_within_a_step(tmp_path, kind, when):
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, **when)
    arguments = {"accumulate_grad_batches": 4, "val_check_interval": 3, "max_epochs": 1}
    saved = tmp_path / "saved/step=2.ckpt"
    with evbus.Run(tmp_path, sinks=[]) as run:
        trainer_for(run, kind, [saver], **arguments).fit(Model(), loader(64), loader(8))
        trainer_for(run, kind, **arguments).fit(Model(), loader(64), loader(8), ckpt_path=saved)
    trainer_for(tmp_path, kind).test(Model(), loader(8), ckpt_path=saved, verbose=False)
    ours = read(tmp_path)
    assert list(ours["train/mse_step"])[:3] == [1, 2, 3]
    assert ours["test/score"] == pytest.approx({2: ours["val/error"][2]})


@KINDS
@pytest.mark.parametrize("when", [{"every_n_train_steps": 3}, {"every_n_epochs": 1}])
def test_a_resume_replaces_what_followed_the_checkpoint(tmp_path, kind, when):
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, **when)
    first = trainer_for(tmp_path, kind, [saver], max_epochs=3)
    first.fit(Model(), loader(), loader(8))
    step = when.get("every_n_train_steps", 4)
    second = trainer_for(tmp_path, kind)
    second.fit(Model(), loader(20), loader(8), ckpt_path=tmp_path / f"saved/step={step}.ckpt")
    old, new = (each.loggers[-1].points["mse_step"] for each in (first, second))
    assert (min(new), max(new)) == (step + 1, second.global_step)
    kept = {at: value for at, value in old.items() if at <= step}
    assert read(tmp_path)["train/mse_step"] == pytest.approx(kept | new)


@KINDS
@pytest.mark.parametrize(
    ("error", "raised", "status"),
    [
        (ValueError, ValueError, "failed"),
        (pl.utilities.exceptions.SIGTERMException, SystemExit, "interrupted"),
    ],
)
def test_a_failure_is_the_status(tmp_path, kind, error, raised, status):
    def fail():
        if model.global_step == 2:
            raise error

    model = Model()
    model.during_step = fail
    with pytest.raises(raised):
        trainer_for(tmp_path, kind).fit(model, loader())
    assert evbus.read(tmp_path).status == status
    assert list(read(tmp_path)["train/mse_step"]) == [1, 2]


def test_a_given_run_stays_open_and_training_never_drains_it(run, points, monkeypatch):
    trainer, model = trainer_for(run, "both"), Model()
    with monkeypatch.context() as patched:
        patched.setattr(run, "flush", pytest.fail)
        trainer.fit(model, loader(), loader(8))
    [result] = trainer.validate(model, loader(6), verbose=False)
    run.log({"after": 1})
    ours = points(run)
    assert ours["after"] == {8: 1}
    assert ours["val/later/error"] == {8: pytest.approx(result["error"])}


def test_pytorch_lightning_with_two_optimizers(tmp_path):
    class Manual(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = torch.nn.Linear(2, 1), False

        def training_step(self, x):
            for optimizer in self.optimizers():
                optimizer.step()
            return torch.tensor(3.0)

        def configure_optimizers(self):
            return [torch.optim.SGD([each], lr=0.1) for each in self.parameters()]

    callback, logger = EvbusCallback(tmp_path, sinks=[]), EvbusLogger(tmp_path)
    trainer = pytorch_lightning.Trainer(max_steps=6, callbacks=[callback], logger=logger, **QUIET)
    trainer.fit(Manual(), loader())
    assert read(tmp_path)["train/loss"] == {1: 3, 2: 3, 3: 3}
    assert list((tmp_path / "checkpoints").iterdir())


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/lightning_example.py"), run_name="__main__")
    losses = read("runs/lightning")["val/loss"]
    assert list(losses) == [16, 32, 48]
    assert losses[48] < losses[16]


RANKS = """
import sys, torch, lightning.pytorch as pl
from evbus.integrations.lightning import EvbusCallback, EvbusLogger

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, x):
        self.validation_step(x)
        return self.layer(x).sum() * 0 + self.global_rank

    def validation_step(self, x):
        self.log("reduced", self.global_rank + 1.0, reduce_fx="sum", sync_dist=True)
        self.log("local", self.global_rank + 1.0, reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

if __name__ == "__main__":
    logger, loader = EvbusLogger("run"), torch.utils.data.DataLoader(torch.ones(16, 2), 4)
    logger.log_hyperparams({"early": 1})
    pl.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, log_every_n_steps=1,
        callbacks=[EvbusCallback("run")], logger=logger, enable_progress_bar=False,
    ).fit(Model(), loader, loader)
"""


# Each rank imports Lightning anew, so the other launchers run only when named.
@pytest.mark.parametrize("strategy", os.environ.get("EVBUS_TEST_STRATEGIES", "ddp_fork").split())
def test_two_ranks(tmp_path, strategy):
    (tmp_path / "train.py").write_text(RANKS)
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    env["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n.startswith("lo"))
    env["MASTER_ADDR"] = "127.0.0.1"
    command = [sys.executable, "train.py", strategy]
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as job:
        try:
            assert job.wait(110) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    ours, history = read(tmp_path / "run"), evbus.read(tmp_path / "run")
    assert (history.status, history.config["early"]) == ("finished", 1)
    assert ours["train/loss"] == {1: 0.5, 2: 0.5}
    assert ours["train/reduced"] == ours["train/local"] == {1: 3, 2: 3}
    assert ours["val/reduced"] == ours["val/local"] == {2: 6}


def test_a_warning_of_evbus_is_an_error_in_these_tests(tmp_path):
    logger = EvbusLogger(tmp_path, sinks=[])

    class Careless(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            warnings.warn("evbus: careful", RuntimeWarning, stacklevel=2)  # at Lightning's line

    with pytest.raises(RuntimeWarning, match="careful"):
        pl.Trainer(logger=logger, callbacks=[Careless()], **QUIET).fit(Model(), loader())


@KINDS
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_later_result_is_at_its_weights_step_and_replaces_nothing(tmp_path, kind, weights_only):
    saver = pl.callbacks.ModelCheckpoint(
        tmp_path / "saved",
        "{step}",
        save_top_k=-1,
        every_n_train_steps=2,
        save_weights_only=weights_only,
    )
    trainer, model = trainer_for(tmp_path, kind, [saver]), Model()
    trainer.fit(model, loader(), loader(8))
    before = read(tmp_path)

    def validate(step=None):
        path = step and tmp_path / f"saved/step={step}.ckpt"
        return trainer.validate(model, loader(6), path, verbose=False)[0]["error"]

    between, again = validate(2), validate(4)
    [tested] = trainer.test(model, loader(6), verbose=False)  # the weights are still those of 4
    model.load_state_dict(Model().state_dict())
    unknown = validate()
    ours = read(tmp_path)
    assert ours.pop("val/error") == pytest.approx({2: between} | before.pop("val/error"))
    assert ours["val/later/error"] == pytest.approx({4: again, 8: unknown})
    assert ours["test/score"] == pytest.approx({4: tested["score"]})
    assert all(before[name].items() <= ours[name].items() for name in before)


@KINDS
def test_what_is_logged_after_fit_replaces_nothing(tmp_path, kind):
    trainer = trainer_for(tmp_path, kind)
    trainer.fit(Model(), loader(), loader(8))
    before = read(tmp_path)
    if kind == "callback":
        with trainer.callbacks[0].run as run:
            run.log({"bleu": 1.0})
    else:
        trainer.logger.log_metrics({"bleu": 1.0, "train/mse_step": 2.0})
        trainer.logger.log_metrics({"train/mse_step": 3.0}, step=1)
        trainer.logger.log_hyperparams({"best": "last"})
        assert read(tmp_path)["train/later/mse_step"] == {1: 3, 8: 2}
        assert evbus.read(tmp_path).config["best"] == "last"
    ours = read(tmp_path)
    assert {name: ours[name] for name in before} == before
    assert (ours["bleu"], evbus.read(tmp_path).status) == ({8: 1}, "finished")

    again = pl.Trainer(
        max_epochs=1,
        log_every_n_steps=1,
        enable_checkpointing=False,
        callbacks=[each for each in trainer.callbacks if isinstance(each, EvbusCallback)],
        logger=trainer.loggers,
        **QUIET,
    )
    again.fit(Model(), loader())
    assert list(read(tmp_path)["train/mse_step"]) == [1, 2, 3, 4]


class OwnAxis(Model):
    on_train_batch_end = pl.LightningModule.on_train_batch_end

    def __init__(self, step_of=lambda step: 100 * step):
        pl.LightningModule.__init__(self)
        self.layer, self.step_of = torch.nn.Linear(2, 1), step_of

    def training_step(self, x, batch_idx):
        self.log("reward", float(self.global_step))
        if self.step_of:
            self.log("step", float(self.step_of(self.global_step + 1)))
        return self.loss(x)

    def on_train_epoch_end(self):
        self.log_dict({"step": float(self.current_epoch), "mean": 5.0 + self.current_epoch})

    def on_validation_epoch_end(self):
        self.log("step", float(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@KINDS
@pytest.mark.parametrize(
    "step_of", [lambda step: 100 * step, lambda step: step - 1, lambda step: step**3, None]
)
def test_a_logged_step_is_the_axis_as_for_lightnings_loggers(tmp_path, kind, step_of):
    trainer = trainer_for(tmp_path, kind, accumulate_grad_batches=2)
    trainer.fit(OwnAxis(step_of), loader(24), loader(8))
    ours, theirs = read(tmp_path), trainer.loggers[-1].points
    for name in ("train/reward", "train/mean", "val/error"):
        shift = name != "train/reward" or step_of is not None  # the witness counts from 1
        given = theirs[name.partition("/")[2]]
        assert ours[name] == pytest.approx({step - shift: value for step, value in given.items()})
    assert not {"train/step", "val/step"} & set(ours)
    assert "rollbacks" not in (tmp_path / "run.json").read_text()


@KINDS
@pytest.mark.parametrize("names_step", [False, True])
def test_an_epochs_value_stays_off_the_curve_of_the_steps(tmp_path, kind, names_step):
    class Epochs(Model):
        def training_step(self, x, batch_idx):
            self.log("train/loss", 100.0, on_step=False, on_epoch=True)
            self.log("accuracy", 1.0)
            return self.loss(x) * 0 + 1

        def on_train_epoch_end(self):
            self.log("accuracy", 50.0)
            if names_step:
                self.log("step", float(self.current_epoch))

    trainer_for(tmp_path, kind).fit(Epochs(), loader())
    ours, ends = read(tmp_path), [0, 1] if names_step else [4, 8]
    steps = dict.fromkeys(range(1, 9), 1)
    assert (ours["train/accuracy"], ours["train/accuracy_epoch"]) == (
        steps,
        dict.fromkeys(ends, 50),
    )
    if kind == "logger":
        assert ours["train/loss"] == dict.fromkeys(ends, 100)
    else:
        assert (ours["train/loss"], ours["train/loss_epoch"]) == (steps, dict.fromkeys(ends, 100))


@KINDS
def test_a_name_that_two_hooks_log_has_no_blend_of_them(tmp_path, kind):
    class Twice(Model):
        def training_step(self, x, batch_idx):
            self.log("loss", 1.0, on_step=True, on_epoch=True)
            return self.loss(x)

        def validation_step(self, x, batch_idx):
            self.log("auc", 1.0)
            self.log("f1", 2.0, on_step=True, on_epoch=False)

        def on_validation_epoch_end(self):
            self.log_dict({"auc": 50.0, "f1": 60.0})

        def on_train_epoch_end(self):
            self.log("loss", 70.0)

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    trainer = trainer_for(tmp_path, kind, max_epochs=1)
    trainer.fit(model := Twice(), loader(), loader(8))
    trainer.test(model, loader(8), verbose=False)
    ours = read(tmp_path)
    for split in ("val", "test"):
        found = [ours[f"{split}/{name}"] for name in ("auc", "f1", "f1_epoch")]
        assert found == [{4: 50}, {4: 2}, {4: 60}]
    assert ours["train/loss_epoch"] == {4: 1}
    assert ours["train/loss" if kind == "logger" else "train/loss_epoch_epoch"] == {4: 70}


def test_times_the_eta_and_a_resume_follow_a_logged_step(tmp_path, clock):
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved", "{epoch}", save_top_k=-1)
    model = OwnAxis()
    model.loss = lambda x: clock.sleep(1) or model.layer(x).sum()
    trainer_for(tmp_path, "both", [saver]).fit(model, loader())
    path = tmp_path / "saved/epoch=0.ckpt"
    trainer_for(tmp_path, "both", [saver], max_epochs=3).fit(model, loader(), ckpt_path=path)
    ours = read(tmp_path)
    assert ours["train/reward"] == {100 * (step + 1): step for step in range(12)}
    assert list(ours["time/train/step"]) == [1, 101, *range(300, 1201, 100)]
    assert ours["time/eta"][1000] == pytest.approx(2, abs=1)


@NEEDS_2_6
def test_the_arguments_for_logging_are_honoured(tmp_path):
    class Private(Model):
        def training_step(self, x, batch_idx):
            self.log("for_the_bar", 1.0, logger=False, on_epoch=True)
            return super().training_step(x, batch_idx)

    trainer_for(tmp_path, enable_autolog_hparams=False).fit(Private(), loader())
    before = read(tmp_path)
    assert not [name for name in before if "for_the_bar" in name]
    assert evbus.read(tmp_path).config == {}
    trainer_for(tmp_path, "both", fast_dev_run=2).fit(Model(), loader())
    assert read(tmp_path) == before


def test_hyperparameters_are_as_they_were_when_they_were_logged(tmp_path):
    trainer, given = trainer_for(tmp_path, "logger"), {"optimizer": {"betas": [0.9]}}
    trainer.logger.log_hyperparams(given)
    given["optimizer"]["betas"].append(0.99)
    trainer.fit(Model(), loader())
    assert evbus.read(tmp_path).config["optimizer"] == {"betas": [0.9]}


def test_a_module_is_watched_through_the_callbacks_run(tmp_path):
    class Watching(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            trainer.callbacks[1].run.watch(pl_module, trainer.optimizers, every=2)

        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            norms[trainer.global_step + 1] = pl_module.layer.weight.grad.norm().item()

    norms = {}
    trainer_for(tmp_path, callbacks=[Watching()], accumulate_grad_batches=2).fit(Model(), loader())
    ours = read(tmp_path)
    assert ours["layers/grad_norm/layer.weight"] == pytest.approx({2: norms[2], 4: norms[4]})
    assert list(ours["span/train/optimizer"]) == [1, 2, 3, 4]
    assert "span/train/forward" not in ours  # its training_step never calls the module itself


@pytest.mark.parametrize("how", ["step=", "steps()", "counted"])
def test_fabric_goes_on_after_finalize_from_where_it_was(tmp_path, how):
    logger = EvbusLogger(tmp_path, sinks=[])
    fabric = Fabric(accelerator="cpu", loggers=logger)
    for loss in logger.run.steps([1, 2, 3]) if how == "steps()" else [1, 2, 3]:
        fabric.log_dict({"train/loss": loss, "epoch": 0}, step=loss if how == "step=" else None)
    logger.finalize("success")
    logger.experiment.print("testing")
    fabric.log_dict({"test/accuracy": 0.9, "epoch": 1})
    fabric.log("test/f1", 0.8)
    logger.finalize("success")
    found = evbus.read(tmp_path)
    assert found["test/f1"].steps == [4 if how == "counted" else 3]
    assert found["train/loss"].values == [1, 2, 3]
    assert (found["test/accuracy"].steps, found["test/accuracy"].values) == ([3], [0.9])


@pytest.mark.parametrize("is_given", [False, True], ids=["directory", "run"])
def test_what_fabric_logs_after_finalize_replaces_no_result(make_run, tmp_path, is_given):
    run = make_run(sinks=[]) if is_given else None
    logger = EvbusLogger(run) if run else EvbusLogger(tmp_path, sinks=[])
    fabric = Fabric(accelerator="cpu", loggers=logger)
    for step in 1, 2:
        fabric.log("val/acc", step, step=step)
    logger.finalize("success")
    fabric.log("val/acc", 8)
    fabric.log("val/acc", 9)
    fabric.log("loss", 0, step=3)
    logger.finalize("success")
    fabric.log("val/acc", 3)
    logger.finalize("success")
    if run:
        run.close()
    found = {name: (each.steps, each.values) for name, each in evbus.read(tmp_path).items()}
    assert found == {
        "loss": ([3], [0]),
        "val/acc": ([1, 2, 3], [1, 2, 3]),
        "val/later/acc": ([2], [8]),
        "val/later2/acc": ([2], [9]),
    }


@pytest.mark.parametrize(
    ("is_counted", "losses"), [(False, [10, 11, 12]), (True, [0, 1, 2, 10, 11, 12])]
)
def test_fabric_can_train_again_after_finalize(tmp_path, is_counted, losses):
    logger = EvbusLogger(tmp_path, sinks=[])
    fabric = Fabric(accelerator="cpu", loggers=logger)
    for first in 0, 10:
        for step in range(3):
            fabric.log("loss", first + step, step=None if is_counted else step)
        logger.finalize("success")
    assert evbus.read(tmp_path)["loss"].values == losses
    assert evbus.read(tmp_path, attempt=1)["loss"].values == [0, 1, 2]


def test_fabric_gets_one_warning_if_a_point_keeps_only_its_last_batch(tmp_path):
    logger = EvbusLogger(tmp_path, sinks=[])
    fabric = Fabric(accelerator="cpu", loggers=logger)

    def loop(split):
        for loss in logger.run.steps([1.0, 2.0, 9.0], split=split):
            fabric.log("loss", loss)

    loop("train")
    for best in 5, 7:
        fabric.log("best", best)
    with pytest.warns(RuntimeWarning, match="'loss' is logged for several batches") as caught:
        loop("val")
    assert len(caught) == 1
    logger.finalize("success")
    found = evbus.read(tmp_path)
    assert (found["train/loss"].values, found["best"].values) == ([1, 2, 9], [7])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_batch_that_ends_the_epoch_unseen_has_no_samples(tmp_path, accumulate):
    class Short(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    trainer = trainer_for(tmp_path, accumulate_grad_batches=accumulate)
    trainer.fit(Short(), loader())
    ours, last = read(tmp_path), trainer.global_step
    samples = [
        rate * ours["time/train/step"][at] for at, rate in ours["rate/train/samples"].items()
    ]
    assert samples[:last] == pytest.approx([4 * accumulate] * last)
    assert sum(samples) == pytest.approx(16)
    assert ours["epoch"] == {last // 2: 0, last: 1}
    assert list(ours["train/mse_epoch"]) == [last // 2, last]


def test_the_config_has_the_learning_rate_that_the_tuner_found(tmp_path):
    torch.manual_seed(0)  # from some weights, the tuner stops early and suggests nothing
    trainer, model = trainer_for(tmp_path / "run", "both", default_root_dir=tmp_path), Model()
    pl.tuner.Tuner(trainer).lr_find(model, loader(120), num_training=30)
    trainer.fit(model, loader())
    used = trainer.optimizers[0].param_groups[0]["lr"]
    assert evbus.read(tmp_path / "run").config["lr"] == used != 0.05


def test_a_config_value_of_the_modules_own_stands(tmp_path):
    model, callback = Model(), EvbusCallback(tmp_path, sinks=[])
    model.on_fit_start = lambda: callback.run.update_config({"lr": 0.8})
    trainer = pl.Trainer(
        callbacks=[callback], logger=False, max_steps=1, default_root_dir=tmp_path, **QUIET
    )
    trainer.fit(model, loader())
    assert evbus.read(tmp_path).config["lr"] == 0.8


def test_a_step_that_fetches_for_itself_does_not_get_the_last_batchs_size(tmp_path):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

        on_train_batch_end = on_train_epoch_end = lambda *_: None  # Lightning refuses their logs

    trainer_for(tmp_path).fit(Fetching(), loader(10))
    assert len(read(tmp_path)["train/loss"]) == 6
    assert "rate/train/samples" not in read(tmp_path)


def test_a_loop_of_the_programs_own_after_fit(tmp_path):
    trainer = trainer_for(tmp_path, "logger")
    trainer.fit(Model(), loader(), loader(8))
    with trainer.logger.experiment as run:
        for loss in run.steps([1.0, 2.0]):
            trainer.logger.log_metrics({"tuning_loss": loss})
    assert read(tmp_path)["train/tuning_loss"] == {9: 1, 10: 2}


def test_a_subclass_adds_keys_to_the_state(tmp_path):
    callback = EvbusCallback(tmp_path, sinks=[])
    callback.load_state_dict({"step": 6, "best": 0.5})
    assert callback.state_dict() == {"step": 6}


def test_the_end_follows_an_accumulation_that_changes(tmp_path):
    scheduler = pl.callbacks.GradientAccumulationScheduler({0: 1, 1: 4})
    trainer_for(tmp_path, callbacks=[scheduler], max_epochs=3).fit(Model(), loader(64))
    assert read(tmp_path)["time/eta"][16 + 4 + 4] == 0


@KINDS
@pytest.mark.parametrize(("hook", "done"), [("training_step", 2), ("validation_step", 4)])
def test_a_test_after_a_caught_crash_is_at_its_weights_step(tmp_path, kind, hook, done):
    def breaks(self, x, batch_idx):
        if self.global_step == done:
            raise RuntimeError("broke")
        return getattr(Model, hook)(self, x, batch_idx)

    model, trainer = type("Breaks", (Model,), {hook: breaks})(), trainer_for(tmp_path, kind)
    with pytest.raises(RuntimeError, match="broke"):
        trainer.fit(model, loader(), loader(8))
    [result] = trainer.test(model, loader(8), verbose=False)
    assert read(tmp_path)["test/score"] == {done: pytest.approx(result["score"])}


def test_a_logger_warns_if_the_last_one_in_its_directory_was_not_finalized(tmp_path):
    first, second = EvbusLogger(tmp_path, sinks=[]), EvbusLogger(tmp_path, sinks=[])
    Fabric(accelerator="cpu", loggers=first).log("loss", 1.0, step=3)
    with pytest.warns(RuntimeWarning, match="is added to its attempt; call finalize"):
        Fabric(accelerator="cpu", loggers=second).log("loss", 2.0, step=4)
    second.log_metrics({"loss": 3.0}, 5)
    first.finalize("success")
    second.finalize("success")
    assert read(tmp_path)["loss"] == {3: 1, 4: 2, 5: 3}


def test_a_run_that_the_callback_has_moved_on_gives_its_logger_no_warning(tmp_path):
    trainer = trainer_for(tmp_path, "both")
    [callback] = [each for each in trainer.callbacks if isinstance(each, EvbusCallback)]
    callback.run.log({"parameters": 3}, 1)
    trainer.fit(Model(), loader())
    assert list(read(tmp_path)["train/mse_step"]) == list(range(1, 9))
