"""`evbus show` and `evbus compare`, and the reading by column beneath them."""

# ruff: noqa: F811

import itertools
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

import evbus
from evbus._cli import families, loading
from evbus._cli.attempts import diagnosis_of
from evbus._cli.report import thinning
from evbus._cli.show import follow
from evbus._core import scan
from tests.terminal import HOSTILE, command, write  # noqa: F401

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"
DIAGNOSIS = {
    "wall_s": 10,
    "overhead_s": 0.01,
    "parts": {"model": 2.5, "data": 7.5},
    "spans": {"forward": 1.0},
    "ranks": [{"rank": rank, "phases": {"data": rank + 1}} for rank in range(20)],
    "verdict": {"kind": "straggler", "text": "Rank 19 is slow. " * 9, "rank": 19},
}


def test_json_has_the_documented_keys_and_is_strict(command):
    status, out, err = command("show", FORMAT_1, "--json", "--names", "loss", "val/a*")
    assert (status, err) == (0, "")
    assert json.loads(out, parse_constant=pytest.fail) == {
        "status": "finished",
        "step": 6,
        "last": {"train/loss": "-Infinity", "val/acc": 1},
        "alerts": [{"kind": "nonfinite", "step": 4, "text": "train/loss is NaN"}],
        "verdict": {
            "kind": "unknown",
            "text": "Diverged: train/loss is -inf.",
            "rank": None,
        },
    }
    first = json.loads(command("show", FORMAT_1, "--json", "--attempt", 1)[1])
    assert (first["status"], first["step"], first["last"]["train/loss"]) == ("interrupted", 4, 9)


def test_the_page_has_every_section(command, tmp_path):
    rows = [{"loss": 1 / step, "time/train/step": 0.02} for step in range(1, 101)]
    write(tmp_path, rows, [{"kind": "stall", "text": "stuck"}], diagnosis=DIAGNOSIS)
    out = command("show", tmp_path)[1]
    for pattern in (
        r"finished\nstep 100 · 20 ms a step",
        r"loss +0.01 +0.01 +1 +\S{16}\n",
        r"data +7.5 s +75.0% +━{22}╸?\n +model +2.5 s +25.0%",
        r"span forward +1 s +10.0%",
        r"rank 19 +20 s\n +and 12 more",
        r"step 1 +stall +stuck",
        r"straggler +Rank 19 is slow",
    ):
        assert re.search(pattern, out), pattern


@pytest.mark.parametrize(
    "batches", [[(32, 1), (32, 1), (32, 1), (4, 1)], [(25, 0.5), (25, 1.5)], [(50, 1), (0, 1)]]
)
def test_a_typical_rate_is_the_amount_over_the_time(command, tmp_path, clock, batches):
    with evbus.Run(tmp_path, sinks=[]) as run:
        for _, seconds in run.steps(batches * (1000 // len(batches)), size=lambda batch: batch[0]):
            clock.sleep(seconds)
    assert re.search(r"samples a second +25 +25\n", command("compare", tmp_path, tmp_path)[1])


def test_a_ramp_of_the_batch_size_changes_no_steady_rate(command, tmp_path, clock):
    with evbus.Run(tmp_path, sinks=[]) as run:
        for step in range(200):
            with run.batch(size=(size := 100 if step < 60 else 400)):
                clock.sleep(size / 500)
    assert re.search(r"samples a second +500 +500\n", command("compare", tmp_path, tmp_path)[1])


def test_a_rare_counter_has_a_typical_rate(command, tmp_path, clock):
    with evbus.Run(tmp_path, sinks=[]) as run:
        for step in run.steps(range(200)):
            clock.sleep(1)
            if step % 100 == 0:
                run.count({"episodes": 300})
    assert re.search(r"episodes a second +3 +3\n", command("compare", tmp_path, tmp_path)[1])


def test_a_later_evaluation_does_not_hide_the_trainings_time_and_verdict(command, tmp_path, clock):
    def attempt(split, steps, loss):
        with evbus.Run(tmp_path, sinks=[]) as run:
            for step in run.steps(range(steps), split=split):
                clock.sleep(1)
                run.log({"loss": loss(step)})

    attempt("train", 60, lambda step: 10.0**step)
    attempt("val", 2, lambda step: 1)
    out = command("show", tmp_path)[1]
    assert out.splitlines()[0].endswith("diverged")
    assert "attempt 1 of 2" in out
    assert re.search(r"model +1m 00s", out)
    assert "grew from 1 to" in out
    assert "1 run: 1 diverged" in command("ls", tmp_path)[1]
    assert "No training step was timed" in command("show", tmp_path, "--attempt", 2)[1]

    with evbus.Run(tmp_path, sinks=[]) as run:  # this trains, though no loop times it
        for step in range(1, 4):
            run.log({"train/loss": 1}, step)
    out = command("show", tmp_path)[1]
    assert "attempt 3 of 3" in out
    assert "grew" not in out


def test_a_training_with_no_loop_is_still_diverged_after_an_evaluation(command, make_run, tmp_path):
    with make_run() as run:
        for step in range(20):
            run.log({"train/loss": 10.0**step}, step)
    with make_run() as run:
        run.log({"val/acc": 0.5}, 19)
    assert "1 run: 1 diverged" in command("ls", tmp_path)[1]


@pytest.mark.parametrize("has_loop", [True, False])
def test_a_later_evaluation_does_not_hide_that_training_failed(command, tmp_path, has_loop):
    def attempt(done, split, error=None):
        with suppress(MemoryError), evbus.Run(tmp_path, sinks=[]) as run:
            run.step = done
            for step in run.steps(range(10), split=split) if has_loop else range(10):
                run.log({f"{split}/loss": 1}, None if has_loop else done + step + 1)
            if error:
                raise error
        return command("ls", tmp_path)[1] + command("show", tmp_path)[1]

    attempt(0, "train", MemoryError("in training"))
    assert "not resumed" not in attempt(5, "test", MemoryError("in the test"))
    said = "Attempt 1 was not resumed. Failed at step 10: MemoryError: in training"
    assert attempt(5, "test").count(said) == 3  # in ls, and in show's head and its verdict
    assert evbus.read(tmp_path).status == "finished"
    for status in "finished", "failed":
        assert "1 run: 1 finished" in command("ls", tmp_path, "-w", f"status={status}")[1]
    assert "MemoryError" not in attempt(5, "train")


def test_a_nan_in_a_part_of_the_loss_is_no_divergence(command, tmp_path):
    write(tmp_path, [{"train/aux_loss": "NaN", "train/total_loss": 1}])
    assert "1 run: 1 finished" in command("ls", tmp_path)[1]


def test_a_curve_keeps_one_spike_and_one_nan_among_many_points(command, tmp_path):
    rng = random.Random(0)
    rows = [{"loss": rng.random()} for _ in range(4000)]
    rows[1000], rows[3000] = {"loss": 9}, {"loss": "NaN"}
    lines = command("show", write(tmp_path, rows), encoding="ascii")[1].splitlines()
    marks, top = (line[11:] for line in lines[4:6])
    assert (marks.strip(), top.strip()) == ("x", "|")
    assert (len(top), len(marks)) == (18, 52)  # a quarter and three quarters of 69 columns


@pytest.mark.parametrize(("encoding", "columns"), [("utf-8", 80), ("ascii", 80), ("cp1252", 44)])
def test_any_text_and_any_number_stay_tidy(command, tmp_path, encoding, columns):
    text = HOSTILE + "long" * 40
    odd = [
        {text: 1e308 * sign, "nan": "NaN", "flat": 0.1, "tiny": 5e-324} for sign in (1, -1) * 200
    ]
    odd[-1] |= {f"layer/{''.join(name)}": 1 for name in itertools.product("bdghjknqvx", repeat=3)}
    odd[-1] |= {f"layers/{text}/{text}{n}": [1, "NaN"][n % 2] for n in range(8)}
    times = {text: 1, **dict.fromkeys("abcdefghijkl", 2)}
    diagnosis = {"parts": times, "spans": times, "verdict": {"kind": text, "text": text}}
    diagnosis["ranks"] = [{"rank": rank, "phases": times} for rank in (0, 1)]
    alerts = [{"kind": text, "text": text}] * 12
    stored = {"diagnosis": diagnosis, "config": {text: text}, "status": text}
    stored["error"] = {"type": text, "message": text * 9}
    stored |= {"git": {"commit": text, "branch": text}, "packages": {text: text}}
    a = write(tmp_path / "a", odd, alerts, **stored)
    for arguments in ("show", a), ("compare", a, FORMAT_1):
        status, out, err = command(*arguments, encoding=encoding, columns=columns, terminal=True)
        plain = re.sub(r"\x1b\[[\d;]+m", "", out)
        assert (status, err, plain != out) == (0, "", True)
        assert not set(plain) & set("\x1b\x07\u202e")
        assert "[bold]\\x1b[2J" in plain
        assert re.search(r"and 97\d more", plain)
        assert max(map(cell_len, plain.splitlines())) <= columns
    out = command("show", a, "-n", "layer/", encoding=encoding)[1]
    assert (out.count("layer/"), "\x1b" in out) == (1000, False)


@pytest.mark.parametrize("stored", [None, [], {"parts": [1], "ranks": [3], "verdict": {"kind": 1}}])
def test_an_empty_run_with_a_damaged_diagnosis(command, tmp_path, stored):
    write(tmp_path, [], diagnosis=stored, config=stored, environment=stored)
    (attempt,) = loading.all_attempts(loading.load(tmp_path))
    found = diagnosis_of(attempt)
    assert (found.parts, found.ranks, found.verdict.kind) == ({}, [], "unknown")
    assert "Nothing has been logged" in command("show", tmp_path)[1]
    assert command("compare", tmp_path, tmp_path)[0] == 0


def test_each_problem_is_one_line(command, tmp_path):
    unreadable = shutil.copytree(FORMAT_1, tmp_path / "unreadable")
    (unreadable / "metrics.jsonl").unlink()
    (unreadable / "metrics.jsonl").mkdir()
    for arguments, words in [
        (["show", tmp_path / "no\nwhere"], "does not exist"),
        (["show", "x" * 5000], "cannot read"),
        (["show", unreadable], "cannot read"),
        (["show", write(tmp_path / "bad", [], rollbacks=[{}])], "damaged"),
        (["show", FORMAT_1, "--attempt", 3], "pass 1 to 2"),
        (["show", FORMAT_1, "-n", "train/lost"], "did you mean 'train/loss'"),
        (["compare", FORMAT_1, FORMAT_1 / "run.json"], "is a file"),
    ]:
        status, out, err = command(*arguments)
        assert (status, out, err.count("\n"), words in err) == (1, "", 1, True), err


def test_a_long_read_shows_progress_on_a_terminal_alone(command, monkeypatch):
    monkeypatch.setattr("evbus._cli.progress._QUIET_S", 0)
    assert re.fullmatch(r"reading 0 MB: 100%\r +\r", command("show", FORMAT_1, terminal=True)[2])
    assert command("show", FORMAT_1)[2] == ""


@pytest.mark.parametrize("mode", ["pipe", "terminal", "json"])
def test_follow_reads_each_line_once_and_ends_with_the_run(
    command, run, tmp_path, monkeypatch, mode
):
    def log(step):
        run.log({"loss": step * 11, "other": math.nan if step == 2 else 0}, step)
        run.flush()

    acts = iter([lambda: log(1), lambda: None, lambda: log(2), lambda: log(3), run.close])
    monkeypatch.setattr(follow, "_wait", lambda: next(acts)())
    parsed, parse = [], scan.parse
    monkeypatch.setattr(scan, "parse", lambda line: parsed.append(line) or parse(line))
    extra = ["--json"] if mode == "json" else []
    status, out, err = command("show", tmp_path, "-f", *extra, terminal=mode == "terminal")
    assert (status, err, next(acts, None)) == (0, "", None)
    metrics = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [line for line in parsed if "_step" in line] == metrics
    if mode == "json":
        lines = list(map(json.loads, out.splitlines()))
        assert [line["last"].get("loss") for line in lines] == [None, 11, 22, 33, 33]
        assert lines[-1]["status"] == "finished"
    elif mode == "pipe":
        news, page = out.split("finished")
        assert re.findall(r"step (\d)  loss (\d+)", news) == [("1", "11"), ("2", "22"), ("3", "33")]
        assert (news.count("nonfinite"), "Verdict" in page) == (1, True)
    else:
        *frames, page = re.split(r"\r\x1b\[(\d+)A \x1b\[J\r", out)
        assert [frame.count("\n") for frame in frames[::2]] == list(map(int, frames[1::2]))
        assert (len(frames), max(map(int, frames[1::2])) < 24, "finished" in page) == (10, 1, 1)


def test_following_waits_for_a_half_written_line_and_sees_a_new_file(run, tmp_path):
    run.flush()
    readings, metrics = loading.readings(tmp_path), tmp_path / "metrics.jsonl"
    for more, steps in ('{"_step":1,"a":1}\n{"_step":2,"a', [1]), ('":2}', [1, 2]), ("\n", [1, 2]):
        with metrics.open("a") as file:
            file.write(more)
        assert next(readings)["a"].steps == steps
    metrics.write_text('{"_step":7,"a":1}\n')
    assert next(readings)["a"].steps == [7]


def test_a_closed_pipe_is_quiet_and_torch_is_not_loaded():
    code = "import sys, evbus._cli as c; s = c.main(); assert 'torch' not in sys.modules; exit(s)"
    closed, pipe = os.pipe()
    os.close(closed)
    arguments = [sys.executable, "-c", code, "show", FORMAT_1, "--json"]
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE, env=environment)
    os.close(pipe)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("seconds", "limit", "status"),
    [
        (lambda step: 0.12, "10%", 1),
        (lambda step: 0.12, 20, 0),
        (lambda step: 0.05, 0, 0),
        (lambda step: 30 if step in (0, 1, 50) else 0.1, 1, 0),
        (lambda step: 0.1 if step % 4 else 0.5, 50, 1),
    ],
    ids=["slower", "at the limit", "faster", "warm-up and a hiccup", "every fourth step"],
)
def test_fail_slower(command, tmp_path, seconds, limit, status):
    a = write(tmp_path / "a", [{"time/train/step": 0.1}] * 100)
    b = write(tmp_path / "b", [{"time/train/step": seconds(step)} for step in range(100)])
    found, out, err = command("compare", a, b, "--fail-slower", limit)
    assert (found, "over the limit" in err, "within" in out) == (status, status, not status)
    assert command("compare", a, b)[0] == 0


def test_fail_slower_counts_a_stall_at_each_epoch(command, tmp_path):
    a = write(tmp_path / "a", [{"time/train/step": 0.1}] * 400)
    b = write(tmp_path / "b", ([{"time/train/step": 5}] + [{"time/train/step": 0.1}] * 49) * 8)
    assert command("compare", a, b, "--fail-slower", 50)[0] == 1


@pytest.mark.parametrize("starts", [(0, 50, 100, 150), (0, 110, 50, 100, 150)])
def test_no_attempts_warm_up_counts(command, tmp_path, clock, starts):
    for name, each in {"once": [(0, 200)], "resumed": [(start, 50) for start in starts]}.items():
        for start, steps in each:
            with evbus.Run(tmp_path / name, sinks=[]) as run:
                run.step = start
                for index in run.steps(range(steps), size=10):
                    clock.sleep(50 if index == 0 else 1)
    status, out, _ = command("compare", tmp_path / "once", tmp_path / "resumed", "--fail-slower", 1)
    assert status == 0
    assert re.search(r"samples a second +10 +10\n", out)


def test_fail_slower_needs_step_times_and_a_percentage(command, tmp_path):
    write(tmp_path, [{"loss": 1}])
    status, _, err = command("compare", FORMAT_1, tmp_path, "--fail-slower", 5)
    assert (status, f"{tmp_path} has no step times" in err) == (1, True)
    with pytest.raises(SystemExit, match="2"):
        command("compare", FORMAT_1, FORMAT_1, "--fail-slower", "nan")


def test_compare_real_runs(command, make_run, clock, tmp_path):
    for name, seconds in ("a", 0.1), ("b", 0.15):
        config = {"same": 1, "model": {"width": seconds}, name: "1"}
        with make_run(tmp_path / name, config=config) as run:
            for _ in run.steps(range(30)):
                clock.sleep(seconds)
                run.log({"loss": seconds * 20, name: 1})
    out = command("compare", tmp_path / "a", tmp_path / "b")[1]
    for pattern in (
        r"step +100 ms +150 ms +\+50.0%",
        r"train/loss +2 +3 +\+50.0%",
        r"train/b +- +1\n",
        r"model +3 s +100.0% +4.5 s +100.0%",
        r'model.width +0.1 +0.15\n +a +"1" +-\n',
    ):
        assert re.search(pattern, out), out
    assert "same" not in out.partition("Config")[2]


def test_a_failure_leads_the_page_and_the_verdict(command, make_run, clock, tmp_path):
    def train():
        with make_run() as run:
            for step in run.steps(range(1, 99)):
                clock.sleep(0.1)
                run.log({"loss": 1 if step < 20 else math.nan})
                if step == 30:
                    raise RuntimeError("CUDA out of memory")

    with pytest.raises(RuntimeError):
        train()
    said = ["Failed at step 30: RuntimeError: CUDA out of memory", "Diverged: train/loss is NaN."]
    out = command("show", tmp_path)[1]
    assert out.splitlines()[1:3] == said
    verdict = " ".join(out.partition("Verdict")[2].split()[1:])
    assert (verdict.startswith("failed "), verdict.count("CUDA out of memory")) == (True, 1)
    assert "nan" not in out.replace(str(tmp_path), "")
    shown = json.loads(command("show", tmp_path, "--json")[1])
    assert shown["error"] == evbus.read(tmp_path).error
    assert said[0] in command("compare", FORMAT_1, tmp_path)[1].partition("\nB  ")[2]


def test_the_verdict_of_an_old_run_says_first_that_it_broke(command, tmp_path):
    diagnosis = {"verdict": {"kind": "compute_bound", "text": "The model takes 99%."}}
    write(tmp_path, [{"loss": "NaN"}], status="failed", diagnosis=diagnosis)
    assert " ".join(command("show", tmp_path)[1].split()).endswith(
        "failed Failed, and no cause was recorded. Diverged: loss is NaN. The model takes 99%."
    )


def test_a_loss_that_exploded_has_diverged(command, run, tmp_path):
    for step in run.steps(range(9)):
        run.log({"loss": 10.0**step})
    run.close()
    said = "Diverged: train/loss grew from 1 to 100,000,000 by step 9.\n"
    assert (said in command("show", tmp_path)[1], said in command("ls", tmp_path)[1]) == (1, 1)


def test_a_run_that_failed_before_its_first_step_gets_no_advice(command, make_run, tmp_path):
    with pytest.raises(KeyError), make_run():
        raise KeyError("data")
    out = command("show", tmp_path)[1]
    assert out.splitlines()[1] == "Failed before its first step: KeyError: 'data'"
    assert "run.steps" not in out


@pytest.mark.parametrize(
    ("status", "error", "said"),
    [
        ("interrupted", {"signal": "SIGTERM", "step": 1200}, "Interrupted at step 1,200: SIGTERM"),
        (
            "failed",
            {"type": "OSError", "step": 5, "rank": 3},
            "Failed at step 5 on rank 3: OSError",
        ),
        ("failed", "damaged", "Failed, and no cause was recorded."),
        ("killed", None, "Killed: its process vanished"),
        ("finished", None, "step 1"),
    ],
)
def test_the_second_line_says_how_it_ended(command, tmp_path, status, error, said):
    row = {"loss_scale": "Infinity", "aux_loss": "NaN", "val/loss": "NaN", "loss": 1}
    write(tmp_path, [row], status=status, error=error)
    out = command("show", tmp_path)[1]
    assert (out.splitlines()[1].startswith(said), "Diverged" in out) == (True, False)


def test_a_long_message_keeps_its_start_and_its_end(command, tmp_path):
    message = "\n".join(f"frame {n}" for n in range(500))
    write(tmp_path, [], status="failed", error={"type": "ValueError", "message": message})
    out = command("show", tmp_path)[1]
    assert ("frame 0\n" in out, "frame 499\n" in out, out.count("\n") < 40) == (True, True, True)


def test_the_best_values_and_their_steps(command, tmp_path):
    rows = [{"val/loss": abs(step - 3), "val/acc": -abs(step - 5), "lr": 1} for step in range(1, 9)]
    rows[0]["val/loss"] = "-Infinity"
    best = command("show", write(tmp_path, rows))[1].partition("Best")[2].split("\n\n")[0]
    assert [line.split() for line in best.splitlines()[1:]] == [
        ["val/loss", "0", "at", "step", "3"],
        ["val/acc", "0", "at", "step", "5"],
    ]


def test_a_family_is_one_line_until_it_is_asked_for(command, tmp_path):
    row = {f"norm/block{n}": n + 1 for n in range(24)}
    row |= {"layers/grad_norm/stem.weight": 2, "layers/grad_norm/head.bias": "NaN", "val/acc": 0.5}
    out = command("show", write(tmp_path, [row] * 3))[1]
    assert re.search(r"norm/block\* +24 +1 +24 +in 23\n", out)
    assert re.search(r"layers/grad_norm/\* +2 +2 +2 +NaN in head.bias\n", out)
    assert (out.count("norm/"), out.split("\n\n")[1].split()[0]) == (2, "val/acc")
    listed = command("show", tmp_path, "--names", "norm/block*")[1].partition("Values")[2]
    assert listed.count("norm/block") == 24


@pytest.mark.parametrize(
    ("names", "found"),
    [
        ([f"l2/{n}/x" for n in (10, 9, 2, 1, 0, 11)], {"l2/*/x": ["0", "1", "2", "9", "10", "11"]}),
        (
            [f"b{n}.fc{k}" for n in range(3) for k in (1, 2)],
            {"b*.fc*": ["0.fc1", "0.fc2", "1.fc1", "1.fc2", "2.fc1", "2.fc2"]},
        ),
        (
            ["layers/rms/stem", "layers/rms/head", "layers/max/stem"],
            {"layers/rms/*": ["stem", "head"]},
        ),
        ([f"train/g/{c}.bias" for c in "fedcba"], {"train/g/*": [f"{c}.bias" for c in "fedcba"]}),
        (["val/top1", "val/top5", *(f"train/{c}.loss" for c in "abcdef")], {}),
        ([f"train/loss/{c}" for c in "abcdef"], {}),
    ],
)
def test_what_makes_a_family(names, found):
    assert {f.pattern: list(f.members.values()) for f in families.find(names)} == found


def test_show_and_ls_give_the_verdicts_step_time(command, make_run, clock, tmp_path):
    with make_run() as run:
        for step in run.steps(range(100)):
            clock.sleep(0.05 if step < 9 else 0.016)
    out = " ".join(command("show", tmp_path)[1].split())
    [quoted] = re.findall(r"of each (\S+ ms) step", out)
    assert f"{quoted} a step" in out.partition("Values")[0]
    assert quoted in command("ls", tmp_path)[1]


def test_the_commit_and_what_differs_in_the_code(command, tmp_path):
    git = {"commit": "a" * 40, "branch": "main", "dirty": False}
    a = write(tmp_path / "a", [], git=git, packages={"torch": "2.1", "numpy": "2.0"})
    git = {"commit": "b" * 40, "branch": None, "dirty": True}
    b = write(tmp_path / "b", [], git=git, packages={"torch": "2.6", "numpy": "2.0", "timm": "1"})
    assert "\ncommit aaaaaaaaaa on main\n" in command("show", a)[1]
    assert "\ncommit bbbbbbbbbb, with uncommitted changes\n" in command("show", b)[1]
    code = command("compare", a, b)[1].partition("Code differences")[2].split("\n\n")[0]
    assert [" ".join(line.split()) for line in code.splitlines()[2:]] == [
        "commit aaaaaaaaaa bbbbbbbbbb",
        "branch main -",
        "uncommitted changes no yes",
        "timm - 1",
        "torch 2.1 2.6",
    ]
    for other in a, FORMAT_1:
        assert "Code differences" not in command("compare", a, other)[1]


def test_compare_takes_each_value_at_a_step_that_both_reached(command, tmp_path):
    def rows(last, every):
        found = [{"loss": 1000 - step} for step in range(1, last + 1)]
        for name, steps in every.items():
            for step in steps:
                found[step - 1][name] = step
        return found

    a = rows(100, {"acc": range(30, 100, 30), "apart": [1, 97], "test": [100], "mine": [100]})
    b = rows(500, {"acc": range(20, 500, 20), "apart": [1, 89, 178], "test": [500]})
    out = command("compare", write(tmp_path / "a", a), write(tmp_path / "b", b))[1]
    values = out.partition("Values at step 100, the last that both reached")[2].split("\n\n")[0]
    assert {" ".join(line.split()) for line in values.splitlines()[1:]} == {
        "loss 900 900",
        "acc at 60 60 60",
        "apart at 97 and 89 97 89",
        "test at 100 and 500 100 500",
        "mine 100 -",
    }


def test_downsampling_keeps_extremes_and_non_finite_points():
    values = np.random.default_rng(0).random(10_001)
    planted = [17, 18, 19, 20, 21, 9_999]
    values[planted] = 9, -9, math.nan, math.inf, -math.inf, 5
    steps, kept = thinning.downsample(np.arange(10_001), values, 100)
    assert {0, *planted, 10_000} <= set(steps)
    assert len(steps) <= 205
    assert (np.diff(steps) > 0).all()
    np.testing.assert_array_equal(kept, values[steps])


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_file_reads_the_same_in_stretches_of_any_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    shapes = [("a", "b"), ("a", "c"), ("b", "iou=0.5:0.95", 'q",":'), ("a",)]
    numbers = [0, -1.5e-9, 2**70, 0.1, "NaN", "-Infinity"]
    rows = [
        {"_step": rng.randrange(900), **{key: rng.choice(numbers) for key in rng.choice(shapes)}}
        for _ in range(1500)
    ]
    for odd in -1, 1.5, "NaN", True, "x", None, [1], math.nan:
        row = rng.choice(rows)
        row[rng.choice(["_step", [*row][-1]])] = odd
    metrics = write(tmp_path, rows) / "metrics.jsonl"
    data = bytearray(metrics.read_bytes())
    for _ in range(8):
        place = rng.randrange(len(data))
        data[place : place + rng.randrange(3)] = rng.choice([b"", b",", b"\n", b":", b"}", b" "])
    metrics.write_bytes(data)

    def read():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            history = evbus.read(tmp_path)
        for name, point in loading.last_points(history).items():
            assert repr(point.value) == repr(history[name].values[-1])
        return repr([*history.items(), *(str(warning.message) for warning in warned)])

    whole = read()
    assert "damaged line" in whole
    for size in 7, 3000:
        monkeypatch.setattr(scan, "_STRETCH_BYTES", size)
        assert read() == whole


def test_best_values_that_are_left_out_are_counted(command, tmp_path):
    with evbus.Run(tmp_path, sinks=[evbus.sinks.LogFile()]) as run:
        run.log({f"val/{kind}_loss": 1.0 for kind in "abcdefgh"})
    assert "and 2 more" in command("show", tmp_path)[1].partition("Best")[2]
    assert "(+4 more)" in (tmp_path / "train.log").read_text()


def test_a_rates_curve_is_the_amount_over_the_time(command, tmp_path):
    """The two halves have one rate, though the plain mean of the second's is over twice that."""
    seconds = [4.0] * 4000 + [1.0, 1.0, 1.0, 13.0] * 1000
    write(tmp_path, [{"time/train/step": s, "rate/train/samples": 32 / s} for s in seconds])
    out = command("show", tmp_path, "--names", "rate/*")[1]
    [row] = [
        line for line in out.splitlines() if line.split()[:2] == ["rate/train/samples", "2.462"]
    ]
    assert len(set(row.split()[-1])) == 1


def test_compare_says_that_a_resumed_runs_times_are_of_one_attempt(command, make_run, tmp_path):
    for name, done in ("a", 0), ("b", 0), ("b", 5):
        with make_run(tmp_path / name) as run:
            run.step = done
            [*run.steps(range(5))]
    out = command("compare", tmp_path / "a", tmp_path / "b")[1]
    assert "timed attempt 1 of 1 2 of 2" in " ".join(out.split())
