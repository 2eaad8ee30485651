"""The events that a loop publishes at every step, in the form that they have on the queue.

The public events are frozen dataclasses, which cost about ten times as much to make and which the
garbage collector tracks. So `log`, `span` and `steps` publish these classes, and each gives its
`public()` form to a subscriber of the user's, on that subscriber's own thread.
"""

from __future__ import annotations

import copy
import math
from typing import Any, Final

from evbus._core import events
from evbus._core.media import Media
from evbus._values.packed import unpack
from evbus._values.points import Column, Series
from evbus._values.totals import Totals

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython


class LoopInfo:
    """One loop, as the subscribers know it."""

    def __init__(self, number: int, split: str, step: int, total: int | None, began: float) -> None:
        self.number = number
        self.split = split
        self.step = step  # the current step when it began
        self.total = total  # how far a training loop takes the step, or the batches of a pass
        self.began = began
        self.is_pass = split != "train"
        self.drives = False  # it advances the step
        self.stride = 1  # by so much
        self.sees_loader = False  # else all time between its batches counts as data
        # The columns of its times and its rate. None if the name was rejected.
        self.data_time: Column | None = None
        self.model_time: Column | None = None
        self.step_time: Column | None = None
        self.samples: Column | None = None
        # What `result()` gives. Only the bus's thread changes the first two.
        self.totals = Totals()
        self.has_ended = False
        self.agreed: dict[str, float] | None = None  # over all ranks


@cython.no_gc
@cython.cclass
class Compact:
    """Something that happens at a step. An instance of this class itself only moves the step."""

    __slots__ = (
        *("in_pass", "is_bare", "moves_step", "named_by"),
        *("original", "step", "time", "unix_time"),
    )

    time: float  # on the run's clock
    unix_time: float  # set by `Steps`
    step: int  # -1 for the current step, until `Steps` has put that in
    moves_step: bool  # `step` becomes the current step, if it is ahead
    is_bare: bool  # a `log` call that is a step of its own, which is then over
    named_by: (
        int  # who chose `step`: 0 for the program, -1 for evbus, or a background pass's number
    )
    in_pass: LoopInfo | None
    original: Any  # an instance of the user's own subclass, if that was published

    def public(self) -> events.Event:
        raise NotImplementedError

    def _as(self, kind: type[events.Event], **fields: Any) -> events.Event:
        fields.update(time=self.unix_time, step=self.step)
        if self.original is None:
            return kind(**fields)
        event: events.Event = copy.copy(self.original)
        for name, value in fields.items():
            object.__setattr__(event, name, value)
        return event


def stamp(event: Compact, time: float, in_pass: LoopInfo | None) -> None:
    """Start a new event off at the current step, or in a pass at the step where that began."""
    event.time = time
    event.step = -1 if in_pass is None else in_pass.step
    event.in_pass = in_pass
    event.moves_step = event.is_bare = False
    event.named_by = 0
    event.original = None


@cython.no_gc
@cython.cclass
class Logged(Compact):
    """`Metric`."""

    __slots__ = ("awaits_weight", "columns", "in_loop", "result_of", "values", "weight")

    columns: list[Column]  # shared with other events
    values: Any  # packed; or a list, until its tensors have been read
    weight: float
    result_of: LoopInfo | None  # the loop whose `result()` includes it
    awaits_weight: bool  # from the `BatchEnd` that the program has yet to publish
    in_loop: bool

    def public(self) -> events.Event:
        pairs = zip(self.columns, unpack(self.values), strict=True)
        values = {column.series.name: value for column, value in pairs if column.rule.is_logged}
        return self._as(events.Metric, values=values)


@cython.no_gc
@cython.cclass
class StepBegan(Compact):
    """`StepStart`."""

    __slots__ = ("loop",)

    loop: LoopInfo

    def public(self) -> events.Event:
        return self._as(events.StepStart, split=self.loop.split)


@cython.no_gc
@cython.cclass
class BatchEnded(Compact):
    """`BatchEnd`."""

    __slots__ = ("data_s", "ends_step", "loop", "model_s", "size")

    loop: LoopInfo
    data_s: float
    model_s: float
    size: float  # NaN if it is not known
    ends_step: bool

    def public(self) -> events.Event:
        size = None if math.isnan(self.size) else int(self.size)
        return self._as(events.BatchEnd, split=self.loop.split, size=size)


@cython.no_gc
@cython.cclass
class SpanEnded(Compact):
    """`Span`."""

    __slots__ = ("name", "seconds", "series")

    name: str
    series: Series
    seconds: float

    def public(self) -> events.Event:
        return self._as(events.Span, name=self.name, duration_s=self.seconds)


def span_ended(
    time: float, in_pass: LoopInfo | None, name: str, series: Series, seconds: float
) -> SpanEnded:
    event = SpanEnded.__new__(SpanEnded)
    stamp(event, time, in_pass)
    event.name = name
    event.series = series
    event.seconds = seconds
    return event


class Measured(Compact):
    """Points of evbus's own, such as the ETA and the device's times."""

    def __init__(self, time: float, values: dict[Column, float], step: int = -1) -> None:
        stamp(self, time, None)
        self.values = values
        self.step, self.named_by = step, -1


class MediaLogged(Compact):
    """The media of one `log` call."""

    def __init__(self, media: dict[str, Media], refused: int) -> None:
        self.media = media
        self.refused = refused  # items that the queue had no room for


PUBLIC_TYPES: Final[dict[type[Compact], type[events.Event]]] = {
    Logged: events.Metric,
    StepBegan: events.StepStart,
    BatchEnded: events.BatchEnd,
    SpanEnded: events.Span,
}
