import csv
import io
import json
import math
import os
import subprocess
import sys
import threading

import pytest

import evbus
from evbus._cli import main
from evbus._cli.export import table
from evbus._subscribers import trace
from tests.children import until
from tests.comet_mock import Archive, Backend


@pytest.fixture
def export(tmp_path, capsys):
    def export(*arguments, status=0, directory=tmp_path):
        capsys.readouterr()
        assert main(["export", str(directory), "--to", *map(str, arguments)]) == status
        return capsys.readouterr()

    return export


@pytest.fixture
def trained(make_run):
    with make_run(config={"lr": 0.1}) as run:
        for step in range(1, 21):
            run.log({"loss": 1 / step, **({"val/acc": 0.5} if step % 10 == 0 else {})}, step)


def test_csv_tells_nonfinite_from_missing_and_keeps_every_digit(run, export, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_CELLS", 12)
    monkeypatch.setattr("evbus._cli.progress._QUIET_S", 0)
    for step, value in enumerate([1 / 3, math.nan, math.inf, -math.inf, None, 1e-300]):
        run.log({"a": value, "b": step}, step)
    run.close()
    said = export("csv")
    assert "11 points of 2 series" in said.out
    assert "% of 11 points" in said.err
    rows = list(csv.DictReader(io.StringIO((tmp_path / "metrics.csv").read_text())))
    assert [row["a"] for row in rows] == [repr(1 / 3), "NaN", "Infinity", "-Infinity", "", "1e-300"]
    assert [(int(row["_step"]), float(row["b"])) for row in rows] == [(n, n) for n in range(6)]
    assert [float(row["_time"]) for row in rows] == evbus.read(tmp_path)["b"].times


def test_csv_headings_stay_text(run, export):
    risky = ["=1+1", "+x", "-x", "@x", " =x", "1/2"]
    run.log(dict.fromkeys([*risky, 'a,"b";=c', "\t=x\x1b", "ü"], 1))
    run.close()
    out = export("csv", "-o", "-").out
    headings = next(csv.reader(io.StringIO(out)))[2:]
    assert headings == [*(f"'{name}" for name in risky), 'a,"b";=c', "'\\t=x\\x1b", "ü"]
    assert len(out.splitlines()) == 2


def test_an_empty_run_exports(run, export):
    run.close()
    assert export("csv", "-o", "-").out == "_step,_time\n"
    assert "0 points" in export("tensorboard").out


@pytest.mark.usefixtures("trained")
def test_mistakes_get_one_line(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in ("csv", "trace", "tensorboard", "comet"):
        err = export(target, status=1, directory=tmp_path / "absent").err
        assert (err.count("\n"), "does not exist" in err) == (1, True)
    for arguments, words in [
        (["csv", "-o", "metrics.jsonl"], "own files"),
        (["csv", "-o", "summary.json"], "own files"),
        (["csv", "-o", "."], "is a folder"),
        (["csv", "-o", "run.json/x.csv"], "cannot write"),
        (["csv", "--project", "p"], "--project is for trackers"),
        (["csv", "--attempt", "3"], "pass 1 to 1"),
        (["trace", "--attempt", "3"], "pass 1 to 1"),
        (["trace"], "has no trace"),
        (["tensorboard", "-o", "run.json"], "not a folder"),
        (["comet"], "COMET_API_KEY"),
        (["comet", "-o", ".", "--experiment", "short"], "'short' is not a key"),
    ]:
        err = export(*arguments, status=1).err
        assert (err.count("\n"), words in err) == (1, True), err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.usefixtures("trained")
def test_tensorboard_is_rebuilt_and_never_overwritten(export, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    export("tensorboard")
    (first,) = (tmp_path / "tensorboard").iterdir()
    content = first.read_bytes()
    assert "tensorboard-2" in export("tensorboard").out
    assert "has event files" in export("tensorboard", "-o", first.parent, status=1).err
    assert [path.read_bytes() for path in first.parent.iterdir()] == [content]
    events = EventAccumulator(str(tmp_path / "tensorboard-2")).Reload()
    for name, series in evbus.read(tmp_path).items():
        assert [event.step for event in events.Scalars(name)] == series.steps
        assert [event.value for event in events.Scalars(name)] == pytest.approx(series.values)


def test_an_archive_waits_for_no_rate_limit(run, export, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("evbus.sinks._trackers.base._BURST_GAP_S", -1)  # so that a wait raises
    for step in range(1300):
        run.log(dict.fromkeys("abcdefghij", step), step)
    run.close()
    export("comet", "-o", tmp_path / "out")
    (archive,) = map(Archive, (tmp_path / "out").glob("*.zip"))
    names = [each["metric"]["metricName"] for each in archive.payloads("metric_msg")]
    assert sum(len(name) == 1 for name in names) == 13_000


@pytest.mark.usefixtures("trained")
def test_comet_gets_an_archive_or_fills_in_an_experiment_with_no_torch(tmp_path):
    program = """if True:
        import sys
        sys.modules["torch"] = None
        from evbus._cli import main
        assert not main(["export", ".", "--to", "comet", "-o", "out", "--project", "p"])
        assert not main(["export", ".", "--to", "comet", "--experiment", "k" * 32])
    """
    server = Backend()
    settings = {"COMET_URL_OVERRIDE": server.url, "COMET_API_KEY": "key", "HOME": str(tmp_path)}
    try:
        command = [sys.executable, "-c", program]
        subprocess.run(
            command, cwd=tmp_path, env={**os.environ, **settings}, check=True, timeout=90
        )
    finally:
        server.stop()
    (archive,) = map(Archive, (tmp_path / "out").glob("*.zip"))
    loss = [(step, 1 / step) for step in range(1, 21)]
    assert archive.points("loss") == server.points("loss", "k" * 32) == loss
    assert archive.points("val/acc") == [(10, 0.5), (20, 0.5)]
    assert (archive.experiment["project_name"], archive.parameters()) == ("p", {"lr": 0.1})
    assert [archive.others()["evbus/status"]] == server.statuses() == ["finished"]


@pytest.fixture
def timeline(export):
    """Each slice as its track, its path of names, and its start and length in milliseconds."""

    def timeline(*arguments):
        found, stacks = [], {}
        for event in json.loads(export("trace", "-o", "-", *arguments).out)["traceEvents"]:
            if event["ph"] == "X":
                end, stack = event["ts"] + event["dur"], stacks.setdefault(event["tid"], [])
                stack[:] = [outer for outer in stack if outer[1] > event["ts"]]
                assert all(end <= outer[1] for outer in stack)
                stack.append((event["name"], end))
                path = " > ".join(name for name, _ in stack)
                found.append((event["tid"], path, event["ts"] / 1000, event["dur"] / 1000))
        return found

    return timeline


def slow(clock, count):
    for item in range(count):
        clock.sleep(0.001)
        yield item


def test_the_trace_nests_and_survives_a_failure(clock, run, timeline):
    def train():
        for index in run.steps(slow(clock, 4), accumulate=2):
            with run.span("forward"), run.span("attention"):
                clock.sleep(0.002)
                if index == 2:
                    raise KeyError
            if index == 1:
                for _ in run.steps(slow(clock, 1), split="val"):
                    clock.sleep(0.003)
                with run.paused("save"):
                    clock.sleep(0.005)

    with pytest.raises(KeyError), run:
        train()
    assert [each[1:] for each in timeline()] == [
        ("waiting for data", 0, 1),
        ("train step", 1, 14),
        ("train step > forward", 1, 2),
        ("train step > forward > attention", 1, 2),
        ("train step > waiting for data", 3, 1),
        ("train step > forward", 4, 2),
        ("train step > forward > attention", 4, 2),
        ("train step > val pass", 6, 4),
        ("train step > val pass > waiting for data", 6, 1),
        ("train step > val pass > val batch", 7, 3),
        ("train step > save", 10, 5),
        ("waiting for data", 15, 1),
        ("train step", 16, 2),
        ("train step > forward", 16, 2),
        ("train step > forward > attention", 16, 2),
    ]


def test_a_batch_that_was_fetched_early_pushes_no_span_off_its_track(clock, run, timeline):
    batches = run.steps(slow(clock, 3), accumulate=3)
    for _ in batches:
        with run.span("forward"):
            clock.sleep(0.002)
        if batches.is_boundary:
            break
    run.close()
    assert [each[:2] for each in timeline()[2:]] == [(1, "train step > forward")] * 3


def test_another_threads_span_gets_its_own_track(clock, run, timeline):
    spans = []
    thread = threading.Thread(target=lambda: spans.append(run.span("upload")))
    thread.start()
    thread.join()
    for index in run.steps(range(2)):
        clock.sleep(0.001)
        spans[0].__exit__(None, None, None) if index else spans[0].__enter__()
        clock.sleep(0.001)
    run.close()
    assert timeline() == [(1, "train step", 0, 2), (2, "upload", 1, 2), (1, "train step", 2, 2)]


def test_the_trace_is_bounded_and_each_attempt_keeps_its_own(clock, make_run, timeline, tmp_path):
    with make_run() as run:
        for _ in run.steps(range(30_000)):
            clock.sleep(0.001)
    steps = json.loads((tmp_path / "trace-1.json").read_bytes())["step"]
    assert (steps[0], steps[-1]) == (25_001, 30_000)
    with make_run() as run, run.span("later"):
        clock.sleep(1)
    assert timeline() == [(1, "later", 0, 1000)]
    assert len(timeline("--attempt", 1)) == 5_000


def test_a_live_run_saves_its_trace_with_the_open_step(
    clock, make_run, timeline, monkeypatch, tmp_path
):
    monkeypatch.setattr(trace, "_FIRST_SAVE_S", 0)
    monkeypatch.setattr(trace, "_SAVE_S", 0)
    run = make_run()
    for _ in run.steps(range(1)):
        until((tmp_path / "trace-1.json").exists)
        assert [each[1] for each in timeline()] == ["train step (unfinished)"]


def test_a_damaged_trace_is_named(run, export, tmp_path):
    run.close()
    (tmp_path / "trace-1.json").write_text('{"label": [0]}')
    assert "trace-1.json is damaged" in export("trace", status=1).err


def test_a_later_evaluation_leaves_a_step_its_time(make_run, export, tmp_path):
    with make_run() as run:
        for _ in run.steps(range(3)):
            run.log({"loss": 1})
        run.log({"bleu": 2}, step=2)
    export("csv")
    with (tmp_path / "metrics.csv").open() as file:
        times = [float(row["_time"]) for row in csv.DictReader(file)]
    assert times == evbus.read(tmp_path)["train/loss"].times
