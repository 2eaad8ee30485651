"""The README's chart: what ten floats a step cost with each contender.

It has a background of its own, so it reads the same on a light page and a dark one. The scale is
logarithmic and has no zero for a bar to start from, so each figure is a dot.
"""

from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.display import number
from benchmarks.document import Document
from benchmarks.results import Key
from benchmarks.workloads import OWN

_PANELS = {
    "CPU per step, background included": ("log", "cpu_us"),
    "Time in the call, median": ("call", "p50_us"),
}
_OWN, _PEER, _INK, _GRID, _PAPER = "#0b62d6", "#6e7781", "#1f2328", "#e3e7eb", "#ffffff"


def draw(document: Document, path: Path) -> bool:
    """Returns False if there is nothing to draw."""
    panels = {title: us for title, source in _PANELS.items() if (us := _figures(document, *source))}
    if not panels:
        return False
    names = [*{name: None for us in panels.values() for name in sorted(us, key=us.__getitem__)}]

    with mpl.rc_context({"svg.hashsalt": "evbus", "font.size": 10, "text.color": _INK}):
        figure = Figure((9, 1.5 + 0.28 * len(names)), facecolor=_PAPER, layout="constrained")
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, us) in zip(grid, panels.items(), strict=True):
            _panel(axes, title, names, us)
        grid[0].set_yticks(range(len(names)), [document.titles[name] for name in names])
        grid[0].set_ylim(len(names) - 0.4, -0.6)
        for label, name in zip(grid[0].get_yticklabels(), names, strict=True):
            if name in OWN:
                label.set(color=_OWN, fontweight="bold")
        figure.suptitle("Logging ten floats a step, in µs (less is better)", fontweight="bold")
        figure.supxlabel(f"Logarithmic scale. {document.setting}", fontsize=8.5, color=_PEER)
        figure.savefig(path, metadata={"Date": None})
    return True


def _figures(document: Document, workload: str, figure: str) -> dict[str, float]:
    found = {name: document.results.figure(Key(name, workload, figure)) for name in document.titles}
    return {name: us.value for name, us in found.items() if us and us.value > 0 and name != "none"}


def _panel(axes: Axes, title: str, names: list[str], us: dict[str, float]) -> None:
    left, right = min(us.values()) / 2.5, max(us.values()) * 8
    for row, name in enumerate(names):
        if name in us:
            color, weight = (_OWN, "bold") if name in OWN else (_PEER, "normal")
            axes.hlines(row, left, us[name], color=color, alpha=0.3)
            axes.plot(us[name], row, "o", color=color)
            axes.annotate(
                number(us[name]),
                (us[name], row),
                (7, 0),
                textcoords="offset points",
                va="center",
                fontweight=weight,
            )
    axes.set(xscale="log", xlim=(left, right), facecolor=_PAPER)
    axes.set_title(title, loc="left", fontsize=10)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="x", color=_GRID)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, colors=_INK)
    axes.spines[:].set_visible(False)
