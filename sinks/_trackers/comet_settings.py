"""The sink's arguments, checked at once. Importing the SDK would cost the caller a second."""

from __future__ import annotations

import configparser
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from evbus.sinks._trackers import sdks

_MODES: Final = ("get_or_create", "get", "create")
_NO: Final = ("0", "f", "false", "n", "no", "off")


@dataclass(frozen=True, slots=True)
class Settings:
    project: str | None
    workspace: str | None
    api_key: str | None = field(repr=False)
    experiment_key: str | None
    mode: str | None
    online: bool
    name: str | None
    offline_directory: str | None


def checked(online: object, offline_directory: object, **texts: str | None) -> Settings:
    """What is not given comes from Comet's own variables and files."""
    for argument, value in texts.items():
        if value is not None and not isinstance(value, str):
            shown = f"a {type(value).__name__}" if argument == "api_key" else repr(value)
            raise TypeError(f"{argument} is {shown}; pass a string")
    if online is not None and not isinstance(online, bool):
        raise TypeError(f"online={online!r} is not a bool; pass True or False")
    if offline_directory is not None and not isinstance(offline_directory, (str, os.PathLike)):
        raise TypeError(f"offline_directory={offline_directory!r} is not a path; pass a folder")
    if "comet_ml" not in sys.modules or sdks.is_installed("comet_ml"):  # else it is a test's mock
        sdks.require("comet_ml", extra="comet")
    if online is None:
        online = (configured("comet_start", "online") or "").lower() not in _NO
    folder = offline_directory or configured("comet", "offline_directory")
    settings = Settings(
        project=texts["project"] or configured("comet", "project_name"),
        workspace=texts["workspace"] or configured("comet", "workspace"),
        api_key=texts["api_key"] or configured("comet", "api_key"),
        experiment_key=texts["experiment_key"] or configured("comet", "experiment_key"),
        mode=texts["mode"] or configured("comet_start", "mode"),
        online=online,
        name=texts["name"],
        offline_directory=str(Path(folder).expanduser().absolute()) if folder else None,
    )
    _check_together(settings)
    return settings


def _check_together(settings: Settings) -> None:
    mode, key = settings.mode, settings.experiment_key
    if mode is not None and mode not in _MODES:
        raise ValueError(f"mode={mode!r} is not a mode; use one of {', '.join(map(repr, _MODES))}")
    if key is not None and not re.fullmatch(r"[A-Za-z0-9]{32,50}", key):
        raise ValueError(f"experiment_key={key!r} is not a key; pass 32 to 50 letters and digits")
    if mode == "get" and key is None:
        raise ValueError("mode='get' names no experiment; pass experiment_key too")
    is_disabled = (configured("comet_auto_log", "disable") or "no").lower() not in _NO
    if settings.online and not settings.api_key and not is_disabled:
        raise ValueError(
            "Comet has no API key; set COMET_API_KEY, run `comet login`, or pass api_key. "
            "With online=False it needs none"
        )


def configured(section: str, option: str) -> str | None:
    """A setting, from the places where the SDK looks, in its order."""
    variable = f"{section}_{option}".upper()
    if value := os.environ.get(variable):
        return value
    with suppress(OSError, ValueError):
        pattern = rf"^\s*{variable}\s*=(.*)$"
        if found := re.findall(pattern, Path(".env").read_text(), re.M):
            return str(found[-1]).strip().strip("'\"") or None
    chosen = os.environ.get("COMET_INI") or os.environ.get("COMET_CONFIG") or ""
    colab = "/content/drive/MyDrive"
    for place in filter(None, (chosen, ".", colab, "~")):
        path = os.path.expanduser(place)
        parser = configparser.ConfigParser(
            interpolation=None, strict=False, inline_comment_prefixes=("#",)
        )
        with suppress(configparser.Error, ValueError):
            parser.read(os.path.join(path, ".comet.config") if os.path.isdir(path) else path)
            if value := parser.get(section, option).strip("'\""):
                return value
    return None
