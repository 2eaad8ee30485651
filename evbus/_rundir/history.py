"""What `evbus.read` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evbus._core import cause
from evbus._core.events import Alert
from evbus._core.text import suggest

if TYPE_CHECKING:
    import pandas

    from evbus._rundir.columns import Columns


@dataclass(frozen=True, slots=True)
class Series:
    """One name's points in step order, one to a step. Times are Unix seconds.

    `partial` has the steps whose point lacks some ranks, each with the number that are in it.
    """

    steps: list[int]
    times: list[float]
    values: list[float]
    partial: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.steps)


class History(Mapping[str, Series]):
    """A run's series by name, as they were when it was read."""

    def __init__(
        self,
        directory: Path,
        columns: Columns,
        shown: Mapping[str, Any],
        manifest: Mapping[str, Any],
        alerts: list[Alert],
    ) -> None:
        self.config: dict[str, Any] = shown.get("config", {})
        self.status: str = shown.get("status", "killed")
        self.error = cause.stored(shown.get("error"))
        self.alerts = alerts
        self._directory = directory
        self._columns = columns
        self._built: dict[str, Series] = {}  # the lists are built when they are first asked for
        self._manifest = manifest
        self._shown = shown  # the top of the manifest, or the one attempt that was asked for

    def __getitem__(self, name: str) -> Series:
        if name not in self:
            raise KeyError(f"{self._directory} has no series {name!r}{suggest(name, list(self))}")
        if name not in self._built:
            self._built[name] = Series(*self._columns.lists(name))
        return self._built[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)

    def __repr__(self) -> str:
        return f"<History of {self._directory}: {self.status}, {len(self)} series>"

    def to_pandas(self) -> pandas.DataFrame:
        """A column per name, indexed by step. NaN where a name has no point."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas() needs pandas; run: pip install pandas") from None
        columns = {name: pandas.Series(s.values, s.steps, float) for name, s in self.items()}
        return pandas.DataFrame(columns).sort_index().rename_axis("step")
