"""Keeping `summary.json` up to date while `metrics.jsonl` is written."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Final

from evbus._rundir import summary_files
from evbus._values.best import Summary
from evbus._values.rows import StepRow
from evbus._values.tally import Tally
from evbus.sinks._files import Spacing

_EVERY_BYTES: Final = 32 * 1024


class SummaryKeeper:
    def __init__(self, directory: Path, attempt: int) -> None:
        self._directory, self._attempt = directory, attempt
        self._tally = Tally({})
        self._tally.is_exact = attempt == 1  # a later attempt has points that it never saw
        self._offset = 0
        self._spacing: Spacing | None = None

    def add(self, rows: list[StepRow], end: int) -> None:
        """The rows have been written, and the file now ends at that offset."""
        self._tally.add(rows)
        self._offset = end
        self._spacing = self._spacing or Spacing(_EVERY_BYTES, end + _EVERY_BYTES)
        if self._spacing.is_due(end):
            self.save()

    def forget(self) -> None:
        """The tally no longer fits `metrics.jsonl`, so the next summary comes from the files."""
        self._tally.is_exact = False

    def hide_from(self, step: int) -> None:
        self.forget()
        summary_files.drop_from(self._directory, step)

    def summaries(self) -> dict[str, Summary]:
        if not self._tally.is_exact:
            from evbus._rundir.summary import load  # and NumPy, which most runs never need

            self._tally = Tally(load(self._directory))
        return self._tally.summaries()

    def save(self) -> None:
        size = 0
        with contextlib.suppress(OSError, ValueError):  # a reader can do without it
            stored = summary_files.Stored(self._attempt, self._offset, self.summaries())
            is_kept = self._offset >= _EVERY_BYTES
            size = summary_files.save(self._directory, stored, is_kept=is_kept)
        if not size:  # the save failed, and an older summary would pass for the run's last
            with contextlib.suppress(OSError):
                (self._directory / summary_files.NAME).unlink()
        if self._spacing:
            self._spacing.saved(self._offset, size)
