"""`rate/<split>/mfu`: the rate of the `flops` counter, as a share of what the devices can do."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from evbus._bus.internal import Handlers
from evbus._core.warn import warn
from evbus._subscribers.events import MergedRows
from evbus._values.names import Names
from evbus._values.points import Point, new_point
from evbus._values.rows import StepRow


class Mfu:
    """It adds to the merged rows, so it follows `ranks=` and the counter's `across`."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._peak: float | None = None
        self._given: object = None

    def handlers(self) -> Handlers:
        return {MergedRows: self._add}

    def configure(self, config: Mapping[str, Any]) -> None:
        """On the program's thread, where a warning belongs."""
        if (given := config.get("peak_flops")) == self._given:
            return
        self._given, self._peak = given, _positive(given)
        if given is not None and self._peak is None:
            warn(
                f"peak_flops={given!r} is not a positive number, so there is no MFU; "
                "pass one device's FLOP/s, such as 989e12"
            )

    def _add(self, event: MergedRows) -> None:
        if (peak := self._peak) is not None:
            event.rows = [self._with_mfu(row, peak, row.ranks or event.world) for row in event.rows]

    def _with_mfu(self, row: StepRow, peak: float, devices: int) -> StepRow:
        rates = {point.series.name: point for point in row.points if point.rule.is_rate}
        added: list[Point] = []
        for name, flops in rates.items():
            own = f"{name.removesuffix('flops')}mfu"
            if name.endswith("/flops") and own not in rates:  # the program may count its own
                value = flops.value / (peak if flops.rule.across == "mean" else peak * devices)
                added.append(
                    new_point(self._names.add(own), flops.rule, value, flops.weight, row.step)
                )
        return row.with_points(row.points + added) if added else row


def _positive(given: Any) -> float | None:
    """A string will do: YAML reads `989e12` as one."""
    try:
        peak = float(given)
    except (TypeError, ValueError, OverflowError):
        return None
    return peak if 0 < peak < math.inf and not isinstance(given, bool) else None
