"""`SummaryWriter`: torch's interface and torch's files, with the work off the training thread."""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from evbus._values import scalars
from evbus.compat._torch_encoded import TorchEncodedMethods

if TYPE_CHECKING:
    from evbus.compat._event_stream import EventStream, FileWriter

W = TypeVar("W", bound="SummaryWriter")

_opening = threading.RLock()


class SummaryWriter(TorchEncodedMethods):
    """A drop-in for `torch.utils.tensorboard.SummaryWriter`. Scalars need no torch.

    Data reaches a local file within a second, so `flush_secs` matters only for a URL.
    `max_queue` is accepted and unused: the backlog is bounded in bytes. Nothing is lost at exit or
    on SIGTERM without `close()`. A forked child that writes gets event files of its own.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        # Loaded here, with TensorBoard: importing `evbus.compat` stays light.
        from evbus.compat._event_files import is_url

        if not log_dir:
            name = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
            log_dir = os.path.join("runs", name)
        self.log_dir: Any = log_dir
        self.purge_step = purge_step
        self.max_queue = max_queue
        self.flush_secs = flush_secs
        self.filename_suffix = filename_suffix
        self._base = "" if is_url(str(log_dir)) or os.path.isabs(str(log_dir)) else os.getcwd()
        self._stream: Any = None
        self._open(is_first=True)

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """The value is read now: a number, or a tensor or array of one element."""
        if type(scalar_value) is not float:
            scalar_value = _number(tag, scalar_value)
        if not isinstance(tag, (str, bytes)):
            raise TypeError(f"the tag {scalars.brief(tag)} is not text; pass a str")
        stream = self._open()
        if new_style:
            stream.add_tensor_scalar(tag, scalar_value, global_step, walltime, double_precision)
        else:
            stream.add_scalar(stream.main, tag, scalar_value, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Each key is a run of its own, in the subdirectory `<main_tag>_<key>`."""
        stream, prefix = self._open(), "/" + main_tag.replace("/", "_") + "_"
        walltime = time.time() if walltime is None else walltime
        for key, value in tag_scalar_dict.items():
            number, writer = _number(main_tag, value), stream.writer(prefix + key)
            stream.add_scalar(writer, main_tag, number, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """They make a run of their own, in the subdirectory `run_name` (by default, the time)."""
        from torch.utils.tensorboard import summary

        if type(hparam_dict) is not dict or type(metric_dict) is not dict:
            kinds = f"{type(hparam_dict).__name__} and {type(metric_dict).__name__}"
            raise TypeError(f"hparam_dict and metric_dict are {kinds}; pass two plain dicts")
        encoders: Any = summary
        summaries = [*encoders.hparams(hparam_dict, metric_dict, hparam_domain_discrete)]
        summaries += [encoders.scalar(tag, _number(tag, v)) for tag, v in metric_dict.items()]
        stream = self._open()
        log_dir = os.path.join(stream.main.get_logdir(), run_name or str(time.time()))
        writer = stream.new_writer(log_dir, os.path.join(self._base, log_dir))
        for each in summaries:
            writer.add_summary(each, global_step)

    def get_logdir(self) -> Any:
        return self.log_dir

    @property
    def file_writer(self) -> FileWriter | None:
        return None if self._stream is None else self._get_file_writer()

    @property
    def all_writers(self) -> dict[str, FileWriter] | None:
        return None if self._stream is None else self._open().writers

    def flush(self) -> None:
        """Wait, for at most 30 seconds, until all that was added is in the files."""
        if stream := self._stream:
            stream.flush()

    def close(self) -> None:
        """Flush, and end the threads. Adding more afterwards starts a new event file."""
        if stream := self._stream:
            stream.close()
            self._stream = None

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.close()

    def __del__(self) -> None:
        if stream := vars(self).get("_stream"):
            stream.abandon()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a spawned process, opens files of its own if it is written to."""
        return {**vars(self), "_stream": None, "_encoder": None}

    def _get_file_writer(self) -> FileWriter:
        return self._open().main

    def _open(self, *, is_first: bool = False) -> EventStream:
        """The stream. A new one is made at the start, after `close`, and in a forked child."""
        stream: EventStream | None = self._stream
        if stream is not None and not stream.is_copy:
            return stream
        from evbus.compat._background import close_abandoned
        from evbus.compat._event_stream import EventStream

        close_abandoned()
        with _opening:
            if self._stream is stream:  # or another thread was first
                log_dir = str(self.log_dir)
                directory = os.path.join(self._base, log_dir)
                stream = EventStream(log_dir, directory, self.filename_suffix, self.flush_secs)
                if is_first:
                    stream.create()
                stream.start()
                if self.purge_step is not None:
                    stream.main._purge(self.purge_step)
                self._stream, self.purge_step = stream, None
        return self._open()


def _number(tag: str, value: Any) -> float:
    """torch also takes a number spelled as text, and a meta tensor, which holds none."""
    try:
        return float(value) if isinstance(value, str) else scalars.scalar(value)
    except Exception as error:
        if getattr(value, "is_meta", False) and value.numel() == 1:
            return math.nan
        raise ValueError(f"cannot add the scalar {tag!r}: {scalars.explain(error)}") from None


def _in_forked_child() -> None:
    global _opening
    _opening = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
