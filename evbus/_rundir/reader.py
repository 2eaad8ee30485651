"""`evbus.read`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Final

import numpy as np

from evbus._core import checks, text
from evbus._core.events import Alert
from evbus._core.scan import Progress, Scan
from evbus._core.warn import warn
from evbus._rundir import lines, lock, manifest, summary_files
from evbus._rundir.columns import Columns, Tables
from evbus._rundir.history import History
from evbus._rundir.view import View
from evbus._values.names import timed_split

# A killed attempt's unfinished rows count as the first lines, so any finished point replaces them.
_DRAFTS_FROM: Final = -(2**52)
_DRAFT_LINES: Final = 2**32  # line numbers for each attempt


def load(
    directory: str | os.PathLike[str], attempt: int | None, before_rollback: int | None = None
) -> History:
    return Reader(directory, attempt, before_rollback).read()


def series_since(directory: Path, attempt: int, offset: int) -> Columns:
    """The series in the lines from `offset` on, where `attempt` was writing.

    The unfinished rows of killed attempts from that one on count too. Damaged lines are skipped
    with no warning.
    """
    attempts, tables = with_true_status(directory)["attempts"], Tables()
    for number in _killed(attempts):
        if number >= attempt:
            _add_draft(tables, directory, number, warns=False)
    tables.add(Scan(directory / lines.NAME, offset, warns=False), live=False)
    return Columns(tables, View(attempts, None))


class Reader:
    """Each `read` gives the whole run, and parses only the lines that are new."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        attempt: int | None,
        before_rollback: int | None = None,
    ) -> None:
        self._path = Path(directory).expanduser()
        self._attempt = attempt if attempt is None else checks.whole("attempt", attempt, least=1)
        self._rollback = before_rollback
        if before_rollback is not None:
            self._rollback = checks.whole("before_rollback", before_rollback, least=1)
        self._warned_of = 0  # the last attempt that a warning has said the manifest lacks
        self._start_over()

    def read(self, progress: Progress | None = None) -> History:
        path, run = self._path, self._load_manifest()
        attempts = run["attempts"]
        attempt = self._chosen_attempt(attempts)
        view = View(attempts, attempt, self._rollback)
        if self._metrics_scan.was_replaced() or self._alerts_scan.was_replaced():
            self._start_over()
        live = run.get("status") == "running"
        for number in sorted(set(_killed(attempts)) - self._drafts):
            self._drafts.add(number)
            _add_draft(self._tables, path, number, warns=True)
        self._tables.add(self._metrics_scan, live=live, progress=progress)
        self._add_alerts(live=live)
        is_shown = view.shows(*np.array(self._alert_places, float).reshape(-1, 3).T)
        alerts = [self._alerts[index] for index in is_shown.nonzero()[0]]
        shown = run if attempt is None else attempts[attempt - 1]
        series = Columns(self._tables, view)
        if attempt is None:
            summary_files.warn_of_changes(path, run, series.last_steps)
        if self._drafts:
            alerts += _killed_passes(series)
        return History(path, series, shown, run, alerts)

    def _load_manifest(self) -> manifest.Manifest:
        path = self._path
        # The lines are looked at first, as a writer saves the manifest before it adds any.
        last_attempt = lines.last_attempt(path / lines.NAME)
        run = with_true_status(path)
        if last_attempt > max(len(run["attempts"]), self._warned_of):
            self._warned_of = last_attempt
            warn(
                f"{path / manifest.NAME} lacks attempt {last_attempt}, which {lines.NAME} has, so "
                "points that a resume has hidden may show; restore a newer copy of it"
            )
        return run

    def _chosen_attempt(self, attempts: list[manifest.Manifest]) -> int | None:
        """The attempt to show alone, if any. Asking for what the run lacks raises."""
        path, attempt = self._path, self._attempt
        if attempt is not None and attempt > len(attempts):
            raise ValueError(f"{path} has no attempt={attempt}; pass 1 to {len(attempts)}")
        if self._rollback is not None:
            attempt = attempt or len(attempts)
            if self._rollback > (count := len(attempts[attempt - 1].get("rollbacks", []))):
                fix = f"pass 1 to {count}" if count else "leave it out, or pass another attempt="
                raise ValueError(
                    f"attempt {attempt} of {path} has no before_rollback={self._rollback}; {fix}"
                )
        return attempt

    def _start_over(self) -> None:
        self._metrics_scan = Scan(self._path / lines.NAME)
        self._alerts_scan = Scan(self._path / lines.ALERTS)
        self._tables = Tables()
        self._drafts: set[int] = set()  # the killed attempts whose unfinished rows were read
        self._alerts: list[Alert] = []
        self._alert_places: list[list[float]] = []  # the attempt, step and time of each

    def _add_alerts(self, *, live: bool) -> None:
        scan = self._alerts_scan
        for number, entry in scan.entries(live=live):
            try:
                place = [entry[key] for key in ("attempt", "step", "time")]
                alert = Alert(**{key: entry[key] for key in ("kind", "text", "step", "time")})
                is_valid = all(map(math.isfinite, place))
            except (KeyError, TypeError, OverflowError):
                is_valid = False
            if is_valid and isinstance(alert.kind, str) and isinstance(alert.text, str):
                self._alerts.append(alert)
                self._alert_places.append(place)
            else:
                scan.skip(number)


def _killed_passes(series: Columns) -> list[Alert]:
    """A `cut_short` alert for each pass that was open at a kill, when none could be raised."""
    found = []
    for name in series.names:
        if (split := timed_split(name)) not in (None, "train"):
            for step, time in series.unfinished(name):
                words = (
                    f"{text.pass_at(split, step)} was still open when the process was "
                    "killed, so its values may cover only its first batches; evaluate that step "
                    "again before you compare it with others"
                )
                found.append(Alert(kind="cut_short", step=step, text=words, time=time))
    return found


def _killed(attempts: list[manifest.Manifest]) -> list[int]:
    return [number for number, each in enumerate(attempts, 1) if each.get("status") == "killed"]


def _add_draft(tables: Tables, directory: Path, attempt: int, *, warns: bool) -> None:
    scan = Scan(directory / lines.draft_name(attempt), warns=warns)
    tables.add(scan, live=False, shift=_DRAFTS_FROM + attempt * _DRAFT_LINES)


def with_true_status(path: Path) -> manifest.Manifest:
    """The manifest, with `killed` in place of `running` if its writer has vanished."""
    run = manifest.load(path)
    writer = run.get("environment", {})
    if run.get("status") == "running" and not lock.has_writer(path, writer):
        attempts, run = len(run["attempts"]), manifest.load(path)  # it may just have closed
        if run.get("status") == "running" and len(run["attempts"]) == attempts:
            run["status"] = run["attempts"][-1]["status"] = "killed"
    return run
