"""`evbus show --follow`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Final

from evbus._cli.overview import Overview
from evbus._cli.screen import Screen
from evbus._cli.show import page
from evbus._core.styles import PLAIN
from evbus._core.text import value_of

_INTERVAL_S: Final = 1.0
_VALUES_A_LINE: Final = 4


def follow(runs: Iterator[Overview], screen: Screen, *, as_json: bool) -> None:
    """A terminal gets a frame that is redrawn, and a pipe a line for each change."""
    before: Overview | None = None
    for run in runs:
        is_live = run.status == "running"
        is_new = before is None or run.json != before.json
        screen.measure()
        if as_json:
            if is_new:
                print(run.json, flush=True)
        elif not is_live:
            if before is not None and not screen.is_terminal:
                screen.print([[]])  # a blank line after the news
            screen.print(page.page(run, screen))
        elif screen.is_terminal:
            screen.draw(page.frame(run, screen))
        elif is_new:
            _print_news(run, before, screen)
        if not is_live:
            return
        before = run
        _wait()


def _print_news(run: Overview, before: Overview | None, screen: Screen) -> None:
    # Alerts that differ only in their time are equal, so the time is compared too.
    known = {(a, a.time) for a in before.history.alerts} if before else set()
    new = [a for a in run.history.alerts if (a, a.time) not in known]
    screen.print(page.alert_lines(new, screen))
    names = run.names if run.patterns else run.singles[:_VALUES_A_LINE]
    values = [f"{name} {value_of(name, run.last[name].value)}" for name in names]
    screen.print([[("  ".join([f"step {run.step:,}", *values]), PLAIN)]])


def _wait() -> None:
    time.sleep(_INTERVAL_S)
