"""A subscriber of the user's: a function, behind a worker of its own."""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final

from evbus._bus.compact import PUBLIC_TYPES, Compact, Logged
from evbus._bus.dispatcher import Dispatcher
from evbus._bus.internal import Drained
from evbus._bus.worker import Job, Worker
from evbus._core import text
from evbus._core.events import Event

_EVENT_BYTES: Final = 128
_VALUE_BYTES: Final = 32
_MAX_WEIGHED: Final = 1000  # items


class Subscription:
    """Collects the function's events on the bus's thread, and hands them to the worker together."""

    def __init__(self, function: Callable[[Any], object], worker: Worker) -> None:
        self.function, self.worker = function, worker
        self._types: tuple[type, ...] = ()
        self._heard: set[type] = set()  # what it has subscribed to on the bus
        self._events: list[Any] = []
        self._nbytes = 0
        is_async = inspect.iscoroutinefunction(function)
        self._deliver = self._await_each if is_async else self._call_each

    def listen(self, dispatcher: Dispatcher, kind: type[Event]) -> None:
        self._types += (kind,)
        wanted: dict[type, Callable[[Any], None]] = {Event: self._take, Drained: self._send}
        for compact, public in PUBLIC_TYPES.items():
            if issubclass(public, kind) or issubclass(kind, public):
                wanted[compact] = self._take_compact
        for each in wanted.keys() - self._heard:
            self._heard.add(each)
            dispatcher.subscribe(each, wanted[each])

    def end(self) -> None:
        self._types = ()

    def _take(self, event: Event) -> None:
        if isinstance(event, self._types):
            self._events.append(event)
            self._nbytes += _weigh(event)

    def _take_compact(self, event: Compact) -> None:
        kind = PUBLIC_TYPES[type(event)] if event.original is None else type(event.original)
        if issubclass(kind, self._types):
            values = len(event.columns) if isinstance(event, Logged) else 0
            self._events.append(event)
            self._nbytes += _EVENT_BYTES + _VALUE_BYTES * values

    def _send(self, _: Drained) -> None:
        if events := self._events:
            name = self.worker.label.rpartition(" ")[2]
            self.worker.offer(Job(name, self._deliver, events, len(events), self._nbytes))
            self._events, self._nbytes = [], 0

    def _call_each(self, events: list[Any]) -> None:
        for event in events:
            if self.worker.is_abandoned:
                break
            try:
                self.worker.call(self.function, _public(event))
            except BaseException as error:
                self._fail(error)
            else:
                self.worker.count_one(is_done=True)

    async def _await_each(self, events: list[Any]) -> None:
        """One hand-over to the event loop serves all of these events."""
        for event in events:
            if self.worker.is_abandoned:
                break
            try:
                await self.function(_public(event))  # type: ignore[misc]
            except BaseException as error:
                self._fail(error)
            else:
                self.worker.count_one(is_done=True)

    def _fail(self, error: BaseException) -> None:
        self.worker.count_error(error, f"raised {text.located(error)}")
        self.worker.count_one(is_done=False)


def _public(event: Event | Compact) -> Event:
    return event.public() if isinstance(event, Compact) else event


def _weigh(event: Event) -> int:
    """Roughly the bytes that a queued event keeps alive: its fields, and the items in them."""
    fields = list(getattr(event, "__dict__", {}).values())
    for field in fields:  # which grows, so that nested items count too
        if type(field) in (dict, OrderedDict, list, tuple) and len(fields) < _MAX_WEIGHED:
            fields += list(field.values() if isinstance(field, dict) else field)[:_MAX_WEIGHED]
    sizes = (getattr(type(field), "nbytes", None) and field.nbytes for field in fields)
    try:
        return _EVENT_BYTES + sum(map(sys.getsizeof, fields)) + sum(filter(None, sizes))
    except Exception:  # a sparse tensor has no such size
        return _EVENT_BYTES
