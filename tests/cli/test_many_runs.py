"""`evbus ls` and `evbus.read_all`, and the sweep among the examples."""

# ruff: noqa: F811

import itertools
import json
import math
import os
import re
import runpy
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from rich.cells import cell_len

import evbus
from evbus._core import scan
from tests.reports import report, words_of
from tests.terminal import HOSTILE, command, write  # noqa: F401

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests" / "formats"


@pytest.fixture
def runs(tmp_path):
    def add(name, losses, lr, optimizer, **manifest):
        config = {"seed": 0, "lr": lr, "optimizer": {"name": optimizer}, "amp": lr > 0.005}
        rows = [{"val/loss": loss, "lr": lr / 2} for loss in losses]
        write(tmp_path / "runs" / name, rows, config=config, **manifest)

    add("run10", [3, 0.5, 2], 0.1, "sgd", started=time.time() - 7200)
    add("run2", [3, 1], 0.001, "adam")
    add("old/nan", [3, "NaN"], 10.0, "sgd")
    error = {"type": "OutOfMemoryError", "message": "CUDA out of memory", "step": 1}
    add("oom", [], 0.01, "adam", status="failed", error=error)
    return tmp_path / "runs"


@pytest.fixture
def listed(command, runs):
    def paths(*options):
        status, out, err = command("ls", runs, "--json", *options)
        assert (status, err) == (0, "")
        return [Path(each["path"]).relative_to(runs).as_posix() for each in json.loads(out)]

    return paths


def plain(out):
    return re.sub(r"\x1b\[[\d;]+m", "", out)


def test_the_sweep_names_its_best_run_and_the_cause_of_its_crash(command, tmp_path):
    torch = pytest.importorskip("torch")
    seen, threads = [], torch.get_num_threads()
    sweep = runpy.run_path(str(ROOT / "examples" / "sweep.py"))["sweep"]
    try:
        sweep(tmp_path, lambda: seen.append(command("ls", tmp_path, "--sort", "val/loss")))
    finally:
        torch.set_num_threads(threads)
    [(status, out, err)] = seen
    assert (status, err) == (0, "")
    head, *rows, _, counts, best = out.splitlines()
    assert head.split()[5:] == ["val/loss", "val/acc", "train/loss", "lr", "width", "batch_size"]
    rows = {row.split()[0]: row for row in rows}
    assert counts == "12 runs: 9 finished, 1 running, 1 failed, 1 diverged."
    assert rows["usual"].split()[1:3] == ["running", "48"]
    assert rows["lr5000"].split()[1] == "diverged"
    assert "Failed at step 8: ValueError: Expected more than 1 value per channel" in rows["batch73"]

    histories = evbus.read_all(tmp_path)
    curves = {name: histories[name]["val/loss"] for name in rows if name.startswith("lr0")}
    assert next(iter(rows)) == min(curves, key=lambda name: curves[name].values[-1])
    loss, step, name = min(
        (loss, step, name)
        for name, curve in curves.items()
        for loss, step in zip(curve.values, curve.steps, strict=True)
    )
    assert best == f"Best val/loss: {loss:.4g}, at step {step} of {name}"


def test_a_pipe_gets_a_whole_row_for_each_run(command, runs):
    assert [" ".join(line.split()) for line in command("ls", runs)[1].splitlines()] == [
        "run status step age pace val/loss lr optimizer.name amp",
        "old/nan diverged 2 - - NaN 10.0 sgd true Diverged: val/loss is NaN.",
        "oom OutOfMemoryError 0 - - - 0.01 adam true "
        "Failed at step 1: OutOfMemoryError: CUDA out of memory",
        "run2 finished 2 - - 1 0.001 adam false",
        "run10 finished 3 2h 00m - 2 0.1 sgd true",
        "",
        "4 runs: 2 finished, 1 diverged, 1 failed.",
        "Best val/loss: 0.5, at step 2 of run10",
    ]


def test_a_narrow_terminal_keeps_what_was_asked_for_and_names_the_rest(command, runs):
    out = plain(command("ls", runs, "--sort", "amp", terminal=True, columns=50)[1])
    assert out.splitlines()[0].split() == ["run", "status", "step", "val/loss", "amp"]
    assert "\n    Failed at step 1: OutOfMemoryError: CUDA out" in out
    assert "No room for age, pace, lr, optimizer.name." in out


def test_json_is_strict_and_its_paths_can_be_read(command, runs):
    write(runs / "a", [], config={"clip": math.inf})
    found = json.loads(command("ls", runs, "--json", "-n", "loss")[1], parse_constant=pytest.fail)
    assert found[0]["config"] == {"clip": "Infinity"}
    assert found[1]["last"] == {"val/loss": "NaN"}
    assert found[2]["error"] == evbus.read(found[2]["path"]).error
    assert found[4] == {
        "path": str(runs / "run10"),
        "status": "finished",
        "error": None,
        "step": 3,
        "config": {"seed": 0, "lr": 0.1, "optimizer": {"name": "sgd"}, "amp": True},
        "last": {"val/loss": 2},
        "best": {"val/loss": {"value": 0.5, "step": 2}},
    }


def test_sort(listed):
    assert listed("--sort", "val/loss") == ["run2", "run10", "old/nan", "oom"]
    assert listed("--sort", "val/loss", "--reverse") == ["run10", "run2", "old/nan", "oom"]
    assert listed("--sort", "lr") == ["run2", "run10", "old/nan", "oom"]
    assert listed("--sort", "config.lr") == ["run2", "oom", "run10", "old/nan"]
    assert listed("--sort", "optimizer.name") == ["oom", "run2", "old/nan", "run10"]
    assert listed("--sort", "step") == ["oom", "old/nan", "run2", "run10"]
    assert listed("--reverse") == listed()[::-1] == listed("--sort", "path", "--reverse")


def test_values_of_any_type_can_be_sorted(command, tmp_path):
    values = [None, "b10", [1], 10**400, "b9", 2.5, {}]
    for number, value in enumerate(values):
        write(tmp_path / str(number), [], config={"x": value})
    found = json.loads(command("ls", tmp_path, "--json", "--sort", "x")[1])
    assert [each["config"]["x"] for each in found] == [2.5, 10**400, [1], "b9", "b10", {}, None]


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        (["lr=1e-3"], ["run2"]),
        (["lr=10"], ["old/nan"]),
        (["amp=False"], ["run2"]),
        (["optimizer.name=adam"], ["oom", "run2"]),
        (["optimizer.name=adam", "amp=true"], ["oom"]),
        (["status=failed", "status=diverged"], ["old/nan", "oom"]),
        (["seed=0.0", "config.amp=false"], ["run2"]),
        (["seed=zero"], []),
        (["status=finished"], ["run2", "run10"]),
    ],
)
def test_where(listed, conditions, kept):
    assert listed(*(f"--where={each}" for each in conditions)) == kept


def test_names_choose_the_columns_and_only_the_listed_runs_configs_count(command, runs):
    out = command("ls", runs, "--where", "optimizer.name=sgd", "--names", "lr")[1]
    assert out.splitlines()[0].split()[5:] == ["lr", "config.lr"]


def test_each_problem_is_one_line(command, runs):
    for arguments, words in [
        ([runs, runs / "nowhere"], "nowhere does not exist"),
        ([runs / "oom" / "run.json"], "is a file"),
        (["x" * 5000], "does not exist"),
        ([runs, "--sort", "loss"], "did you mean 'val/loss'?"),
        ([runs, "--where", "name=sgd"], "did you mean 'optimizer.name'?"),
        ([runs, "--names", "val/lost"], "did you mean 'val/loss'?"),
    ]:
        status, out, err = command("ls", *arguments)
        assert (status, out, err.count("\n"), words in err) == (1, "", 1, True), err
    with pytest.raises(SystemExit, match="2"):
        command("ls", runs, "--where", "lr")


def test_having_no_runs_is_no_error(command, runs, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    assert command("ls", empty) == (0, f"No runs are in {empty}.\n", "")
    assert command("ls", empty, "--json", "--sort", "loss", "--where", "a=1") == (0, "[]\n", "")
    assert command("ls", runs, "--where", "lr=7") == (0, "No run matches, of the 4 found.\n", "")
    assert evbus.read_all(empty).to_pandas().shape == (0, 3)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\0", b'{"format": 99}', b"[" * 10**5])
def test_a_damaged_run_is_one_marked_row(command, runs, content):
    (runs / "run2" / "run.json").write_bytes(content)
    status, out, err = command("ls", runs)
    [row] = [line for line in out.splitlines() if "run2" in line]
    assert (status, err, row.split()[1], "seed" in out) == (0, "", "damaged", False)
    [found] = json.loads(command("ls", runs, "--json", "--where", "status=damaged")[1])
    assert found["damage"] in row
    assert evbus.read_all(runs).to_pandas().loc["run2", "error"] == found["damage"]


def test_which_folders_are_runs(command, runs, tmp_path):
    for name in "run2/eval", "run2/ranks/1", ".trash/run":
        write(runs / name, [])
    (write(runs / "lost", [{"loss": 1}]) / "run.json").unlink()
    (runs / "other").mkdir()
    (runs / "other" / "metrics.jsonl").write_text('{"loss": 1}\n')
    (runs / "notes.txt").touch()
    links = {"best": runs / "run2", "loop": runs, "broken": "x", "far": write(tmp_path / "b", [])}
    for name, target in links.items():
        (runs / name).symlink_to(target)
    expected = ["far", "lost", "old/nan", "oom", "run2", "run2/eval", "run10"]
    assert list(evbus.read_all(runs)) == expected
    given = runs / "run10", runs / "notes.txt", runs / "old", runs / "loop" / "run10"
    out = command("ls", *given)[1]
    assert re.findall(r"^  (/\S+)", out, re.M) == [f"{runs}/run10", f"{runs}/old/nan"]


def test_a_folder_that_cannot_be_searched_is_named(command, runs, monkeypatch):
    def scandir(path, real=os.scandir):  # root may read any folder
        if Path(path).name == "old":
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    status, out, err = command("ls", runs)
    assert (status, "3 runs" in out, f"{runs / 'old'} (Permission denied)" in err) == (0, 1, 1)
    assert command("ls", runs / "old")[0] == 1


def test_runs_of_the_first_release_are_listed(command):
    before = sorted(FORMATS.rglob("*"))
    for each in json.loads(command("ls", FORMATS, "--json")[1]):
        shown = json.loads(command("show", each["path"], "--json")[1])
        assert all(each[key] == shown[key] for key in ("status", "step", "last"))
    [pace] = re.findall(r"(\S+ ms) a step", command("show", FORMATS / "1-ranks")[1])
    assert re.search(rf"1-ranks +finished +24 .* {pace} ", command("ls", FORMATS)[1])
    assert sorted(FORMATS.rglob("*")) == before


def test_a_run_whose_process_vanished_is_killed(command, run, tmp_path, tmp_path_factory):
    run.log({"loss": 1})
    run.flush()
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "run")
    found = json.loads(command("ls", tmp_path, copy, "--json")[1])
    assert [(each["status"], each["last"]) for each in found] == [
        ("running", {"loss": 1}),
        ("killed", {"loss": 1}),
    ]


@pytest.mark.parametrize(("encoding", "columns"), [("utf-8", 200), ("ascii", 80), ("cp1252", 44)])
def test_any_text_stays_text_and_fits(command, tmp_path, encoding, columns):
    text = HOSTILE + "long" * 20
    error = {"type": text, "message": text * 99}
    write(tmp_path / text.replace("/", ""), [{text: 1}], config={text: text}, error=error)
    write(tmp_path / "b", [{f"loss {text}": 1}], config={text: [text]}, status=text, started="x")
    for terminal in True, False:
        arguments = "ls", tmp_path, "--names", "*", "--sort", text
        status, out, err = command(
            *arguments, encoding=encoding, columns=columns, terminal=terminal
        )
        assert (status, err, plain(out) != out) == (0, "", terminal)
        assert not set(plain(out)) & set("\x1b\x07\u202e")
        assert "[bold]\\x1b[2J" in out
        assert not terminal or max(map(cell_len, plain(out).splitlines())) <= columns


def test_read_all_reads_a_run_only_when_it_is_asked_for(runs, monkeypatch):
    parsed, parse = [], scan.parse
    monkeypatch.setattr(scan, "parse", lambda line: parsed.append(line) or parse(line))
    monkeypatch.chdir(runs.parent)
    found = evbus.read_all("runs")
    monkeypatch.chdir(runs)
    assert (len(found), "oom" in found, "old" in found, parsed) == (4, True, False, [])
    assert repr(found) == "<4 runs in runs>"
    assert dict(found["run10"]) == dict(evbus.read("run10"))
    assert found["oom"].error["message"] == "CUDA out of memory"
    assert list(evbus.read_all("run2")) == ["."]


def test_read_all_names_the_mistake(runs, monkeypatch):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        evbus.read_all(runs / "nowhere")
    with pytest.raises(NotADirectoryError, match="is a file"):
        evbus.read_all(runs / "oom" / "run.json")
    with pytest.raises(KeyError, match="did you mean 'old/nan'"):
        evbus.read_all(runs)["nan"]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        evbus.read_all(runs).to_pandas()


def test_to_pandas_has_a_row_for_each_run(runs):
    write(runs / "z", [{"step": 7}], config={"status": "mine", "sizes": [1, 2]})
    frame = evbus.read_all(runs).to_pandas()
    assert (frame.index.name, list(frame.index)) == (
        "path",
        ["old/nan", "oom", "run2", "run10", "z"],
    )
    assert frame.loc["run10"].dropna().to_dict() == {
        "status": "finished",
        "step": 3,
        "seed": 0,
        "config.lr": 0.1,
        "optimizer.name": "sgd",
        "amp": True,
        "val/loss": 2,
        "lr": 0.05,
    }
    assert frame.loc["z"].dropna().to_dict() == {
        "status": "finished",
        "step": 1,
        "config.status": "mine",
        "sizes": [1, 2],
        "last.step": 7,
    }
    assert list(frame.columns[-3:]) == ["val/loss", "lr", "last.step"]
    assert frame.loc["oom", "error"] == "OutOfMemoryError: CUDA out of memory"
    assert frame["val/loss"].idxmin() == "run2"


def test_to_pandas_keeps_a_long_seed_that_some_runs_lack(runs):
    write(runs / "z", [{"loss": 7}], config={"data_seed": 2**62 + 1})
    frame = evbus.read_all(runs).to_pandas()
    assert frame["data_seed"].dropna().tolist() == [2**62 + 1]
    assert (frame["seed"].dtype, frame["val/loss"].dtype) == (float, float)


@pytest.mark.parametrize(
    ("shared", "columns"),
    [
        ("val/loss", ["val/loss", "test/loss", "test/acc"]),
        ("train/loss", ["test/loss", "test/acc", "train/loss"]),
    ],
)
def test_one_runs_own_results_do_not_take_every_column(command, tmp_path, shared, columns):
    write(tmp_path / "a", [dict.fromkeys(["test/loss", "test/acc", "test/f1", "test/auc"], 1)])
    for name in "bc":
        write(tmp_path / name, [{shared: 2}])
    assert command("ls", tmp_path)[1].splitlines()[0].split()[5:] == columns


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (["value_mean", "value_loss"], ["train/loss", "value_loss"]),
        (["eval/success_rate"], ["eval/success_rate", "train/loss"]),
        (["eval/runtime", "eval/num_examples", "eval/hd95"], ["train/loss", "eval/hd95"]),
        ([f"val/recall@{k}" for k in range(1, 7)], ["train/loss", "val/recall@1"]),
    ],
)
def test_an_evaluation_gets_a_column_whatever_its_name(command, tmp_path, names, columns):
    for name in "ab":
        write(tmp_path / name, [dict.fromkeys(["train/loss", *names], 1)])
    out = command("ls", tmp_path)[1]
    assert out.splitlines()[0].split()[5:] == columns
    assert f"Best {columns[0]}:" in out


def test_where_matches_a_number_as_yaml_and_numpy_give_it(command, tmp_path):
    for index, lr in enumerate([0.001, "1e-3", 0.0010000000474974513, 0.0010001, "1e-4"]):
        write(tmp_path / str(index), [{"loss": 1}], config={"lr": lr})
    _, out, _ = command("ls", tmp_path, "--json", "-w", "lr=0.001")
    assert [Path(each["path"]).name for each in json.loads(out)] == ["0", "1", "2"]


@pytest.mark.parametrize("batches", [1, 3])
def test_the_best_value_is_marked_if_its_pass_was_cut_short(command, tmp_path, batches):
    for name, loss, done in ("whole", 0.5, 3), ("last", 0.1, batches):
        with evbus.Run(tmp_path / name, sinks=[]) as run:
            for index in run.steps(range(3), split="val"):
                run.log({"loss": loss})
                if index + 1 == done:
                    break
            run.close("interrupted")
    out = " ".join(command("ls", tmp_path)[1].split())
    assert "Best val/loss: 0.1, at step 0 of last" in out
    assert ("where the pass was cut short" in out) == (batches == 1)


def test_the_best_value_says_if_it_lacks_a_rank(command, runs):
    write(runs / "lost", [{"val/loss": 2}, {"val/loss": 0.1, "_ranks": 1}], status="failed")
    assert "of lost, where the pass was cut short" in " ".join(command("ls", runs)[1].split())


def test_compare_says_if_the_ranks_differ(command, tmp_path):
    a, b = (write(tmp_path / str(n), [{"loss": 1}], environment={"world_size": n}) for n in (2, 3))
    assert re.search(r"ranks +2 +3\n", command("compare", a, b)[1])
    assert "ranks" not in command("compare", a, a)[1].split()


def validate(directory, loss, batches):
    """Of three batches, in an attempt of its own."""
    with evbus.Run(directory, sinks=[]) as run:
        for _ in itertools.islice(run.steps(range(3), split="val"), batches):
            run.log({"loss": loss})
        run.close("finished" if batches == 3 else "interrupted")


def test_every_page_marks_a_pass_that_was_cut_short_until_it_is_made_again(command, tmp_path):
    runs = tmp_path / "runs"

    def pages():
        shown = command("show", runs / "b"), command("compare", runs / "a", runs / "b")
        printed = [" ".join(out.split()) for _, out, _ in shown]
        return [*printed, words_of(report(runs / "b")), words_of(report(runs))]

    validate(runs / "a", 0.5, 3)
    validate(runs / "b", 0.1, 1)
    evbus.Run(runs / "b", sinks=[]).close()  # a later attempt does not mend it
    show, compare, one, several = pages()
    assert "val/loss (cut short) 0.1" in show
    assert "val/loss 0.1 at step 0 (cut short)" in show
    assert "val/loss (B cut short) 0.5 0.1 Where" in compare  # with no change
    assert "last val/loss (cut short) 0.1 best 0.1 at step 0 (cut short)" in one
    assert "best val/loss 0.1 b, at step 0 (cut short)" in several
    assert "0.1 (cut short) 0.1 at 0 (cut short)" in several
    validate(runs / "b", 0.3, 3)
    assert not any("cut short" in page for page in pages())


def test_show_marks_a_result_that_lacks_a_rank(command, runs):
    write(runs / "lost", [{"val/loss": 0.1, "_ranks": 1}, {"val/loss": 2}])
    out = " ".join(command("show", runs / "lost")[1].split())
    assert out.count("(cut short)") == 1
    assert re.search(r"Best.* val/loss 0.1 at step \d \(cut short\)", out)


def test_the_total_time_adds_up_the_attempts_since_training_began(command, runs):
    attempts = [
        {"started": 1, "ended": 5_000, "status": "finished"},
        {"started": 6_000, "ended": 6_060, "status": "interrupted", "replaces_from": 0},
        {"started": 7_000, "status": "killed", "diagnosis": {"wall_s": 120}},
        {"started": 8_000, "status": "killed", "diagnosis": {"wall_s": 5}},
        {"started": 9_000, "ended": 9_240, "status": "finished"},
    ]
    path = (
        write(
            runs / "long",
            [
                {"loss": 1, "_attempt": 4, "_time": 8_030},
                {"loss": 1, "_attempt": 5, "_time": 9_100},
            ],
        )
        / "run.json"
    )
    attempts = [{"attempt": number, **each} for number, each in enumerate(attempts, 1)]
    path.write_text(json.dumps({**json.loads(path.read_text()), "attempts": attempts}))
    assert "7m 30s in all" in command("show", runs / "long")[1]
    assert "7m 30s" in words_of(report(runs))


def train(directory, losses, *, state=None, error=None):
    """Gives the state at the end."""
    with suppress(ValueError), evbus.Run(directory, sinks=[]) as run:
        if state:
            run.load_state_dict(state)
        for loss in run.steps(losses):
            run.log({"loss": loss})
        state = run.state_dict()
        if error:
            raise error
    return state


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("Loss/train", "Loss/test"),
        ("ce_loss", "val_loss"),
        ("ce_loss", "validate/loss"),
    ],
)
def test_names_tell_training_from_evaluation_in_any_style(command, tmp_path, training, held_out):
    write(tmp_path / "overfit", [{held_out: 0.9, training: 0.01}])
    write(tmp_path / "good", [{held_out: 0.3, training: 0.2}])
    write(tmp_path / "nan", [{held_out: 5, training: "NaN"}])
    write(tmp_path / "healthy", [{held_out: "NaN", training: 0.5}])
    out = command("ls", tmp_path)[1]
    statuses = dict(row.split()[:2] for row in out.splitlines()[1:5])
    assert [name for name, status in statuses.items() if status == "diverged"] == ["nan"]
    assert out.endswith(f"Best {held_out}: 0.3, at step 1 of good\n")


def test_a_programs_own_time_names_are_not_taken_for_seconds(command, tmp_path):
    write(tmp_path / "ppo", [{"time/fps": 150, "time/train/step": 150}])
    row = command("ls", tmp_path, "--names", "time/")[1].splitlines()[1]
    assert row.split()[-3:] == ["150", "2m", "30s"]


def test_best_keeps_its_mark_after_a_resume(command, tmp_path):
    write(tmp_path / "other", [{"val_loss": 3}])
    with suppress(KeyboardInterrupt), evbus.Run(tmp_path / "cut", sinks=[]) as run:
        for _ in run.steps(range(5)):
            run.log({"loss": 1.0})
        for batch in run.steps(range(10), split="val"):
            run.log({"/val_loss": 0.5})
            if batch == 2:
                raise KeyboardInterrupt
    train(tmp_path / "cut", [1.0] * 5, state={"step": 5})
    assert "at step 5 of cut, where the pass was cut short" in command("ls", tmp_path)[1]


@pytest.mark.parametrize("later", [None, KeyboardInterrupt])
def test_where_finds_a_run_by_all_that_went_wrong(command, tmp_path, later):
    state = train(tmp_path / "run", [1.0] + [math.nan] * 20, error=ValueError("broke"))
    with suppress(KeyboardInterrupt), evbus.Run(tmp_path / "run", sinks=[]) as run:
        run.load_state_dict(state)
        run.log({"test/acc": 0.1})
        if later:
            raise later
    for status in "failed", "diverged":
        assert "ValueError: broke" in command("ls", tmp_path, "--where", f"status={status}")[1]


def test_sort_takes_yamls_exponents_for_numbers(command, tmp_path):
    for lr in 0.1, "1e-3", 0.01, "1e-4":
        write(tmp_path / str(lr), [{"loss": 1}], config={"lr": lr})
    rows = command("ls", tmp_path, "--sort", "lr")[1].splitlines()[1:5]
    assert [row.split()[0] for row in rows] == ["1e-4", "1e-3", "0.01", "0.1"]


def test_a_reward_leads_and_a_q_value_is_no_loss_that_explodes(command, tmp_path):
    for name, gain in ("good", 100.0), ("stuck", 0.0):
        with evbus.Run(tmp_path / name, sinks=[]) as run:
            for step in range(1, 101):
                values = {"losses/qf1_values": step * gain, "losses/qf1_loss": 1 + gain / 100}
                run.log({**values, "charts/episodic_return": step * gain}, step)
    out = command("ls", tmp_path)[1]
    assert out.endswith("2 finished.\nBest charts/episodic_return: 10,000, at step 100 of good\n")


def test_a_dotted_key_and_a_nested_one_share_a_column(command, tmp_path):
    for name, override in [("a", {}), ("b", {"opt.lr": 0.5})]:
        with evbus.Run(tmp_path / name, config={"opt": {"lr": 0.25}}, sinks=[]) as run:
            run.update_config(override)
    head, *rows = [line.split() for line in command("ls", tmp_path)[1].splitlines()[:3]]
    assert head.count("opt.lr") == 1
    assert [row[-1] for row in rows] == ["0.25", "0.5"]
