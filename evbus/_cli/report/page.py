"""Fills page.html with what is said of the runs, and with the style and the scripts."""

from __future__ import annotations

import base64
import hashlib
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Final, NamedTuple

import orjson

from evbus._cli.report import axes, cards
from evbus._cli.report.charts import COLORS, Chart
from evbus._cli.report.markup import Html, join, tag
from evbus._core.events import Alert
from evbus._core.text import one_line, printable
from evbus._core.version import VERSION

_SCRIPTS: Final = ("numbers.js", "plots.js", "page.js")  # each uses those before it
_TONES: Final = {"finished": "good", "running": "info", "interrupted": "warn", "unknown": "plain"}
_TOOLTIP_LENGTH: Final = 300
_MORE_COLORS: Final = ("#d3302a", "#3c8a1e", "#94603a", "#f29ad6", "#9ccb2a", "#f2c230", "#a9a4f7")
_GOLDEN_ANGLE: Final = 137.5  # hues this far apart never repeat, and neighbours differ
_THINNED: Final = (
    " A chart marked “thinned” keeps the extremes of each stretch of steps, so zooming in shows no"
    " more detail."
)


class Figure(NamedTuple):
    label: str
    value: str
    remark: str = ""


class Drawn(NamedTuple):
    """What the charts need to know of a run."""

    name: str
    axes: dict[str, dict[str, Any]]
    # If it diverged, the step of its lowest loss. What follows may leave the chart.
    sound_until: int | None = None


@dataclass
class Page:
    name: str
    pills: Html
    about: str
    figures: list[Figure]
    lead: str
    before: dict[str, str]  # by title, the sections above the charts' controls
    after: dict[str, str]  # and those below. An empty one is left out.
    runs: list[Drawn]
    charts: list[Chart]
    marks: list[Alert]  # which `Chart.alerts` points into
    alert_count: int


def tone(status: str) -> str:
    return _TONES.get(status, "bad")


def pill(status: str, said: str = "") -> Html:
    return tag(f"span.pill.{tone(status)}", said or status)


def render(page: Page) -> str:
    offered = axes.described(key for run in page.runs for key in run.axes)
    counts = {"Alerts": f" ({page.alert_count:,})" if page.alert_count else ""}
    titles = [title for title, body in (page.before | page.after).items() if body]
    links = (tag("a", title, counts.get(title, ""), href=f"#{title.lower()}") for title in titles)
    controls = cards.controls(offered) if page.charts else ""
    plotly = _file("package_data/plotly.min.js", "plotly")
    script = '"use strict";\n{\n' + "\n".join(map(_file, _SCRIPTS)) + "}\n"
    return string.Template(_file("page.html")).substitute(
        policy=_policy(plotly, script),
        name=join([one_line(page.name)]),
        status=page.pills,
        about=join([page.about]),
        figures=join(map(_figure, page.figures)),
        links=join(links),
        sections=join([page.lead, *_sections(page.before), controls, *_sections(page.after)]),
        version=VERSION,
        thinned=_THINNED if any(chart.is_thinned for chart in page.charts) else "",
        data=_data(page, offered),
        style=_file("page.css") + "".join(map(_color, range(COLORS, len(page.runs)))),
        plotly=plotly,
        script=script,
    )


def _figure(figure: Figure) -> Html:
    remark = figure.remark and tag("dd.note", figure.remark)
    return tag("div", tag("dt", one_line(figure.label)), tag("dd", figure.value), remark)


def _sections(bodies: Mapping[str, str]) -> Iterator[Html]:
    for title, body in bodies.items():
        if body:
            yield tag("section", tag("h2.title", title), body, id=title.lower())


def _color(run: int) -> str:
    """For a run beyond those that page.css has a colour for."""
    hue, (saturation, light) = run * _GOLDEN_ANGLE % 360, ((70, 40), (75, 62), (45, 50))[run % 3]
    chosen = _MORE_COLORS[run - COLORS :]
    color = chosen[0] if chosen else f"hsl({hue:.0f}, {saturation}%, {light}%)"
    return f":root {{ --c{run}: {color}; }} .c{run} {{ --tone: {color}; }}\n"


def _data(page: Page, offered: Mapping[str, object]) -> str:
    marks = [
        {
            "kind": one_line(alert.kind),
            "step": int(alert.step),
            "text": printable(alert.text)[:_TOOLTIP_LENGTH],
        }
        for alert in page.marks
    ]
    steps = [[int(alert.step) for alert in page.marks] for _ in page.runs]
    for line in (line for chart in page.charts for line in chart.lines):
        steps[line.run] += [line.first_step, line.summary.last_step]
    runs = [
        {**run._asdict(), "name": one_line(run.name), "steps": own and [min(own), max(own)]}
        for run, own in zip(page.runs, steps, strict=True)
    ]
    charts = [chart.data() for chart in page.charts]
    data = {"runs": runs, "axes": offered, "charts": charts, "alerts": marks}
    encoded = orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
    return encoded.decode().replace("<", "\\u003c")  # so that no text can end the script element


def _policy(*scripts: str) -> str:
    """A content security policy, by which the browser refuses all requests and other scripts."""
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}"


def _file(name: str, package: str = "evbus._cli.report") -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")
