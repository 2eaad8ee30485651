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
    """The Lightning packages that the program has imported, or else all that are installed.

    Each package accepts only subclasses of its own `Callback` and `Logger`. The program may import
    its choice after evbus, so the adapters derive from the classes of all of these.
    """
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

# A trainer makes a logger open its run before the logger can know the trainer or its callbacks. A
# callback may have arguments for the same run, so the logger looks for it among these, which no
# trainer has used yet.
unused_callbacks: weakref.WeakSet[Any] = weakref.WeakSet()


class _Adapter:
    def __init__(self, run: Target, **arguments: Any) -> None:
        """`run` is a `Run`, or a directory with any of `Run`'s keyword arguments."""
        super().__init__()
        self._driver = Driver(run, **arguments)
        self._target, self._arguments = run, arguments
        self._directory = self._driver.directory
        self._is_open = False
        # What `_driver` was made from. None during a `fast_dev_run`, whose run records nothing.
        self._driver_made_from: tuple[Target, Mapping[str, Any]] | None = run, arguments

    @property
    def run(self) -> Run:
        """The run. A directory is open from the start of `fit`, `validate` or `test` to its end."""
        self._is_open = True
        return self._driver.run

    def _open(self, others: Iterable[object]) -> Run:
        """Open the run with the arguments of every adapter in `others` that shares it."""
        if not self._is_open:
            pair = self._with_same_run(others)
            given = [each._target for each in pair if isinstance(each._target, Run)]
            arguments = {key: value for each in pair for key, value in each._arguments.items()}
            wanted = (given[0], {}) if given else (self._target, arguments)
            # The present driver is kept if it will do, since it knows where training ended.
            if not _is_same(wanted, self._driver_made_from):
                self._make_driver(*wanted)
        return self.run

    def _make_driver(self, target: Target, arguments: Mapping[str, Any]) -> None:
        self._driver = Driver(target, **arguments)
        self._driver_made_from = target, arguments

    def _with_same_run(self, others: Iterable[object]) -> list[_Adapter]:
        """The adapters among `others` that were given the same directory or `Run` as this one."""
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
