"""The stored summary of each name, which `evbus ls` and the best values rest on."""

import json
import math
import random
import shutil
from contextlib import nullcontext

import pytest

import evbus
from evbus._rundir import summary, summary_keeper
from evbus.sinks import _files
from evbus.testing import CaptureSink


def by_hand(directory):
    found = {}
    for name, series in evbus.read(directory).items():
        points = [
            (v, s) for s, v in zip(series.steps, series.values, strict=True) if math.isfinite(v)
        ]
        low = min(points, default=(None, None))
        high = max(points, key=lambda point: (point[0], -point[1]), default=(None, None))
        found[name] = (series.values[-1], series.steps[-1], *low, *high)
    return found


def assert_right(directory):
    loaded = {name: tuple(each) for name, each in summary.load(directory).items()}
    assert repr(sorted(loaded.items())) == repr(sorted(by_hand(directory).items()))  # NaN too


@pytest.mark.parametrize("seed", range(12))
def test_it_is_right_after_resumes_rollbacks_late_points_and_kills(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(summary_keeper, "_EVERY_BYTES", 500)
    monkeypatch.setattr(_files, "_REST_S", 0)
    rng, live, end = random.Random(seed), tmp_path / "live", 0

    def value():
        return rng.choice([math.nan, math.inf]) if rng.random() < 0.05 else rng.randint(-40, 40)

    for attempt in range(3):
        with evbus.Run(live, sinks=[]) as run:
            run.step = rng.randint(0, end)
            for stretch in range(6):
                for _ in run.steps(range(rng.randint(1, 60))):
                    run.log({"loss": value(), "rare": value() if rng.random() < 0.1 else None})
                    if rng.random() < 0.03:
                        run.flush()
                        run.log({"loss": value()}, rng.randint(1, run.step))
                run.flush()
                killed = tmp_path / f"{attempt}-{stretch}"
                shutil.copytree(live, killed, ignore=shutil.ignore_patterns(".*.tmp"))
                assert_right(killed)
                if rng.random() < 0.3:
                    run.step = rng.randint(0, run.step)
                end = run.step
        assert_right(live)
        stored = json.loads((live / "summary.json").read_bytes())["names"]["train/loss"]
        assert tuple(stored.values())[1:] == by_hand(live)["train/loss"][1:]


def test_a_long_run_is_summed_up_without_its_early_lines(tmp_path, monkeypatch):
    """The first line is spoiled, so only a stored summary can still know the highest value."""
    monkeypatch.setattr(_files, "_REST_S", 0)  # as if each thousand steps took long
    with evbus.Run(tmp_path, sinks=[]) as run:
        for step in range(1, 20_001):
            run.log({"loss": 1 / step}, step)
            if step % 1000 == 0:
                run.flush()
    with (tmp_path / "metrics.jsonl").open("r+b") as file:
        file.write(b"?" * 2000)
    with evbus.Run(tmp_path, sinks=[]) as run:
        run.log({"loss": 0.5}, 17_001)
    assert summary.load(tmp_path)["loss"] == (0.5, 17_001, 1 / 17_000, 17_000, 1.0, 1)
    assert len(list((tmp_path / ".index").iterdir())) < 12


@pytest.mark.parametrize("change", ["removed", "damaged", "lines saved again", "lines cut"])
def test_one_that_does_not_fit_the_lines_is_passed_over(tmp_path, change):
    with evbus.Run(tmp_path, sinks=[]) as run:
        for step in range(1, 21):
            run.log({"loss": step}, step)
    stored, metrics = tmp_path / "summary.json", tmp_path / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines(keepends=True)
    if change == "removed":
        stored.unlink()
    elif change == "damaged":
        stored.write_text('{"offset": "x"}')
    elif change == "lines cut":
        metrics.write_bytes(b"".join(lines[:10]))
    else:
        metrics.write_bytes(b"".join(lines[3:]).replace(b"\n", b"\r\n"))
    with pytest.warns(match="now ends at step 10") if change == "lines cut" else nullcontext():
        assert_right(tmp_path)


@pytest.mark.parametrize("has_directory", [True, False])
def test_the_closing_summary_has_the_best_results(tmp_path, has_directory):
    with evbus.Run(tmp_path if has_directory else None, sinks=[sink := CaptureSink()]) as run:
        for step, loss in enumerate([3, 1, 2], 1):
            run.log({"loss": loss, "val/loss": loss + 1, "val/acc": loss / 4}, step)
    [summary] = [note.text for note in sink.notes if note.kind == "summary"]
    assert "  best   val/loss 2 at step 2, val/acc 0.75 at step 1\n" in summary


def test_the_closing_summarys_best_covers_earlier_attempts_and_no_hidden_point(tmp_path):
    for start, losses in (0, [5, 2, 4, 1]), (3, [3, 6]):
        with evbus.Run(tmp_path, sinks=[sink := CaptureSink()]) as run:
            run.step = start
            for loss in run.steps(losses):
                run.log({"loss": loss})
    [summary] = [note.text for note in sink.notes if note.kind == "summary"]
    assert "best   train/loss 2 at step 2" in summary


@pytest.mark.parametrize(
    "name",
    [
        "sts_spearman_cosine",
        "rewards/accuracies",
        "rougeLsum",
        "eval/matthews_correlation",
        "exact_match",
        "squad/em",
        "val_r2",
        "pass@1",
    ],
)
def test_the_best_of_a_language_models_score_is_its_highest(name):
    with evbus.Run(None, sinks=[sink := CaptureSink()]) as run:
        for step, score in enumerate([2, 3, 1]):
            run.log({name: score}, step)
    [summary] = [note.text for note in sink.notes if note.kind == "summary"]
    assert f"best   {name} 3 at step 1" in summary


def test_a_loss_word_does_not_turn_a_score_round():
    best = dict.fromkeys(["Loss/accuracy", "losses/explained_variance", "error_detection_f1"], "2")
    best |= dict.fromkeys(["loss_dice", "loss_f1", "f1_loss", "variance_loss", "neg_loss"], "1")
    best |= {"train/std_loss": "1", "cv/neg_mean_squared_error": "2", "negative_mse": "2"}
    best |= dict.fromkeys(["neg_recon_error", "pos_neg_mse", "loss_f1/val"], "1")
    best |= dict.fromkeys(["r2/val", "EM/dev", "exact_match_test", "neg_log_loss/val"], "2")
    best |= {
        "val/gloss_acc": "2",
        "val/acc_gloss": "2",
        "gloss_bleu": "2",
        "GLoss": "1",
        "logloss": "1",
    }
    with evbus.Run(None, sinks=[sink := CaptureSink()]) as run:
        for step in 1, 2:
            run.log(dict.fromkeys(best, step), step)
    [found] = [note.data["best"] for note in sink.notes if note.kind == "summary"]
    assert {name: said[-1] for name, said in found.items()} == best


def test_names_in_camel_case_have_a_best_value():
    names = ["MulticlassAccuracy", "BinaryF1Score", "mIoU", "MeanSquaredError", "DiceCoefLoss"]
    names += ["RewardStd", "FPs", "topK"]  # which have none
    with evbus.Run(None, sinks=[sink := CaptureSink()]) as run:
        for step in 1, 2:
            run.log(dict.fromkeys(names, step), step)
    [best] = [note.data["best"] for note in sink.notes if note.kind == "summary"]
    steps = {name: said[-1] for name, said in best.items()}
    assert steps == dict(zip(names[:5], "22211", strict=True))
