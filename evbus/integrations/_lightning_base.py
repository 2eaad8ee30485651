"""What the callback and the logger share: Lightning's base classes, and one run for the pair."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Final

from evbus import Run
from evbus.integrations._driver import Driver, Target


def _packages() -> list[Any]:
    """Each package accepts only its own classes, and the program may import its choice later."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    chosen = [name for name in names if sys.modules.get(name)]
    chosen = chosen or [name for name in names if importlib.util.find_spec(name.split(".")[0])]
    if not chosen:
        raise ImportError("evbus.integrations.lightning needs Lightning; pip install lightning")
    return [importlib.import_module(name) for name in chosen]


_PACKAGES: Final = _packages()
TRAINERS: Final = tuple(package.Trainer for package in _PACKAGES)
_Callback: Any = type("_Callback", tuple(package.Callback for package in _PACKAGES), {})
_Logger: Any = type("_Logger", tuple(package.loggers.Logger for package in _PACKAGES), {})

# The trainer has a logger open its run before it introduces itself. So the logger looks here for a
# callback that no trainer has used yet, which may have arguments for the same run.
unused_callbacks: weakref.WeakSet[Any] = weakref.WeakSet()


class _Adapter:
    def __init__(self, run: Target, **arguments: Any) -> None:
        """`run` is a `Run`, or a directory with any of `Run`'s keyword arguments."""
        super().__init__()
        self._driver = Driver(run, **arguments)
        self._target, self._arguments = run, arguments
        self._directory = self._driver.directory
        self._is_open = False
        self._opened_with: tuple[Target, Mapping[str, Any]] | None = run, arguments

    @property
    def run(self) -> Run:
        """The run. A directory is open from the start of `fit`, `validate` or `test` to its end."""
        self._is_open = True
        return self._driver.run

    def _open(self, others: Iterable[object]) -> Run:
        """Whichever of a pair comes first opens the run, with the arguments of both."""
        if not self._is_open:
            pair = self._sharing(others)
            given = [each._target for each in pair if isinstance(each._target, Run)]
            arguments = {key: value for each in pair for key, value in each._arguments.items()}
            wanted = (given[0], {}) if given else (self._target, arguments)
            if not _is_same(wanted, self._opened_with):  # else it knows where training ended
                self._driver, self._opened_with = Driver(wanted[0], **wanted[1]), wanted
        return self.run

    def _sharing(self, others: Iterable[object]) -> list[_Adapter]:
        place = self._directory or self._target
        adapters = (each for each in others if isinstance(each, _Adapter))
        return [each for each in adapters if (each._directory or each._target) == place]

    def _close(self, error: BaseException | None = None, status: str | None = None) -> None:
        if type(error).__name__ == "SIGTERMException":  # a SystemExit that claims success
            status = "interrupted"
        self._is_open = False
        self._driver.close(error, status=status)
        self._driver.evaluate_at(None)


def _is_same(ours: tuple[object, Mapping[str, Any]], theirs: Any) -> bool:
    """Whether a driver would be made from the very same objects."""
    if theirs is None or ours[0] is not theirs[0] or ours[1].keys() != theirs[1].keys():
        return False
    return all(value is theirs[1][key] for key, value in ours[1].items())
