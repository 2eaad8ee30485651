"""A tracker for Hugging Face Accelerate."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from accelerate.state import PartialState
from accelerate.tracking import GeneralTracker

from evbus import Run, Text
from evbus.integrations._driver import Driver, Target, is_in_loop, unrecorded_run, warn_if_unended

__all__ = ["EvbusTracker"]


class EvbusTracker(GeneralTracker):
    """Pass it as `Accelerator(log_with=EvbusTracker("runs/first"))`.

    Args:
        run: A directory, or a `Run`, which is left open.
        **arguments: `Run`'s, for a directory.
    """

    name = "evbus"
    requires_logging_directory = False
    main_process_only = True

    def __init__(self, run: Target, **arguments: Any) -> None:
        super().__init__()
        if not isinstance(run, Run) and arguments.setdefault("ranks", "local") != "local":
            raise ValueError(
                f"ranks={arguments['ranks']!r} would wait for ranks that never log, as Accelerate "
                "tracks on the main process only; leave it out, or pass a Run that all ranks open"
            )
        self._driver = Driver(run, **arguments)
        self._is_given = isinstance(run, Run)
        self._stand_in: Run | None = None
        self._has_ended = False

    @property
    def tracker(self) -> Run:
        """The run. Other processes must not open its directory, so theirs writes nothing."""
        if self._is_given or PartialState().is_main_process:
            warn_if_unended(self._driver, "end_training()")
            return self._driver.run
        if self._stand_in is None:
            self._stand_in = unrecorded_run()
        return self._stand_in

    def start(self) -> None:
        if self._has_ended:
            self._has_ended = False
            self._driver.train_from()
        _ = self.tracker  # a bad directory raises here, not at the first log

    def store_init_configuration(self, values: object) -> None:
        self.tracker.update_config(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """`options` are `Run.log`'s, from `log_kwargs={"evbus": {...}}`."""
        if isinstance(values, Mapping) and str in map(type, values.values()):
            values = {k: Text(v) if isinstance(v, str) else v for k, v in values.items()}
        if self._has_ended and not is_in_loop(self._driver):
            self._driver.log(values, step, **options)
            if not self._is_given:  # no later call is sure to come
                self._driver.close()
        else:
            self.tracker.log(values, step, **options)

    def finish(self) -> None:
        self._driver.close(sys.exc_info()[1])  # `end_training()` may be in a `finally` block
        self._has_ended = self._is_given or PartialState().is_main_process
        self._driver.evaluate_at(None)
