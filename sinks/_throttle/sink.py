"""A throttle in front of any sink.

Each method of that sink may be a `def` or an `async def`. To have the logic only once, it is in
generators that yield what each call of the sink returns, and `_run` awaits that where it must.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import time
from collections import deque
from collections.abc import Awaitable, Generator, Sequence
from typing import Any, Final

from evbus._bus.retry import may_pass
from evbus._bus.worker import LeftOut
from evbus._core import text
from evbus.sinks._base import Note, Row, RunInfo, Sink
from evbus.sinks._throttle.throttle import Throttle

_Calls = Generator[object, None, None]
_OWN_NOTES: Final = ("tick", "flush")  # the extra notes that the throttle itself needs


class Throttled(Sink):
    """Thins `sink` to one point per name and interval, and to `per_minute` points in all.

    What is held back is reduced by each name's own rule and weights. First, last, evaluation and
    first non-finite points, and spikes, go at their own steps with their own values.
    """

    def __init__(
        self,
        sink: Sink,
        *,
        every_steps: int | None = None,
        every_samples: int | None = None,
        every_s: float | None = None,
        per_minute: int | None = None,
    ) -> None:
        given: object = sink
        if isinstance(given, type):
            raise TypeError(f"sink is the class {given.__name__}; pass {given.__name__}()")
        if not isinstance(given, Sink) or type(given).write is Sink.write:
            raise TypeError(f"{sink!r} is not a sink; subclass evbus.Sink and define write(rows)")
        if all(limit is None for limit in (every_steps, every_samples, every_s, per_minute)):
            raise ValueError(
                "Throttled has no limit; pass every_steps, every_samples, every_s or per_minute"
            )
        self._sink = sink
        self._wanted: set[str] = set()  # the extra notes that `sink` has asked for
        self._new_throttle = functools.partial(
            Throttle,
            every_steps=every_steps,
            every_samples=every_samples,
            every_s=every_s,
            per_minute=per_minute,
            clock=time.monotonic,
        )
        self._throttle = self._new_throttle()
        self._outbox: deque[Sequence[Row]] = deque()  # out of the throttle, not yet in the sink
        self._failed: Sequence[Row] | None = None  # what `write` had when it last raised
        self._end: Note | None = None  # while it waits behind rows that fail

    def open(self, info: RunInfo) -> Awaitable[None] | None:
        self._throttle, self._failed, self._end = self._new_throttle(), None, None
        self._outbox.clear()
        return _run(self._open(info))

    def write(self, rows: Sequence[Row]) -> Any:
        if rows is not self._failed:  # or it is a retry, and the throttle has these rows
            self._enqueue(self._throttle.take(rows))
        return _run(self._send(rows))

    def note(self, note: Note) -> Awaitable[None] | None:
        return _run(self._note(note))

    def close(self) -> Awaitable[None] | None:
        return _run(self._close())

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned process, holds no points back."""
        return {**vars(self), "_throttle": None, "_outbox": deque(), "_failed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _throttle=state["_new_throttle"]())

    def _open(self, info: RunInfo) -> _Calls:
        self._wanted = set()
        if self._sink.open is not None:
            yield self._sink.open(dataclasses.replace(info, extra_notes=self._wanted))
        info.extra_notes.update(self._wanted, _OWN_NOTES)

    def _note(self, note: Note) -> _Calls:
        if note.kind == "rollback":  # a resume supersedes only earlier attempts
            self._throttle.cut(note.step)
        self._end = note if note.kind == "end" else self._end
        fault = None
        if note.kind in (*_OWN_NOTES, "resume", "rollback", "end"):
            # At a flush only what is due goes, or a loop that flushes often would not be thinned.
            self._enqueue(self._throttle.drain() if note.kind == "end" else self._throttle.due())
            try:
                yield from self._send()
            except Exception as error:
                if may_pass(error):
                    raise  # and the note comes again
                fault = error
        if note is self._end:
            self._end = None
        is_only_ours = note.kind in _OWN_NOTES and note.kind not in self._wanted
        if self._sink.note is not None and not is_only_ours:
            yield self._sink.note(note)
        if fault is not None:
            raise fault

    def _enqueue(self, rows: Sequence[Row]) -> None:
        if self._failed is not None:  # the run has given that write up, and counted it
            self._failed = None
            self._outbox.popleft()
        if len(rows):
            self._outbox.append(rows)

    def _send(self, taken: Sequence[Row] | None = None) -> _Calls:
        """Give the sink all that is waiting. `taken` are the rows of the `write` that asks.

        Rows that fail stay in the outbox for another try, with two exceptions: the sink has taken
        part of them, or they fail for good outside a `write`, where the run would not give them up.
        """
        self._failed = None
        while self._outbox:
            try:
                yield self._sink.write(self._outbox[0])
            except BaseException as error:
                if isinstance(error, LeftOut) or (taken is None and not may_pass(error)):
                    self._outbox.popleft()
                else:
                    self._failed = taken
                raise
            self._outbox.popleft()

    def _close(self) -> _Calls:
        self._enqueue(self._throttle.drain())
        try:
            yield from self._send()
        except Exception as error:
            if unsent := sum(map(len, self._outbox)):
                raise LeftOut(unsent, text.describe(error)) from error
            raise
        finally:
            yield from self._close_sink()

    def _close_sink(self) -> _Calls:
        try:
            if self._end is not None and self._sink.note is not None:
                yield self._sink.note(self._end)
        finally:
            if self._sink.close is not None:
                yield self._sink.close()


def _run(calls: _Calls) -> Awaitable[None] | None:
    """Make the calls here while they are plain, and the rest in a coroutine once one is not."""
    for result in calls:
        if inspect.isawaitable(result):
            return _await(calls, result)
    return None


async def _await(calls: _Calls, result: object) -> None:
    while True:
        try:
            try:
                if inspect.isawaitable(result):
                    await result
            except BaseException as error:
                result = calls.throw(error)
            else:
                result = next(calls)
        except StopIteration:
            return
