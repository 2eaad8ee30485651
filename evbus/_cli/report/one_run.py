"""The page of one run: what became of it, its key figures, and the order of its sections."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Final

from evbus._cli import loading, overview, pace
from evbus._cli.attempts import since_restart
from evbus._cli.report import axes, cards, charts, page, sections
from evbus._cli.report.charts import METRICS, SPEED, SYSTEM, Chart
from evbus._cli.report.markup import Html, join, tag
from evbus._cli.results import key_results
from evbus._core import text
from evbus._rundir.history import History
from evbus.sinks._config import flatten

_VERDICTS: Final = {
    "input_bound": ("Input-bound", "warn"),
    "straggler": ("Straggler", "warn"),
    "pause_bound": ("Pause-bound", "warn"),
    "compute_bound": ("Compute-bound", "good"),
}
_RESULTS: Final = 4
_CHARTS_BEFORE_FINDINGS: Final = 9  # with more charts of metrics, Time and Alerts come first


def build(history: History, name: str, say: Callable[[str], None]) -> page.Page:
    run = overview.Overview(name, history, [])
    curves = charts.of_run(history, run.incomplete, say)
    grids = {each: cards.grid(curves, each, has_legends=True) for each in (METRICS, SPEED, SYSTEM)}
    bodies = {
        METRICS: grids[METRICS] or tag("p.card.note", "The run has logged no values."),
        "Time": sections.time(run.diagnosis),
        "Alerts": sections.alerts([("", alert) for alert in history.alerts]),
        SPEED: grids[SPEED],
        SYSTEM: grids[SYSTEM],
        "Config": sections.config(flatten(history.config)),
    }
    findings = {}
    if sum(chart.section == METRICS for chart in curves) > _CHARTS_BEFORE_FINDINGS:
        findings = {title: bodies.pop(title) for title in ("Time", "Alerts")}
    return page.Page(
        name=name,
        pills=page.pill(run.outcome),
        about=" · ".join(_facts(run)),
        figures=list(_figures(run, curves)),
        lead=_lead(run),
        before=findings,
        after=bodies,
        runs=[page.Drawn(name, axes.of_run(history))],
        charts=curves,
        marks=history.alerts,
        alert_count=len(history.alerts),
    )


def _lead(run: overview.Overview) -> Html:
    """What went wrong comes first, and no verdict after it is green."""
    found, error = run.trouble, run.history.error
    kind, said, rank = run.diagnosis.verdict
    title, tone = _VERDICTS.get(kind, (kind.capitalize(), page.tone(kind)))
    if rank is not None:
        title += f": rank {rank}"
    if found is None or found.kind == kind:
        # The verdict already tells of any trouble, but it has only the start of a long message.
        message = ((error and error["message"]) or "").strip()
        return _card("Verdict", title, tone, said, "" if message in said else message)
    cause = _card("Outcome", found.kind.capitalize(), page.tone(found.kind), found.text)
    if kind == "unknown":
        return cause
    return join([cause, _card("Verdict", title, "plain" if tone == "good" else tone, said)])


def _card(label: str, title: str, tone: str, said: str, details: str = "") -> Html:
    head = tag("div", tag("p.note", label), tag("h2", title))
    body = tag("p", said), details and tag("pre", details)
    return tag(f"section.card.verdict.{tone}", head, *body, id=label.lower())


def _facts(run: overview.Overview) -> Iterator[str]:
    """The page is made to be sent to others, so the host and the command line are left out."""
    known = run.history._shown.get("environment", {})
    if started := since_restart(run.attempts)[0].get("started"):
        yield f"Started {datetime.fromtimestamp(started, timezone.utc):%d %b %Y, %H:%M} UTC"
    if (count := len(loading.all_attempts(run.history))) > 1:
        which = f"attempt {run.main_attempt.get('attempt')} of " if len(run.attempts) == 1 else ""
        yield f"{which}{count} attempts"
    if known.get("world_size", 1) != 1:
        yield f"{known['world_size']} ranks"
    if commit := loading.commit_words(run.history):
        yield commit
    versions = {"torch": "PyTorch", "python": "Python"}
    yield from (f"{name} {known[key]}" for key, name in versions.items() if known.get(key))


def _figures(run: overview.Overview, curves: list[Chart]) -> Iterator[page.Figure]:
    if curves:
        yield page.Figure("last step", f"{run.step:,}")
    if wall_s := run.diagnosis.wall_s:
        which = f", attempt {run.main_attempt.get('attempt')}" if len(run.attempts) > 1 else ""
        yield page.Figure(f"wall time{which}", text.duration(wall_s))
    if step_s := run.step_s:
        yield page.Figure("typical step", text.duration(step_s))
    if rate := pace.latest_rate(run.history, "rate/train/samples"):
        yield page.Figure("samples/s", text.number(rate))
    lines = [line for c in curves if c.section == METRICS and not c.heat for line in c.lines]
    names = [line.name for line in lines]
    leading = list(dict.fromkeys([*key_results(names), *names]))[:_RESULTS]
    for line in (line for line in lines if line.name in leading):
        last = text.value_of(line.name, line.summary.last)
        title = f"last {line.name}{run.incomplete.mark(line.name, line.summary.last_step)}"
        yield page.Figure(title, last, cards.best_of(line))
