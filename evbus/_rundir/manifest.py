"""`run.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Final

import orjson

from evbus.sinks._files import replace

FORMAT: Final = 1
NAME: Final = "run.json"

Manifest = dict[str, Any]


def load(directory: Path) -> Manifest:
    """The manifest, or an error that says why `directory` cannot be opened as a run."""
    path = directory / NAME
    try:
        manifest = json.loads(path.read_bytes())  # which knows byte order marks
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(_no_run(directory)) from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); repair it or move it away") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"{directory} is in format {version}, and this evbus reads up to format {FORMAT}; "
            "upgrade evbus-ml"
        )
    attempts = manifest.get("attempts") if version == FORMAT else None
    if not (isinstance(attempts, list) and attempts and all(type(a) is dict for a in attempts)):
        raise ValueError(f"{directory} is not an evbus run: its {NAME} is another program's")
    return dict(manifest)


def save(directory: Path, manifest: Manifest) -> None:
    option = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    replace(directory / NAME, [orjson.dumps(manifest, option=option)], durable=True)


def _no_run(directory: Path) -> str:
    if not directory.exists():
        return (
            f"{directory} is not an evbus run: it does not exist; pass the directory given to Run"
        )
    if not directory.is_dir():
        return f"{directory} is a file, not an evbus run; pass the run's directory"
    inside = min(directory.glob(f"*/{NAME}"), default=None)
    fix = f"did you mean {inside.parent}?" if inside else "pass the directory given to Run"
    return f"{directory} is not an evbus run: it has no {NAME}; {fix}"
