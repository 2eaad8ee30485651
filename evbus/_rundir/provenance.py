"""What ran: the script's commit, and the packages that it had imported."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Final

from evbus._core import descriptors, text
from evbus._values.redaction import redact_text

_GIT_S: Final = 20.0
_GIT: Final = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")
_STATUS: Final = ("status", "--porcelain=v2", "--branch", "--untracked-files=no")


def git() -> dict[str, Any] | None:
    """The state of the script's repository.

    For a notebook or an installed tool, it is that of the current folder's.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    try:
        if not script:
            return _git(Path.cwd())
        folder = Path(script).resolve().parent
        is_installed = folder.is_relative_to(Path(sys.prefix).resolve())
        return _git_once(Path.cwd() if is_installed else folder)
    except (OSError, subprocess.SubprocessError):
        return None


def _git(folder: Path) -> dict[str, Any] | None:
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    command = [*_GIT, "-C", str(folder), *_STATUS]
    nothing = subprocess.DEVNULL
    with descriptors.no_fork():
        child = subprocess.Popen(command, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing)
    with child:
        try:
            said = child.communicate(timeout=_GIT_S)[0].decode(errors="replace").splitlines()
        finally:
            child.kill()
    heads = dict(line[2:].partition(" ")[::2] for line in said if line.startswith("# "))
    commit, branch = heads.get("branch.oid", "(initial)"), heads.get("branch.head", "")
    if commit == "(initial)":
        return None
    return {
        "commit": commit,
        "branch": None if branch == "(detached)" else redact_text(branch),
        "dirty": any(not line.startswith("# ") for line in said),
    }


# A script goes on running the code that it has imported, whatever happens to its files.
_git_once = functools.cache(_git)


def packages() -> dict[str, str]:
    """Each loaded package's version, by its import name. This runs no code of any module."""
    found = {}
    for name, module in sys.modules.copy().items():
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names:
            continue
        try:
            attributes = object.__getattribute__(module, "__dict__")  # a lazy one is not loaded
        except AttributeError:
            continue
        version, file = attributes.get("__version__"), attributes.get("__file__")
        if not isinstance(version, str) and isinstance(file, str):
            folder = os.path.dirname(file)
            site = os.path.dirname(folder) if "__path__" in attributes else folder
            version = _installed(site).get(name.lower())
        if isinstance(version, str):
            found[text.encodable(name)] = redact_text(text.encodable(str(version)))
    return dict(sorted(found.items()))


@functools.cache
def _installed(site: str) -> dict[str, str]:
    """Versions from the names of folders. `importlib.metadata` would hold the GIL far longer."""
    named = (path.stem.partition("-") for path in Path(site).glob("*.dist-info"))
    return {name.lower(): version for name, _, version in named}
