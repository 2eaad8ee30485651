"""`evbus.read`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Final

import numpy as np

from evbus._core import checks
from evbus._core.events import Alert
from evbus._rundir import lines, lock, manifest
from evbus._rundir.columns import Columns, Tables
from evbus._rundir.history import History
from evbus._rundir.scan import Progress, Scan
from evbus._rundir.view import View

# A killed attempt's unfinished rows count as the first lines, so any finished point replaces them.
_DRAFTS_FROM: Final = -(2**52)
_DRAFT_LINES: Final = 2**32


def load(directory: str | os.PathLike[str], attempt: int | None) -> History:
    return Reader(directory, attempt).read()


class Reader:
    """Each `read` gives the whole run, and parses only the lines that are new."""

    def __init__(self, directory: str | os.PathLike[str], attempt: int | None) -> None:
        self._path = Path(directory).expanduser()
        self._attempt = attempt if attempt is None else checks.whole("attempt", attempt, least=1)
        self._start_over()

    def read(self, progress: Progress | None = None) -> History:
        path, attempt = self._path, self._attempt
        run = _with_true_status(path)
        attempts = run["attempts"]
        if attempt is not None and attempt > len(attempts):
            raise ValueError(f"{path} has no attempt={attempt}; pass 1 to {len(attempts)}")
        try:
            view = View(attempts, attempt)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError(
                f"{path / manifest.NAME} has a damaged replaces_from or rollbacks; repair it"
            ) from None
        if self._metrics_scan.was_replaced() or self._alerts_scan.was_replaced():
            self._start_over()
        live = run.get("status") == "running"
        for number, each in enumerate(attempts, 1):
            if each.get("status") == "killed" and number not in self._drafts:
                self._drafts.add(number)
                shift = _DRAFTS_FROM + number * _DRAFT_LINES
                self._tables.add(Scan(path / lines.draft_name(number)), live=live, shift=shift)
        self._tables.add(self._metrics_scan, live=live, progress=progress)
        self._add_alerts(live=live)
        is_shown = view.shows(*np.array(self._alert_places, float).reshape(-1, 3).T)
        alerts = [self._alerts[index] for index in is_shown.nonzero()[0]]
        shown = run if attempt is None else attempts[attempt - 1]
        return History(path, Columns(self._tables, view), shown, run, alerts)

    def _start_over(self) -> None:
        self._metrics_scan = Scan(self._path / lines.NAME)
        self._alerts_scan = Scan(self._path / lines.ALERTS)
        self._tables = Tables()
        self._drafts: set[int] = set()
        self._alerts: list[Alert] = []
        self._alert_places: list[list[float]] = []

    def _add_alerts(self, *, live: bool) -> None:
        scan = self._alerts_scan
        for number, entry in scan.entries(live=live):
            try:
                place = [entry[key] for key in ("attempt", "step", "time")]
                alert = Alert(**{key: entry[key] for key in ("kind", "text", "step", "time")})
                is_sound = all(map(math.isfinite, place))
            except (KeyError, TypeError, OverflowError):
                is_sound = False
            if is_sound and isinstance(alert.kind, str) and isinstance(alert.text, str):
                self._alerts.append(alert)
                self._alert_places.append(place)
            else:
                scan.skip(number)


def _with_true_status(path: Path) -> manifest.Manifest:
    run = manifest.load(path)
    writer = run["environment"] if isinstance(run.get("environment"), dict) else {}
    if run.get("status") == "running" and not lock.has_writer(path, writer):
        attempts, run = len(run["attempts"]), manifest.load(path)  # it may just have closed
        if run.get("status") == "running" and len(run["attempts"]) == attempts:
            run["status"] = run["attempts"][-1]["status"] = "killed"
    return run
