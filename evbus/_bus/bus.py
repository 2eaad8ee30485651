"""`Bus`: a dispatcher, and the workers that it feeds. A run and each drop-in own one."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, TypeVar

from evbus._bus import caller
from evbus._bus.dispatcher import Dispatcher
from evbus._bus.internal import Drained, Flush, Report, Tick
from evbus._bus.reply import all_confirm, answer
from evbus._bus.subscriptions import Subscription
from evbus._bus.worker import Worker
from evbus._core import checks, clock, text
from evbus._core.clock import Deadline
from evbus._core.events import Alert, Event, Metric
from evbus._core.streams import write_line
from evbus._core.warn import warn
from evbus._exit import endings
from evbus._values.names import Names
from evbus._values.scalars import flatten

F = TypeVar("F", bound=Callable[[Any], object])
B = TypeVar("B", bound="Bus")

_CLOSE_TIMEOUT_S: Final = 30.0
_MAX_HOPS: Final = 16
_EVENT_LOAD: Final = 32  # a public event takes the memory of about so many values


class Bus:
    """Publishing never waits for a subscriber, and each subscriber has a thread of its own."""

    def __init__(self) -> None:
        self._prepare(print_alert)
        self._reject = Names(strict=False).reject
        self._ending = endings.Ending(self._end, self._disown)
        self._dispatcher.start()
        self._ending.watch()

    def publish(self, event: Event) -> None:
        """Queue an event. A `Metric`'s values are captured now, as floats."""
        if isinstance(event, Metric):
            values = flatten(event.values, self._reject, False, False)
            event = dataclasses.replace(event, values=values)
        post_event(self._dispatcher, event)

    def on(self, event_type: type[Event]) -> Callable[[F], F]:
        """Subscribe a `def` or an `async def` to a type and its subclasses."""
        if not (isinstance(event_type, type) and issubclass(event_type, Event)):
            raise TypeError(
                f"on() takes a subclass of evbus.Event, not {event_type!r}; "
                "write, for example, @run.on(evbus.Metric)"
            )

        def subscribe(function: F) -> F:
            if not callable(function):
                raise TypeError(f"a subscriber is a def or an async def, not {function!r}")
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                warn(f"{function!r} is a generator, so its body never runs; take out the yield")
            if not self._has_ended:
                subscription = self._subscription(function)
                self._dispatcher.call(lambda: subscription.listen(self._dispatcher, event_type))
            return function

        return subscribe

    def flush(self, timeout_s: float | None = None) -> bool:
        """Wait until the subscribers have handled all that was published. False on a time-out."""
        deadline = Deadline(checks.seconds("timeout_s", timeout_s))
        self._refuse_own_workers("flush")
        return self._dispatcher.is_stopped or self._flush(deadline)

    def close(self) -> None:
        """Deliver what was published, for at most 30 seconds, and end the threads."""
        self._refuse_own_workers("close")
        self._ending.close("finished")

    def __enter__(self: B) -> B:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # For an owner, which attaches subscribers to the dispatcher, starts it, and does the closing.

    @classmethod
    def _owned(cls, report: Report) -> Bus:
        bus = cls.__new__(cls)
        bus._prepare(report)
        return bus

    def _prepare(self, report: Report) -> None:
        self._clock, self._report = clock.source(), report
        self._dispatcher = Dispatcher(self._clock, report)
        self._dispatcher.subscribe(Tick, self._check_workers)
        self._dispatcher.subscribe(Flush, self._check_workers)
        self._workers: list[Worker] = []
        self._subscriptions: list[Subscription] = []
        self._has_ended = False

    def _new_worker(self, label: str, noun: str, *, awaits: bool = False) -> Worker:
        worker = Worker(label, noun, self, self._report, awaits=awaits)
        self._workers.append(worker)
        self._dispatcher.laggards.append(worker.is_behind)
        self._dispatcher.savers.append(worker.is_saving)
        return worker

    def _flush(self, deadline: Deadline, workers: list[Worker] | None = None) -> bool:
        """Wait for these workers, or for all."""

        def receipts() -> list[Future[bool]]:
            self._dispatcher.emit(Flush())
            self._dispatcher.emit(Drained())
            return [worker.receipt() for worker in (self._workers if workers is None else workers)]

        asked = answer(self._dispatcher.ask(receipts), deadline)
        return asked is not None and all_confirm(asked, deadline)

    def _settle(self, deadline: Deadline) -> None:
        """Flush until the user's subscribers publish nothing more for each other."""
        if not self._subscriptions:
            return
        for _ in range(_MAX_HOPS):
            workers = [each.worker for each in self._subscriptions]
            offered = sum(worker.offered for worker in workers)
            self._flush(deadline, workers)
            answer(self._dispatcher.ask(lambda: None), deadline)
            if offered == sum(worker.offered for worker in workers):
                return
        self._report("dropped", "events were still being published at the end; some may be lost")

    def _end_subscriptions(self, deadline: Deadline) -> None:
        self._has_ended = True
        for each in self._subscriptions:
            each.end()
            each.worker.stop()
        for each in self._subscriptions:
            each.worker.finish(deadline)

    def _losses(self) -> list[str]:
        return [
            f"{each.worker.label} did not handle {text.counted(each.worker.dropped, 'event')}"
            for each in self._subscriptions
            if each.worker.dropped
        ]

    def _would_wait_for_itself(self) -> bool:
        return caller.serves(self) or self._dispatcher.is_own_thread()

    def _refuse_own_workers(self, call: str) -> None:
        if self._would_wait_for_itself():
            raise RuntimeError(
                f"{call}() would wait for the sink or subscriber that calls it; "
                "there, and in a __del__, set a flag, and call it from the training loop"
            )

    def _disown(self, on_discard: Callable[[], None] | None = None) -> None:
        """In a copy of the process or of the object, which serves nobody."""
        self._has_ended = True
        self._dispatcher.disown(on_discard)

    def _subscription(self, function: Callable[[Any], object]) -> Subscription:
        """One per function, so that a function under several types sees them all in order."""
        for known in self._subscriptions:
            if known.function == function:
                return known
        name = getattr(function, "__name__", type(function).__name__)
        awaits = inspect.iscoroutinefunction(function)
        subscription = Subscription(
            function, self._new_worker(f"subscriber {name}", "event", awaits=awaits)
        )
        self._subscriptions.append(subscription)
        return subscription

    def _check_workers(self, _: object) -> None:
        for worker in self._workers:
            worker.check()

    def _end(self, status: str, error: BaseException | None) -> None:
        deadline = Deadline(_CLOSE_TIMEOUT_S)
        self._settle(deadline)
        self._end_subscriptions(deadline)
        self._dispatcher.stop(deadline)
        for loss in self._losses():
            print_alert("dropped", loss)


def post_event(dispatcher: Dispatcher, event: object) -> None:
    """Check one of the public events, and queue it as it is."""
    if not isinstance(event, Event):
        raise TypeError(
            f"publish() takes an instance of an evbus.Event subclass, not {event!r}; "
            "write, for example, publish(evbus.Message(text='hello'))"
        )
    if isinstance(event, Alert) and not (
        type(event.step) is int and 0 <= event.step <= checks.MAX_STEP
    ):
        raise TypeError(
            f"an Alert's step={event.step!r} is not a step; pass an int, as run.step is"
        )
    dispatcher.post(event, _EVENT_LOAD)


def print_alert(kind: str, message: str) -> None:
    """For where there is no run to raise it in. A warning could be turned into an exception."""
    write_line(sys.stderr, text.printable(f"evbus [{kind}] {message}"))
