"""Thinning a stream of rows, name by name. It does no I/O and starts no thread.

`intervals.py` puts each point in an interval. `curve.py` reduces one name's points to one for each
interval, but lets those that matter go *out of turn*, at their own steps. `budget.py` then says how
many of the points that are due fit into this minute.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Final

from evbus._core import checks
from evbus._core.clock import Clock
from evbus._values.rows import StepRow, row_of
from evbus.sinks._base import Row
from evbus.sinks._rows import Rows, media_rows, step_rows
from evbus.sinks._throttle.budget import Budget, Queue
from evbus.sinks._throttle.curve import Curve, Held, hold
from evbus.sinks._throttle.intervals import Intervals

# A name is quiet after this long and this many of its own gaps, so slow steps are still thinned.
_QUIET_S: Final = 30.0
_QUIET_GAPS: Final = 4
_INTERVALS_SHARE: Final = 0.8  # of `per_name`; the rest is for points that go out of turn


class Throttle:
    """Holds points back, and gives one for each name and interval, reduced by the name's rule.

    An interval goes out when the name's next point comes: until then its newest point may be
    revised, or prove to be the last. `every_s` counts in the rows' own times. `clock` times the
    budget and the wait for a quiet name. `per_name` holds for one pass over `total_steps`.
    """

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_samples: int | None = None,
        every_s: float | None = None,
        per_minute: int | None = None,
        per_name: int | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._intervals = Intervals(
            checks.optional_whole("every_steps", every_steps, least=1),
            checks.optional_whole("every_samples", every_samples, least=1),
            checks.seconds("every_s", every_s, zero=False),
        )
        per_minute = checks.optional_whole("per_minute", per_minute, least=1)
        self._per_name = checks.optional_whole("per_name", per_name, least=1)
        self.total_steps: int | None = None
        self._budget = Budget(per_minute) if per_minute else None
        self._clock = clock
        self._curves: dict[str, Curve] = {}
        self._layers = 0  # how many of the curves are `layers/` series
        self._most_out_of_turn = math.inf  # for one name

    def take(self, rows: Sequence[Row]) -> Sequence[Row]:
        """What to send now. Media is not thinned, and follows in rows of its own."""
        now, scalars = self._clock(), step_rows(rows)
        self._fit_per_name()
        self._hold(scalars, now)
        ready = self._release(now, False) if scalars else ()
        media = [Row(row.step, row.time, {}, media=row.media) for row in media_rows(rows)]
        return [*ready, *media] if media else ready

    def due(self) -> Sequence[Row]:
        """What to send because time has passed."""
        return self._release(self._clock(), False)

    def drain(self) -> Sequence[Row]:
        """All that is held, reduced further if the budget is short."""
        return self._release(self._clock(), True)

    def cut(self, step: int) -> None:
        """Training goes on from `step`. Held points that reach that far are superseded."""
        for curve in self._curves.values():
            curve.cut(step)

    def _fit_per_name(self) -> None:
        """Widen the intervals and limit the points out of turn, to stay within `per_name`."""
        per_name, total = self._per_name, self.total_steps
        if per_name and total and total >= per_name:
            stride = math.ceil(total / max(per_name * _INTERVALS_SHARE - 3, 1))
            self._intervals.stride = stride
            # A point out of turn costs two, as it splits its interval. The first and last points
            # cost one each.
            self._most_out_of_turn = (per_name - math.ceil(total / stride) - 2) // 2

    def _hold(self, rows: list[StepRow], now: float) -> None:
        for row in rows:
            if row.is_provisional:  # it comes again when it is whole
                continue
            self._intervals.begin_row(row)
            for place in range(row.size):
                held = hold(row, place)
                curve = self._curves.get(held.series.name)
                if curve is None:
                    curve = self._curves[held.series.name] = Curve(held.series.name)
                    curve.heard_at = now
                    self._layers += curve.is_layer
                if curve.heard_at != now:
                    curve.gap_s = max(now - curve.heard_at, curve.gap_s / 2)
                    curve.heard_at = now
                self._intervals.place(curve, held)
                curve.add(held, self._most_out_of_turn)

    def _release(self, now: float, is_closing: bool) -> Sequence[Row]:
        queues, most = [], self._most_out_of_turn
        for curve in self._curves.values():
            is_quiet = now - curve.heard_at > max(_QUIET_GAPS * curve.gap_s, _QUIET_S)
            if due := curve.due(is_closing or (is_quiet and curve.may_go_out_of_turn(most)), most):
                queues.append(Queue(curve, due))
        if not queues:
            return ()
        if self._budget is None:
            for queue in queues:
                queue.going = len(queue.points)
        elif is_closing:
            self._budget.close(queues, now)
        else:
            self._budget.admit(queues, len(self._curves), self._layers, now)
        rows = _rows(queues)
        for queue in queues:
            if queue.points:
                queue.curve.sent_first(queue.points, queue.going)
        return Rows(rows, is_thinned=True) if rows else ()


def _rows(queues: list[Queue]) -> list[StepRow]:
    """By step, except that a name whose steps went backwards keeps its own order."""
    rows: dict[tuple[int, int], list[Held]] = {}
    for queue in queues:
        lap, last = 0, -1
        for held in queue.points[: queue.going]:
            step = held.step
            lap, last = lap + (step <= last), step
            rows.setdefault((lap, step), []).append(held)
    return [
        row_of(key[1], max([each.time for each in rows[key]]), [*rows[key]]) for key in sorted(rows)
    ]
