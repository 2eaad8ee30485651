"""The real SDK, offline, read back from its `.wandb` files."""

import functools
import json
import math
import runpy
import struct
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import evbus
from evbus._cli import main
from evbus.sinks import Row, RunInfo, WandB
from tests.children import Program, until

KEY = "0123456789" * 4


class Written:
    def __init__(self, path):
        self.files = path.parent / "files"
        self.rows, self.config, self.summary, self.axes, self.kinds = [], {}, {}, {}, set()
        self.exit_code = None
        for record in records(path.read_bytes()):
            self.kinds.add(kind := record.WhichOneof("record_type"))
            if kind == "history":
                self.rows.append(items(record.history.item))
            elif kind in ("config", "summary"):
                getattr(self, kind).update(items(getattr(record, kind).update))
            elif kind == "metric":
                self.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
            elif kind == "run":
                self.run = record.run
            elif kind == "exit":
                self.exit_code = record.exit.exit_code

    def __getitem__(self, name):
        return [(row["evbus/step"], row[name]) for row in self.rows if name in row]


def records(data):
    """LevelDB's log format, after a header of seven bytes."""
    at, whole = 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, part = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def items(entries):
    return {e.key or ".".join(e.nested_key): json.loads(e.value_json) for e in entries}


def written(folder):
    paths = folder.glob("wandb/offline-run-*/*.wandb")
    wandb.teardown()  # the service may not have closed the file yet
    return [Written(path) for path in sorted(paths, key=lambda path: path.parent.name)]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("NETRC", raising=False)
    yield
    wandb.teardown()


@pytest.fixture
def make_run(make_run):
    return functools.partial(make_run, close_timeout_s=600)  # an SDK loads slowly on a busy machine


def test_points_config_media_and_a_failure_arrive(tmp_path, make_run, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    run = make_run(sinks=[WandB("p", name="n", every_steps=1)], config={"opt": {"lr": 0.1}})
    for _ in run.steps(range(3)):
        run.log({"train/loss": [1.0, math.nan, math.inf][run.step - 1], "a*b": 1, "_runtime": 7})
    run.flush()
    run.log({"late": 5}, step=1)
    run.update_config({"opt": {"lr": 0.2}})
    run.log({"image": evbus.Image(np.zeros((5, 6, 3), np.uint8), caption="c")})
    run.log({"sound": evbus.Audio(np.zeros(80), 8000), "text": evbus.Text("<b>é")})
    run.log({"spread": evbus.Histogram(np.arange(2000.0), bins=1000)})
    with pytest.raises(KeyError), run:
        raise KeyError
    [got] = written(tmp_path)
    assert (got.run.project, got.run.display_name) == ("p", "n")
    assert str(got["train/loss"]) == "[(1, 1), (2, nan), (3, inf)]"
    assert got["late"] == [(1, 5)]
    assert [row["_step"] for row in got.rows] == list(range(len(got.rows)))
    assert got.rows[0]["_timestamp"] == pytest.approx(
        evbus.read(tmp_path)["train/loss"].times[0], abs=0.002, rel=0
    )
    assert got.axes["train/loss"] == got.axes["late"] == "evbus/step"
    assert sorted(
        len(got[name])
        for name in got.axes
        if name.startswith(("train/a-b", "-runtime", "train/_runtime"))
    ) == [
        3,
        3,
    ]
    assert (got.config["opt.lr"], got.summary["evbus/status"], got.exit_code) == (0.2, "failed", 1)
    assert (got["image.width"], got["image.caption"]) == ([(3, 6)], [(3, "c")])
    assert (got.files / got["sound.path"][0][1]).read_bytes()[:4] == b"RIFF"
    assert "&lt;b&gt;é" in (got.files / got["text.path"][0][1]).read_text()
    assert sum(got["spread.values"][0][1]) == 2000
    assert not got.kinds & {"output", "output_raw", "stats"}
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


def test_a_fast_loop_stays_under_the_advised_rows(tmp_path):
    sink = WandB()
    sink.open(RunInfo(tmp_path, {}))
    sink.write([Row(n, 1e9 + n / 500, {"a": 1.0, "b": n}) for n in range(1, 3001)])  # six seconds
    sink.close()
    [got] = written(tmp_path)
    assert 50 < len(got.rows) < 100
    assert got["b"][-1] == (3000, 3000)


def test_a_resume_rejoins_and_a_fresh_start_does_not(tmp_path, make_run):
    ids, state = [], None
    for resumes in (False, True, False):
        with make_run(sinks=[WandB("p")]) as run:
            if resumes:
                run.load_state_dict(state)
            for _ in run.steps(range(2)):
                run.log({"train/loss": run.step})
            state = run.state_dict()
        ids.append(json.loads((tmp_path / "wandb.json").read_text())["id"])
    assert ids[0] == ids[1] != ids[2]
    steps = [
        s for got in written(tmp_path) if got.run.run_id == ids[0] for s, _ in got["train/loss"]
    ]
    assert sorted(steps) == [1, 2, 3, 4]
    assert len(written(tmp_path)) == 3  # an empty one with the old id would wipe that run


def test_the_programs_own_run_stays_open(tmp_path, make_run):
    own = wandb.init(settings=wandb.Settings(console="off", silent=True))
    with pytest.raises(ValueError, match="project has no effect"):
        WandB("p", run=own)
    with make_run(sinks=[WandB(run=own)]) as run:
        run.log({"train/loss": 2}, step=4)
    own.log({"mine": 1})
    own.finish(exit_code=3)
    [got] = written(tmp_path)
    assert (got["train/loss"], got.rows[-1]["mine"], got.exit_code) == ([(4, 2)], 1, 3)
    assert not got.axes.keys() & {"*", "mine"}


def test_what_is_missing_or_wrong_raises_at_once(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="WANDB_API_KEY"):
        WandB(online=True)
    (tmp_path / "netrc").write_text(f"machine api.wandb.ai login user password {KEY}")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert WandB(online=True)._client._arguments["mode"] == "online"  # never opened
    with pytest.raises(ValueError, match="'a/b'"):
        WandB("a/b")
    with pytest.raises(TypeError, match="run_id"):
        WandB(run="abc")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"evbus-ml\[wandb\]"):
        WandB()


def test_the_example_and_its_export(tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/wandb_example.py"))
    assert main(["export", "runs/wandb", "--to", "wandb"])
    assert "-o FOLDER" in capsys.readouterr().err
    assert not main(["export", "runs/wandb", "--to", "wandb", "-o", "out", "--experiment", "abc"])
    [live], [replayed] = written(tmp_path / "runs/wandb"), written(tmp_path / "out")
    loss = evbus.read("runs/wandb")["train/loss"]
    assert replayed["train/loss"] == list(zip(loss.steps, loss.values, strict=True))
    assert live["train/loss"][-1] == pytest.approx(replayed["train/loss"][-1])
    assert (replayed.run.run_id, replayed.config["lr"], replayed.exit_code) == ("abc", 0.02, 0)


def test_a_script_that_ends_before_the_sdk_has_loaded_loses_nothing(tmp_path):
    source = """
        train(start("run", evbus.sinks.WandB(), close_timeout_s=60))
    """
    program = Program(tmp_path, source)
    assert program.process.wait(60) == 0
    [got] = written(tmp_path / "run")
    assert (got["train/loss"][-1], got.exit_code) == ((37, 37), 0), program.err
    assert "Traceback" not in program.err


def test_the_host_is_left_alone_and_a_stuck_service_does_not_hold_the_exit(tmp_path):
    source = """
        import psutil, random
        def host():
            return sys.exit, sys.excepthook, sys.stdout.write, sys.stderr.write, random.getstate()
        sink = evbus.sinks.WandB()
        before = host()
        run = start("run", sink, close_timeout_s=0.5)
        assert train(run).flush()
        assert host() == before and "wandb" not in sys.modules
        [sdk] = psutil.Process().children()
        [service] = sdk.children()
        with open("pids", "w") as file:
            print(sdk.pid, service.pid, file=file)
        service.suspend()
    """
    program = Program(tmp_path, source)
    try:
        assert program.process.wait() == 0, program.err
        sdk, service = map(int, (tmp_path / "pids").read_text().split())
        until(lambda: has_ended(sdk))
        psutil.Process(service).resume()
        until(lambda: has_ended(service))
    finally:
        program.process.kill()
    assert evbus.read(tmp_path / "run")["train/loss"].steps[-1] == 37


def test_an_sdk_that_dies_is_started_again_and_rejoins(tmp_path, make_run):
    with make_run(sinks=[WandB(every_steps=1)]) as run:
        for step in range(1, 21):
            run.log({"a": step}, step)
            if step == 10:
                time.sleep(0.6)  # the gap between two bursts
                assert run.flush()
                [sdk] = [c for c in psutil.Process().children() if "serve()" in str(c.cmdline())]
                [service] = sdk.children()
                sdk.kill()
    until(lambda: has_ended(service.pid))
    _, second = written(tmp_path)
    assert len({path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")}) == 1  # the id
    assert second["a"] == [(step, step) for step in range(1, 21)]
    assert second.exit_code == 0


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
