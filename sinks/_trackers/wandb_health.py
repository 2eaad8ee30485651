"""W&B's service does not tell the SDK when uploads fail, so this reads the service's log."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from evbus.sinks._trackers.client import TrackerError
from evbus.sinks._trackers.sdks import release


class Health:
    def __init__(self, run: Any) -> None:
        self._path = getattr(getattr(run, "settings", None), "log_internal", "")
        # An older service does not log that an outage is over, so none is reported for it.
        self._tells_of_recovery = release("wandb") >= (0, 32)
        self._id, self._offset = run.id, 0
        self._is_retrying = self._has_given_up = False

    def check(self) -> None:
        self.check_lasting_faults()
        if self._is_retrying:
            raise ConnectionError("W&B cannot be reached; its SDK keeps the points")

    def check_lasting_faults(self) -> None:
        """Read the log's new lines, and raise what waiting would not mend."""
        with suppress(OSError, TypeError), open(self._path, "rb") as log:
            log.seek(self._offset)
            for line in log:
                if line.endswith(b"\n"):  # an unfinished line is read again
                    self._offset += len(line)
                self._has_given_up |= b'"filestream: fatal error' in line
                if b'"api: retrying' in line and b"/file_stream" in line:
                    self._is_retrying = self._tells_of_recovery
                elif b'"filestream: request sent"' in line:
                    self._is_retrying = False
        if self._has_given_up:
            raise TrackerError(
                "W&B has refused an upload, and its SDK sends no more of this attempt; send the "
                f"run later with `evbus export --to wandb --experiment {self._id}`"
            )
