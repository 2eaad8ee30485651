"""`run.meters`, as the program reads it."""

from __future__ import annotations

import math
import numbers
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from typing import Any

from evbus._core.text import suggest
from evbus._loop import mistakes
from evbus._loop.state import RunState
from evbus._subscribers.meters import Meters, Window, weight_of
from evbus._values import rules
from evbus._values.points import combined, new_point, reduced

_MEAN = rules.rule("mean", "mean")


@dataclass(frozen=True, slots=True)
class Meter:
    """A snapshot of one name. Statistics are over finite points, and NaN when there are none."""

    last: float
    mean: float  # weighted
    min: float
    max: float
    nonfinite: int
    run_mean: float
    count: int  # points in this attempt
    _finite: list[float] = field(repr=False, compare=False)

    def quantile(self, q: float) -> float:
        """Of the window's finite points, unweighted, interpolated linearly."""
        if not (isinstance(q, numbers.Real) and 0 <= float(q) <= 1):
            raise ValueError(f"q={q!r} is not a quantile; pass 0 to 1, such as 0.95")
        if not (values := sorted(self._finite)):
            return math.nan
        below, share = divmod(float(q) * (len(values) - 1), 1)
        low, high = values[int(below)], values[min(int(below) + 1, len(values) - 1)]
        return combined(_MEAN.reducer, low, 1 - share, high, share)


class MeterView(Mapping[str, Meter]):
    """A name that was logged, but whose first point is still on its way, has an empty meter."""

    def __init__(self, meters: Meters, state: RunState, *, warns: bool = True) -> None:
        self._meters, self._state, self._warns = meters, state, warns

    def __getitem__(self, name: str) -> Meter:
        if name in self._state.names.series:
            window = self._meters.find(name)
            is_current = window and (window.was_late or window.last_step() >= self._state.step)
            if self._warns and not is_current:
                mistakes.look_for_stale_meter(self._state, name)
            return _snapshot(window)
        raise KeyError(f"nothing has been logged as {name!r}{suggest(name, list(self))}")

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._meters.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._meters.names())

    def __len__(self) -> int:
        return len(self._meters.windows())

    def items(self) -> ItemsView[str, Meter]:
        """With no warning of a stale one, which the program may well pass over."""
        return ItemsView(MeterView(self._meters, self._state, warns=False))

    def values(self) -> ValuesView[Meter]:
        return ValuesView(MeterView(self._meters, self._state, warns=False))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the meters as they are now."""
        return dict, (dict(self.items()),)


def _snapshot(window: Window | None) -> Meter:
    points = window.points() if window else []
    total, run_weight = window.totals() if window else (0.0, 0.0)
    weighed = [
        new_point(point.series, _MEAN, point.value, weight_of(point))
        for point in points
        if math.isfinite(point.value)
    ]
    finite = [point.value for point in weighed]
    return Meter(
        last=points[-1].value if points else math.nan,
        mean=reduced(weighed).value if any(point.weight for point in weighed) else math.nan,
        min=min(finite, default=math.nan),
        max=max(finite, default=math.nan),
        nonfinite=len(points) - len(finite),
        run_mean=total / run_weight if run_weight > 0 else math.nan,
        count=window.count if window else 0,
        _finite=finite,
    )
