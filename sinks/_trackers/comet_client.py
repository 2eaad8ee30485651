"""The calls to Comet's SDK."""

from __future__ import annotations

import importlib
import shutil
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Final

from evbus._core.media import Media
from evbus.sinks._trackers import comet_health
from evbus.sinks._trackers.client import Client, Start, TrackerError, Values
from evbus.sinks._trackers.comet_settings import Settings
from evbus.sinks._trackers.sdks import STATUS

_LONGEST_NAME: Final = 100
_EMPTY_ZIP_BYTES: Final = 22
# What these collect would describe the child process, and not the program.
_SWITCHED_OFF: Final = (
    "auto_log_co2",
    "auto_metric_logging",
    "auto_output_logging",
    "auto_param_logging",
    "log_code",
    "log_env_details",
    "log_git_metadata",
    "log_git_patch",
    "log_graph",
    "parse_args",
)


class CometClient(Client):
    TITLE = "Comet"
    ENVIRONMENT: ClassVar = {
        "COMET_DISABLE_AUTO_LOGGING": "1",
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_MESSAGE_BATCH_PARAMETERS_INTERVAL": "2",  # seconds; by default a config waits 60
    }

    def __init__(self, settings: Settings | None, experiment: Any) -> None:
        """With `settings` to start an experiment, or with the program's own `experiment`."""
        self._settings, self._experiment = settings, experiment
        self.is_given = experiment is not None

    def connect(self, start: Start) -> str:
        if self._settings is None:
            api_key = getattr(self._experiment, "api_key", None)
            self._health = comet_health.Health(api_key if isinstance(api_key, str) else None)
            self._health.listen()
            return ""
        self._health = comet_health.Health(self._settings.api_key)
        try:
            self._experiment = experiment = self._start(self._settings, start)
        except Exception as error:
            reason = self.reason(error)
            is_final = type(error).__name__ in ("ExperimentNotFound", "InvalidExperimentMode")
        else:
            if experiment.alive or experiment.disabled:
                self._health.keep_failed_batches(experiment)
                return str(experiment.get_key())
            shutil.rmtree(experiment.tmpdir, ignore_errors=True)
            reason, is_final = self._health.complaint() or "the SDK gave no reason", False
        is_final = is_final or "API key" in reason or "InvalidAPIKey" in reason
        message = f"Comet did not start the experiment: {reason}"
        raise TrackerError(message) if is_final else ConnectionError(message)

    def _start(self, settings: Settings, start: Start) -> Any:
        sdk = importlib.import_module("comet_ml")
        self._health.listen()
        archives = settings.offline_directory or (start.directory and start.directory / "comet")
        if archives and start.earlier_id and not settings.online:
            for archive in Path(archives).glob(f"{start.earlier_id}*.zip"):
                if archive.stat().st_size <= _EMPTY_ZIP_BYTES:  # its process died
                    archive.unlink()
        return sdk.start(
            api_key=settings.api_key,
            workspace=settings.workspace,
            project_name=settings.project,
            experiment_key=start.earlier_id or settings.experiment_key,
            mode="get_or_create" if start.earlier_id else settings.mode,
            online=settings.online,
            experiment_config=sdk.ExperimentConfig(
                name=settings.name,
                offline_directory=archives and str(archives),
                display_summary_level=0,
                **dict.fromkeys(_SWITCHED_OFF, False),
            ),
        )

    def send_config(self, config: Mapping[str, Any]) -> None:
        self._experiment.log_parameters({_shortened(k): v for k, v in config.items()})

    def send_values(self, rows: Sequence[Values]) -> None:
        experiment = self._experiment
        messages = sys.modules.get("comet_ml.messages")
        for step, time, values in rows:
            if messages is None or not hasattr(type(experiment), "_enqueue_message"):
                experiment.log_metrics({_shortened(k): v for k, v in values.items()}, step=step)
            elif experiment.alive:
                # `log_metrics` would stamp the time of sending, and move the experiment's own step.
                for name, value in values.items():
                    message = messages.MetricMessage(timestamp=int(time * 1000))
                    message.set_metric(_shortened(name), float(value), step=int(step))
                    experiment._enqueue_message(message)

    def send_media(self, name: str, media: Media, step: int) -> None:
        from evbus.sinks._trackers import comet_media  # which loads NumPy

        comet_media.send(self._experiment, _shortened(name), media, step)

    def check(self) -> None:
        self._health.check(self._experiment)

    def disconnect(self, status: str | None, time: float) -> None:
        experiment = self._experiment
        try:
            if status is not None:
                experiment.log_other(STATUS, status)
            if self._settings is None:
                self._health.check_lasting_faults(experiment)
                return
            comet_health.end(experiment, has_crashed=status == "failed")
            self._health.check_lasting_faults(None)
        finally:
            self._health.stop()

    def reason(self, error: BaseException) -> str:
        return self._health.clean(f"{type(error).__name__}: {error}")


def _shortened(name: str) -> str:
    """Comet cuts long names, so that two of them could become one."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:45]}~{zlib.crc32(name.encode(errors='replace')):08x}~{name[-45:]}"
