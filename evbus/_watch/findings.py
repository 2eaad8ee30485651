"""From the numbers that arrive to points, and to where a NaN began. On the bus's thread."""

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
    """What one number of a look at the parameters is the norm of."""

    name: str
    copies: float  # of this shard among the ranks; 0 for a whole tensor


class Output(NamedTuple):
    name: str
    size: int  # its elements, if a norm follows its least and greatest value. Otherwise 0.


@dataclass
class Norms:
    """By family, the place of its first number and what its numbers are."""

    families: dict[str, tuple[int, list[Part]]] = field(default_factory=dict)
    scale: int | None = None  # the places of what a `GradScaler` tells a fused optimizer
    overflowed: int | None = None
    may_be_scaled: bool = False  # no optimizer has vouched for the gradients
    is_whole: bool = True  # no parameter was left out, so the totals are right
    world: int = 1


class Look(Pending):
    """Tensors that were measured together. `add` them, and then `publish`."""

    def __init__(self, state: RunState, step: int) -> None:
        self.step = step
        self.values: list[Any] = []
        self._state, self._reading = state, Reading(self.values)

    def add(self, tensor: Any) -> int:
        """Gives its place among the values."""
        first, count = len(self.values), tensor.numel()
        self.values += [None] * count
        if count == 1:
            self._reading.add(tensor.reshape(()), first)
        else:
            self._reading.add_vector(tensor, [*range(first, first + count)], [*range(count)])
        return first

    def publish(self, judge: Callable[[Look], dict[Column, float]]) -> None:
        state = self._state
        for places, error in self._reading.start():
            if not device_values.report(state, len(places), error):
                raise error
        self._judge = judge
        # It is for an earlier step only if the program never came by a hook again in that one.
        self._time, self._lands_at = state.clock(), -1 if self.step == state.step else self.step
        state.dispatcher.post(self, 60 + 4 * len(self.values))

    def is_ready(self) -> bool:
        return self._reading.has_arrived()

    def resolve(self) -> object:
        if missing := self._reading.finish():
            device_values.report_missing(self._state, len(missing))
        points = {} if None in self.values else self._judge(self)
        return Measured(self._time, points, self._lands_at) if points else None


class Findings:
    """A step may have several looks, as with two optimizers. Each point covers all so far."""

    def __init__(self, state: RunState, *, is_trainable: bool) -> None:
        self._state, self._is_trainable = state, is_trainable
        self._first = math.inf  # the number of the first step that was looked at
        self._columns: dict[tuple[str, str, str], Column | None] = {}
        self._number = -1  # of the step that the next two are for
        self._squares: dict[str, dict[Part, float]] = {}  # by family
        self._outputs: dict[str, tuple[float, int, float]] = {}  # squares, elements and maximum
        self._origin: tuple[str, int] | None = None  # where a NaN was first seen, and the step
        self._finite_at: int | None = None  # the last step at which the weights were

    def of_norms(self, number: int, norms: Norms, look: Look) -> dict[Column, float]:
        self._turn_to(number)
        values = look.values
        points: dict[Column, float] = {}
        found = {
            family: dict(zip(parts, values[first : first + len(parts)], strict=True))
            for family, (first, parts) in norms.families.items()
        }
        if norms.overflowed is not None and values[norms.overflowed]:
            return {}  # the step was skipped
        if norms.scale is not None and (scale := values[norms.scale]):
            found[GRAD_NORM] = {part: norm / scale for part, norm in found[GRAD_NORM].items()}
        self._find_origin(look.step, found[WEIGHT_NORM], found[GRAD_NORM])
        if norms.may_be_scaled and not all(map(math.isfinite, found[GRAD_NORM].values())):
            del found[GRAD_NORM]

        for family in _TOTALS.keys() & found.keys():
            squares = self._squares.setdefault(family, {})
            for part, norm in found[family].items():
                self._put_norm(points, family, part, norm)
                squares[part] = norm * norm
            # A sum that is not finite stays so whatever it lacks, and it raises the alert.
            if squares and (norms.is_whole or not math.isfinite(sum(squares.values()))):
                # If some are shards, each rank adds its share of those that all ranks have.
                ranks = norms.world if any(part.copies for part in squares) else 1
                total = math.sqrt(sum(x / (part.copies or ranks) for part, x in squares.items()))
                self._put(points, _TOTALS[family], "", "norm" if ranks > 1 else "mean", total)
        for part, norm in found.get(UPDATE_NORM, {}).items():
            if part.copies:
                self._put_norm(points, UPDATE_NORM, part, norm)
            elif weights := found[WEIGHT_NORM][part]:
                self._put(points, UPDATE_RATIO, part.name, "mean", norm / weights)
        if any(part.copies for part in found.get(UPDATE_NORM, ())):
            self._state.dispatcher.emit(UpdatesAreSharded())
        return points

    def of_outputs(self, number: int, outputs: list[Output], look: Look) -> dict[Column, float]:
        self._turn_to(number)
        values, first_bad = iter(look.values), None
        points: dict[Column, float] = {}
        for name, size in outputs:
            peak = max(abs(next(values)), abs(next(values)))  # a NaN is in both
            if first_bad is None and not math.isfinite(peak):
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
        if words and first_bad == outputs[0].name and self._may_be_broken(number, look.step):
            words += ", unless the last update broke the weights, as watch(every=1) would show"
        self._note("outputs", look.step, words)
        return points

    def _turn_to(self, number: int) -> None:
        if number != self._number:
            self._first = min(self._first, number)
            self._number, self._squares, self._outputs = number, {}, {}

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
        """The first sighting stands, until the same kind of look finds a later step finite."""
        if words and self._origin is None:
            self._origin = source, step
            self._state.dispatcher.emit(Origin(step, words))
        elif not words and self._origin and self._origin[0] == source and self._origin[1] != step:
            self._origin = None
            self._state.dispatcher.emit(Origin(step, None))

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
                series = self._state.names.admit(family + name)
                self._columns[key] = series.column(rules.rule("last", across))
            except NotScalar as error:
                self._columns[key] = None
                self._state.lose(0, f"watch leaves out some layers: {error}")
        if (column := self._columns[key]) is not None:
            points[column] = value


def _not_finite(norms: dict[Part, float]) -> str:
    """The last in the model come first, since the backward pass gets to those first."""
    names = [part.name for part, norm in reversed(norms.items()) if not math.isfinite(norm)]
    return text.listed(names, _NAMED)
