"""`run.span` and `run.paused`.

The open spans are kept in a `ContextVar`. So the spans of tasks that overlap each count, while one
inside another of its name counts once.
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import Final

from evbus._bus.compact import SpanEnded, span_ended
from evbus._loop import owner
from evbus._loop.loop import Loop, Scope, current, own_scope
from evbus._loop.state import RunState, Timeline
from evbus._values.names import Prefix
from evbus._values.points import Series

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets these from the .pxd, with no Python call
    get_value, set_value = ContextVar.get, ContextVar.set

    def unshared(variable: ContextVar[Newest | None]) -> Newest | None:
        """Its value, if no copy of this context has that too. Only compiled code can tell."""
        return None


_newest: Final[ContextVar[Newest | None]] = ContextVar("evbus_spans", default=None)


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class OpenSpan:
    """One entry into a span, and a link to the one around it."""

    __slots__ = (
        *("began", "breaks_s", "edges", "is_open", "is_pause", "is_repeat"),
        *("name", "outer", "run"),
    )

    name: str
    run: int  # tells runs apart
    outer: OpenSpan | None
    began: float
    breaks_s: float  # the timeline's, when it began
    edges: int  # the same, for a pause
    is_open: bool
    is_pause: bool
    is_repeat: bool  # it is inside another of its name


@cython.no_gc
@cython.freelist(8)
@cython.cclass
class Newest:
    """The span that began last in a context. One that ends is only marked."""

    __slots__ = ("entry",)

    entry: OpenSpan


def _innermost() -> OpenSpan | None:
    newest: Newest | None = get_value(_newest, None)
    return None if newest is None else still_open(newest.entry)


def _make_newest(entry: OpenSpan) -> None:
    """Copy on write, as setting the variable would be a third of a span's cost."""
    newest: Newest | None = unshared(_newest)
    if newest is not None:
        newest.entry = entry
    else:
        newest = Newest.__new__(Newest)
        newest.entry = entry
        set_value(_newest, newest)


def still_open(span: OpenSpan | None) -> OpenSpan | None:
    """`span`, or the nearest around it, that has not ended."""
    while span is not None and not span.is_open:
        span = span.outer
    return span


class Span:
    """Times a block. It keeps no entry's state, so that threads and tasks can share it."""

    def __init__(self, state: RunState, name: str) -> None:
        self._state = state
        self._name = name
        self._run = id(state)
        self._is_pause = False
        self._is_data = name == "data"
        self._last: OpenSpan | None = None
        self._train_prefix: Prefix | None = None
        self._series: Series | None = None  # under that prefix, which saves a look-up at each step

    def __enter__(self) -> None:
        scope = current(self._state)
        entry = self._open(scope.timeline)
        if scope.timer is not None and not entry.is_repeat:
            scope.timer.enter(entry)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        now = self._state.clock()
        entry = self._close()
        if entry is None:
            return
        scope = current(self._state)
        if scope.timer is not None:
            scope.timer.leave(entry)
        if self._is_data:  # which is not the model's time
            breaks_s = scope.timeline.breaks_s - entry.breaks_s
            count_as_data(scope, now - entry.began - breaks_s)
        series = (
            self._series if scope.prefix is self._train_prefix else self._series_in(scope.prefix)
        )
        if series is None:  # the name is rejected
            return
        event = span_ended(now, scope.in_pass, self._name, series, now - entry.began)
        if scope.held_spans is not None:
            scope.held_spans.append(event)
        else:
            self._state.dispatcher.post(event)

    def __copy__(self) -> Span:
        return self

    def __deepcopy__(self, memo: object) -> Span:
        return self

    def _series_in(self, prefix: Prefix) -> Series | None:
        series = prefix.span(self._name)
        if self._series is None and series is not None and prefix.split == "train":
            self._series, self._train_prefix = series, prefix
        return series

    def _open(self, timeline: Timeline) -> OpenSpan:
        entry = OpenSpan.__new__(OpenSpan)
        entry.name = self._name
        entry.run = self._run
        entry.outer = _innermost()
        entry.is_open = True
        entry.is_pause = self._is_pause
        entry.is_repeat = self._find(entry.outer) is not None
        entry.breaks_s = timeline.breaks_s
        _make_newest(entry)
        timeline.span = self._last = entry
        entry.began = timeline.progress_at = self._state.clock()
        return entry

    def _close(self) -> OpenSpan | None:
        """The entry that ends here, unless it is not to count."""
        entry = self._find(_innermost())
        if entry is None:  # it ends in another context than it began in, as a generator's can
            entry = self._last
        if entry is None or not entry.is_open:
            return None
        entry.is_open = False
        return None if entry.is_repeat else entry

    def _find(self, entry: OpenSpan | None) -> OpenSpan | None:
        while entry is not None:
            is_same_kind = entry.run == self._run and entry.is_pause == self._is_pause
            if is_same_kind and entry.name == self._name:
                break
            entry.outer = still_open(entry.outer)  # so that spans which overlap form no long chain
            entry = entry.outer
        return entry


class Pause(Span):
    """A span whose time is left out of the step around it."""

    def __init__(self, state: RunState, name: str) -> None:
        Span.__init__(self, state, name)
        self._is_pause = True
        self._earlier_pass: Loop | None = None

    def __enter__(self) -> None:
        scope = own_scope(self._state)
        entry = self._open(scope.timeline)
        entry.edges = scope.timeline.edges
        if not entry.is_repeat:
            self._earlier_pass = scope.open_pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        entry = self._close()
        if entry is not None:
            scope = current(self._state)
            if scope.open_pass is not self._earlier_pass:  # it began within the pause
                scope.end_pass()
            seconds = self._state.clock() - entry.began
            if scope.timeline.has_waited_for(owner.of_this_call(), entry.edges):
                own_s = seconds - (scope.timeline.breaks_s - entry.breaks_s)
                scope.timeline.leave_out(self._name, max(own_s, 0.0), self._state.step, True)
            publish_pause(scope, self._name, seconds)


def count_as_data(scope: Scope, seconds: float) -> None:
    """A `data` span has ended. Within a pause it is no part of a loop around that."""
    pause = open_pause(scope.state)
    scope.count_as_data(seconds, -math.inf if pause is None else pause.began)


def count_wait(scope: Scope, seconds: float) -> None:
    """A loader has been waited for within a batch. A `data` span of that batch will count it."""
    entry: OpenSpan | None = _innermost()
    while entry is not None and not (entry.name == "data" and entry.run == id(scope.state)):
        entry = still_open(entry.outer)
    if entry is None or (scope.in_pass is not None and entry.began < scope.in_pass.began):
        count_as_data(scope, seconds)


def open_pause(state: RunState) -> OpenSpan | None:
    entry: OpenSpan | None = _innermost()
    while entry is not None and not (entry.is_pause and entry.run == id(state)):
        entry = still_open(entry.outer)
    return entry


def is_paused(scope: Scope) -> bool:
    pause = open_pause(scope.state)
    return pause is not None and scope.is_paused_by(pause.began)


def publish_pause(scope: Scope, name: str, seconds: float) -> None:
    """It has just ended. Also inside a loader, it follows the step before it."""
    state = scope.state
    event = span_event(scope, name, state.clock(), seconds)
    if event is not None:
        state.dispatcher.post(event)


def span_event(scope: Scope, name: str, now: float, seconds: float) -> SpanEnded | None:
    """None if the name is rejected."""
    series = scope.prefix.span(name)
    return None if series is None else span_ended(now, scope.in_pass, name, series, seconds)
