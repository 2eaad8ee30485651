"""What `evbus.read` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evbus._core import cause
from evbus._core.events import Alert
from evbus._core.text import suggest
from evbus._rundir.series import Series

if TYPE_CHECKING:
    import pandas

    from evbus._rundir.columns import Columns


class History(Mapping[str, Series]):
    """A run's series by name, as they were when it was read."""

    def __init__(
        self,
        directory: Path,
        series: Columns,
        shown: Mapping[str, Any],
        manifest: Mapping[str, Any],
        alerts: list[Alert],
    ) -> None:
        self.config: dict[str, Any] = shown.get("config", {})
        self.status: str = shown.get("status", "killed")
        self.error = cause.stored(shown.get("error"))
        self.alerts = alerts
        self._directory = directory
        self._series = series
        self._manifest = manifest
        self._shown = shown  # the top of the manifest, or the one attempt that was asked for

    def __getitem__(self, name: str) -> Series:
        if name in self._series:
            return self._series[name]
        raise KeyError(f"{self._directory} has no series {name!r}{suggest(name, list(self))}")

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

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
