"""`evbus report` with several runs. What needs a browser is in test_report_in_a_browser.py."""

import math
import re

import pytest

from evbus._cli import main
from tests.reports import charts_of, data_of, report, words_of, write_run


def write_losses(directory, losses, **stored):
    rows = [{"_step": step, "val/loss": loss} for step, loss in enumerate(losses, 1)]
    return write_run(directory, rows, **stored)


def names_of(page):
    return [run["name"] for run in data_of(page)["runs"]]


def test_the_page_names_the_best_run_the_causes_and_the_differences(tmp_path):
    folder, error = tmp_path / "private/sweep", {"type": "OSError", "message": "full", "step": 1}
    write_losses(folder / "run10", [3, 1, 2], config={"seed": 0, "opt": {"lr": 0.5}})
    write_losses(folder / "run2", [4, math.nan], config={"seed": 0, "opt": {"lr": 9}})
    write_losses(folder / "more/run3", [5], config={"seed": 0}, status="failed", error=error)
    (write_losses(folder / "torn", [0]) / "run.json").write_text("{")
    page = report(folder)
    assert names_of(page) == ["more/run3", "run2", "run10", "torn"]
    lines = charts_of(page)["val/loss",]["lines"]
    assert [(line["run"], line["y"]) for line in lines] == [
        (0, [5]),
        (1, [4, None]),
        (2, [3, 1, 2]),
    ]
    words = words_of(page)
    for expected in (
        "1 failed 1 diverged 1 finished 1 damaged",
        "best val/loss 1 run10, at step 2",
        "more/run3 Failed at step 1: OSError: full",
        "run2 Diverged: val/loss is NaN.",
        "torn torn/run.json is not valid JSON",
        "run10 finished 2 1 at 2 0.5 3",
        "What differs opt.lr 0.5 run10 9 run2 not set more/run3 The same in all seed 0",
    ):
        assert expected in words
    assert "private" not in words


def test_runs_are_named_from_the_folder_that_they_share(tmp_path, monkeypatch, capsys):
    for name in ("a/run", "b/run", "b/other"):
        write_losses(tmp_path / "all" / name, [1])
    (tmp_path / "all/notes.txt").touch()
    monkeypatch.chdir(tmp_path)
    assert main(["report", "all/b/run", "all/notes.txt", "all/a", "all/a/run"]) == 0
    assert capsys.readouterr().out.startswith("Wrote all.html")
    assert names_of(tmp_path / "all.html") == ["b/run", "a/run"]
    assert "Verdict" in words_of(report(tmp_path / "all/a"))  # one run gets its own page


def test_a_family_is_one_chart_even_where_a_run_has_few_of_its_names(tmp_path):
    for depth in (2, 8):
        rows = [
            {"_step": step}
            | {f"layer{n}/norm": step * n for n in range(1, depth + 1)}
            | {f"val/acc_{n}": step * n for n in range(1, depth + 1)}
            for step in (1, 2)
        ]
        write_run(tmp_path / f"runs/{depth}", rows)
    charts = data_of(report(tmp_path / "runs"))["charts"]
    assert {chart["title"]: [line["y"] for line in chart["lines"]] for chart in charts} == {
        "layer*/norm": [[2, 4], [8, 16]],  # the highest norm
        "val/acc_*": [[1, 2], [1, 2]],  # and the lowest score
    }


def test_each_of_fifty_runs_has_a_color_of_its_own(tmp_path):
    for number in range(50):
        write_losses(tmp_path / f"runs/{number}", [number])
    page = report(tmp_path / "runs")
    colors = dict(re.findall(r"--c(\d+): (.*?);", page.read_text("utf-8")))
    lines = charts_of(page)["val/loss",]["lines"]
    assert len({colors[str(line["color"])] for line in lines}) == 50


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["runs", "--attempt", "1"], "--attempt is for one run, and 2 were found"),
        (["runs/a", "runs/typo"], "runs/typo is not an evbus run"),
        (["empty"], "empty is not an evbus run"),
        (["runs", "-o", "runs/b/metrics.jsonl"], "the run's own files"),
        (["runs/a", "-o", "runs/b/run.json"], "a run's own files"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, expected, tmp_path, monkeypatch, capsys):
    for name in "ab":
        write_losses(tmp_path / "runs" / name, [1])
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not list(tmp_path.rglob("*.html"))
