import json
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput

import evbus
from evbus.integrations.transformers import EvbusCallback
from evbus.testing import CaptureSink
from tests.attempts import statuses
from tests.children import until
from tests.jobs import free_port

IS_4 = transformers.__version__.startswith("4.")
ROOT = Path(__file__).parents[2]
DATA = [{"input_ids": torch.arange(4) + i % 5, "labels": i % 2} for i in range(18)]


@pytest.fixture(autouse=True)
def fresh_state():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()  # left within an accumulation, it would skip other tests' updates


class Slow(Trainer):
    """Fetching a step takes 1 s, a micro-batch 2, an evaluation batch 10 and a checkpoint 100."""

    sleep = staticmethod(lambda seconds: None)
    fails_at = None

    def get_batch_samples(self, *args):
        self.sleep(1)
        return super().get_batch_samples(*args)

    def training_step(self, *args):
        if self.state.global_step + 1 == self.fails_at:
            raise RuntimeError("the model broke")
        self.sleep(2)
        return super().training_step(*args)

    def prediction_step(self, *args, **kwargs):
        self.sleep(10)
        return super().prediction_step(*args, **kwargs)

    def save_model(self, *args, **kwargs):
        self.sleep(100)
        super().save_model(*args, **kwargs)


def make(folder, target=None, clock=None, *, before=(), eval_dataset=DATA[:8], **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    given = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "logging_steps": 1}
    given |= {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, **arguments}
    args = TrainingArguments(str(folder / "out"), use_cpu=True, report_to="none", **given)
    callback = EvbusCallback(target) if target else EvbusCallback(folder, sinks=[])
    trainer = Slow(
        model, args, train_dataset=DATA, eval_dataset=eval_dataset, callbacks=[*before, callback]
    )
    if clock:
        trainer.sleep = clock.sleep
    return trainer


def curve(folder, name):
    series = evbus.read(folder)[name]
    return dict(zip(series.steps, series.values, strict=True))


def own(log_history, key):
    return {log["step"]: log[key] for log in log_history if key in log}


def test_a_baseline_evaluation_says_that_it_ends_a_watch(tmp_path):
    trainer = make(tmp_path)
    [callback] = [c for c in trainer.callback_handler.callbacks if isinstance(c, EvbusCallback)]
    callback.run.watch(trainer.model, every=1)
    with pytest.warns(RuntimeWarning, match="call watch after the evaluation"):
        trainer.evaluate()
    callback.run.watch(trainer.model).remove()
    trainer.predict(DATA[:4])
    callback.run.watch(trainer.model, every=1)
    trainer.train()
    trainer.evaluate()
    assert list(curve(tmp_path, "train/grad_norm_total")) == [1, 2, 3, 4, 5]
    assert list(curve(tmp_path, "eval/loss")) == [0, 5]


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_numbers_and_times_with_accumulation(tmp_path, clock, strategy):
    trainer = make(
        tmp_path,
        clock=clock,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        logging_steps=2,
        eval_steps=2,
        save_steps=2,
        hub_token="hf_not_to_be_kept",
        **dict.fromkeys(["eval_strategy", "save_strategy", "logging_strategy"], strategy),
    )
    result = trainer.train()
    logs, breaks = trainer.state.log_history, [2, 4, 6] if strategy == "steps" else [3, 6]
    for key in ("loss", "grad_norm", "learning_rate"):
        assert curve(tmp_path, f"train/{key}") == own(logs, key)
    assert curve(tmp_path, "eval/loss") == own(logs, "eval_loss")
    assert [*own(logs, "loss")] == [*own(logs, "eval_loss")] == breaks
    assert curve(tmp_path, "summary/loss") == {6: result.training_loss}
    history = evbus.read(tmp_path)
    assert history["time/train/data"].values == [1] * 6
    assert history["time/train/model"].values == [4, 4, 2] * 2
    assert history["rate/train/samples"].values == [8 / 5, 8 / 5, 2 / 3] * 2
    assert curve(tmp_path, "span/checkpoint") == dict.fromkeys(breaks, 100)
    assert curve(tmp_path, "time/eta")[3] > 0 == curve(tmp_path, "time/eta")[6]
    text = (tmp_path / "run.json").read_text()
    assert json.loads(text)["diagnosis"]["parts"]["eval"] == 20 * len(breaks)
    assert history.config["gradient_accumulation_steps"] == 2
    assert history.config["model_config"]["hidden_size"] == 4
    assert "hf_not_to_be_kept" not in text
    assert statuses(tmp_path) == ["finished"]


def test_results_after_training_hide_nothing(tmp_path):
    trainer = make(tmp_path, eval_on_start=True, eval_dataset={"a": DATA[:4], "b": DATA[4:7]})
    trainer.train()
    before = {name: curve(tmp_path, name) for name in evbus.read(tmp_path) if "eval/" not in name}
    trainer.evaluate()
    on_train = trainer.evaluate(DATA, metric_key_prefix="train")
    predicted = trainer.predict(DATA).metrics
    trainer.log({"eval_bleu": 0.5})
    assert {name: curve(tmp_path, name) for name in before} == before
    assert [*before["train/loss"]] == [1, 2, 3, 4, 5]
    for name in "ab":
        losses = own(trainer.state.log_history, f"eval_{name}_loss")
        assert ([*losses], curve(tmp_path, f"eval/{name}/loss")) == ([0, 5], losses)
    assert curve(tmp_path, "eval/train/loss") == {5: on_train["train_loss"]}
    assert curve(tmp_path, "test/loss") == {5: predicted["test_loss"]}
    assert curve(tmp_path, "eval/bleu") == {5: 0.5}
    assert set(statuses(tmp_path)) == {"finished"}


def test_a_caught_crash_fails_and_a_resume_replaces_its_last_steps(tmp_path):
    first = make(tmp_path, save_strategy="steps", save_steps=2)
    first.fails_at = 4
    with pytest.raises(RuntimeError, match="broke"):
        first.train()
    pickle.dumps(first.pop_callback(EvbusCallback))
    second = make(tmp_path, save_steps=2)
    second.add_callback(Sparse())
    second.train(resume_from_checkpoint=True)
    assert [*own(first.state.log_history, "loss")] == [1, 2, 3]
    assert curve(tmp_path, "train/loss") == own(second.state.log_history, "loss")
    assert [*curve(tmp_path, "train/loss")] == [1, 2, 4, 5]
    assert [*curve(tmp_path, "time/train/step")] == [1, 2, 3, 4, 5]
    assert statuses(tmp_path) == ["failed", "finished"]


def callback_of(trainer):
    [callback] = [c for c in trainer.callback_handler.callbacks if isinstance(c, EvbusCallback)]
    return callback


def crash_and_prepare_again(folder, note_error):
    first = make(folder)
    first.fails_at = 4
    with pytest.raises(RuntimeError, match="broke") as raised:
        first.train()
    note_error(raised.value)
    second = make(folder)
    callback_of(second).run.watch(second.model, every=1)
    callback_of(second).run.update_config({"rank": 4})
    return second


def test_a_cell_that_is_run_again_after_a_crash_keeps_its_watch_and_config(tmp_path, monkeypatch):
    def print_as_a_notebook(error):
        monkeypatch.setattr(sys, "last_value", error, raising=False)

    crash_and_prepare_again(tmp_path, print_as_a_notebook).train()
    assert [*curve(tmp_path, "train/grad_norm_total")] == [1, 2, 3, 4, 5]
    assert evbus.read(tmp_path).config["rank"] == 4
    assert statuses(tmp_path) == ["failed", "finished"]


def test_a_watch_that_went_to_a_caught_crashs_attempt_gets_a_warning(tmp_path):
    second = crash_and_prepare_again(tmp_path, lambda error: None)
    with pytest.warns(RuntimeWarning, match="went to its attempt"):
        second.train()


def test_a_retry_gets_that_warning_only_if_it_has_added_something(tmp_path):
    trainer = make(tmp_path)
    trainer.fails_at = 4
    for adds in (False, False, True):
        if adds:
            callback_of(trainer).run.watch(trainer.model)
        assert callback_of(trainer).run.step in (0, 4)
        said = pytest.warns(RuntimeWarning, match="went to its attempt") if adds else nullcontext()
        with said, pytest.raises(RuntimeError, match="broke"):
            trainer.train()
    trainer.fails_at = None
    trainer.train()


def test_an_unrelated_error_does_not_end_a_live_training(tmp_path, monkeypatch):
    class Side(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                monkeypatch.setattr(sys, "last_value", KeyError("elsewhere"), raising=False)
            if state.global_step == 4:
                side = EvbusCallback(tmp_path)
                side.run.log({"/side": 1})
                side._driver.close()

    make(tmp_path, before=[Side()]).train()
    assert statuses(tmp_path) == ["finished"]


def test_an_evaluations_forward_time_is_not_trainings(tmp_path, clock):
    class Watches(TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
            callback_of(trainer).run.watch(model, optimizer)

    trainer = make(tmp_path, eval_strategy="epoch")
    trainer.add_callback(Watches())
    trainer.model.bert.register_forward_hook(lambda *_: clock.sleep(1))
    trainer.train()
    spans = json.loads((tmp_path / "run.json").read_text())["diagnosis"]["spans"]
    assert (spans["forward"], spans["forward (outside steps)"]) == pytest.approx((5, 2))


def test_the_config_has_the_settings_of_peft(tmp_path):
    trainer = make(tmp_path)
    trainer.model.peft_config = {"default": SimpleNamespace(r=4, target_modules={"v", "k", "q"})}
    trainer.train()
    settings = evbus.read(tmp_path).config["peft_config"]
    assert settings == {"default": {"r": 4, "target_modules": ["k", "q", "v"]}}


def test_a_trainer_that_crashed_evaluates_at_its_step_after_another_has_trained(tmp_path):
    first = make(tmp_path)
    first.fails_at = 4
    with pytest.raises(RuntimeError, match="broke"):
        first.train()
    make(tmp_path).train()
    loss = first.evaluate()["eval_loss"]
    assert statuses(tmp_path) == ["failed", "finished", "finished"]
    assert curve(tmp_path, "eval/loss") == {3: loss}


class Sparse(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_log = state.global_step != 3


def test_a_given_run_stays_open_and_other_callbacks_may_evaluate(tmp_path, clock, make_run):
    class Evaluates(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                trainer.evaluate()

    run = make_run()
    trainer = make(tmp_path, run, clock, before=[Evaluates()])
    trainer.train()
    run.log({"after": 1}, step=5)
    run.close()
    assert curve(tmp_path, "time/train/step") == dict.fromkeys(range(1, 6), 3)
    assert [*curve(tmp_path, "eval/loss")] == [2]
    assert curve(tmp_path, "after") == {5: 1}


def be_rank(folder, rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    trainer = make(folder / "ddp", ddp_backend="gloo", eval_strategy="epoch")
    trainer.train()
    trainer.state.save_to_json(folder / f"rank{rank}.json")
    torch.distributed.destroy_process_group()


def crash(folder, *caught):
    trainer = make(folder, folder)
    trainer.fails_at = 3
    with suppress(*caught):
        trainer.train()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_two_ranks_and_the_status_at_exit(tmp_path):
    """Forks of this process, as importing transformers again takes longer than all the rest."""
    port, fork = free_port(), multiprocessing.get_context("fork").Process
    processes = [fork(target=be_rank, args=(tmp_path, rank, port)) for rank in (0, 1)]
    processes.append(fork(target=crash, args=(tmp_path / "caught", RuntimeError)))
    processes.append(fork(target=crash, args=(tmp_path / "uncaught",)))
    for process in processes:
        process.start()
    try:
        until(lambda: not any(process.is_alive() for process in processes))
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0, 1]
    ddp, logs = tmp_path / "ddp", json.loads((tmp_path / "rank0.json").read_text())["log_history"]
    assert curve(ddp, "train/loss") == own(logs, "loss")
    assert curve(ddp, "eval/loss") == own(logs, "eval_loss")
    assert curve(ddp, "eval/samples_per_second") == own(logs, "eval_samples_per_second")
    rates, times = curve(ddp, "rate/train/samples"), curve(ddp, "time/train/step")
    assert [rates[step] * times[step] for step in rates] == pytest.approx([8, 8, 8])
    assert statuses(ddp) == ["finished"]
    for name in ("caught", "uncaught"):
        assert statuses(tmp_path / name) == ["failed"]
        assert [*curve(tmp_path / name, "train/loss")] == [1, 2]
    assert "the model broke" in (tmp_path / "uncaught/train.log").read_text()


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/transformers_example.py"))
    history = evbus.read("runs/transformers")
    assert history["train/loss"].steps == [5, 10, 15, 20]
    assert history["eval/loss"].steps == history["span/checkpoint"].steps == [10, 20]


def test_results_of_other_weights_leave_the_curve_alone(tmp_path):
    trainer = make(
        tmp_path,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="epoch",
        greater_is_better=False,
    )
    trainer.compute_metrics = lambda _: {"epoch": trainer.state.global_step}
    trainer.train()
    before = {name: curve(tmp_path, name) for name in evbus.read(tmp_path)}
    best, other_data = trainer.evaluate()["eval_loss"], trainer.evaluate(DATA)["eval_loss"]
    tested = trainer.predict(DATA).metrics["test_loss"]
    trainer.log({"loss": 7.0, "note": "the end"})
    untrained = make(tmp_path).evaluate()["eval_loss"]
    assert {name: curve(tmp_path, name) for name in before} == before
    assert curve(tmp_path, "eval/later/loss") == {2: best, 5: untrained}
    assert curve(tmp_path, "eval/later2/loss") == {2: other_data}
    assert curve(tmp_path, "test/loss") == {2: tested}
    assert curve(tmp_path, "train/later/loss") == {2: 7}


def test_two_evaluations_at_one_step_of_training_are_both_kept(tmp_path):
    class Evaluates(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                losses.extend(trainer.evaluate(part)["eval_loss"] for part in (DATA, DATA[:3]))

    losses, trainer = [], make(tmp_path, before=[Evaluates()])
    trainer.train()
    assert [curve(tmp_path, f"eval/{name}")[2] for name in ("loss", "later/loss")] == losses


def test_the_batch_size_is_the_one_that_was_used(tmp_path, clock):
    class Small(Slow):
        def training_step(self, model, inputs, *args):
            if len(inputs["labels"]) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    saving = {"save_strategy": "steps", "save_steps": 2}
    trainer = make(tmp_path, clock=clock, auto_find_batch_size=True, max_steps=2, **saving)
    trainer.__class__ = Small
    trainer.train()
    assert evbus.read(tmp_path).config["train_batch_size"] == 3
    assert curve(tmp_path, "rate/train/samples") == {1: 1, 2: 1}
    assert statuses(tmp_path) == ["finished"]
    make(tmp_path, per_device_train_batch_size=2, max_steps=3).train(resume_from_checkpoint=True)
    used = 3 if IS_4 else 2  # that trainer goes on with the checkpoint's size
    assert evbus.read(tmp_path).config["train_batch_size"] == used


def test_only_a_smaller_batch_makes_a_try_part_of_the_same_attempt(tmp_path):
    trainer = make(tmp_path, auto_find_batch_size=True)
    trainer.fails_at = 3
    with pytest.raises(RuntimeError, match="the model broke"):
        trainer.train()
    trainer.fails_at = None
    trainer.train()
    assert statuses(tmp_path) == ["failed", "finished"]


def test_a_second_callback_on_one_run_gets_a_warning(tmp_path):
    trainer = make(tmp_path)
    trainer.add_callback(EvbusCallback(tmp_path, sinks=[]))
    with pytest.warns(RuntimeWarning, match="give the trainer one evbus callback") as caught:
        trainer.train()
    assert sum("evbus" in str(each.message) for each in caught) == 1


def test_a_model_is_watched_through_the_callbacks_run(tmp_path):
    callback = EvbusCallback(tmp_path, sinks=[])
    trainer = make(tmp_path, max_grad_norm=1e9)
    trainer.remove_callback(EvbusCallback)
    trainer.add_callback(callback)
    callback.run.watch(trainer.model, every=2)
    trainer.train()
    theirs = own(trainer.state.log_history, "grad_norm")
    wanted = pytest.approx({2: theirs[2], 4: theirs[4]}, rel=1e-5)
    assert curve(tmp_path, "train/grad_norm_total") == wanted


def test_a_log_within_a_step_leaves_the_epoch_as_the_trainer_has_it(tmp_path):
    trainer = make(tmp_path, logging_strategy="epoch")
    trainer.model.register_forward_hook(lambda *_: trainer.log({"aux": 1.0}))
    trainer.train()
    assert curve(tmp_path, "train/epoch")[5] == 1
    assert evbus.read(tmp_path).alerts == []


def test_an_evaluation_with_no_batches_is_not_a_wait_for_data(tmp_path, clock):
    """As when sentence-transformers has an evaluator and no dataset."""
    trainer = make(tmp_path, clock=clock, eval_strategy="steps", eval_steps=2)

    def evaluation_loop(*args, **kwargs):
        clock.sleep(50)
        return EvalLoopOutput(None, None, {"eval_spearman": 0.5}, num_samples=0)

    trainer.evaluation_loop = evaluation_loop
    trainer.train()
    assert set(curve(tmp_path, "time/train/step").values()) == {3}
    assert curve(tmp_path, "eval/spearman") == own(trainer.state.log_history, "eval_spearman")


def test_an_evaluation_with_no_batches_is_recorded_once(tmp_path):
    trainer = make(tmp_path)
    trainer.evaluation_loop = lambda *_, **__: EvalLoopOutput(None, None, {"eval_score": 0.5}, 0)
    trainer.train()
    trainer.evaluate()
    assert [name for name in evbus.read(tmp_path) if name.endswith("score")] == ["eval/score"]
    assert statuses(tmp_path) == ["finished"] * 2


def test_a_result_does_not_replace_a_datasets_own_of_that_name(tmp_path):
    trainer = make(tmp_path, eval_dataset={"nli": DATA[:4]})
    found = {"eval_nli_acc": 0.75, "eval_acc": 0.5, "eval_entropy": 2.0}
    trainer.evaluation_loop = lambda *_, **__: EvalLoopOutput(None, None, dict(found), 0)
    trainer.evaluate()
    names = "eval/nli/acc", "eval/acc", "eval/nli/entropy"
    assert [curve(tmp_path, name)[0] for name in names] == [*found.values()]


@pytest.mark.skipif(IS_4, reason="its train() undoes the batch size that this sets")
def test_a_loader_of_whole_generations_counts_a_share_for_each_batch(tmp_path, clock):
    """As that of TRL's `GRPOTrainer`."""
    trainer = make(tmp_path, clock=clock, max_steps=2)
    trainer.args.steps_per_generation, trainer._train_batch_size = 2, 8
    trainer.train()
    assert curve(tmp_path, "rate/train/samples") == {1: 4 / 3, 2: 4 / 3}
    assert evbus.read(tmp_path).config["train_batch_size"] == 4


def test_an_evaluation_after_training_claims_no_time_of_its_own(tmp_path):
    sink = CaptureSink()
    trainer = make(tmp_path)
    trainer.remove_callback(EvbusCallback)
    trainer.add_callback(EvbusCallback(tmp_path, sinks=[sink]))
    trainer.train()
    trainer.evaluate()
    trained, evaluated = [note.text for note in sink.notes if note.kind == "summary"]
    for line in "\n  time ", "\nVerdict":
        assert line in trained
        assert line not in evaluated


def test_logging_each_batch_of_an_evaluation_gets_one_warning(tmp_path):
    trainer = make(tmp_path, eval_dataset=DATA)
    trainer.model.register_forward_hook(lambda _, __, out: trainer.log({"ce": out.loss.item()}))
    with pytest.warns(RuntimeWarning, match="'ce' is logged for each batch") as warned:
        trainer.evaluate()
    assert len([each for each in warned if each.category is RuntimeWarning]) == 1


def test_a_speed_of_the_programs_own_makes_no_evaluation(tmp_path):
    trainer = make(tmp_path)
    log = trainer.log
    trainer.log = lambda logs, *rest: log({**logs, "optimizer_steps_per_second": 1.0}, *rest)
    trainer.train()
    assert curve(tmp_path, "train/loss") == own(trainer.state.log_history, "loss")


@pytest.mark.skipif(IS_4, reason="a new argument")
def test_rebalanced_batches_have_a_rate(tmp_path):
    make(tmp_path, train_sampling_strategy="batch_rebalance").train()
    rates, times = curve(tmp_path, "rate/train/samples"), curve(tmp_path, "time/train/step")
    assert rates[1] * times[1] == pytest.approx(4)


def test_a_batch_sampler_with_no_size_gives_no_guessed_rate(tmp_path):
    trainer = make(tmp_path)
    batches = torch.utils.data.DataLoader(DATA, batch_sampler=[range(16), range(2)])
    trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(batches)
    trainer.train()
    history = evbus.read(tmp_path)
    assert (history["time/train/step"].steps, "rate/train/samples" in history) == ([1, 2], False)


class StopsWithinAStep(TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step == 1


def test_an_epoch_that_ends_within_a_step_gets_a_warning(tmp_path):
    trainer = make(tmp_path, before=[StopsWithinAStep()], gradient_accumulation_steps=2)
    with pytest.warns(RuntimeWarning, match="in the middle of an accumulation"):
        trainer.train()


def test_one_warning_does_not_hide_another(tmp_path):
    trainer = make(
        tmp_path, before=[StopsWithinAStep()], eval_dataset=DATA, gradient_accumulation_steps=2
    )
    with pytest.warns(RuntimeWarning, match="in the middle of an accumulation"):
        trainer.train()
    trainer.model.register_forward_hook(lambda _, __, out: trainer.log({"ce": out.loss.item()}))
    with pytest.warns(RuntimeWarning, match="'ce' is logged for each batch"):
        trainer.evaluate()


def test_a_step_that_raised_has_no_time_and_no_result(tmp_path, clock):
    trainer = make(tmp_path, clock=clock)
    trainer.fails_at = 3
    with pytest.raises(RuntimeError, match="the model broke"):
        trainer.train()
    clock.sleep(10_000)
    loss = trainer.evaluate()["eval_loss"]
    make(tmp_path, clock=clock).train()

    crashed = evbus.read(tmp_path, attempt=1)
    assert (crashed["eval/loss"].steps, crashed["eval/loss"].values) == ([2], [loss])
    assert crashed["time/train/step"].steps == [1, 2]


@pytest.mark.parametrize(("hook", "step"), [("on_substep_end", 1), ("on_optimizer_step", 2)])
def test_an_evaluation_within_a_step_is_at_its_weights_step(tmp_path, hook, step):
    def evaluate(self, args, state, control, **kwargs):
        if state.global_step == 1:
            trainer.evaluate()

    callback = type("Evaluates", (TrainerCallback,), {hook: evaluate})()
    trainer = make(tmp_path, before=[callback], gradient_accumulation_steps=2)
    trainer.train()
    assert list(curve(tmp_path, "eval/loss")) == [step]
