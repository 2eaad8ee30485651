"""A stored run of two ranks, one of which died at step 23, stays readable. Never rewrite it."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest

import evbus
from evbus._cli import main

STORED = Path(__file__).parents[1] / "formats" / "1-ranks"
ROWS = [json.loads(line) for line in (STORED / "metrics.jsonl").read_text().splitlines()]
POINTS = {(name, row["_step"]): row[name] for row in ROWS for name in row if name[0] != "_"}
NAMES = {name for name, _ in POINTS}
ALERTS = [("nonfinite", 7), ("nonfinite", 7), ("rank_lost", 24)]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


@pytest.fixture
def command(run, capsys):
    def command(name, *options):
        assert main([name, str(run), *map(str, options)]) == 0
        out, err = capsys.readouterr()
        assert err == ""
        return out

    return command


def exactly(points):
    return {key: repr(float(value)) for key, value in points.items()}  # NaN equals NaN


def test_read(run):
    assert {row["_step"] for row in ROWS if row.get("_ranks") == 1} == set(range(19, 25))
    history = evbus.read(run)
    assert (history.status, history.config) == ("finished", {"lr": 0.1, "api_key": "[redacted]"})
    assert [(alert.kind, alert.step) for alert in history.alerts] == ALERTS
    points = {
        (name, step): value
        for name, series in history.items()
        for step, value in zip(series.steps, series.values, strict=True)
    }
    assert exactly(points) == exactly(POINTS)
    assert history["train/loss"].steps == list(range(1, 25))
    assert math.isnan(points["train/loss", 7])
    assert points["system/memory/process_bytes", 20] == 247140352


def test_show(command):
    shown = json.loads(command("show", "--json"))
    assert set(shown) == {"status", "step", "last", "alerts", "verdict"}
    assert (shown["status"], shown["step"], set(shown["last"])) == ("finished", 24, NAMES)
    assert [(alert["kind"], alert["step"]) for alert in shown["alerts"]] == ALERTS
    assert (shown["verdict"]["kind"], shown["verdict"]["rank"]) == ("input_bound", None)
    page = command("show")
    for part in ("train/loss", "checkpoint (paused)", "forward", "rank_lost", "input_bound"):
        assert part in page


def test_report(command, tmp_path):
    command("report", "-o", tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text(encoding="utf-8")
    for part in ("process_bytes", "checkpoint (paused)", "fell silent", "waits for data 70.2 ms"):
        assert part in page


def test_export(command, run):
    command("export", "--to", "csv")
    table = csv.DictReader((run / "metrics.csv").read_text(encoding="utf-8-sig").splitlines())
    cells = {(name, int(row["_step"])): row[name] for row in table for name in NAMES if row[name]}
    assert exactly(cells) == exactly(POINTS)

    command("export", "--to", "trace")
    slices = [e["name"] for e in json.loads((run / "perfetto.json").read_text())["traceEvents"]]
    assert (slices.count("forward"), slices.count("checkpoint")) == (24, 1)

    command("export", "--to", "tensorboard")
    [events] = (run / "tensorboard").glob("*tfevents*")
    assert [name for name in NAMES if name.encode() not in events.read_bytes()] == []
