import json
import math
import subprocess
import sys
from string import ascii_lowercase

import numpy as np
import pytest

from evbus._cli import main
from tests.reports import HOSTILE, charts_of, data_of, report, words_of, write_run

STEPS = 5_000
DIAGNOSIS = {
    "wall_s": 100.0,
    "overhead_s": 0.5,
    "parts": {"model": 60.0, "data": 30.0, HOSTILE: 10.0},
    "spans": {HOSTILE: 20.0},
    "ranks": [
        {"rank": 0, "phases": {"data": 2.0, HOSTILE: 0.0}},
        {"rank": 1, "phases": {"data": 30.0}},
    ],
    "verdict": {"kind": "straggler", "text": HOSTILE, "rank": 1},
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    odd = {1_234: 50.0, 2_345: -7.0, 3_001: math.nan, 4_001: math.inf}
    rows = [{"_step": s, "train/loss": odd.get(s, 1 + s % 2)} for s in range(1, STEPS + 1)]
    for step in (1_000, STEPS):
        rows.append({"_step": step, "val/loss": 1.5, HOSTILE: 3.0, "train/loss_aux": 1.0})
        rows.append({"_step": step, "time/train/step": 0.02, "system/rss_bytes": 2e9})
    rows.append({"_step": 1, **{f"layer{n}/norm": n for n in (10, 2, 1)}})
    rows.append({"_step": 1, **{f"{a}{b}": 1 for a in "abcdefghijkl" for b in ascii_lowercase}})
    directory = write_run(
        tmp_path_factory.mktemp("private") / "a<b>&run",
        rows,
        [("spike", 1_234, "train/loss jumped"), (HOSTILE, 3_500, HOSTILE)],
        config={"optimizer": {"lr": 0.25}, HOSTILE: [HOSTILE], "odd": "\ud800\u202e"},
        environment={"host": "private-host", "argv": ["/private/train.py"], "torch": HOSTILE},
        git={"commit": "1234567" * 5, "branch": "wider", "dirty": True},
        diagnosis=DIAGNOSIS,
    )
    return report(directory)


def test_splits_share_a_chart_and_names_are_in_natural_order(page):
    names = list(charts_of(page))
    assert names[0] == ("train/loss", "val/loss")
    assert names.index(("layer2/norm",)) + 1 == names.index(("layer10/norm",))


def test_thinning_keeps_spikes_and_non_finite_points(page):
    line = charts_of(page)["train/loss", "val/loss"]["lines"][0]
    kept = dict(zip(line["x"], line["y"], strict=True))
    assert len(kept) < STEPS / 4
    assert (kept[1_234], kept[2_345], kept[3_001], kept[STEPS]) == (50, -7, None, 1)
    assert line["nonfinite"] == [[3_001, "NaN"], [4_001, "inf"]]
    assert line["mean"]["y"][0] == 1.5
    assert "Metrics loss thinned train" in words_of(page)
    assert "loss_aux train" in words_of(page)


def test_an_alert_about_a_value_marks_that_chart_alone(page):
    charts = charts_of(page)
    assert charts["train/loss", "val/loss"]["alerts"] == [0, 1]
    assert charts["train/loss_aux",]["alerts"] == [1]


def test_the_page_reads_without_scripts_and_names_no_path_or_host(page):
    words = words_of(page)
    for expected in (
        "a&lt;b&gt;&amp;run finished",
        "last step 5,000 wall time 1m 40s typical step 20 ms",
        "commit 1234567",
        "on wider, with uncommitted changes",
        "Straggler: rank 1",
        "model 1m 00s 60.0% data 30 s 30.0%",
        "rank 1 straggler 30 s none rank 0 2 s 0 s",
        "2 non-finite",
        "System rss_bytes 1.86 GiB",
        "optimizer.lr 0.25",
        r"odd \ud800\u202e",
    ):
        assert expected in words
    assert "private" not in words
    assert str(page.parent) not in page.read_text("utf-8")


def test_a_real_run_gets_a_page_named_after_it(make_run, tmp_path, monkeypatch, capsys):
    for loss in (1.0, 2.0):
        with make_run(tmp_path / "mine") as run:
            for _ in run.steps(range(3)):
                run.log({"loss": loss})
    monkeypatch.chdir(tmp_path / "mine")
    capsys.readouterr()
    assert main(["report", "."]) == 0
    assert capsys.readouterr().out.startswith("Wrote mine.html")
    assert charts_of(tmp_path / "mine/mine.html")["train/loss",]["lines"][0]["y"] == [2, 2, 2]
    earlier = report(tmp_path / "mine", "--attempt", "1")
    assert charts_of(earlier)["train/loss",]["lines"][0]["y"] == [1, 1, 1]
    assert "attempt 1 of 2" in words_of(earlier)


def test_an_empty_run_needs_no_torch(tmp_path):
    directory, page = write_run(tmp_path / "run", [], status="failed"), tmp_path / "new/page.html"
    code = "import sys; sys.modules['torch'] = None; from evbus._cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", code, "report", directory, "-o", page], check=True)
    assert "Failed, and no cause was recorded" in words_of(page)
    assert "no values" in words_of(page)


def test_the_cause_of_a_failure_leads_the_page(make_run, tmp_path):
    message = "CUDA out of memory. " + "Tried to allocate more. " * 30 + "The very end."

    def train():
        with make_run(tmp_path / "run") as run:
            for _ in run.steps(range(30)):
                run.log({"loss": math.nan if run.step > 20 else 1.0})
            raise RuntimeError(message)

    with pytest.raises(RuntimeError):
        train()
    page = report(tmp_path / "run")
    lead = words_of(page).partition("X-axis")[0]
    assert "at step 30" in lead
    assert "RuntimeError: CUDA out of memory" in lead
    assert "The very end." in lead
    assert "card verdict good" not in page.read_text("utf-8")


@pytest.mark.parametrize("status", ["failed", "killed", "finished"])
def test_no_verdict_is_green_after_trouble(status, tmp_path):
    verdict = {"kind": "compute_bound", "text": "The model takes it all."}
    rows = [{"_step": 1, "train/loss": "NaN" if status == "finished" else 1.0}]
    page = report(write_run(tmp_path / "run", rows, status=status, diagnosis={"verdict": verdict}))
    words = words_of(page)
    assert words.index(status.replace("finished", "diverged").title()) < words.index("Compute-")
    assert "card verdict good" not in page.read_text("utf-8")


def test_a_run_that_failed_before_its_first_step_gets_no_advice_on_loops(tmp_path):
    verdict = {
        "kind": "unknown",
        "text": "No training step was timed. Loop over run.steps(loader).",
    }
    stored = {"error": {"type": "KeyError", "message": "'lr'"}, "diagnosis": {"verdict": verdict}}
    words = words_of(report(write_run(tmp_path / "run", [], status="failed", **stored)))
    assert "Failed before its first step: KeyError" in words
    assert "Loop over" not in words


def test_the_header_has_the_verdicts_step_time_and_the_best_results(tmp_path):
    rows = [
        {"_step": step, "time/train/step": 0.03, "val/acc": acc, "train/loss": 1 / step}
        | {f"train/block{n}/norm": n for n in range(24)}
        for step, acc in enumerate([0.5, 0.75, 0.625], 1)
    ]
    page = report(write_run(tmp_path / "run", rows, diagnosis={"step_s": 0.0162}))
    header = words_of(page).partition("Verdict")[0]
    assert "typical step 16.2 ms" in header
    assert header.endswith("train/loss 0.3333 last val/acc 0.625 best 0.75 at step 2 ")


@pytest.mark.parametrize(
    ("stored", "said"), [({"step_s": 0.5}, "500 ms samples/s 64 "), ({}, "1 s samples/s 8 ")]
)
def test_the_headers_step_time_and_rate_are_of_one_attempt(tmp_path, stored, said):
    rows = [
        {"_step": step, "time/train/step": step_s, "rate/train/samples": size / step_s}
        | {"_attempt": attempt}
        for attempt, steps, step_s, size in [(1, range(1, 91), 1, 8), (2, range(91, 101), 0.5, 32)]
        for step in steps
    ]
    run = write_run(tmp_path / "run", rows)
    attempts = [
        {"attempt": 1, "diagnosis": {"step_s": 1}},
        {"attempt": 2, "replaces_from": 91, "diagnosis": stored},
        {"attempt": 3},
    ]
    (run / "run.json").write_text(json.dumps({"format": 1, "attempts": attempts}))
    assert f"typical step {said}" in words_of(report(run))


def test_a_family_is_one_heat_map_that_keeps_spikes_and_non_finite_points(tmp_path):
    odd = {(7, 501): -90.0, (11, 777): math.nan}
    rows = [
        {"_step": s, **{f"layer{n}/norm": odd.get((n, s), n) for n in range(12) if n or s > 500}}
        for s in range(1, 1_001)
    ]
    page = report(write_run(tmp_path / "run", rows))
    [chart] = data_of(page)["charts"]
    heat = chart["heat"]

    def column(step):
        return next(place for place, last in enumerate(heat["last"]) if last >= step)

    assert (chart["title"], heat["labels"]) == ("layer*/norm", [str(n) for n in range(12)])
    assert len(heat["first"]) < 250
    assert heat["cells"][7][column(501) - 1 : column(501) + 2] == [7, -90, 7]
    assert (heat["cells"][0][0], heat["cells"][0][-1]) == (None, 0)
    assert heat["nonfinite"] == [[]] * 11 + [[column(777)]]
    assert "7 7 -90 7 8 8 8 8" in words_of(page)


def amounts_at(page, axis, steps):
    knots = data_of(page)["runs"][0]["axes"][axis]
    return np.interp(steps, knots["steps"], knots["amounts"]).tolist()


def test_samples_and_counters_are_axes(make_run, tmp_path):
    with make_run(tmp_path / "run") as run:
        for size in run.steps([8, 8, 3, 8], size=lambda size: size):
            run.count({"tokens": 100 * size})
            step = run.step
            run.log({"epoch": step / 4, "seen": step * 7, "lr": step / 10, "top1": step, "k": 1})
    page = report(tmp_path / "run")
    assert [axis["label"] for axis in data_of(page)["axes"].values()] == [
        *("step", "wall time", "samples", "train/tokens", "train/epoch", "train/seen")
    ]
    assert amounts_at(page, "samples", [0, 1, 2, 3, 4]) == [0, 8, 16, 19, 27]
    assert amounts_at(page, "/train/tokens", [1, 2, 3, 4]) == [800, 1_600, 1_900, 2_700]
    assert amounts_at(page, "/train/seen", [1, 4]) == [7, 28]


def test_wall_time_keeps_pauses_and_leaves_out_the_wait_between_attempts(tmp_path):
    def time(step):
        return 1_000.0 + step + 300 * (step > 700) if step <= 2_000 else 90_000.0 + step - 2_000

    rows = [{"_step": step, "_time": time(step), "loss": 1} for step in range(1, 3_001)]
    rows.append({"_step": 100, "_time": 99_000.0, "bleu": 1})  # logged late
    attempts = [{"attempt": 1, "started": 995.0}, {"attempt": 2, "started": 89_990.0}]
    run = write_run(tmp_path / "run", rows)
    (run / "run.json").write_text(json.dumps({"format": 1, "attempts": attempts}))
    assert amounts_at(report(run), "time", [1, 100, 700, 701, 3_000]) == pytest.approx(
        [6, 105, 705, 1_006, 3_315]
    )


def test_extreme_values_and_a_flood_of_alerts(tmp_path):
    rows = [{"_step": s, "big": (-1) ** (s // 3) * 1.7e308, "bad": "NaN"} for s in range(300)]
    alerts = [("stall", step, "stuck") for step in range(1_200)]
    page = report(write_run(tmp_path / "run", rows, alerts))
    charts = charts_of(page)
    assert max(charts["big",]["lines"][0]["y"]) == 1.7e308
    assert charts["bad",]["lines"][0]["nonfinite"][-1] == [299, "NaN"]
    assert len(charts["bad",]["alerts"]) == 60
    assert "has the 200 between them" in words_of(page)


@pytest.mark.parametrize(
    ("directory", "output", "expected"),
    [
        ("missing", "page.html", "missing is not an evbus run"),
        ("run", "run", "is a folder"),
        ("run", "run/run.json/page.html", "cannot write"),
        ("run", "run/run.json", "the run's own files"),
    ],
)
def test_a_bad_path_gets_one_line(directory, output, expected, tmp_path, monkeypatch, capsys):
    write_run(tmp_path / "run", [])
    monkeypatch.chdir(tmp_path)
    assert main(["report", directory, "-o", output]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not list(tmp_path.rglob("*.html"))


def test_a_dash_sends_the_page_to_stdout(tmp_path, monkeypatch, capsysbinary):
    write_run(tmp_path / "run", [])
    monkeypatch.chdir(tmp_path)
    assert main(["report", "run", "-o", "-"]) == 0
    page = capsysbinary.readouterr().out.lower()
    assert page.startswith(b"<!doctype html>")
    assert page.rstrip().endswith(b"</html>")
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_a_private_report_stays_private(tmp_path):
    write_run(tmp_path / "run", [])
    (page := tmp_path / "page.html").touch(0o600)
    assert main(["report", str(tmp_path / "run"), "-o", str(page)]) == 0
    assert (page.stat().st_mode & 0o777, page.stat().st_size > 0) == (0o600, True)


def test_a_smoothed_rate_is_the_amount_over_the_time(tmp_path):
    seconds = [1.0, 1.0, 1.0, 13.0] * 80
    rows = [
        {"_step": step, "time/train/step": spent, "rate/train/samples": 32 / spent}
        for step, spent in enumerate(seconds, 1)
    ]
    runs = [write_run(tmp_path / name, rows) for name in "ab"]
    for arguments in runs[:1], runs:
        line = charts_of(report(*arguments))["rate/train/samples",]["lines"][0]
        assert line["mean"]["y"] == pytest.approx([8] * 80)


def test_a_heat_map_of_scores_has_their_means(tmp_path):
    rows = [{"_step": s, **{f"acc/{n}": float(s % 4 < n) for n in range(6)}} for s in range(960)]
    page = report(write_run(tmp_path / "run", rows))
    [chart] = data_of(page)["charts"]
    assert [set(row) for row in chart["heat"]["cells"][:3]] == [{0}, {0.25}, {0.5}]
    assert "s mean" in words_of(page)


def test_the_first_stride_and_the_first_epoch_have_a_width(make_run, tmp_path):
    with make_run(tmp_path / "run") as run:
        for epoch in 1, 2:
            for _ in run.steps(range(2), size=100, stride=100):
                pass
            run.log({"epoch": epoch})
    page = report(tmp_path / "run")
    assert amounts_at(page, "samples", [50, 400]) == [50, 400]
    assert amounts_at(page, "/epoch", [100, 400]) == [0.5, 2]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([10, 20, 30], [-0.5, 0.5, 1.5]), (range(30), [0.5, 1.5, 2.5])],
    ids=["at its end", "at every step"],
)
def test_epochs_that_count_from_0_have_equal_widths(tmp_path, steps, expected):
    rows = [{"_step": step, "epoch": (step - steps[0]) // 10} for step in steps]
    assert amounts_at(report(write_run(tmp_path / "run", rows)), "/epoch", [5, 15, 25]) == expected
