"""The bus's queue, and the anyio loop that gives each event to the subscribers of its type."""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, TypeVar

import anyio

from evbus._bus import caller
from evbus._bus.compact import PUBLIC_TYPES, Compact, MediaLogged
from evbus._bus.internal import Drained, Report, Subscriber, Tick
from evbus._bus.reply import Reply
from evbus._core import text
from evbus._core.clock import Clock, Deadline
from evbus._core.events import Event

T = TypeVar("T")

# This thread shares the GIL with the training loop, so its time is the loop's cost too. It wakes
# seldom, and works in short slices with a rest in between: compiled code never yields by itself.
_TICK_S = 0.45
_SLICE_S = 0.001
_REST_S = 0.003
_POLL_S: Final = 0.002  # while someone waits

# The queue's load is its memory, in words of eight bytes. Past the capacity, a call sleeps.
_CAPACITY = 250_000
_LONGEST_SLEEP_S = 0.02
# A device may rightly be minutes behind. It is given up only when this many events wait behind it.
_MAX_BEHIND_DEVICE = 200_000

# Steps that hold the GIL give each other thread one turn a step, and a row needs several turns to
# reach the disk. So when a tick is this late, the next call waits until the queue has been served.
_LATE_S: Final = 0.15
# So many calls then check the clock themselves, as this thread may get no turn to do so.
_CALLS_TO_WATCH: Final = 100

_CALLS_TO_SKIP: Final = 4  # after a tick, which has disturbed them
_CALLS_TO_TIME: Final = 6  # in a row, to take in each kind of call that a step makes


class Pending:
    """An event that is waiting for a device. All behind it waits too, which keeps the order."""

    def is_ready(self) -> bool:
        raise NotImplementedError

    def resolve(self) -> object:
        """The event, without any values that have not arrived."""
        raise NotImplementedError


_COUNTED: Final = (Event, MediaLogged, Pending, *PUBLIC_TYPES)  # in `stats()`


class _Call:
    """A function to run on the bus's thread, after all that was published before it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.future: Future[Any] = Reply()


class Taker:
    """A compiled subscriber of this class is its own handler, and is called with no Python call."""

    def take(self, event: Any) -> None:
        raise NotImplementedError


class _Handler(Taker):
    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def take(self, event: Any) -> None:
        self._function(event)


class Receiver:
    """Compiled, a list of these is read with no search through each handler's base classes."""

    def __init__(self, kind: type, handler: Taker) -> None:
        self.kind = kind
        self.handler = handler


class Route:
    """Where the events of one type go."""

    def __init__(self, receivers: list[Receiver], is_counted: bool) -> None:
        self.receivers = receivers
        self.is_counted = is_counted


class Dispatcher:
    """Any thread or signal handler may `post`, which takes no lock: appending to a list is atomic.

    Only the bus's own thread takes events off the queue, and calls the subscribers.
    """

    def __init__(self, clock: Clock, report: Report) -> None:
        self.is_stopped = False
        self.waits_for_device = False
        self.lost = 0  # events on which a subscriber of evbus's own failed
        self.discarded = 0  # events that were published after `stop`
        self.cpu_s = 0.0
        self.ticks = 0  # the program's thread makes its rare checks when this has changed
        self.laggards: list[Callable[[], bool]] = []  # each says if the loop should wait for it
        self.savers: list[Callable[[], bool]] = []  # each says if it is busy saving events
        self._clock = clock
        self._report = report
        self._queue: list[Any] = []
        self._first: deque[object] = deque()
        self._load = 0
        self._limit = _CAPACITY  # of the load. It is -1 to have the next calls go to `_relieve`.
        self._dispatched = 0
        self._receivers: list[Receiver] = []
        self._routes: dict[type, Route] = {}
        self._faults: set[type] = set()
        self._awaited: list[Future[Any]] = []
        self._give_up: Deadline | None = None
        self._on_discard: Callable[[], None] | None = None
        self._call_costs: deque[float] = deque(maxlen=64)
        self._calls_seen = 0
        self._is_behind = self._is_draining = False
        self._late_at = _next_late()
        self._sleepers: set[int] = set()  # threads
        self._ring: Callable[[], object] | None = None
        self._thread = threading.Thread(target=self._run, name="evbus-bus", daemon=True)
        self._started: Future[None] = Future()

    # From any thread.

    def start(self) -> None:
        self._thread.start()
        self._started.result()

    def post(self, event: object, load: int = 12) -> None:
        self._queue.append(event)
        self._load += load
        if self._load > self._limit:
            self._relieve(event)

    def post_first(self, event: object) -> None:
        """Ahead of the queue, which a device may be holding up. It never sleeps."""
        (self._queue if self.is_stopped else self._first).append(event)

    def call(self, function: Callable[[], object]) -> None:
        self.post(_Call(function))

    def ask(self, function: Callable[[], T]) -> Future[T]:
        """`call`, at once, for a caller that waits for the answer."""
        call = _Call(function)
        self._awaited.append(call.future)
        call.future.add_done_callback(self._awaited.remove)
        self._queue.append(call)
        if self.is_stopped:
            self._discard()
        self.wake()
        return call.future

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def wake(self) -> None:
        if self._ring is not None:
            with contextlib.suppress(RuntimeError):  # the event loop has ended
                self._ring()

    def give_up_at(self, deadline: Deadline) -> None:
        """From then on, no event waits for its device."""
        self._give_up = deadline

    def pending(self) -> list[Pending]:
        return [event for event in self._queue[:] if isinstance(event, Pending)]

    def published(self) -> int:
        waiting = [event for event in self._queue[:] if isinstance(event, _COUNTED)]
        return self._dispatched + len(waiting) + self.discarded

    def calls_s(self) -> float:
        """An estimate of what publishing has cost the callers."""
        return statistics.median_low(self._call_costs.copy() or [0.0]) * self._dispatched

    def stop(self, deadline: Deadline, on_discard: Callable[[], None] | None = None) -> None:
        """End the thread. What is still queued, and whatever is published later, is discarded."""
        self.is_stopped = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(deadline.left_s)
        self._discard()
        self._on_discard = on_discard
        # A context can keep a closed run's queue alive, which should not keep its sinks alive too.
        self._receivers, self._routes, self.laggards, self.savers = [], {}, [], []
        self._report = lambda kind, text: None

    def disown(self, on_discard: Callable[[], None] | None = None) -> None:
        """In a copy of the process or of the object, where no thread serves the queue."""
        self._queue.clear()
        self._first.clear()
        self.is_stopped, self._limit, self._ring = True, -1, None
        self._on_discard = on_discard

    def _relieve(self, event: object) -> None:
        """The rare part of `post`: discard after `stop`, sleep, or time the call."""
        if self.is_stopped:
            self._discard()
        elif self._load > _CAPACITY or self._is_behind:
            self._sleep(False)
        elif time.monotonic() > self._late_at:
            self._late_at, self._calls_seen = _next_late(), -_CALLS_TO_WATCH
            self._sleep(True)
        else:
            self._time_call(event)

    def _time_call(self, event: object) -> None:
        self._calls_seen += 1
        if self._calls_seen > _CALLS_TO_SKIP and isinstance(event, Compact):
            self._call_costs.append(self._clock() - event.time)
        if self._calls_seen >= _CALLS_TO_SKIP + _CALLS_TO_TIME:
            self._limit, self._calls_seen = _CAPACITY, 0

    def _sleep(self, until_saved: bool) -> None:
        """The loop outruns the other threads, or keeps the GIL from them, so it lets them work."""
        if self.waits_for_device or caller.serves_anyone() or self.is_own_thread():
            return
        thread = threading.get_ident()
        if thread in self._sleepers:  # this is a signal handler, within that sleep
            return
        try:
            self._sleepers.add(thread)
            deadline = Deadline(_LONGEST_SLEEP_S)
            self.wake()
            while not (deadline.passed or self.is_stopped or self.waits_for_device) and (
                self._load > _CAPACITY
                or self._is_draining
                or self._has_laggard()
                or (until_saved and (self._load > 0 or self._has_saver()))
            ):
                time.sleep(_POLL_S)
            self._is_behind = self._has_laggard()
        finally:
            self._sleepers.discard(thread)

    def _has_laggard(self) -> bool:
        return any(is_behind() for is_behind in self.laggards)

    def _has_saver(self) -> bool:
        return any(is_saving() for is_saving in self.savers)

    def _discard(self) -> None:
        self._limit = -1
        with contextlib.suppress(IndexError):
            while True:
                event = self._first.pop() if self._first else self._queue.pop()
                if isinstance(event, _Call):
                    event.future.cancel()
                elif isinstance(event, _COUNTED):
                    self.discarded += 1
                    notify, self._on_discard = self._on_discard, None
                    if notify:
                        notify()

    # On the bus's thread, or before it starts.

    def attach(self, subscriber: Subscriber) -> None:
        for kind, handler in subscriber.handlers().items():
            self.subscribe(kind, handler)

    def subscribe(self, kind: type, handler: Callable[[Any], object] | Taker) -> None:
        taker = handler if isinstance(handler, Taker) else _Handler(handler)
        self._receivers.append(Receiver(kind, taker))
        self._routes = {}

    def emit(self, event: object) -> None:
        """Call the event's subscribers now, in the order that they subscribed."""
        route = self._routes.get(type(event))
        if route is None:
            route = self._route(type(event))
        self._dispatched += route.is_counted
        for receiver in route.receivers:
            try:
                receiver.handler.take(event)
            except Exception as error:
                self.lost += route.is_counted
                self._fault(error)

    def _route(self, kind: type) -> Route:
        matching = [each for each in self._receivers if issubclass(kind, each.kind)]
        return self._routes.setdefault(kind, Route(matching, issubclass(kind, _COUNTED)))

    def _fault(self, error: Exception) -> None:
        if type(error) not in self._faults:
            self._faults.add(type(error))
            self._report("dropped", f"evbus failed, and may lose values: {text.located(error)}")

    def _run(self) -> None:
        try:
            anyio.run(self._serve)
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)  # such as no descriptors left for an event loop

    async def _serve(self) -> None:
        # anyio's own way in from another thread blocks the caller, and asyncio's does not.
        # Its timers also run less code than a cancel scope, and this loop wakes with cold caches.
        loop, bell = asyncio.get_running_loop(), asyncio.Event()
        self._ring = lambda: loop.call_soon_threadsafe(bell.set)
        self._started.set_result(None)
        next_tick = Deadline(_TICK_S)
        while not self.is_stopped:
            is_polling = self.waits_for_device and self._awaited
            wait_s = _POLL_S if is_polling else next_tick.left_s
            timer = loop.call_later(wait_s, self._ring_now, bell)
            await bell.wait()
            bell.clear()
            timer.cancel()
            is_due = next_tick.passed
            if is_due:
                next_tick = Deadline(_TICK_S)
            await self._drain()
            if is_due and not self.is_stopped:
                self.emit(Tick())
                self.emit(Drained())
                self.ticks, self._limit = self.ticks + 1, -1
                if time.monotonic() <= self._late_at:
                    self._late_at = _next_late()
            self.cpu_s = time.thread_time()

    def _ring_now(self, bell: asyncio.Event) -> None:
        if time.monotonic() > self._late_at:  # the event loop lets go of the GIL before it goes on
            self._limit = -1
        bell.set()

    async def _drain(self) -> None:
        """Dispatch what is in the queue now. What comes meanwhile waits for the next time."""
        self._is_draining, self._load = True, 0
        left = len(self._queue)
        while (left > 0 or self._first) and not self.is_stopped:
            left -= self._dispatch_slice(left)
            if self._has_laggard():
                self._is_behind, self._limit = True, -1
            if self.waits_for_device:
                break
            if left > 0 and not (self._awaited or self._sleepers):
                await anyio.sleep(_REST_S)
        self.emit(Drained())
        self._is_draining = False

    def _dispatch_slice(self, most: int) -> int:
        self._dispatch_first()
        queue, done = self._queue, 0
        until = time.perf_counter() + _SLICE_S
        while done < most and done < len(queue):
            event = queue[done]
            if isinstance(event, Pending):
                self.waits_for_device = self._must_wait(event)
                if self.waits_for_device:
                    break
                event = event.resolve()
            queue[done] = None
            done += 1
            if type(event) is _Call:
                self._answer(event)
            else:
                self.emit(event)
            if done % 64 == 0 and time.perf_counter() > until:
                break
        del queue[:done]
        return done

    def _dispatch_first(self) -> None:
        while self._first:
            self.emit(self._first.popleft())

    def _must_wait(self, event: Pending) -> bool:
        is_late = self._give_up is not None and self._give_up.passed
        return not (event.is_ready() or is_late or len(self._queue) > _MAX_BEHIND_DEVICE)

    def _answer(self, call: _Call) -> None:
        self._dispatch_first()
        self.emit(Drained())
        if call.future.set_running_or_notify_cancel():
            try:
                answer = call.function()
                self.emit(Drained())
                call.future.set_result(answer)
            except Exception as error:
                self._fault(error)
                call.future.set_exception(error)


def _next_late() -> float:
    return time.monotonic() + _TICK_S + _LATE_S
