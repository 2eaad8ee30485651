"""The sink that every run with a directory has: `run.json`, `metrics.jsonl` and `alerts.jsonl`."""

from __future__ import annotations

import errno
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import orjson

from evbus._core import text
from evbus._core.cause import Cause
from evbus._core.version import VERSION
from evbus._rundir import encoder, lines, lock, manifest, provenance, summary_files, trace
from evbus._rundir.summary_keeper import SummaryKeeper
from evbus._values.best import Summary
from evbus._values.rows import StepRow
from evbus.sinks._base import Note, Row, RunInfo, Sink
from evbus.sinks._files import AppendFile, replace
from evbus.sinks._rows import step_rows

_MAY_PASS: Final = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO)
_GIT_WAIT_S: Final = 1.0  # at the end of a run that was shorter than asking git
MOST_ROLLBACKS: Final = 1_000  # of an attempt, that can be undone in reading


class Record(Sink):
    """Made on the user's thread, so that a directory that cannot be used raises there."""

    NOTES: Final = ("alert", "config", "resume", "rollback")  # the kinds that it keeps

    def __init__(
        self, directory: Path, config: Mapping[str, Any], argv: list[str], world: int
    ) -> None:
        self._directory = directory
        self._lock = lock.Lock(directory)
        self._manifest = self._take_over()
        self.earlier: Mapping[str, Any] = dict(self._manifest)
        self.attempt = len(self._manifest["attempts"]) + 1
        self._this: dict[str, Any] = {"attempt": self.attempt, "started": time.time()}
        self._manifest["attempts"].append(self._this)
        for key in ("diagnosis", "error", "git"):  # the last attempt's
            self._manifest.pop(key, None)
        lines.make_utf8(directory / lines.NAME)
        lines.make_utf8(directory / lines.ALERTS)
        self._encoder = encoder.LineEncoder(self.attempt)
        self._keeper = SummaryKeeper(directory, self.attempt)
        self._asker = threading.Thread(target=self._note_code, name="evbus-git", daemon=True)
        self._metrics = AppendFile(
            directory / lines.NAME, of_lines=True, before_open=self.save, when_cut=self._tell_of_cut
        )
        self._alerts = AppendFile(directory / lines.ALERTS, of_lines=True, before_open=self.save)
        self._set(status="running", config=config, environment=_environment(argv, world))
        self._manifest["config"] = {**self.earlier.get("config", {}), **config}
        try:
            self._metrics.append(b"")
        except OSError as error:
            if error.errno not in _MAY_PASS:
                self._lock.release()
                raise _unusable(directory, error) from None

    def open(self, info: RunInfo) -> None:
        self._asker.start()

    def write(self, rows: Sequence[Row]) -> None:
        self._alerts.restore()
        self._append(step_rows(rows))

    def note(self, note: Note) -> None:
        if note.kind == "alert":
            self._add_alert(note)
        elif note.kind == "config":
            self._configure(note.data["config"])
        else:
            self._hide_from(note)

    def draft(self, rows: list[StepRow]) -> None:
        """What a step or pass that is still open holds so far, in case the process is killed."""
        path = self._directory / lines.draft_name(self.attempt)
        if rows:
            self._metrics.append(b"")  # which puts back a directory that was removed
            replace(path, [self._encoder.encode(rows)])
        else:
            path.unlink(missing_ok=True)

    def trace(self, encode: Callable[[], bytes]) -> None:
        self._metrics.append(b"")
        trace.save(self._directory, self.attempt, encode())

    def describe_training(self, training: Mapping[str, Any]) -> None:
        self._set(training=training)
        self.save()

    def diagnose(self, diagnosis: Mapping[str, Any]) -> None:
        """From any thread. It goes out with the next `save`."""
        self._set(diagnosis=diagnosis)

    def finish(self, status: str, cause: Cause | None) -> None:
        """From any thread. `close` saves it even if the rows before it cannot be written."""
        self._set(status=status, error=cause)
        self._this["ended"] = time.time()

    def close(self) -> None:
        try:
            self._append([])  # which puts back a directory that was removed
            self._keeper.save()
            if self._asker.is_alive():
                self._asker.join(_GIT_WAIT_S)
            self._note_packages()
            self.save()
            self._alerts.restore()
        finally:
            self._metrics.close()
            self._alerts.close()
            self._lock.release()

    def save(self, _: object = None) -> None:
        """Also whenever `metrics.jsonl` is opened: at the start, or after it failed or vanished."""
        self._directory.mkdir(parents=True, exist_ok=True)
        if self._lock.acquire() is False or self._has_successor():
            self._lock.release()
            raise OSError(f"another process has taken over {self._directory}")
        manifest.save(self._directory, self._manifest)

    def summaries(self) -> dict[str, Summary]:
        return self._keeper.summaries()

    def _has_successor(self) -> bool:
        """The directory was removed or moved, and another run has been there since."""
        try:
            writer = _writer(manifest.load(self._directory)["attempts"][-1])
        except (OSError, ValueError):
            return False
        return bool(writer) and writer not in map(_writer, self._manifest["attempts"])

    def _append(self, rows: list[StepRow]) -> None:
        content = self._encoder.encode(rows)
        self._keeper.add(rows, self._metrics.append(content) + len(content))

    def _tell_of_cut(self, lost: int) -> None:
        """The write is tried again, and then goes on from there."""
        self._keeper.forget()
        raise OSError(f"{lost:,} bytes of {self._metrics.path} were removed, with their points")

    def _note_code(self) -> None:
        """On a thread of its own, as git may be slow. It goes out with the next `save`."""
        self._note_packages()
        self._set(git=provenance.git())

    def _note_packages(self) -> None:
        self._manifest["packages"] = found = provenance.packages()
        if found != self.earlier.get("packages"):  # or hundreds of attempts would repeat them
            self._this["packages"] = found

    def _add_alert(self, note: Note) -> None:
        entry = {
            "kind": text.encodable(note.data["kind"]),
            "step": note.step,
            "text": text.encodable(note.data["text"]),
            "time": note.data["time"],
            "attempt": self.attempt,
        }
        self._alerts.append(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))

    def _configure(self, config: Mapping[str, Any]) -> None:
        self._this["config"] = config
        self._manifest["config"] = {**self._manifest["config"], **config}
        self.save()

    def _hide_from(self, note: Note) -> None:
        self._keeper.hide_from(note.step)
        if note.kind == "rollback":
            earlier = [
                each
                for number, each in enumerate(self._this.get("rollbacks", []))
                if number < MOST_ROLLBACKS or each["step"] < note.step
            ]
            self._this["rollbacks"] = [*earlier, {"step": note.step, "time": note.data["time"]}]
        self._this["replaces_from"] = min(note.step, self._this.get("replaces_from", note.step))
        if not note.step:
            self._manifest["config"] = self._this["config"]
        self.save()

    def _set(self, **fields: Any) -> None:
        """The top of the manifest describes the latest attempt."""
        self._this.update(fields)
        self._manifest.update(fields)

    def _take_over(self) -> manifest.Manifest:
        """The directory's manifest, once no other process is writing it."""
        directory, got = self._directory, None
        found = _load_or_new(directory)  # a folder that is refused is left untouched
        summary_files.warn_of_changes(directory, found, lambda: _last_steps(directory))
        try:
            directory.mkdir(parents=True, exist_ok=True)
            got = self._lock.acquire()
        except OSError as error:
            if error.errno not in _MAY_PASS:
                raise _unusable(directory, error) from None
        found = _load_or_new(directory)
        writer = found.get("environment", {})
        is_running = found.get("status") == "running"
        if got is False or (got is None and is_running and _is_another_process(writer)):
            who = f" (pid {writer.get('pid')} on {writer.get('host')})" if is_running else ""
            raise RuntimeError(
                f"another process{who}, or a thread of this one, is writing {directory}; stop it, "
                "or pass another directory. If both are ranks of one job, call "
                "init_process_group() first"
            )
        if is_running:
            found["attempts"][-1]["status"] = "killed"
        return found


def _writer(attempt: Mapping[str, Any]) -> object:
    environment = attempt.get("environment", {})
    return environment.get("process") or environment.get("pid")


def _last_steps(directory: Path) -> dict[str, int]:
    from evbus._rundir import summary  # and NumPy, which most runs never need

    return summary.last_steps(summary.load(directory))


def _is_another_process(writer: Mapping[str, Any]) -> bool:
    return writer.get("pid") != os.getpid() and bool(lock.is_alive(writer))


def _load_or_new(directory: Path) -> manifest.Manifest:
    """Only the manifest says which of the recorded points are hidden, so it is never guessed."""
    metrics, path = directory / lines.NAME, directory / manifest.NAME
    last_attempt = lines.last_attempt(metrics)  # first, as a writer saves the manifest first
    has_points = metrics.is_file() and metrics.stat().st_size
    try:
        found = manifest.load(directory, to_resume=True)
    except FileNotFoundError:
        if not has_points:
            return {"format": manifest.FORMAT, "status": "", "config": {}, "attempts": []}
        if not lines.is_ours(metrics):
            raise ValueError(
                f"{directory} holds another program's {lines.NAME}; pass another directory"
            ) from None
        raise ValueError(
            f"{path} is missing, so new points would be mixed with those in {lines.NAME}; "
            "restore it from a backup, or train in another directory"
        ) from None
    if last_attempt > len(found["attempts"]):
        raise ValueError(
            f"{path} lacks attempt {last_attempt}, which {lines.NAME} has; {manifest.WAY_OUT}"
        )
    return found


def _unusable(directory: Path, error: OSError) -> OSError:
    reason = f"cannot write the run directory {directory} ({error.strerror}); pass another"
    return OSError(error.errno, reason)


def _environment(argv: list[str], world: int) -> dict[str, Any]:
    torch_version = getattr(sys.modules.get("torch"), "__version__", None)
    return {
        "evbus": VERSION,
        "python": platform.python_version(),
        "torch": torch_version and str(torch_version),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "host": text.encodable(platform.node()),
        "pid": os.getpid(),
        "process": lock.identity(),
        "world_size": world,
        "argv": list(map(text.encodable, argv)),
    }
