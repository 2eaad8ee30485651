"""`log`, `count`, `span` and `publish`: from a call to its event on the bus."""

from __future__ import annotations

import copy
import math
from typing import Any, Final

from evbus._bus.bus import post_event
from evbus._bus.compact import Logged, stamp
from evbus._core import checks, events
from evbus._core.media import Media
from evbus._loop import device_values
from evbus._loop.batches import end_by_hand, start_by_hand
from evbus._loop.loop import Scope, current
from evbus._loop.media_gate import MediaGate
from evbus._loop.spans import Span, span_event
from evbus._loop.state import RunState
from evbus._values import rules, scalars
from evbus._values.names import Prefix
from evbus._values.points import Point, new_point
from evbus._values.rules import Rule, parse
from evbus._values.scalars import flatten

_MAX_STEP: Final = checks.MAX_STEP
_MAX_SPANS: Final = 1_000


class Recorder:
    def __init__(self, state: RunState) -> None:
        self.media_gate = MediaGate(state)
        self._state = state
        self._reject = state.names.reject
        self._spans: dict[str, Span] = {}
        self._rates: dict[Rule, Rule] = {}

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
        rule = parse(reduce, across)
        prefix = scope.prefix
        if split is not None:
            prefix = self._state.names.prefix(checks.label("split", split, "val"))
        weight = scope.weight if n is None else scalars.weight(n, True)
        event.awaits_weight = n is None and scope.awaits_weight
        event.original = original
        named_step = -1 if step is None else _whole("step", step)
        flat = flatten(values, self._reject, True, True)
        scope.place(event, named_step)
        self._publish(scope, event, flat, prefix, rule, weight, False)

    def count(self, values: Any, across: Any) -> None:
        scope = current(self._state)
        event = self._new_event(scope)
        rule = parse("sum", across)
        flat = flatten(values, self._reject, False, True)
        self._publish(scope, event, flat, scope.prefix, rule, 1.0, scope.parent is not None)

    def span(self, name: Any) -> Span:
        span = self._spans.get(name) if type(name) is str else None
        if span is None:
            span = Span(self._state, checks.label("name", name, "forward"))
            if len(self._spans) < _MAX_SPANS:
                self._spans[name] = span
        return span

    def publish(self, event: Any) -> None:
        """The four events that a loop publishes are recorded as the loop's calls would be."""
        if isinstance(event, events.Metric):
            original = _original(event, events.Metric)
            self.log(event.values, event.step, None, "mean", None, None, original)
        elif isinstance(event, events.StepStart):
            original = _original(event, events.StepStart)
            start_by_hand(self._state, _whole("step", event.step), _split(event.split), original)
        elif isinstance(event, events.BatchEnd):
            step, split = _whole("step", event.step), _split(event.split)
            size = math.nan if event.size is None else _whole("size", event.size)
            end_by_hand(self._state, step, split, size, _original(event, events.BatchEnd))
        elif isinstance(event, events.Span):
            self._publish_span(event)
        else:
            post_event(self._state.dispatcher, event)

    def _new_event(self, scope: Scope) -> Logged:
        event = Logged.__new__(Logged)
        stamp(event, self._state.clock(), scope.in_pass)
        event.result_of = scope.result_of
        event.awaits_weight = False
        return event

    def _publish(
        self,
        scope: Scope,
        event: Logged,
        flat: dict[Any, Any],
        prefix: Prefix,
        rule: Rule,
        weight: Any,
        gives_rates: bool,
    ) -> None:
        if scope.in_pass is not None or prefix.is_evaluation:
            rule = rule.as_evaluation
        is_weight_late = type(weight) is not float
        known_weight = 1.0 if is_weight_late else weight
        points: list[Point] = []
        unread = media = None
        for key, value in flat.items():
            if type(value) is not float and isinstance(value, Media):
                media = _with(media, key, value)
                continue
            series = prefix.value(key)
            if series is None:
                continue
            number = value if type(value) is float else 0.0
            first = len(points)
            points.append(new_point(series, rule, number, known_weight))
            rate = prefix.rate(series) if gives_rates else None
            if rate is not None:
                points.append(new_point(rate, self._rate_rule(rule), number, 1.0))
            if type(value) is not float:  # a tensor that its device may not have computed yet
                unread = _with(unread, key, (value, points[first:]))
        event.points = points
        if media is not None and self.media_gate.publish(event, prefix, media) and not points:
            return
        if unread is not None or is_weight_late:
            late_weight = weight.tensor if is_weight_late else None
            device_values.publish(self._state, event, unread or {}, late_weight)
            scope.look_for_device()
        elif self._state.dispatcher.post(event, 1 + len(points)):
            self._state.look_for_ranks()

    def _rate_rule(self, counter: Rule) -> Rule:
        rule = self._rates.get(counter)
        if rule is None:
            rule = rules.rule("sum", counter.across, "rate", counter.is_evaluation)
            self._rates[counter] = rule
        return rule

    def _publish_span(self, span: events.Span) -> None:
        state, scope = self._state, current(self._state)
        name, step = checks.label("name", span.name, "forward"), _whole("step", span.step)
        seconds = checks.seconds("duration_s", span.duration_s)
        if not math.isfinite(seconds):
            raise ValueError(f"duration_s={span.duration_s!r} is no duration; pass the seconds")
        event = span_event(scope, name, state.clock(), seconds)
        if event is None:
            return
        event.original = _original(span, events.Span)
        if step != state.step and step != event.step:
            event.step, event.in_pass = step, None
        elif name == "data":
            scope.count_as_data(seconds)
        state.dispatcher.post(event)


def _whole(argument: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= _MAX_STEP:
        return value
    return checks.whole(argument, value, least=0)


def _split(split: Any) -> str:
    return "train" if split == "train" else checks.label("split", split, "val")


def _with(items: dict[Any, Any] | None, key: object, value: object) -> dict[Any, Any]:
    items = {} if items is None else items
    items[key] = value
    return items


def _original(event: Any, kind: type) -> object:
    """An instance of a subclass is kept for its own fields, but not the tensors that it holds."""
    if type(event) is kind:
        return None
    if kind is events.Metric:
        event = copy.copy(event)
        object.__setattr__(event, "values", {})
    return event
