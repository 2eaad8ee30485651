"""Checks and names that the trackers share. Nothing here imports an SDK."""

from __future__ import annotations

import importlib.util
import re
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from evbus._core.warn import warn

STATUS: Final = "evbus/status"

_OLDEST: Final = {"comet_ml": (3, 47), "mlflow": (2, 9), "wandb": (0, 19)}  # seen to work
_LONGEST_NAME: Final = 200


def is_installed(package: str) -> bool:
    """W&B leaves a folder `wandb` wherever it runs. That can be imported, but has no origin."""
    if package in sys.modules:
        return getattr(sys.modules[package], "__file__", None) is not None
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def require(package: str, *, extra: str) -> None:
    if not is_installed(package):
        said = f"{package} is not installed; run: pip install 'evbus-ml[{extra}]'"
        raise ModuleNotFoundError(said, name=package)
    if any(found := release(package)) and found < _OLDEST[package]:
        have, need = (".".join(map(str, each)) for each in (found, _OLDEST[package]))
        warn(
            f"{package} {have} is older than {need}, so the tracker will probably get no points; "
            f"run: pip install 'evbus-ml[{extra}]'"
        )


def release(package: str) -> tuple[int, ...]:
    """The first two numbers of the installed version, or none."""
    from importlib import metadata  # which is slow to import

    for name in (package, f"{package}-skinny"):
        with suppress(metadata.PackageNotFoundError, ValueError):
            return tuple(map(int, re.findall(r"\d+", metadata.version(name) or "")[:2]))
    return ()


def check_texts(arguments: Mapping[str, object]) -> None:
    for argument, value in arguments.items():
        if value is not None and not isinstance(value, str):
            raise TypeError(f"{argument} is a {type(value).__name__}; pass a string")
        if value is not None and not value.strip():
            raise ValueError(f"{argument} is empty; pass some text, or leave it out")


def check_given(run: object, is_run: bool, start: str, others: Mapping[str, object]) -> None:
    """Check a remote run that the program started. `start` names the call that makes one."""
    if not is_run or isinstance(run, type):
        raise TypeError(
            f"run is a {type(run).__name__}; pass what {start} returned, or an id as run_id"
        )
    if given := [argument for argument, value in others.items() if value is not None]:
        raise ValueError(
            f"{given[0]} has no effect on a run that has started; leave out {given[0]} or run"
        )


def acceptable_name(name: str, refused: re.Pattern[str], *, is_taken: bool = False) -> str:
    """The name, with `-` for each `refused` match.

    A name that has to change also gets a checksum, so that two of them never become one.
    """
    if name and len(name) <= _LONGEST_NAME and not is_taken and not refused.search(name):
        return name
    plain = refused.sub("-", name[: _LONGEST_NAME - 9])
    return f"{plain}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
