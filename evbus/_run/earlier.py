"""The points that a run has already, so that a later result replaces none of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Final

from evbus._run.run import Run

if TYPE_CHECKING:
    from evbus._rundir.history import History

_FLUSH_S: Final = 30.0


class Earlier:
    """What the run held when this was made. With no directory, only its names are known."""

    def __init__(self, run: Run, directory: str | None) -> None:
        from evbus._rundir import summary  # which loads NumPy

        run.flush(_FLUSH_S)
        self._directory = directory
        try:
            found = summary.load(Path(directory)) if directory else None
        except (OSError, ValueError):  # as on a rank whose machine does not have the directory
            found = None
        self.is_on_disk = found is not None
        self._last_steps = (
            dict.fromkeys(run.meters, run.step)
            if found is None
            else {name: each.last_step for name, each in found.items()}
        )
        self.last_step = max(self._last_steps.values(), default=0)

    def has(self, name: str, step: int | None) -> bool:
        """Whether the name, or one below it, has a point at that step, or at any for None."""
        for known, last_step in self._last_steps.items():
            if known == name or known.startswith(f"{name}/"):
                if step is None or step == last_step:
                    return True
                if step < last_step and (not self.is_on_disk or self._has_point(known, step)):
                    return True
        return False

    def _has_point(self, name: str, step: int) -> bool:
        return name in self._history and step in self._history[name].steps

    @cached_property
    def _history(self) -> History:
        from evbus._rundir import reader

        assert self._directory is not None
        return reader.load(self._directory, None)


def later_names(name: str) -> Iterator[str]:
    """For `val/loss`: `val/later/loss`, `val/later2/loss` and so on."""
    split, slash, rest = name.partition("/")
    for number in itertools.count(1):
        folder = f"later{number if number > 1 else ''}"
        yield f"{split}/{folder}/{rest}" if slash else f"{folder}/{name}"
