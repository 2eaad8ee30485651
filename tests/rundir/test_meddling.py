"""Run directories that people move, replace or edit, during the run or after it."""

import gzip
import shutil
import subprocess
import sys

import pytest

import evbus
from evbus._cli import main


def train(run, loss, steps=5):
    for _ in run.steps(range(steps)):
        run.log({"loss": loss})


def test_a_run_stays_where_its_link_led_when_it_opened(make_run, tmp_path):
    first, second, latest = (tmp_path / name for name in ("first", "second", "latest"))
    first.mkdir(), second.mkdir(), latest.symlink_to(first)
    with make_run(latest, sinks=evbus.sinks.defaults()) as run:
        train(run, 1)
        run.flush()
        latest.unlink(), latest.symlink_to(second)
        train(run, 1)
    assert (len(evbus.read(first)["train/loss"]), list(second.iterdir())) == (10, [])


def test_a_run_whose_directory_went_to_another_does_not_write_into_it(make_run, tmp_path, capfd):
    folder = tmp_path / "run"
    with make_run(folder, config={"job": "old"}, close_timeout_s=1) as run:
        train(run, 1)
        run.flush()
        shutil.rmtree(folder)
        program = f"import evbus; evbus.Run({str(folder)!r}, sinks=[]).log({{'train/loss': 7}}, 1)"
        subprocess.run([sys.executable, "-c", program], check=True)
        before = {path: path.read_bytes() for path in folder.glob("*.json*")}
        train(run, 1)
    assert {path: path.read_bytes() for path in folder.glob("*.json*")} == before
    assert evbus.read(folder)["train/loss"].values == [7]
    assert "another process has taken over" in capfd.readouterr().err


def test_lines_that_are_cut_from_a_live_run_get_an_alert(make_run, tmp_path):
    with make_run() as run:
        train(run, 0)
        run.flush()
        (tmp_path / "metrics.jsonl").write_bytes(b"")  # as logrotate's copytruncate does
        train(run, 1)
        while not run.flush():
            pass
    history = evbus.read(tmp_path)
    assert history["train/loss"].steps == [6, 7, 8, 9, 10]
    assert "metrics.jsonl were removed, with their points" in history.alerts[0].text
    assert '"min":0.0,"min_step":1' not in (tmp_path / "summary.json").read_text()


def compress(path):
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def shorten(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))


def save_with_pandas(path):
    """Times become milliseconds, so they no longer say what came before the rollback."""
    pandas = pytest.importorskip("pandas")
    frame = pandas.read_json(path, lines=True)
    frame.assign(_time=frame["_time"].astype("int64")).to_json(path, orient="records", lines=True)


@pytest.fixture
def closed(make_run, tmp_path):
    with make_run() as run:
        train(run, 1, 9)
        run.step = 3
        train(run, 2, 2)
    return tmp_path


@pytest.mark.parametrize(
    ("edit", "now"),
    [
        (compress, "has no points"),
        (shorten, "ends at step 2"),
        (save_with_pandas, "ends at step 9"),
    ],
)
def test_an_edit_that_moves_a_curves_end_gets_a_warning(closed, make_run, capsys, edit, now):
    edit(closed / "metrics.jsonl")
    said = f"ended at step 5, and now {now}"
    with pytest.warns(RuntimeWarning, match=said):
        evbus.read(closed)
    for command in ("ls", "show"):
        assert main([command, str(closed)]) == 0
        assert capsys.readouterr().err.count(said) == 1
    with pytest.warns(RuntimeWarning, match=said):
        make_run().close()
    evbus.read(closed)  # the attempt has made a new summary


def test_an_edit_that_is_meant_or_harmless_gets_none(closed):
    path = closed / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert evbus.read(closed)["train/loss"].values == [1, 1, 1, 2, 2]
    shorten(path), (closed / "summary.json").unlink()
    assert evbus.read(closed)["train/loss"].values == [1, 1]


def test_a_run_that_cannot_take_the_signals_is_not_left_open(tmp_path, monkeypatch):
    def refuse():
        raise OSError(24, "Too many open files")

    monkeypatch.setattr("evbus._core.descriptors.pipe", refuse)
    with pytest.raises(OSError, match="Too many"):
        evbus.Run(tmp_path, sinks=[])
    assert evbus.read(tmp_path).status == "failed"


def test_a_run_json_that_nests_without_end_is_damaged_like_any_other(closed, capsys):
    (closed / "run.json").write_bytes(b"[" * 10**5)
    with pytest.raises(ValueError, match="not valid JSON"):
        evbus.read(closed)
    assert main(["export", str(closed), "--to", "trace"]) == 1
    assert "not valid JSON" in capsys.readouterr().err
