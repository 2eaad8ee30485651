"""Choosing between the compiled modules and their source.

A module with a `.pxd` file beside it is one that the build compiles. The compiled modules call each
other directly, so either all of them load compiled or none does.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from typing import Final

_VARIABLE: Final = "EVBUS_COMPILED"


def _stems() -> dict[str, str]:
    """The modules that the build compiles, each with its path less the suffix."""
    root, found = os.path.dirname(__file__), {}
    for folder, _, names in os.walk(root, followlinks=True):
        for name in names:
            if name.endswith(".pxd"):
                stem = os.path.join(folder, name.removesuffix(".pxd"))
                found["evbus." + os.path.relpath(stem, root).replace(os.sep, ".")] = stem
    return found


class _SourceFinder:
    """Python would otherwise prefer a compiled file to the source beside it."""

    def __init__(self, stems: dict[str, str]) -> None:
        self._stems = stems

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        stem = self._stems.get(name)
        return spec_from_file_location(name, f"{stem}.py") if stem else None


def _choose() -> bool:
    wanted, stems = os.environ.get(_VARIABLE, ""), _stems()
    if wanted not in ("", "0", "1"):
        raise ImportError(f"{_VARIABLE}={wanted!r} is not a choice; set it to 0 or 1, or unset it")
    built = [
        name
        for name, stem in stems.items()
        if any(os.path.exists(stem + suffix) for suffix in EXTENSION_SUFFIXES)
    ]
    is_whole = 0 < len(built) == len(stems)
    if wanted == "1" and not is_whole:
        raise ImportError(
            f"{_VARIABLE}=1, but this evbus was not compiled for this Python; "
            "install it again where there is a C compiler, or unset the variable"
        )
    if built and (wanted == "0" or not is_whole):
        sys.meta_path.insert(0, _SourceFinder(stems))
    return is_whole and wanted != "0"


IS_COMPILED: Final = _choose()
