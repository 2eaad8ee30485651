"""The real SDK, with a server on loopback."""

import json
import threading

import psutil
import pytest

import evbus
from evbus._cli import main
from evbus.sinks import WandB
from tests.children import until
from tests.frameworks.wandb_server import Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server() as server:
        variables = {
            "HOME": str(tmp_path / "home"),
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": server.url,
            "WANDB_API_KEY": "0123456789" * 4,
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1",
            "WANDB_X_FILE_STREAM_RETRY_WAIT_MIN_SECONDS": "0.1",
            "WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS": "0.2",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(make_run, server):
    def start(step=0, projects=("p",)):
        sinks = [WandB(project, every_steps=1) for project in projects]
        run = make_run(sinks=sinks, close_timeout_s=600)
        if step:
            run.load_state_dict({"step": step})
        return run

    return start


def train(run, steps=3):
    for _ in run.steps(range(steps)):
        run.log({"loss": 1})


def wait_for(run, kind):
    """A function that waits for such an alert, and gives its text."""
    texts = []
    run.on(evbus.Alert)(lambda alert: alert.kind == kind and texts.append(alert.text))

    def wait():
        until(lambda: texts)
        return texts[0]

    return wait


def test_each_of_two_sinks_resumes_its_own_run(start, server):
    for step in (0, 3):
        with start(step, ("p", "q")) as run:
            train(run)
    assert sorted(project for project, _ in server.runs) == ["p", "q"]
    for remote in server.runs.values():
        assert remote.steps("train/loss") == [1, 2, 3, 4, 5, 6]
        assert [row["_step"] for row in remote.rows] == list(range(len(remote.rows)))


def test_a_later_evaluation_keeps_the_charts_axes(start, server):
    with start() as run:
        train(run)
    with start(3) as run:
        run.log({"test/acc": 1})
    [remote] = server.runs.values()
    assert remote.charts >= {"train/loss", "test/acc"}


def test_a_fresh_start_leaves_the_old_run_alone(start, server):
    with start() as run:
        train(run)
    [old] = server.runs.values()
    requests = old.requests
    with start() as run:
        train(run)
    assert (len(server.runs), old.requests, old.exit_codes) == (2, requests, [0])


def test_a_fresh_start_that_the_tracker_missed_is_not_joined_to_the_old_run(start, server):
    for step, projects in (0, ["p"]), (0, []), (3, ["p"]), (6, ["p"]):
        with start(step, projects) as run:
            train(run)
    steps = [remote.steps("train/loss") for remote in server.runs.values()]
    assert steps == [[1, 2, 3], [4, 5, 6, 7, 8, 9]]


def test_a_service_that_is_signalled_in_an_outage_does_not_outlive_its_successor(start, server):
    with start() as run:
        has_failed = wait_for(run, "sink_failed")
        server.upload_status = 503
        train(run)
        has_failed()
        [sdk] = [each for each in psutil.Process().children() if "serve()" in str(each.cmdline())]
        [service] = sdk.children()
        service.terminate()
        until(lambda: not sdk.is_running())
        assert not service.is_running() or service.status() == psutil.STATUS_ZOMBIE
        server.upload_status = 200
    [remote] = server.runs.values()
    assert (remote.steps("train/loss"), remote.exit_codes) == ([1, 2, 3], [0])


@pytest.mark.parametrize("logs_more", [True, False])
def test_a_signal_to_every_process_of_the_job_loses_nothing(start, server, logs_more):
    with start() as run:
        has_recovered = wait_for(run, "sink_back")
        train(run)
        assert run.flush()
        [sdk] = [each for each in psutil.Process().children() if "serve()" in str(each.cmdline())]
        for process in [sdk, *sdk.children()]:
            process.terminate()
        if logs_more:
            train(run)
        else:
            has_recovered()
    [remote] = server.runs.values()
    assert set(remote.steps("train/loss")) == set(range(1, run.step + 1))
    assert (remote.status, remote.exit_codes[-1]) == ("finished", 0)


def test_an_outage_is_told_and_loses_nothing(start, server):
    with start() as run:
        has_failed, has_recovered = wait_for(run, "sink_failed"), wait_for(run, "sink_back")
        server.upload_status = 503
        train(run)
        assert "W&B cannot be reached" in has_failed()
        server.upload_status = 200
        has_recovered()
    [remote] = server.runs.values()
    assert remote.steps("train/loss") == [1, 2, 3]


def test_a_refused_upload_is_told_and_an_export_fills_in_the_run(start, server, tmp_path, capsys):
    server.upload_status = 400
    with start() as run:
        has_failed = wait_for(run, "sink_failed")
        train(run)
        said = has_failed()
    key = json.loads((tmp_path / "wandb.json").read_text())["id"]
    assert f"evbus export --to wandb --experiment {key}" in said
    export = ["export", str(tmp_path), "--to", "wandb", "--experiment", key]
    capsys.readouterr()
    assert main(export) == 1
    assert "W&B has refused an upload" in capsys.readouterr().err
    server.upload_status = 200
    assert main(export) == 0
    assert {place: each.steps("train/loss") for place, each in server.runs.items()} == {
        ("p", key): [1, 2, 3]
    }


def test_a_disabled_sdk_resumes_too(start, server, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for step in (0, 3):
        with start(step) as run:
            train(run)
    assert (server.runs, evbus.read(tmp_path).alerts) == ({}, [])
