"""The benchmark harness works and cannot be fooled. Nothing here asserts a speed."""

import json
import os
import re
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    crowd,
    display,
    gpu,
    ranks,
    readback,
    runner,
    scale,
    soak,
    stalls,
    tensors,
    values,
)
from benchmarks.contenders import CONTENDERS, Evbus, Floor
from benchmarks.document import Document
from benchmarks.plan import FULL, WARM_UP
from benchmarks.readback import Expected, Output, ReadBackError
from benchmarks.results import Key, Results, Sample
from benchmarks.targets import targets
from benchmarks.workloads import WORKLOADS
from evbus._device import snapshots

ROWS = values.pool()
STEPS = 5
PAGE = """Before.
<!-- begin figures -->
old
<!-- end figures -->
Between.
<!-- begin targets -->
<!-- end targets -->
After.
"""


class Forgetful(Floor):
    def log(self, values, step, /):
        if step != 3:
            super().log(values, step)


class Fatal(Floor):
    name = "fatal"

    def log(self, values, step, /):
        if len(values) == 1:
            os._exit(3)
        super().log(values, step)


class Absent(Floor):
    name, title, requires = "absent", "an absent peer", ("no_such_module",)


@pytest.fixture
def benchmark(monkeypatch, tmp_path):
    """Runs the command at a tiny size, and returns its exit status and its JSON."""
    monkeypatch.setattr(command, "FULL", replace(WARM_UP, max_steps=20))

    def run(*args):
        path = tmp_path / "results.json"
        status = command.main(["--json", str(path), "--directory", str(tmp_path), *args])
        assert list(tmp_path.iterdir()) == [path]
        return status, json.loads(path.read_text())

    return run


@pytest.fixture
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("docs") / "page.md"
    path.write_text(PAGE)
    return path


@pytest.fixture
def written(tmp_path):
    contender = Evbus(tmp_path)
    for step, row in values.numbered(ROWS, STEPS):
        contender.log(row, step)
    contender.close()
    return contender


def test_the_contenders_are_measured_and_read_back(benchmark, capsys, page):
    """The other peers are in tests/frameworks."""
    once = dict.fromkeys(["floor", "orjson", "summarywriter", "threaded", "drop-in", "comet"], 1)
    names = [*once, "none", "inline", "evbus", "evbus-pure", "evbus-comet"]
    status, document = benchmark(
        "--contenders", *names, "--workloads", "log", "--markdown", str(page)
    )

    assert status == 0
    copies = {s["contender"]: s["points_verified"] / s["steps"] / 10 for s in document["samples"]}
    assert 2 < copies.pop("evbus-comet") <= 3
    assert copies == {"none": 0, **once, "inline": 2, "evbus": 2, "evbus-pure": 2}
    assert document["versions"]["torch"]
    assert document["versions"]["evbus"].endswith(("(compiled)", "(pure Python)"))
    assert [t["limit"] for t in document["targets"] if t["measured"]] == [300, 2, 40, 50]
    assert "queue + thread + SummaryWriter" in capsys.readouterr().out
    assert "\n| queue + thread + SummaryWriter | " in page.read_text()
    assert "\nold\n" not in page.read_text()
    rest = re.sub(r"(?s)<!-- begin.*?<!-- end.*?-->\n", "", page.read_text())
    assert rest == "Before.\nBetween.\nAfter.\n"


def test_evbus_delivers_every_point_of_every_workload(benchmark):
    status, document = benchmark("--contenders", "evbus", "--workloads", *WORKLOADS)

    assert [s["error"] for s in document["samples"] if s["error"]] == []
    assert status == 0
    assert [s["workload"] for s in document["samples"]] == list(WORKLOADS)
    widths = {"log-1": 1, "log-100": 100, "log-1000": 1000}
    for sample in document["samples"]:
        least = 2 * widths.get(sample["workload"], 10) * sample["steps"]
        assert sample["points_verified"] >= least > 0
    unmeasured = [target["title"] for target in document["targets"] if not target["measured"]]
    assert all(re.search("SummaryWriter|Trackio|Comet|stalling", title) for title in unmeasured)


def test_a_contender_that_drops_a_step_fails_and_gets_no_figure(benchmark, monkeypatch, capsys):
    monkeypatch.setitem(CONTENDERS, "floor", Forgetful)

    status, document = benchmark("--contenders", "floor", "--workloads", "call")

    assert status == 1
    assert [sample["figures"] for sample in document["samples"]] == [{}]
    assert "step 3 is missing" in capsys.readouterr().out


def test_a_crash_spoils_one_cell_and_an_absent_peer_is_listed(benchmark, monkeypatch, capsys):
    monkeypatch.setitem(CONTENDERS, "fatal", Fatal)
    monkeypatch.setitem(CONTENDERS, "absent", Absent)

    status, document = benchmark(
        "--contenders", "fatal", "absent", "--workloads", "log", "log-1", "log-100"
    )

    assert status == 1
    assert [bool(sample["figures"]) for sample in document["samples"]] == [True, False, True]
    out = capsys.readouterr().out
    assert "FAILED fatal, log-1: ChildProcessError" in out
    assert "left out: an absent peer" in out


def test_saved_results_give_the_page_the_chart_and_the_cells_that_a_peer_wins(
    tmp_path, page, capsys
):
    costs = {"floor": 1, "orjson": 4, "evbus": 6, "summarywriter": 900}
    document = Document.begin(FULL, tmp_path, [CONTENDERS[name] for name in costs], [])
    document.samples += [
        Sample(name, "log", 0, figures={"cpu_us": us}) for name, us in costs.items()
    ]
    saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    document.save(saved)

    assert command.main(["--from", str(saved), "--chart", str(chart), "--markdown", str(page)]) == 0
    assert "| evbus | - | 6.00 | " in page.read_text()
    assert re.search(rf"µs: 10 +6.00 +{CONTENDERS['orjson'].title}: 4.00", capsys.readouterr().out)
    assert all(f"<!-- {display.number(us)} -->" in chart.read_text() for us in costs.values())


def test_a_stalled_disk_holds_writes_beneath_the_buffers(monkeypatch, tmp_path):
    gate, waits = stalls._Gate(), []
    monkeypatch.setattr(stalls, "_GATE", gate)
    monkeypatch.setattr(stalls, "time", SimpleNamespace(perf_counter=lambda: 9, sleep=waits.append))

    with stalls.on_disk(Floor, tmp_path), open(tmp_path / "file", "w") as file:
        gate.is_stalling = True
        file.write("a")
        assert waits == []
        file.flush()
        os.write(file.fileno(), b"b")

    assert (waits, gate.stalls) == (pytest.approx([0.2, 0.2]), 1)
    assert (tmp_path / "file").read_text() == "ab"


def test_one_point_missing_from_metrics_jsonl_is_found(written):
    path = written.directory / "metrics.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    del next(row for row in rows if row["_step"] == 4)["train/lr"]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    jsonl, tensorboard = written.outputs()

    assert readback.verify(tensorboard, Expected(STEPS, ROWS)) == 10 * STEPS
    with pytest.raises(ReadBackError, match=r"metrics\.jsonl: step 4 is missing train/lr$"):
        readback.verify(jsonl, Expected(STEPS, ROWS))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "step 1 is missing"),
        (lambda data: data[:-1], "torn or corrupt"),
        (lambda data: data.replace(b"train/lr", b"train/LR"), "torn or corrupt"),
    ],
    ids=["emptied", "torn", "corrupt"],
)
def test_a_damaged_event_file_is_found(written, damage, complaint):
    (path,) = (written.directory / "tensorboard").iterdir()
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(ReadBackError, match=complaint):
        readback.verify(readback.tensorboard(path.parent), Expected(STEPS, ROWS))


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([(1, {"loss": 0.1 + 1e-12, "time": 1.0})], "loss at step 1 is 0.1000+1.*, not 0.1"),
        ([(1, {"loss": "NaN", "time": 1.0})], "loss at step 1 is nan"),
        ([(1, {"loss": 0.1, "time": 1.0}), (1, {"loss": 0.2})], "loss at step 1 is 0.2"),
        ([(1, {"loss": 0.1, "time": 1.0}), (2, {"loss": 0.1})], "step 2 is 0.1, which is unexp"),
        ([(1, {"loss": 0.1, "time": -1.0})], "time at step 1 is -1.0"),
        ([(1, {"loss": 0.1})], "step 1 is missing time"),
    ],
)
def test_a_wrong_point_is_found(rows, complaint):
    with pytest.raises(ReadBackError, match=complaint):
        readback.verify(Output("rows", rows), Expected(1, [{"loss": 0.1}], timings=["time"]))


@pytest.mark.parametrize(
    ("points", "complaint"),
    [
        ({1: 1, 4: 4}, None),
        ({1: 1, 3: 2.5, 4: 4}, None),
        ({2: 1.5, 4: 4}, "step 1 is missing loss"),
        ({1: 1, 3: 2.5}, "step 4 is missing loss"),
        ({1: 1, 3: 2, 4: 4}, "loss at step 3 is 2.0, not 3 or the mean 2.5"),
        ({1: 1, 4: 4, 5: 5}, "step 5 is unexpected"),
    ],
)
def test_a_throttle_is_held_to_its_promises(points, complaint):
    output = Output("rows", [(step, {"loss": v}) for step, v in points.items()], throttled=True)
    expected = Expected(4, [{"loss": step} for step in (1, 2, 3, 4)])

    if complaint is None:
        assert readback.verify(output, expected) == len(points)
    else:
        with pytest.raises(ReadBackError, match=complaint):
            readback.verify(output, expected)


def test_contenders_take_turns_to_go_first():
    jobs = runner.schedule([Floor, Evbus], ["call", "idle", "memory-short"], repeats=2)

    assert [(job.contender, job.workloads) for job in jobs] == [
        (Floor, ("call",)),
        (Evbus, ("call", "idle")),
        (Evbus, ("memory-short",)),
        (Evbus, ("call",)),
        (Floor, ("call",)),
    ]


def test_ratios_are_taken_within_a_round_and_judged():
    costs = {
        ("summarywriter", "log"): [1000, 2000, 1500],
        ("evbus", "log"): [2.5, 5, 20],
        ("evbus", "full"): [50, 100, 30],
    }
    results = Results(
        [
            Sample(*source, turn, figures={"cpu_us": cost})
            for source, rounds in costs.items()
            for turn, cost in enumerate(rounds)
        ]
    )
    call, log, _, full, *_ = targets(results, FULL)

    assert results.figure(Key("evbus", "log", "cpu_us")) == (5, 2.5, 20)
    assert (log.measured, log.verdict) == ((400, 75, 400), "met")
    assert (full.measured, full.verdict) == ((20, 20, 50), "missed")
    assert call.verdict == "not measured"


def test_a_rare_pause_counts_in_the_slowdown_and_widens_its_interval():
    assert gpu.added_percent([1.0] * 10, [1.0] * 9 + [2.0]) == pytest.approx((10, 0, 30))


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--repeats", "0"], "must be 1 or more, not 0"),
        (["--directory", "no/such/disk"], "cannot write in no/such/disk"),
        (["--json", "no/such/results.json"], "cannot write in no/such"),
        (["--chart", "chart.txt"], "must end in .svg or .png"),
        (["--from", "no/such.json"], "cannot read no/such.json"),
        (["--markdown", "no/such/page.md"], "markers <!-- begin figures -->"),
        (["--contenders", "floor", "--workloads", "full"], "floor cannot run full"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(args, complaint, capsys):
    with pytest.raises(SystemExit):
        command.main(args)
    assert complaint in capsys.readouterr().err


def test_scale_runs(monkeypatch, tmp_path, capsys):
    sizes = scale.Sizes(500, 100, read_steps=10_000, resumes=2, wide_steps=5, wide_names=20)
    monkeypatch.setattr(scale, "FULL", sizes)
    monkeypatch.setattr(scale, "_LINEAR", float("inf"))
    monkeypatch.setattr(scale, "_SHOW_S", float("inf"))
    monkeypatch.setattr(scale, "_READS", 1)
    fresh = scale._in_fresh_process

    def fresh_for_the_memory_limits(function, directory, steps):
        return (
            fresh(function, directory, steps)
            if directory.name == "run"
            else function(directory, steps)
        )

    monkeypatch.setattr(scale, "_in_fresh_process", fresh_for_the_memory_limits)

    assert scale.main(["--directory", str(tmp_path)]) == 0
    assert re.search(r"read back from TensorBoard +5,000 +all +met", capsys.readouterr().out)
    assert not list(tmp_path.iterdir())


def test_scale_fails_over_a_limit(monkeypatch, capsys):
    monkeypatch.setattr(scale, "_flood", lambda *_: [scale.Line("peak", "300", "200", False)])
    for check in ("_names", "_resuming", "_wide", "_reading", "_showing"):
        monkeypatch.setattr(scale, check, lambda *_: [])

    assert scale.main([]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_simulated_crowd_is_merged_whole(tmp_path):
    assert crowd.measure(tmp_path, 100, steps=10, settling=0) > 0


def test_tensors_and_watch_are_measured_and_read_back(monkeypatch, tmp_path):
    monkeypatch.setattr(tensors.WandB, "is_installed", lambda: False)
    monkeypatch.setattr(snapshots, "_pools", {})
    sizes = tensors.Sizes(blocks=1, turns=1, width=4, batch=(1, 2))

    assert len(tensors.time_calls(tmp_path / "calls", sizes)[0]) == 5
    assert "watch" in tensors.time_watching(tmp_path, sizes)[1]


def test_two_ranks_are_measured_and_a_point_of_one_rank_alone_is_found(
    monkeypatch, tmp_path, capsys
):
    verify = ranks._verify

    def verify_with_and_without_rank_1(scratch, blocks):
        with pytest.raises(ReadBackError, match="at step 1 is"):
            verify(scratch, [{("evbus", 0): blocks[0]["evbus", 0]}])
        return verify(scratch, blocks)

    monkeypatch.setattr(ranks, "FULL", ranks.Sizes(steps=5, rounds=1))
    monkeypatch.setattr(ranks, "_verify", verify_with_and_without_rank_1)

    assert ranks.main(["--directory", str(tmp_path)]) == 0
    assert "All 100 merged points" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_gpu_benchmark_says_that_it_has_no_gpu_and_can_be_tried_without(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "FULL", gpu.Sizes(steps=3, rounds=2, step_s=0.001))

    assert gpu.main([]) == 1
    assert capsys.readouterr() == ("", "Nothing was measured: PyTorch finds no CUDA GPU here.\n")
    assert gpu.main(["--cpu"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "no GPU figures" in out
    assert "All 360 points" in out
    assert "Targets" not in out


@pytest.mark.parametrize(
    ("evbus_ms", "item_syncs", "evbus_syncs", "is_met"),
    [(10.09, 10, 0, True), (10.11, 10, 0, False), (10, 10, 0.01, False), (10, 0, 0, False)],
)
def test_the_gpu_targets_are_judged(evbus_ms, item_syncs, evbus_syncs, is_met):
    step_ms = {"none": [10.0], "item": [11.0], "evbus": [evbus_ms]}
    syncs = {"none": 0, "item": item_syncs, "evbus": evbus_syncs}

    assert gpu.report(gpu.Measured(step_ms, syncs, []))[1] == is_met


def test_both_reported_and_explicit_syncs_are_counted(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def work():
        for text in ["called a synchronizing CUDA operation"] * 2 + ["another warning"]:
            warnings.warn(text, stacklevel=1)
        torch.cuda.synchronize()

    assert (gpu.count_syncs(work), modes) == (3, ["warn", "default"])


def test_the_soak_survives_each_signal(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(soak, "_LONGEST_DELAY_S", {1: 0.4})
    monkeypatch.setattr(soak, "_MAY_LOSE_S", {1: float("inf")})

    assert soak.main(["--kills", "7", "--directory", str(tmp_path)]) == 0
    assert "8 records right" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_soak_finds_a_missing_step(monkeypatch, capsys):
    check = soak.Soak._check

    def check_damaged(self, start, status):
        path = self.scratch / "run" / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if json.loads(line)["_step"] != 3))
        return check(self, start, status)

    monkeypatch.setattr(soak.Soak, "kill", lambda self, kill: None)
    monkeypatch.setattr(soak.Soak, "_check", check_damaged)

    assert soak.main(["--kills", "1"]) == 1
    assert "in place of (3, " in capsys.readouterr().out
