"""The calls to MLflow's SDK."""

from __future__ import annotations

import importlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Final

from evbus._core.media import Audio, Histogram, Image, Media, Text
from evbus._core.text import encodable
from evbus.sinks._media import png, wav
from evbus.sinks._trackers import sdks
from evbus.sinks._trackers.client import Client, Start, TrackerError, Values

_CHANGED_PREFIX: Final = "evbus/config/"
_STATES: Final = {"finished": "FINISHED", "failed": "FAILED"}  # any other is KILLED
_PARAMS_PER_REQUEST: Final = 25  # of the 100 allowed, so that long ones stay under 1 MB
_LONGEST_VALUE: Final = 6000
# MLflow takes a name for a path, which must be relative and in its normal form.
_REFUSED: Final = re.compile(r"[^\w.\- /]|^[./]|/\Z|(?<=/)[./]")


@dataclass
class MLflowClient(Client):
    TITLE = "MLflow"
    ENVIRONMENT: ClassVar = {
        "MLFLOW_CONFIGURE_LOGGING": "false",
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        # The sink does the retrying. The SDK would sleep for minutes, long after a server is back.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    }

    uri: str | None = field(repr=False)
    experiment: str | None
    experiment_id: str | None
    run_id: str | None
    name: str | None
    is_given: bool

    def connect(self, start: Start) -> str:
        with self._translating_errors("start the run"):
            sdk = importlib.import_module("mlflow")
            self._entities, self._client = sdk.entities, sdk.MlflowClient(self.uri)
            run = self._find(start.earlier_id) or self._create(start)
        self._id = str(run.info.run_id)
        self._old_status, self._old_end_time = run.info.status, run.info.end_time
        self._is_reopened = False
        self._params: dict[str, str] = dict(run.data.params)
        self._tagged = set(run.data.tags)
        return self._id

    def _find(self, earlier_id: str | None) -> Any:
        if self.run_id:
            return self._client.get_run(self.run_id)
        try:
            run = earlier_id and self._client.get_run(earlier_id)
        except Exception as error:
            if _code(error) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self, start: Start) -> Any:
        client, experiment_id = self._client, self.experiment_id
        if self.experiment or not experiment_id:
            name = self.experiment or "Default"
            if client.get_experiment_by_name(name) is None:
                try:
                    client.create_experiment(name)
                except Exception as error:
                    if _code(error) != "RESOURCE_ALREADY_EXISTS":  # another job was first
                        raise
            experiment_id = client.get_experiment_by_name(name).experiment_id
        name = encodable(self.name or start.name or "evbus")
        return client.create_run(experiment_id, int(start.time * 1000), run_name=name)

    def send_config(self, config: Mapping[str, Any]) -> None:
        """A parameter cannot change, so a later value is a tag."""
        entries = list(config.items())
        for first in range(0, len(entries), _PARAMS_PER_REQUEST):
            params, tags = {}, {}
            for name, value in entries[first : first + _PARAMS_PER_REQUEST]:
                key = sdks.acceptable_name(name, _REFUSED)
                text = encodable(str(value))[:_LONGEST_VALUE]
                if key not in self._params:
                    params[key] = text
                elif self._params[key] != text or _CHANGED_PREFIX + key in self._tagged:
                    tags[_CHANGED_PREFIX + key] = text
            self._log(
                "the config",
                params=[self._entities.Param(*entry) for entry in params.items()],
                tags=[self._entities.RunTag(*entry) for entry in tags.items()],
            )
            self._params.update(params)
            self._tagged.update(tags)

    def send_values(self, rows: Sequence[Values]) -> None:
        metric = self._entities.Metric
        metrics = [
            metric(sdks.acceptable_name(name, _REFUSED), float(value), int(time * 1000), int(step))
            for step, time, values in rows
            for name, value in values.items()
        ]
        self._log("metrics", metrics=metrics)

    def send_media(self, name: str, media: Media, step: int) -> None:
        try:
            with tempfile.TemporaryDirectory() as folder:
                for suffix, content in _files(media):
                    (path := Path(folder, f"{step:08}{suffix}")).write_bytes(content)
                    place = f"media/{sdks.acceptable_name(name, _REFUSED)}"
                    self._client.log_artifact(self._id, str(path), place)
        except Exception as error:
            # A store of artifacts may fail for good, so the item waits only if the server is out
            # of reach too. In that case this call raises `ConnectionError`.
            with self._translating_errors(f"take {name!r}"):
                self._client.get_run(self._id)
            raise TrackerError(f"MLflow did not take {name!r}: {self.reason(error)}") from None

    def disconnect(self, status: str | None, time: float) -> None:
        with self._translating_errors("end the run"):
            if status is None:
                if self._is_reopened:
                    self._client.set_terminated(self._id, self._old_status, self._old_end_time)
                return
            self._client.set_tag(self._id, sdks.STATUS, status, synchronous=True)
            if not self.is_given:
                state = _STATES.get(status, "KILLED")
                self._client.set_terminated(self._id, state, int(time * 1000))

    def _log(self, what: str, **batch: list[Any]) -> None:
        with self._translating_errors(f"take {what}"):
            if self._old_status != "RUNNING" and not (self.is_given or self._is_reopened):
                self._client.update_run(self._id, status="RUNNING")
                self._is_reopened = True
            self._client.log_batch(self._id, **batch, synchronous=True)

    @contextmanager
    def _translating_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"MLflow did not {what}: {self.reason(error)}"
            raise (ConnectionError if _may_pass(error) else TrackerError)(message) from None


def _code(error: Exception) -> object:
    return getattr(error, "error_code", None)


def _may_pass(error: Exception) -> bool:
    """Whether a later try may work. The SDK reports a lost connection as an internal error."""
    passing = ("INTERNAL_ERROR", "REQUEST_LIMIT_EXCEEDED", "TEMPORARILY_UNAVAILABLE")
    return isinstance(error, OSError) or _code(error) in passing


def _files(media: object) -> Iterator[tuple[str, bytes]]:
    if isinstance(media, Image | Audio):
        yield (".png", png(media)) if isinstance(media, Image) else (".wav", wav(media))
        if media.caption:
            yield ".caption.txt", media.caption.encode(errors="replace")
    elif isinstance(media, Histogram):
        edges, counts, *_ = media.buckets()
        yield ".json", json.dumps({"edges": edges, "counts": counts}).encode()
    elif isinstance(media, Text):
        yield ".txt", media.text.encode(errors="replace")
