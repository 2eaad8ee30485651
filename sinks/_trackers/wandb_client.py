"""The calls to W&B's SDK."""

from __future__ import annotations

import html
import importlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from evbus._core.media import Audio, Histogram, Image, Media, Text
from evbus.sinks._media import png, wav
from evbus.sinks._trackers import sdks
from evbus.sinks._trackers.client import Client, Start, TrackerError, Values
from evbus.sinks._trackers.sdks import STATUS
from evbus.sinks._trackers.wandb_health import Health

_STEP: Final = "evbus/step"
_EXIT_CODES: Final = {"failed": 1, "killed": 1, "interrupted": 255}  # as the SDK's exit hooks
_MAY_PASS: Final = ("CommError", "ServicePollForTokenError")  # a signal can end a start too
_NO_SERVICE: Final = ("HandleAbandonedError", "MailboxClosedError")
_MOST_BINS: Final = 512
# What a name may not have: `define_metric` takes `*` for a glob, names such as `_step` are W&B's
# own, and the name of an item of media becomes part of a file's path.
_REFUSED: Final = re.compile(r"[*\\\x00-\x1f\ud800-\udfff]|^[_/]|\.(?=\.)")
# What these collect would describe the child process, and not the program.
_SWITCHED_OFF: Final = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "save_code": False,
    "silent": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandBClient(Client):
    TITLE = "W&B"

    def __init__(self, arguments: Mapping[str, Any], run: Any) -> None:
        """With `arguments` for `wandb.init`, or with the program's own `run`."""
        self._arguments, self._run, self.is_given = arguments, run, run is not None

    def connect(self, start: Start) -> str:
        self._charted: set[str] = set()
        if not self.is_given:
            try:
                self._run = self._start(start)
            except Exception as error:
                may_pass = type(error).__name__ in _MAY_PASS or isinstance(error, OSError)
                message = f"W&B did not start the run: {self.reason(error)}"
                raise (ConnectionError if may_pass else TrackerError)(message) from None
        self._run.define_metric(_STEP, hidden=True)
        self._health = Health(self._run)
        earlier = [] if self.is_given else list(self._run.summary.keys())
        if _STEP in earlier:  # a resume forgets the axes of the charts that are there
            for key in earlier:
                if key not in (_STEP, STATUS) and not key.startswith("_"):
                    self._charted_key(key)
        return str(self._run.id)

    def _start(self, start: Start) -> Any:
        sdk, arguments = importlib.import_module("wandb"), dict(self._arguments)
        arguments["id"] = arguments["id"] or start.earlier_id
        arguments["dir"] = arguments["dir"] or (start.directory and str(start.directory))
        resume = "allow" if arguments["id"] else None
        return sdk.init(**arguments, resume=resume, settings=sdk.Settings(**_SWITCHED_OFF))

    def send_config(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(dict(config), allow_val_change=True)

    def send_values(self, rows: Sequence[Values]) -> None:
        for step, time, values in rows:
            charted = {self._charted_key(name): value for name, value in values.items()}
            self._run.log({**charted, _STEP: step, "_timestamp": time})

    def send_media(self, name: str, media: Media, step: int) -> None:
        try:
            with tempfile.TemporaryDirectory() as folder:  # `log` copies the file
                if (item := _converted(media, Path(folder))) is not None:
                    self._run.log({self._charted_key(name): item, _STEP: step})
        except Exception as error:
            raise TrackerError(f"W&B did not take {name!r}: {self.reason(error)}") from None

    def _charted_key(self, name: str) -> str:
        """The name as W&B takes it, with our step as the axis of its chart.

        W&B drops a row whose own step does not rise, so our step is logged as a metric. The axis is
        set name by name, as a glob would also change the program's own charts.
        """
        key = sdks.acceptable_name(name, _REFUSED, is_taken=name in (_STEP, STATUS))
        if key not in self._charted:
            self._run.define_metric(key, step_metric=_STEP, step_sync=False)
            self._charted.add(key)
        return key

    def check(self) -> None:
        if not self.is_given:
            self._run.status()  # which raises if the service has gone
        self._health.check()

    def is_death(self, error: Exception) -> bool:
        """W&B's service ends on SIGTERM and SIGINT, which a scheduler sends to every process."""
        is_gone = isinstance(error, ConnectionError) or type(error).__name__ in _NO_SERVICE
        return is_gone and not self.is_given

    def disconnect(self, status: str | None, time: float) -> None:
        if status is not None:
            self._run.summary[STATUS] = status
        if not self.is_given:
            status = status or self._run.summary.get(STATUS)
            self._run.finish(exit_code=_EXIT_CODES.get(status or "", 0))
            importlib.import_module("wandb").teardown()  # which waits for its files to be closed
        self._health.check_lasting_faults()


def _converted(media: object, folder: Path) -> Any:
    """The media as W&B's own type, or None for an empty histogram.

    It goes through files: given arrays, the SDK rescales an image and needs a package for sound.
    """
    sdk = importlib.import_module("wandb")
    if isinstance(media, Image):
        (path := folder / "image.png").write_bytes(png(media))
        return sdk.Image(str(path), caption=media.caption)
    if isinstance(media, Audio):
        (path := folder / "clip.wav").write_bytes(wav(media))
        return sdk.Audio(str(path), sample_rate=media.sample_rate, caption=media.caption)
    if isinstance(media, Text):
        page = f'<meta charset="utf-8"><pre>{html.escape(media.text)}</pre>'
        (path := folder / "text.html").write_text(page, "utf-8", "replace")
        return sdk.Html(str(path), inject=False)
    if isinstance(media, Histogram):
        edges, counts, *_ = media.buckets()
        if any(counts):
            stride = -(-len(counts) // _MOST_BINS)
            merged = [sum(counts[at : at + stride]) for at in range(0, len(counts), stride)]
            return sdk.Histogram(np_histogram=(merged, [*edges[:-1:stride], edges[-1]]))
    return None
