"""The `evbus` command in this process, on a terminal or a pipe, and runs for it to read."""

import io
import json
import sys

import pytest

from evbus._cli import main

HOSTILE = "[bold]\x1b[2J\x1b]0;x\x07\u202e\n漢字"


class Output(io.TextIOWrapper):
    def __init__(self, encoding, terminal):
        super().__init__(io.BytesIO(), encoding, write_through=True)
        self.isatty = lambda: terminal

    def text(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.fixture
def command(monkeypatch):
    """Gives the exit status, stdout and stderr."""

    def call(*arguments, encoding="utf-8", terminal=False, columns=80):
        out, err = Output(encoding, terminal), Output("utf-8", terminal)
        with monkeypatch.context() as patch:
            for name, value in {"COLUMNS": columns, "LINES": 24, "TERM": "xterm"}.items():
                patch.setenv(name, str(value))
            patch.delenv("NO_COLOR", raising=False)
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", err)
            return main(list(map(str, arguments))), out.text(), err.text()

    return call


def write(directory, rows, alerts=(), **manifest):
    directory.mkdir(parents=True, exist_ok=True)
    attempt = {"status": "finished", **manifest}
    (directory / "run.json").write_text(json.dumps({"format": 1, "attempts": [attempt], **attempt}))
    lines = [{"_step": n, "_time": n, "_attempt": 1, **row} for n, row in enumerate(rows, 1)]
    alerts = [{"step": 1, "time": 1, "attempt": 1, **alert} for alert in alerts]
    for name, entries in ("metrics.jsonl", lines), ("alerts.jsonl", alerts):
        text = "".join(json.dumps(entry, separators=",:") + "\n" for entry in entries)
        (directory / name).write_text(text)
    return directory
