"""Turning what was measured into points, and finding where a NaN began.

The training thread fills a `Measurement` with tensors and publishes it. Once their numbers have
arrived from the device, the bus's thread passes them to `Findings`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from evbus._bus.compact import Measured
from evbus._bus.dispatcher import Pending
from evbus._core import text
from evbus._device.reading import Reading
from evbus._loop import device_values
from evbus._loop.state import RunState
from evbus._subscribers.alerts.nonfinite import Origin
from evbus._subscribers.update_ratios import (
    UPDATE_NORM,
    UPDATE_RATIO,
    WEIGHT_NORM,
    WEIGHT_TOTAL,
    UpdatesAreSharded,
)
from evbus._values import rules
from evbus._values.points import Column
from evbus._values.scalars import NotScalar

GRAD_NORM: Final = "layers/grad_norm/"
_TOTALS: Final = {GRAD_NORM: "train/grad_norm_total", WEIGHT_NORM: WEIGHT_TOTAL}
_NAMED: Final = 3  # parameters in an alert


class Part(NamedTuple):
    """A parameter, or this rank's shard of one."""

    name: str
    copies: float  # how many ranks hold this same shard, or 0 for a whole tensor


class Output(NamedTuple):
    """A module's output. Its lowest and highest value are measured, and then maybe its norm."""

    name: str
    size: int  # the number of its elements if its norm was measured, and otherwise 0


@dataclass
class NormLayout:
    """What the values of a measurement of the parameters mean."""

    # By family, such as `GRAD_NORM`: the index of its first value, and whose norm each value is.
    families: dict[str, tuple[int, list[Part]]] = field(default_factory=dict)
    # The indexes of the two values that a `GradScaler` gives a fused optimizer.
    scale: int | None = None
    overflowed: int | None = None
    may_be_scaled: bool = False  # no optimizer is stepping, so a `GradScaler` may not have unscaled
    is_whole: bool = True  # no parameter was left out, so the totals are right
    world: int = 1


class Measurement(Pending):
    """Tensors that were measured together. `add` them, and then `publish`."""

    def __init__(
        self, state: RunState, step: int, to_points: Callable[[Measurement], dict[Column, float]]
    ) -> None:
        self.step, self._to_points = step, to_points
        self.values: list[Any] = []
        self._state, self._reading = state, Reading(self.values)

    def add(self, tensor: Any) -> int:
        """Add the tensor's elements to `values`, and give the index of the first."""
        first, count = len(self.values), tensor.numel()
        self.values += [None] * count
        if count == 1:
            self._reading.add(tensor.reshape(()), first)
        else:
            self._reading.add_vector(tensor, [*range(first, first + count)], [*range(count)])
        return first

    def publish(self) -> None:
        state = self._state
        for places, error in self._reading.start():
            if not device_values.report(state, len(places), error):
                raise error
        self._time = state.clock()
        # -1 means the current step. The step has moved on only if no further hook ran in it.
        self._lands_at = -1 if self.step == state.step else self.step
        state.dispatcher.post(self, load=60 + 4 * len(self.values))

    def is_ready(self) -> bool:
        return self._reading.has_arrived()

    def resolve(self) -> object:
        if missing := self._reading.finish():
            device_values.report_missing(self._state, len(missing))
        points = {} if None in self.values else self._to_points(self)
        return Measured(self._time, points, self._lands_at) if points else None


class Findings:
    """A step may have several measurements, as with two optimizers.

    Each point then covers all of the step's measurements so far, and replaces the one before.
    """

    def __init__(self, state: RunState, *, is_trainable: bool) -> None:
        self._state, self._is_trainable = state, is_trainable
        self._first = math.inf  # the number of the first step that was measured
        self._columns: dict[tuple[str, str, str], Column | None] = {}
        self._number = -1  # of the step that the squares are for
        self._squares: dict[str, dict[Part, float]] = {}  # by family
        self._outputs_at: tuple[int, int] | None = None  # the number and step of the next two
        self._outputs: dict[str, tuple[float, int, float]] = {}  # squares, elements and maximum
        self._infinite: set[str] = set()  # the modules whose outputs have an infinity
        # Those that had one at every earlier step too, as masked logits do. It is no fault.
        self._masked: set[str] | None = None
        # Where a NaN was first seen, as `outputs` or `parameters`, and at which step.
        self._origin: tuple[str, int] | None = None
        self._finite_at: int | None = None  # the last step at which all weights were finite

    def of_norms(
        self, number: int, layout: NormLayout, measurement: Measurement
    ) -> dict[Column, float]:
        self._turn_to(number)
        values = measurement.values
        found = {
            family: dict(zip(parts, values[first : first + len(parts)], strict=True))
            for family, (first, parts) in layout.families.items()
        }
        if layout.overflowed is not None and values[layout.overflowed]:
            return {}  # the `GradScaler` has skipped this step
        if layout.scale is not None and (scale := values[layout.scale]):
            found[GRAD_NORM] = {part: norm / scale for part, norm in found[GRAD_NORM].items()}
        self._find_origin(measurement.step, found[WEIGHT_NORM], found[GRAD_NORM])
        if layout.may_be_scaled and not all(map(math.isfinite, found[GRAD_NORM].values())):
            del found[GRAD_NORM]

        points: dict[Column, float] = {}
        for family in _TOTALS:
            if family in found:
                self._put_family(points, family, found[family], layout)
        self._put_updates(points, found.get(UPDATE_NORM, {}), found[WEIGHT_NORM])
        return points

    def of_outputs(
        self, number: int, outputs: list[Output], measurement: Measurement
    ) -> dict[Column, float]:
        self._turn_to(number)
        self._turn_outputs_to(number, measurement.step)
        values, first_bad = iter(measurement.values), None
        points: dict[Column, float] = {}
        for name, size in outputs:
            peak = max(abs(next(values)), abs(next(values)))  # a NaN is in both
            if math.isinf(peak):
                self._infinite.add(name)
            is_mask = math.isinf(peak) and name in (self._masked or ())
            if first_bad is None and not (math.isfinite(peak) or is_mask):
                first_bad = name
            if size:
                norm = next(values)
                squares, count, most = self._outputs.get(name, (0.0, 0, 0.0))
                squares, count = squares + norm * norm, count + size
                most = most if math.isnan(most) or most > peak else peak
                self._outputs[name] = squares, count, most
                self._put(points, "layers/activation_rms/", name, "mean", (squares / count) ** 0.5)
                self._put(points, "layers/activation_max/", name, "max", most)
        words = first_bad and f"it began in the output of {first_bad}"
        # A NaN in a backward pass reaches the first layers' weights, and shows there a step later.
        if words and first_bad == outputs[0].name and self._may_be_broken(number, measurement.step):
            words += ", unless the last update broke the weights, as watch(every=1) would show"
        self._note("outputs", measurement.step, words)
        return points

    def _turn_to(self, number: int) -> None:
        """Start the sums afresh if this is a new step."""
        if number != self._number:
            self._first = min(self._first, number)
            self._number, self._squares = number, {}

    def _turn_outputs_to(self, number: int, step: int) -> None:
        """The step counts too, as a forward pass before a loop has the first step's number."""
        if (number, step) != self._outputs_at:
            if self._outputs_at is not None:
                self._masked = (
                    self._infinite if self._masked is None else self._masked & self._infinite
                )
            self._outputs_at, self._outputs, self._infinite = (number, step), {}, set()

    def _may_be_broken(self, number: int, step: int) -> bool:
        """Whether an update that nothing has checked came before this step."""
        return self._is_trainable and number > self._first and self._finite_at != step - 1

    def _find_origin(self, step: int, weights: dict[Part, float], grads: dict[Part, float]) -> None:
        words = None
        if bad := _not_finite(weights):
            words = f"the weights of {bad} were already not finite"
            if self._finite_at is not None:
                words += f" (all were finite at step {self._finite_at})"
            if self._finite_at != step - 1:
                words += "; watch with every=1 to see where it begins"
            if self._origin == ("outputs", step):  # which only showed what the weights had done
                self._origin = None
        else:
            self._finite_at = step
            if bad := _not_finite(grads):
                words = f"it began in the gradients of {bad}"
        self._note("parameters", step, words)

    def _note(self, source: str, step: int, words: str | None) -> None:
        """The first sighting of a NaN stands, until the same source finds a later step finite."""
        if words and self._origin is None:
            self._origin = source, step
            self._state.dispatcher.emit(Origin(step, words))
        elif not words and self._origin and self._origin[0] == source and self._origin[1] != step:
            self._origin = None
            self._state.dispatcher.emit(Origin(step, None))

    def _put_family(
        self, points: dict[Column, float], family: str, found: dict[Part, float], layout: NormLayout
    ) -> None:
        """Add each parameter's norm, and the total."""
        squares = self._squares.setdefault(family, {})
        for part, norm in found.items():
            self._put_norm(points, family, part, norm)
            squares[part] = norm * norm
        # A total that is not finite is right whatever was left out, and it raises the alert.
        if squares and (layout.is_whole or not math.isfinite(sum(squares.values()))):
            # With shards, the ranks' totals are merged as one norm. So each rank adds only its
            # share of a tensor that other ranks hold too.
            ranks = layout.world if any(part.copies for part in squares) else 1
            total = math.sqrt(sum(x / (part.copies or ranks) for part, x in squares.items()))
            self._put(points, _TOTALS[family], "", "norm" if ranks > 1 else "mean", total)

    def _put_updates(
        self, points: dict[Column, float], updates: dict[Part, float], weights: dict[Part, float]
    ) -> None:
        """A shard's ratio is known only once the ranks' norms are merged, so it sends its norm."""
        for part, norm in updates.items():
            if part.copies:
                self._put_norm(points, UPDATE_NORM, part, norm)
            elif weights[part]:
                self._put(points, UPDATE_RATIO, part.name, "mean", norm / weights[part])
        if any(part.copies for part in updates):
            self._state.dispatcher.emit(UpdatesAreSharded())

    def _put_norm(self, points: dict[Column, float], family: str, part: Part, norm: float) -> None:
        if part.copies:
            self._put(points, family, part.name, "norm", norm / math.sqrt(part.copies))
        else:
            self._put(points, family, part.name, "mean", norm)

    def _put(
        self, points: dict[Column, float], family: str, name: str, across: str, value: float
    ) -> None:
        key = family, name, across
        if key not in self._columns:
            try:
                series = self._state.names.admit_own(family + name)
                self._columns[key] = series.column(rules.rule("last", across))
            except NotScalar as error:
                self._columns[key] = None
                self._state.lose(0, f"watch leaves out some layers: {error}")
        if (column := self._columns[key]) is not None:
            points[column] = value


def _not_finite(norms: dict[Part, float]) -> str:
    """Their names, from the end of the model, since the backward pass gets to those first."""
    names = [part.name for part, norm in reversed(norms.items()) if not math.isfinite(norm)]
    return text.listed(names, _NAMED)
