"""Loading, checking and saving `run.json`, which the code calls the manifest."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import orjson

from evbus.sinks._files import replace

FORMAT: Final = 1
NAME: Final = "run.json"
WAY_OUT: Final = "repair it or restore it from a backup, or train in another directory"
_LATEST_TIME: Final = 1e10  # in the year 2286

Manifest = dict[str, Any]


def load(directory: Path, *, to_resume: bool = False) -> Manifest:
    """The manifest, or an error that says why `directory` cannot be opened as a run.

    Each key of `_IS_VALID`, and each `started` and `ended`, is absent or of its type. A damaged
    config or environment reads as empty, unless the manifest is loaded `to_resume` the run.
    """
    path = directory / NAME
    try:
        manifest = json.loads(path.read_bytes())  # which knows byte order marks
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(_no_run(directory)) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); {WAY_OUT}") from None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"{directory} is in format {version}, and this evbus reads up to format {FORMAT}; "
            "upgrade evbus-ml"
        )
    attempts = manifest.get("attempts") if version == FORMAT else None
    if not (isinstance(attempts, list) and attempts and all(type(a) is dict for a in attempts)):
        raise ValueError(f"{directory} is not an evbus run: its {NAME} is another program's")
    for part in manifest, *attempts:
        for key in part.keys() & _IS_VALID.keys():
            if _IS_VALID[key](part[key]):
                continue
            if to_resume or key not in ("config", "environment"):
                raise ValueError(f"{path} has a damaged {key}; {WAY_OUT}")
            part[key] = {}  # the points can be read without it
        for key in part.keys() & {"started", "ended"}:  # these are only shown, so can go
            if not (_is_number(part[key]) and 0 < part[key] < _LATEST_TIME):
                del part[key]
    return dict(manifest)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < 1e300


def _is_rollback(value: object) -> bool:
    return isinstance(value, dict) and all(_is_number(value.get(key)) for key in ("step", "time"))


def _is_training(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(curves := value.get("curves"), list):
        return False
    return all(isinstance(name, str) for name in curves) and _is_number(value.get("first_step"))


# The keys that a resume or a reader depends on.
_IS_VALID: Final[dict[str, Callable[[Any], bool]]] = {
    "status": lambda value: isinstance(value, str),
    "config": lambda value: isinstance(value, dict),
    "environment": lambda value: isinstance(value, dict),
    "training": _is_training,
    "replaces_from": _is_number,
    "rollbacks": lambda value: isinstance(value, list) and all(map(_is_rollback, value)),
}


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
