"""The real SDK on a SQLite store and against its own server, read back with its client."""

import functools
import json
import math
import runpy
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import mlflow
import numpy as np
import psutil
import pytest

import evbus
from evbus._cli import main
from evbus.sinks import LogFile, MLflow
from evbus.sinks._trackers import base, outbox
from evbus.testing import CaptureSink
from tests.children import Program, until
from tests.frameworks.mlflow_server import Server

# MLflow's own use of SQLAlchemy.
pytestmark = pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SADeprecationWarning")


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def client(empty_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{shutil.copy(empty_store, tmp_path)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return mlflow.MlflowClient(uri)


@pytest.fixture
def make_run(make_run):
    return functools.partial(make_run, close_timeout_s=600)  # an SDK loads slowly on a busy machine


@pytest.fixture
def server(client, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(client.tracking_uri, tmp_path) as server:
        yield server


def told(sink, kind):
    return [note.text for note in sink.notes[:] if note.data.get("kind") == kind]


def train(run, steps):
    for step in steps:
        run.log({"a": step}, step)


def runs(client, experiment="e"):
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    return client.search_runs([experiment_id], order_by=["start_time ASC"])


def series(client, run, name):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))


def test_points_config_media_and_a_failure_arrive(client, make_run):
    refused = ["acc@1", "acc#1", "a//b", "../up", "end/", "x" * 240]
    config = {"opt": {"lr": 0.1}, "long (text)": "y" * 7000, **{f"k{n}": n for n in range(120)}}
    run = make_run(sinks=[MLflow("e", name="n")], config=config)
    for _ in run.steps(range(3)):
        run.log(
            {"train/loss": [1.0, math.nan, math.inf][run.step - 1], **dict.fromkeys(refused, 77)}
        )
    run.log({"late": 5}, step=1)
    run.log({"image": evbus.Image(np.zeros((5, 6, 3), np.uint8), caption="c")})
    run.log({"sound": evbus.Audio(np.zeros(80), 8000), "text": evbus.Text("é")})
    run.log({"spread": evbus.Histogram(np.arange(20.0))})
    with pytest.raises(KeyError), run:
        raise KeyError
    [got] = runs(client)
    assert (got.info.run_name, got.info.status) == ("n", "FAILED")
    assert str(series(client, got, "train/loss")) == str(
        [(1, 1.0), (2, math.nan), (3, sys.float_info.max)]
    )
    assert series(client, got, "late") == [(1, 5)]
    assert list(got.data.metrics.values()).count(77) == len(refused)
    assert (len(got.data.params), got.data.params["opt.lr"]) == (122, "0.1")
    media = Path(client.download_artifacts(got.info.run_id, "media"))
    assert (media / "image/00000003.png").read_bytes()[1:4] == b"PNG"
    assert (media / "image/00000003.caption.txt").read_text() == "c"
    assert (media / "sound/00000003.wav").read_bytes()[:4] == b"RIFF"
    assert (media / "text/00000003.txt").read_text() == "é"
    assert sum(json.loads((media / "spread/00000003.json").read_text())["counts"]) == 20


def test_a_resume_rejoins_and_a_fresh_start_does_not(client, make_run):
    state = None
    for resumes, lr in ((False, 1), (True, 2), (False, 3)):
        with make_run(sinks=[MLflow("e")], config={"lr": lr}) as run:
            if resumes:
                run.load_state_dict(state)
            for _ in run.steps(range(2)):
                run.log({"train/loss": lr})
            state = run.state_dict()
    first, second = runs(client)
    assert series(client, first, "train/loss") == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert (first.data.params, first.data.tags["evbus/config/lr"]) == ({"lr": "1"}, "2")
    assert (second.data.params, series(client, second, "train/loss")) == (
        {"lr": "3"},
        [(1, 3), (2, 3)],
    )
    assert first.info.status == second.info.status == "FINISHED"


@pytest.mark.parametrize("step", [0, 7])
def test_what_comes_before_a_fresh_start_leaves_the_old_run_as_it_ended(client, make_run, step):
    for trial in 1, 2:
        with suppress(KeyError), make_run(sinks=[MLflow("e")]) as run:
            run.log({"val/acc": trial}, step)
            assert run.flush()
            run.step = 0
            for _ in run.steps(range(2)):
                run.log({"loss": trial})
            if trial == 1:
                raise KeyError
    first, second = runs(client)
    assert (first.info.status, second.info.status) == ("FAILED", "FINISHED")
    assert first.info.end_time <= second.info.start_time
    if step == 0:
        assert [series(client, each, "val/acc") for each in (first, second)] == [[(0, 1)], [(0, 2)]]


def test_the_programs_own_run_stays_open(client, make_run):
    own = client.create_run(client.create_experiment("e"))
    with make_run(sinks=[MLflow(run=own)]) as run:
        run.log({"train/loss": 2}, step=4)
    [got] = runs(client)
    assert (got.info.status, got.data.tags["evbus/status"]) == ("RUNNING", "finished")
    assert series(client, got, "train/loss") == [(4, 2)]


def test_outages_of_the_server_and_of_the_sdk_lose_nothing(client, server, make_run, tmp_path):
    sink = MLflow("e", tracking_uri=f"http://me:hunter2@{server.address}")
    run = make_run(tmp_path / "run", sinks=[sink, LogFile(), heard := CaptureSink()])
    train(run, range(1, 42))
    assert run.flush()
    server.down()
    train(run, range(42, 83))
    run.update_config({"lr": 0.1})
    run.log({"sample": evbus.Text("in the dark")}, 82)
    until(lambda: told(heard, "sink_failed"))
    [sdk] = [child for child in psutil.Process().children() if "serve()" in str(child.cmdline())]
    sdk.kill()
    assert not told(heard, "sink_back")
    server.up()
    until(lambda: told(heard, "sink_back"))
    [got] = runs(client)
    assert (len(series(client, got, "a")), got.data.params) == (82, {"lr": "0.1"})

    server.down()  # and it is back only when the run is closing
    train(run, range(83, 124))
    with ThreadPoolExecutor() as pool:
        closed = pool.submit(run.close)
        until(lambda: heard.closed)
        server.up()
        closed.result()
    [got] = runs(client)
    assert series(client, got, "a") == [(step, step) for step in range(1, 124)]
    assert (got.info.status, run.stats()["dropped"]) == ("FINISHED", 0)
    [sample] = (tmp_path / "artifacts").rglob("00000082.txt")
    assert sample.read_text() == "in the dark"
    files = filter(Path.is_file, (tmp_path / "run").rglob("*"))
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_what_an_endless_outage_costs_is_counted(client, make_run, monkeypatch, capsys):
    def fail(*_, **__):
        raise mlflow.MlflowException("no answer from https://me:hunter2@server/api")

    monkeypatch.setattr(base, "_LAST_TRIES_S", 0)
    monkeypatch.setattr(outbox, "_MOST_WAITING", 7)
    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", fail)
    own = client.create_run(client.create_experiment("e"))
    with make_run(sinks=[MLflow(run=own), heard := CaptureSink()]) as run:
        train(run, range(1, 11))
        until(lambda: told(heard, "dropped") and told(heard, "sink_failed"))
    assert "https://***@server" in told(heard, "sink_failed")[0]
    assert "sink MLflow left 10 of 10 rows undelivered" in capsys.readouterr().err


def test_what_is_missing_or_wrong_raises_at_once(monkeypatch):
    with pytest.raises(TypeError, match="run_id"):
        MLflow(run="abc")
    with pytest.raises(ValueError, match="experiment is empty"):
        MLflow("")
    monkeypatch.setitem(sys.modules, "alembic", None)
    with pytest.raises(ImportError, match="pip install sqlalchemy alembic"):
        MLflow(tracking_uri="sqlite:///a.db")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ImportError, match=r"evbus-ml\[mlflow\]"):
        MLflow()


def test_the_example_and_its_export(client, capsys, monkeypatch):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/mlflow_example.py"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    export = ["export", "runs/mlflow", "--to", "mlflow"]
    assert main(export)
    assert "MLFLOW_TRACKING_URI" in capsys.readouterr().err
    assert main([*export, "-o", ".", "--experiment", "unknown"])
    assert "unknown" in capsys.readouterr().err
    assert not main([*export, "-o", ".", "--project", "e"])
    [live], [replayed] = runs(client, "line"), runs(client)
    loss = evbus.read("runs/mlflow")["train/loss"]
    assert series(client, replayed, "train/loss") == list(zip(loss.steps, loss.values, strict=True))
    assert live.data.metrics["train/loss"] == pytest.approx(loss.values[-1])
    [attempt] = json.loads(Path("runs/mlflow/run.json").read_text())["attempts"]
    period = replayed.info.start_time, replayed.info.end_time
    assert period == (int(attempt["started"] * 1000), int(attempt["ended"] * 1000))
    assert (replayed.data.params, replayed.info.status) == ({"lr": "0.02"}, "FINISHED")


def test_a_script_with_no_close_loses_nothing_and_outlives_a_silent_server(client, tmp_path):
    source = """
        import atexit
        atexit.register(lambda: print("alone", "mlflow" not in sys.modules))
        sink = evbus.sinks.MLflow("e")
        silent = evbus.sinks.MLflow(tracking_uri="http://me:hunter2@127.0.0.1:%d")
        train(start("silent", silent, close_timeout_s=0.5))
        while not os.path.exists("asked"):
            time.sleep(0.02)
        train(start("run", sink, close_timeout_s=600))
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = Program(tmp_path, source % server.getsockname()[1])
        try:
            with server.accept()[0]:
                (tmp_path / "asked").touch()
                assert program.process.wait() == 0, program.err
        finally:
            program.process.kill()
    [got] = runs(client)
    assert (series(client, got, "train/loss")[-1], got.info.status) == ((37, 37), "FINISHED")
    assert "alone True" in program.out, program.err
    files = [path for path in (tmp_path / "silent").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_a_flush_sends_all_but_the_newest_point(client, make_run, monkeypatch):
    run = make_run(sinks=[MLflow("e")])
    with monkeypatch.context() as patch:
        patch.setattr(base, "_BURST_GAP_S", 600)
        for steps in range(3), range(3, 6):
            train(run, steps)
            assert run.flush()
    [got] = runs(client)
    assert series(client, got, "a")[:5] == [(step, step) for step in range(5)]


@pytest.mark.parametrize("fails_in_a_step", [False, True])
def test_a_retry_after_an_early_crash_has_its_own_config(client, make_run, fails_in_a_step):
    with suppress(MemoryError), make_run(config={"size": 512}, sinks=[MLflow("e")]) as run:
        for _ in run.steps(range(fails_in_a_step)):
            raise MemoryError
        raise MemoryError
    with make_run(config={"size": 64}, sinks=[MLflow("e")]) as run:
        for _ in run.steps(range(3)):
            run.log({"a": 1})
    found = [(each.data.params["size"], each.info.status) for each in runs(client)]
    assert found == [("512", "FAILED"), ("64", "FINISHED")]


def test_a_restart_leaves_no_empty_run_if_the_old_one_was_deleted(client, make_run):
    for _ in range(2):
        with make_run(sinks=[MLflow("e")]) as run:
            train(run, range(1, 20))
        [only] = runs(client)
        client.delete_run(only.info.run_id)
