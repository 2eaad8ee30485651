"""The sink that every run with a directory has: `run.json`, `metrics.jsonl` and `alerts.jsonl`."""

from __future__ import annotations

import contextlib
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

# These may go away, so a run starts in spite of them, and its writes are tried again.
_TEMPORARY_ERRORS: Final = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO)
_GIT_WAIT_S: Final = 1.0  # for git, when a run ends before it has answered
MOST_ROLLBACKS: Final = 1_000  # an attempt's first rollbacks, which `read` can undo


class Record(Sink):
    """It is made on the user's thread, so that a directory that cannot be used raises there.

    After that, its methods run on the sink's thread unless they say otherwise.
    """

    NOTES: Final = ("alert", "config", "resume", "rollback")  # the kinds that it keeps

    def __init__(
        self, directory: Path, config: Mapping[str, Any], argv: list[str], world: int
    ) -> None:
        self._directory = directory
        self._lock = lock.Lock(directory)
        self._manifest = self._take_over()
        self.earlier: Mapping[str, Any] = dict(self._manifest)
        self.attempt = len(self._manifest["attempts"]) + 1
        self._entry: dict[str, Any] = {"attempt": self.attempt, "started": time.time()}
        self._manifest["attempts"].append(self._entry)
        for key in ("diagnosis", "error", "git"):  # these were the previous attempt's
            self._manifest.pop(key, None)
        lines.make_utf8(directory / lines.NAME)
        lines.make_utf8(directory / lines.ALERTS)
        self._encoder = encoder.LineEncoder(self.attempt)
        self._keeper = SummaryKeeper(directory, self.attempt)
        self._git_thread = threading.Thread(target=self._note_code, name="evbus-git", daemon=True)
        self._metrics = AppendFile(
            directory / lines.NAME, of_lines=True, before_open=self.save, when_cut=self._tell_of_cut
        )
        self._alerts = AppendFile(directory / lines.ALERTS, of_lines=True, before_open=self.save)
        self._set(status="running", config=config, environment=_environment(argv, world))
        self._manifest["config"] = {**self.earlier.get("config", {}), **config}
        try:
            self._ensure_files()
        except OSError as error:
            if error.errno not in _TEMPORARY_ERRORS:
                self._lock.release()
                raise _unusable(directory, error) from None

    def open(self, info: RunInfo) -> None:
        self._git_thread.start()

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
        """Save what an open step or pass holds so far, in case of a kill. No rows remove it."""
        path = self._directory / lines.draft_name(self.attempt)
        if rows:
            self._ensure_files()
            replace(path, [self._encoder.encode(rows)])
        else:
            path.unlink(missing_ok=True)

    def trace(self, encode: Callable[[], bytes]) -> None:
        self._ensure_files()
        # A disk that fails is reported for `metrics.jsonl`, whose rows must not wait behind this.
        with contextlib.suppress(OSError):
            replace(self._directory / trace.name(self.attempt), [encode()])

    def describe_training(self, training: Mapping[str, Any]) -> None:
        self._set(training=training)
        self.save()

    def diagnose(self, diagnosis: Mapping[str, Any]) -> None:
        """Any thread may call this. The next `save` writes the diagnosis."""
        self._set(diagnosis=diagnosis)

    def finish(self, status: str, cause: Cause | None) -> None:
        """Any thread may call this. `close` saves the status even if rows cannot be written."""
        self._set(status=status, error=cause)
        self._entry["ended"] = time.time()

    def close(self) -> None:
        try:
            self._append([])  # which puts back a directory that was removed
            self._keeper.save()
            if self._git_thread.is_alive():
                self._git_thread.join(_GIT_WAIT_S)
            self._note_packages()
            self.save()
            self._alerts.restore()
        finally:
            self._metrics.close()
            self._alerts.close()
            self._lock.release()

    def save(self, _: object = None) -> None:
        """Write `run.json`. The argument is there because a worker passes one to each job.

        This also runs whenever `metrics.jsonl` is opened: at the start, or after it failed or
        vanished.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        if self._lock.acquire() is False or self._has_successor():
            self._lock.release()
            raise OSError(f"another process has taken over {self._directory}")
        manifest.save(self._directory, self._manifest)

    def summaries(self) -> dict[str, Summary]:
        return self._keeper.summaries()

    def _ensure_files(self) -> None:
        """Open `metrics.jsonl`, which also makes the directory and `run.json` if they are gone."""
        self._metrics.append(b"")

    def _has_successor(self) -> bool:
        """Whether another run has used this path since our directory was removed or moved."""
        try:
            writer = _writer(manifest.load(self._directory)["attempts"][-1])
        except (OSError, ValueError):
            return False
        return bool(writer) and writer not in map(_writer, self._manifest["attempts"])

    def _append(self, rows: list[StepRow]) -> None:
        content = self._encoder.encode(rows)
        self._keeper.add(rows, self._metrics.append(content) + len(content))

    def _tell_of_cut(self, lost: int) -> None:
        """Report that someone has shortened the file. The retry then appends at its new end."""
        self._keeper.forget()
        raise OSError(f"{lost:,} bytes of {self._metrics.path} were removed, with their points")

    def _note_code(self) -> None:
        """This runs on a thread of its own, as git may be slow. The next `save` writes it."""
        self._note_packages()
        self._set(git=provenance.git())

    def _note_packages(self) -> None:
        self._manifest["packages"] = found = provenance.packages()
        self._entry["packages"] = found
        if found == self.earlier.get("packages"):  # or hundreds of attempts would repeat them
            self._entry.pop("packages", None)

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
        self._entry["config"] = config
        self._manifest["config"] = {**self._manifest["config"], **config}
        self.save()

    def _hide_from(self, note: Note) -> None:
        """Record a resume or a rollback, which hides the points from its step on."""
        self._keeper.hide_from(note.step)
        if note.kind == "rollback":
            # Beyond the limit, drop the rollbacks that hide nothing that this one does not.
            earlier = [
                each
                for number, each in enumerate(self._entry.get("rollbacks", []))
                if number < MOST_ROLLBACKS or each["step"] < note.step
            ]
            self._entry["rollbacks"] = [*earlier, {"step": note.step, "time": note.data["time"]}]
        self._entry["replaces_from"] = min(note.step, self._entry.get("replaces_from", note.step))
        if not note.step:  # a restart, which also hides the earlier attempts' config
            self._manifest["config"] = self._entry["config"]
        self.save()

    def _set(self, **fields: Any) -> None:
        """Set them in this attempt's entry and at the top, which describes the latest attempt."""
        self._entry.update(fields)
        self._manifest.update(fields)

    def _take_over(self) -> manifest.Manifest:
        """Lock the directory and give its manifest, or raise if another process is writing it."""
        directory, has_lock = self._directory, None
        found = _load_or_new(directory)  # a folder that is refused is left untouched
        summary_files.warn_of_changes(directory, found, lambda: _last_steps(directory))
        try:
            directory.mkdir(parents=True, exist_ok=True)
            has_lock = self._lock.acquire()
        except OSError as error:
            if error.errno not in _TEMPORARY_ERRORS:
                raise _unusable(directory, error) from None
        found = _load_or_new(directory)  # again, as it may have changed before the lock was ours
        writer = found.get("environment", {})
        is_running = found.get("status") == "running"
        if has_lock is False or (has_lock is None and is_running and _is_another_process(writer)):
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
    """The directory's manifest, or a new one if the directory has no points.

    Only the manifest says which of the recorded points are hidden, so a lost one is never guessed.
    """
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
