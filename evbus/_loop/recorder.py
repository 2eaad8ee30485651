"""`log`, `count` and `publish`: from a call to its event on the bus."""

from __future__ import annotations

import copy
import math
from typing import Any, Final

from evbus._bus.bus import post_event
from evbus._bus.compact import Logged, stamp
from evbus._core import checks, events
from evbus._core.events import BatchEnd, Metric, StepStart
from evbus._core.media import Media
from evbus._loop import device_values, mistakes
from evbus._loop.batches import end_by_hand, start_by_hand
from evbus._loop.loop import Scope, current
from evbus._loop.media_gate import MediaGate
from evbus._loop.spans import count_as_data, is_paused, span_event
from evbus._loop.state import RunState
from evbus._values import rules, scalars
from evbus._values.names import KeySet, Prefix
from evbus._values.packed import pack
from evbus._values.points import Column
from evbus._values.rules import Rule, parse
from evbus._values.scalars import flatten, has_unread

_MAX_STEP: Final = checks.MAX_STEP
_EVENT_LOAD: Final = 24
_CALLS_TO_KEEP: Final = 64
_SUMS_TO_CHECK: Final = 2_000  # the first backward pass comes within so many calls
_MEAN: Final = parse("mean", None)


class Recorder:
    def __init__(self, state: RunState) -> None:
        self.media_gate = MediaGate(state)
        self._state = state
        self._reject = state.names.reject
        self._last_prefix: Prefix = state.names.prefix(None)
        self._sums_to_check = _SUMS_TO_CHECK
        self._looked_at = 0  # the tick of the last look for ranks

    def log(
        self,
        values: Any,
        step: Any,
        n: Any,
        reduce: Any,
        across: Any,
        split: Any,
        original: object = None,
    ) -> None:
        scope = current(self._state)
        event = self._new_event(scope)
        rule = _MEAN if across is None and reduce is _MEAN.reduce else parse(reduce, across)
        prefix = scope.prefix if split is None else self._prefix(split)
        if scope.may_evaluate:
            prefix = scope.prefix_for_call(prefix)
        weight = None if n is None else scalars.weight(n, True)
        event.weight = scope.weight if weight is None else weight if type(weight) is float else 1.0
        event.awaits_weight = n is None and scope.awaits_weight
        if scope.size_doubt is not None and n is None and rule.is_mean:
            scope.weigh_in_doubt()
        event.original = original
        media = self._capture(event, values, prefix, rule, False, False)
        if not rule.is_mean:
            self._check_sums(event, rule)
        if scope.logged is not None and len(scope.logged) < _CALLS_TO_KEEP:
            scope.logged.append(event.columns)
        scope.place(event, -1 if step is None else _whole("step", step))
        self._publish(scope, event, media, None if type(weight) is float else weight)

    def count(self, values: Any, across: Any) -> None:
        scope = current(self._state)
        event = self._new_event(scope)
        rule = parse("sum", across)
        prefix = scope.prefix_for_call(scope.prefix) if scope.may_evaluate else scope.prefix
        has_rates = prefix.split is not None and not is_paused(scope)
        media = self._capture(event, values, prefix, rule, True, has_rates)
        self._check_sums(event, rule)
        self._publish(scope, event, media, None)

    def publish(self, event: Any) -> None:
        """The four events that a loop publishes are recorded as the loop's calls would be."""
        kind = _kind_of(event)
        if kind is Metric:
            original = _original(event, Metric)
            self.log(event.values, event.step, None, "mean", None, None, original)
        elif kind is StepStart:
            original = _original(event, StepStart)
            start_by_hand(self._state, _whole("step", event.step), _split(event.split), original)
        elif kind is BatchEnd:
            step, split = _whole("step", event.step), _split(event.split)
            end_by_hand(self._state, step, split, _size(event.size), _original(event, BatchEnd))
        elif kind is events.Span:
            self._publish_span(event)
        else:
            post_event(self._state.dispatcher, event)

    def _new_event(self, scope: Scope) -> Logged:
        event = Logged.__new__(Logged)
        stamp(event, self._state.clock(), scope.in_pass)
        event.result_of = scope.result_of
        event.weight = 1.0
        event.awaits_weight = False
        event.in_loop = scope.parent is not None
        return event

    def _prefix(self, split: Any) -> Prefix:
        prefix = self._last_prefix
        if split is not prefix.split and not (type(split) is str and split == prefix.split):
            prefix = self._last_prefix = self._state.names.prefix(
                checks.label("split", split, "val")
            )
        return prefix

    def _capture(
        self,
        event: Logged,
        values: Any,
        prefix: Prefix,
        rule: Rule,
        is_count: bool,
        has_rates: bool,
    ) -> dict[str, Media] | None:
        """Give the event its columns and values, which may be unread tensors. Gives any media."""
        if event.in_pass is not None or prefix.is_evaluation:
            rule = rule.as_evaluation
        if type(values) is dict:
            for known in prefix.recent:
                if known.rule is rule and known.has_rates == has_rates:
                    numbers = known.read(values)
                    if numbers is not None:
                        event.columns = known.columns
                        event.values = numbers
                        return None
        flat = flatten(values, self._reject, not is_count, True)
        return _look_up(event, flat, prefix, rule, has_rates)

    def _check_sums(self, event: Logged, rule: Rule) -> None:
        if self._sums_to_check and event.in_pass is None and rule.reduce == "sum":
            self._sums_to_check -= 1
            mistakes.look_for_recomputing(self._state, event.columns)

    def _publish(self, scope: Scope, event: Logged, media: Any, late_weight: Any) -> None:
        if media:
            self.media_gate.publish(event, media)
            if not event.columns:
                return
        if late_weight is not None or type(event.values) is list:
            device_values.publish(self._state, event, late_weight)
            scope.look_for_device()
            return
        dispatcher = self._state.dispatcher
        dispatcher.post(event, _EVENT_LOAD + len(event.columns))
        if self._looked_at != dispatcher.ticks:
            self._looked_at = dispatcher.ticks
            self._state.look_for_ranks()

    def _publish_span(self, span: events.Span) -> None:
        state, scope = self._state, current(self._state)
        try:
            name, step = checks.label("name", span.name, "forward"), _whole("step", span.step)
            seconds = checks.seconds("duration_s", span.duration_s)
            if not math.isfinite(seconds):
                raise ValueError(f"duration_s={span.duration_s!r} is no duration; pass the seconds")
        except (TypeError, ValueError) as error:  # as when the wall clock was set back
            self._reject(span.name, scalars.NotScalar(str(error)))
            post_event(state.dispatcher, span)
            return
        event = span_event(scope, name, state.clock(), seconds)
        if event is None:
            return
        event.original = _original(span, events.Span)
        if step != state.step and step != event.step:
            event.step, event.in_pass = step, None
        elif name == "data":
            count_as_data(scope, seconds)
        state.dispatcher.post(event)


def _look_up(
    event: Logged, flat: dict[Any, Any], prefix: Prefix, rule: Rule, has_rates: bool
) -> dict[str, Media] | None:
    """Find each key's series, and remember the keys if they all have one."""
    rate_rule = rules.rule("mean", rule.across, "rate", rule.is_evaluation) if has_rates else rule
    columns: list[Column] = []
    numbers, keys = [], []
    media = {}
    for key, value in flat.items():
        if isinstance(value, Media):
            if name := prefix.media(key):
                media[name] = value
        elif (series := prefix.value(key)) is not None:
            first = len(columns)
            keys.append(key)
            if not rule.is_evaluation:  # a pass's sums may be logged again, as its result
                prefix.names.note_rule(series, rule)
            columns.append(series.column(rule))
            if has_rates and (rate := prefix.rate(series)) is not None:
                columns.append(rate.column(rate_rule))
            numbers += [value] * (len(columns) - first)
    event.columns, event.values = columns, numbers if has_unread(numbers) else pack(numbers)
    if media:
        return media
    is_known = any(known.columns == columns and known.keys == keys for known in prefix.recent)
    if len(columns) == len(keys) * (1 + has_rates) and not is_known:
        prefix.remember(KeySet(keys, columns, rule, has_rates))
    return None


def _whole(argument: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= _MAX_STEP:
        return value
    return checks.whole(argument, value, least=0)


def _size(size: Any) -> float:
    if size is None:
        return math.nan
    return _whole("size", size)


def _split(split: Any) -> str:
    return "train" if split == "train" else checks.label("split", split, "val")


def _kind_of(event: object) -> type | None:
    """Which of the recorded types it is, or is a subclass of."""
    kind = type(event)
    if kind is Metric or kind is StepStart or kind is BatchEnd:
        return kind
    for kind in (Metric, StepStart, BatchEnd, events.Span):
        if isinstance(event, kind):
            return kind
    return None


def _original(event: Any, kind: type) -> object:
    """An instance of a subclass is kept for its own fields, but not the tensors that it holds."""
    if type(event) is kind:
        return None
    if kind is Metric:
        event = copy.copy(event)
        object.__setattr__(event, "values", {})
    return event
