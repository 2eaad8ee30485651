"""Finding W&B's settings. Importing the SDK would cost the caller a second."""

from __future__ import annotations

import configparser
import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit


def configured(option: str) -> str | None:
    """From `WANDB_<OPTION>`, or else the files that `wandb offline` and `wandb login` write."""
    if value := os.environ.get(f"WANDB_{option.upper()}"):
        return value
    root = Path(os.environ.get("WANDB_DIR", "."))
    home = Path(os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb")))
    files = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, ValueError):
        files.read([folder / "settings" for folder in (home, root / "wandb", root / ".wandb")])
    return files.get("default", option, fallback=None)


def has_key() -> bool:
    if configured("api_key") or configured("identity_token_file"):
        return True
    host = urlsplit(configured("base_url") or "https://api.wandb.ai").netloc
    for path in filter(None, (os.environ.get("NETRC"), "~/.netrc", "~/_netrc")):
        with suppress(OSError, ValueError, netrc.NetrcParseError):
            if netrc.netrc(os.path.expanduser(path)).authenticators(host):
                return True
    return False
