"""A run that failed or diverged has a verdict that says so first."""

import json
import math
from contextlib import suppress

import pytest

from evbus.sinks import LogFile

NAN = math.nan


@pytest.fixture
def verdict(clock, make_run, tmp_path):
    def train(losses, error=None, **options):
        with suppress(type(error) if error else ()), make_run(sinks=[LogFile()]) as run:
            for loss in run.steps(losses):
                clock.sleep(0.1)
                run.log(loss if isinstance(loss, dict) else {"loss": loss}, **options)
            if error:
                raise error
        found = json.loads((tmp_path / "run.json").read_text())["diagnosis"]["verdict"]
        return f"{found['kind']}. {found['text']}"

    return train


def test_a_crash_after_nan_losses(verdict, tmp_path):
    said = verdict([1.0] * 20 + [NAN] * 80, RuntimeError("CUDA out of memory.\n\x1b[2JTried"))
    assert said.startswith(
        "failed. The run failed at step 100 with RuntimeError: CUDA out of memory. \\x1b[2JTried. "
        "Before that, train/loss became NaN at step 21 and did not recover. "
        "Its speed was compute_bound."
    )
    assert f"Verdict: {said}" in " ".join((tmp_path / "train.log").read_text().split())


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (OSError("x" * 5000), "failed. The run failed at step 0 with OSError: xxx"),
        (KeyboardInterrupt(), "unknown. The run was interrupted before its first step"),
    ],
)
def test_an_end_before_the_first_step_gets_no_advice_on_loops(verdict, error, start):
    said = verdict([], error)
    assert said.startswith(start)
    assert "run.steps" not in said
    assert len(said) < 400


@pytest.mark.parametrize(
    ("losses", "what"),
    [
        ([1.0] * 20 + [NAN], "became NaN at step 21"),
        ([1.0, NAN, 1.0] + [math.inf] * 3, "became inf at step 4"),
        ([1.0, math.inf] + [NAN] * 80, "became inf at step 2"),
        ([2.0, 30.0, 1e5, 1e9, 1e12], "grew from 2 to 1e+12 by step 5"),
        ([NAN, math.inf, 2.0, 1e5, 1e9, 1e12], "grew from 2 to 1e+12 by step 6"),
    ],
)
def test_a_run_that_diverged(verdict, losses, what):
    assert verdict(losses).startswith(f"diverged. train/loss {what}")


@pytest.mark.parametrize(
    "losses",
    [
        [1.0] * 10 + [NAN] * 10 + [1.0],
        [1.0, NAN] * 10,
        [1.0] * 19 + [1e9],
        [0.001] + [50.0] * 19,
        [{"loss_mask": 1.0 if step < 9 else NAN, "loss_total": 1.0} for step in range(20)],
        [{"loss_box": 1.0, "loss_mask": NAN}] * 20,
        [{"loss_box": 1.0, "loss_mask": 1.0 if step < 19 else NAN} for step in range(20)],
        [{"loss_box": 1.0, "loss_mask": NAN if step % 5 else 1.0} for step in range(20)],
        [{"policy_loss": 1.0, "value_loss": 500.0 * step} for step in range(20)],
        [{"error_count": 500.0 * step, "/val_wer": NAN} for step in range(20)],
        [{"aux_loss": NAN, "loss": 1.0, "grad_norm": NAN, "val/loss": NAN}] * 20,
    ],
)
def test_what_is_no_divergence(verdict, losses):
    assert verdict(losses).startswith("compute_bound.")


def test_an_empty_batch_is_no_divergence(verdict):
    assert verdict([NAN] * 20, n=0).startswith("compute_bound.")


def test_a_loss_that_was_nan_before_a_resume_did_not_become_so_after_it(make_run, tmp_path):
    for done in 0, 40:
        with make_run() as run:
            run.step = done
            for _ in run.steps(range(50)):
                run.log({"loss": NAN if run.step > 30 else 1.0})
    said = json.loads((tmp_path / "run.json").read_text())["diagnosis"]["verdict"]["text"]
    assert said.startswith("train/loss was already NaN at step 41 and did not recover.")


@pytest.mark.parametrize(
    "names",
    [
        ("d_loss", "g_loss"),
        ("/pretrain/loss", "/finetune/loss"),
        ("lr", "nll"),
        ("a/loss", "b_loss"),
    ],
)
def test_with_no_whole_loss_any_of_the_losses_can_diverge(verdict, names):
    good, bad = names
    said = verdict([{good: 1.0, bad: 1.0 if step < 10 else NAN} for step in range(20)])
    name = bad[1:] if bad.startswith("/") else f"train/{bad}"
    assert said.startswith(f"diverged. {name} became NaN at step 11")
