"""Run directories written by hand, and what their reports say."""

import json
import re

from evbus._cli import main

HOSTILE = '</script><!--<img src=x.png onerror=alert(1)><a href="y.html">%{x}</a>&amp;$x$'


def write_run(directory, rows, alerts=(), **stored):
    directory.mkdir(parents=True)
    stored = {"status": "finished", **stored}
    manifest = {"format": 1, **stored, "attempts": [{"attempt": 1, **stored}]}
    (directory / "run.json").write_text(json.dumps(manifest))
    alerts = [{"kind": k, "step": s, "text": t, "time": 1, "attempt": 1} for k, s, t in alerts]
    for name, lines in ("metrics.jsonl", rows), ("alerts.jsonl", alerts):
        (directory / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return directory


def report(directory, *arguments):
    page = directory.parent / f"{directory.name}.html"
    assert main(["report", str(directory), *map(str, arguments), "-o", str(page)]) == 0
    return page


def data_of(page):
    return json.loads(re.search('id="data".*?>(.*?)</script>', page.read_text("utf-8"))[1])


def charts_of(page):
    return {tuple(chart["names"]): chart for chart in data_of(page)["charts"]}


def words_of(page):
    body = page.read_text("utf-8").partition("<body>")[2].partition("<script")[0]
    return " ".join(re.sub("<.*?>", " ", body).split())
