"""`evbus.read`, on a directory that an earlier evbus wrote, and on what may happen to one."""

import codecs
import json
import math
import shutil
from pathlib import Path

import pytest
from tensorboard_readers import accumulator

import evbus

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def content(directory):
    """All that `read` gives, as text, in which NaN equals NaN."""
    history = evbus.read(directory)
    return repr((sorted(history.items()), history.config, history.status, history.alerts))


def test_format_1_opens_whole(directory):
    history = evbus.read(directory)
    assert (history.status, history.config) == (
        "finished",
        {"lr": 0.05, "model": {"name": "résnet"}},
    )
    loss = history["train/loss"]
    assert loss.steps == [1, 2, 3, 4, 5, 6]
    assert repr(loss.values) == "[4.0, 3.0, 2.0, nan, inf, -inf]"
    assert loss.times == sorted(loss.times)
    assert (history["val/acc"].steps, history["val/acc"].values) == ([2, 4, 6], [0.375, 0.75, 1])
    timed = [
        f"time/{split}/{part}" for split in ("train", "val") for part in ("data", "model", "step")
    ]
    assert set(history) == {"train/loss", "val/acc", "rate/train/samples", "time/eta", *timed}
    assert [(a.kind, a.step, a.text) for a in history.alerts] == [
        ("nonfinite", 4, "train/loss is NaN")
    ]

    first = evbus.read(directory, attempt=1)
    assert (first.status, first.config["lr"], first.alerts) == ("interrupted", 0.1, [])
    assert first["train/loss"].values == [4, 3, 2.5, 9]
    assert accumulator(directory / "tensorboard")["val/acc"] == [(2, 0.375), (4, 0.75), (6, 1)]


def test_format_1_can_be_resumed(directory):
    with evbus.Run(directory, sinks=[evbus.sinks.TensorBoard()]) as run:
        run.log({"train/loss": 7}, 4)
    assert evbus.read(directory)["train/loss"].values == [4, 3, 2, 7]
    assert accumulator(directory / "tensorboard")["train/loss"] == [(1, 4), (2, 3), (3, 2), (4, 7)]


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "indented": lambda text: text.replace("\n", " \n  ").encode(),
    "bare NaN": lambda text: text.replace('"NaN"', "NaN").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_editors_save_them(directory, how):
    for name in "metrics.jsonl", "alerts.jsonl", "run.json":
        (directory / name).write_bytes(SAVED[how]((directory / name).read_text("utf-8")))
    assert content(directory) == content(FORMAT_1)

    with evbus.Run(directory, sinks=[]) as run:
        run.log({"train/loss": 7, "é": 1}, 7)
    history = evbus.read(directory)
    assert (history["train/loss"].steps, history["é"].values) == ([1, 2, 3, 4, 5, 6, 7], [1])


@pytest.mark.parametrize("how", ["utf-16", "utf-16-be"])
def test_utf_16_that_an_earlier_release_appended_utf_8_to(directory, how):
    metrics = directory / "metrics.jsonl"
    lines = metrics.read_text("utf-8").splitlines(keepends=True)
    metrics.write_bytes(SAVED[how]("".join(lines[:3])) + "".join(["\n", *lines[3:]]).encode())
    assert content(directory) == content(FORMAT_1)

    with evbus.Run(directory, sinks=[]) as run:
        run.log({"train/loss": 7}, 7)
    assert evbus.read(directory)["train/loss"].steps == [1, 2, 3, 4, 5, 6, 7]
    assert all(json.loads(line) for line in metrics.read_text("utf-8").splitlines() if line)


def test_a_damaged_line_in_utf_16_costs_no_other(directory):
    metrics = directory / "metrics.jsonl"
    metrics.write_bytes(("\ud800\n" + metrics.read_text("utf-8")).encode("utf-16", "surrogatepass"))
    with pytest.warns(match="skipped 1 torn or damaged line .* line 1;"):
        assert content(directory) == content(FORMAT_1)


def test_a_torn_line_is_skipped_and_does_not_damage_the_next(make_run, tmp_path):
    with make_run() as run:
        for step in range(1, 7):
            run.log({"loss": step}, step)
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-9])
    (tmp_path / "summary.json").unlink()  # as after a kill
    with pytest.warns(match="skipped 1 torn .* line 6"):
        assert evbus.read(tmp_path)["loss"].steps == [1, 2, 3, 4, 5]

    with make_run() as run:
        for step in range(6, 11):
            run.log({"loss": step, "new": 1}, step)
    with pytest.warns(match="skipped 1 torn .* line 6"):
        history = evbus.read(tmp_path)
    assert history["loss"].values == list(range(1, 11))
    assert history["new"].steps == [6, 7, 8, 9, 10]


def test_a_live_runs_half_written_line_is_no_damage(run, tmp_path):
    run.log({"loss": 1}, 1)
    run.flush()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"_step":2,"_ti')
    history = evbus.read(tmp_path)
    assert (history.status, history["loss"].steps) == ("running", [1])


@pytest.mark.parametrize(
    "line",
    [
        b"\0" * 50,
        b'{"_step":3,"\xff":1}',
        b"[1]",
        b"[" * 5000,
        b'{"train/loss":1}',
        b'{"_step":"3","train/loss":1}',
        b'{"_step":1.5,"train/loss":1}',
        b'{"_step":1e30,"_attempt":2,"train/loss":1}',
    ],
    ids=lambda line: repr(line[:14]),
)
def test_damaged_lines_get_one_warning(directory, line):
    metrics = directory / "metrics.jsonl"
    metrics.write_bytes(line + b"\n" + metrics.read_bytes() + line + b"\n")
    with pytest.warns(match="skipped 2 torn or damaged lines .* line 1;") as warned:
        assert content(directory) == content(FORMAT_1)
    assert len(warned) == 1


def test_unknown_keys_and_files_are_ignored(directory):
    metrics, manifest = directory / "metrics.jsonl", directory / "run.json"
    metrics.write_text(metrics.read_text().replace("}", ',"_ranks":[0],"a":{},"b":"c","d":null}'))
    manifest.write_text(json.dumps({**json.loads(manifest.read_bytes()), "future": [1]}))
    (directory / "future.bin").write_bytes(b"\xff")
    assert content(directory) == content(FORMAT_1)


def test_what_is_not_a_run(directory, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        evbus.read(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="is a file"):
        evbus.read(directory / "metrics.jsonl")
    with pytest.raises(FileNotFoundError, match=r"not an evbus run.*did you mean .*run\?"):
        evbus.read(tmp_path)
    for text, words in [
        ("", "not valid JSON"),
        ("[]", "not an evbus"),
        ('{"a":1}', "not an evbus"),
    ]:
        (directory / "run.json").write_text(text)
        with pytest.raises(ValueError, match=words):
            evbus.read(directory)


@pytest.mark.parametrize("open_it", [evbus.read, evbus.Run])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, open_it):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        open_it(tmp_path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("run.json", '{"format": 2}')]


def test_a_missing_attempt_or_name(directory):
    with pytest.raises(ValueError, match="no attempt=3; pass 1 to 2"):
        evbus.read(directory, attempt=3)
    with pytest.raises(KeyError, match="train/loss"):
        evbus.read(directory)["train/los"]


def test_to_pandas(directory):
    pytest.importorskip("pandas")
    frame = evbus.read(directory).to_pandas()
    assert (frame.index.name, list(frame.index)) == ("step", [1, 2, 3, 4, 5, 6])
    assert frame.loc[2, "val/acc"] == 0.375
    assert math.isnan(frame.loc[1, "val/acc"])


def test_it_says_which_points_lack_ranks(tmp_path):
    with evbus.Run(tmp_path, sinks=[]):
        pass
    rows = [(1, {}), (2, {"_ranks": 3}), (3, {"_ranks": 1}), (2, {})]
    lines = [{"_step": step, "_time": 1.0, "_attempt": 1, "a": 1.0, **more} for step, more in rows]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert evbus.read(tmp_path)["a"].partial == {3: 1}


def test_a_manifest_from_before_a_resume_gets_a_warning(tmp_path):
    copies = []
    for first in 1, 3:
        with evbus.Run(tmp_path, sinks=[]) as run:
            run.log({"loss": 1}, first)
        copies.append((tmp_path / "run.json").read_bytes())
    (tmp_path / "run.json").write_bytes(copies[0])
    with pytest.warns(RuntimeWarning, match="run.json lacks attempt 2, which metrics.jsonl has"):
        assert evbus.read(tmp_path)["loss"].steps == [1, 3]
