"""Comet's SDK seldom raises. This notices its faults, and keeps it from dropping failed batches."""

from __future__ import annotations

import logging
import time
from typing import Any, Final

from evbus._core.clock import Deadline
from evbus.sinks._trackers.client import TrackerError

_LONGEST: Final = 300  # characters of a message
_RECONNECT_S: Final = 5.0  # the SDK pings every two seconds


class Health(logging.Handler):
    """Listens to the SDK's logger, and looks at its streamer. No text it gives has the API key."""

    def __init__(self, api_key: str | None) -> None:
        super().__init__(logging.ERROR)
        # The SDK drops what follows a `*`, which names the server.
        self._secrets = [api_key, api_key.partition("*")[0]] if api_key else []
        self._complaint: str | None = None
        self._is_failing = False  # the last batch failed, though the server may still answer a ping

    def listen(self) -> None:
        logging.getLogger("comet_ml").addHandler(self)

    def stop(self) -> None:
        logging.getLogger("comet_ml").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._complaint = self._complaint or record.getMessage()
        except (TypeError, ValueError):  # its arguments do not fit its format
            self._complaint = str(record.msg)

    def clean(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "[redacted]")
        return " ".join(text.split())[:_LONGEST].rstrip(".")

    def complaint(self) -> str | None:
        """The first error that the SDK has logged since the last call."""
        complaint, self._complaint = self._complaint, None
        return complaint and self.clean(complaint)

    def keep_failed_batches(self, experiment: Any) -> None:
        """Make a status 5xx look like a lost connection.

        The SDK drops a batch after the first, but sends it again after the second.
        """
        connection: Any = getattr(experiment, "connection", None)
        if not callable(send := getattr(connection, "_send_batch", None)):
            return

        def send_or_keep(*arguments: Any, **options: Any) -> None:
            try:
                send(*arguments, **options)
            except Exception as error:
                status = getattr(getattr(error, "response", None), "status_code", None)
                # With no status there was no answer. The errors of `requests` are `OSError`s.
                self._is_failing = status >= 500 if status else isinstance(error, OSError)
                if self._is_failing:
                    raise ConnectionError(str(error)) from None
                raise
            self._is_failing = False

        connection._send_batch = send_or_keep

    def check(self, experiment: Any) -> None:
        if streamer := _online_streamer(experiment):
            if self._is_failing or not streamer.has_connection_to_server():
                self._complaint = None  # the SDK has only logged the same outage
                raise ConnectionError("Comet cannot be reached; its SDK keeps the points")
            incidents = getattr(streamer, "retry_incidents_manager", None)  # an old SDK has none
            if incidents is not None and incidents.has_active_incidents():
                self._complaint = None
                raise ConnectionError("Comet is rate-limiting this experiment; the points wait")
        self.check_lasting_faults(experiment)

    def check_lasting_faults(self, experiment: Any) -> None:
        """Raise what waiting would not mend. `experiment` is None once the sink has ended it."""
        if _has_ended(experiment):
            raise TrackerError(
                "the Comet experiment has ended and takes no more; close the run before ending it"
            )
        if complaint := self.complaint():
            raise TrackerError(f"Comet's SDK says: {complaint}")


def end(experiment: Any, *, has_crashed: bool) -> None:
    """End the experiment, after a short wait for the SDK to notice if the server is back.

    While the SDK believes that the server is out of reach, it only writes an archive.
    """
    streamer, deadline = _online_streamer(experiment), Deadline(_RECONNECT_S)
    while streamer and not (streamer.has_connection_to_server() or deadline.passed):
        time.sleep(0.1)
    if has_crashed:
        experiment._report_experiment_error("The run failed.", has_crashed=True)
    experiment.end()
    if streamer and not streamer.has_connection_to_server():
        raise TrackerError(
            "Comet cannot be reached; send the SDK's archive with `comet upload` if it has "
            "named one, or else send the run with `evbus export`"
        )


def _online_streamer(experiment: Any) -> Any:
    streamer = None if _has_ended(experiment) else getattr(experiment, "streamer", None)
    return streamer if hasattr(streamer, "server_connection_monitor") else None


def _has_ended(experiment: Any) -> bool:
    is_over = getattr(experiment, "ended", False) or not getattr(experiment, "alive", True)
    return bool(is_over and not getattr(experiment, "disabled", False))
