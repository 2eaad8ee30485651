"""A `log` or `count` call that holds device tensors or DTensors."""

from __future__ import annotations

import math
import threading
import time
from typing import Any, Final

from evbus._bus.compact import Logged
from evbus._bus.dispatcher import Pending
from evbus._core import text
from evbus._core.clock import Deadline
from evbus._device import backends, dtensors, snapshots
from evbus._device.reading import Reading
from evbus._loop.state import RunState, Timeline
from evbus._values import rules
from evbus._values.packed import pack, unpack
from evbus._values.scalars import Element, has_unread, is_dtensor

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

_WAIT_S = 600.0  # for a wait with no limit; as long as NCCL waits by default
_POLL_S: Final = 0.001
_LOAD: Final = 60


def publish(state: RunState, event: Logged, weight: Any) -> None:
    """Some of the event's values are tensors or `Element`s. `weight` is `n`, if that is unread."""
    call = DeviceLog(state, event)
    if not state.dispatcher.is_stopped:  # as in a forked child, where the device cannot be used
        call.start(weight)
    state.dispatcher.post(call, _LOAD + len(event.columns))


@cython.no_gc
@cython.cclass
class DeviceLog(Pending):
    """A call that gets its values once the copies from the device have arrived."""

    def __init__(self, state: RunState, event: Logged) -> None:
        self._state = state
        self._event = event
        values = event.values  # they are packed if only the weight is on a device
        self._reading = Reading(values if type(values) is list else unpack(values))
        self._scales: dict[int, float] | None = None  # by place, for the parts of DTensors

    def start(self, weight: Any) -> None:
        values, place, plain = self._reading.values, 0, float
        while place < len(values):
            value = values[place]
            if isinstance(value, Element):
                place = self._add_vector(value.vector, place)
                continue
            if type(value) is not float:
                if type(value) is plain or not is_dtensor(value):
                    plain = type(value)  # so that the next of its type needs no check
                    self._reading.add(value, place)
                elif (local := self._local(value, [place])) is not None:
                    self._reading.add(local.reshape(()), place)
            place += 1
        if weight is not None:  # it goes after the values
            values.append(1.0)
            self._reading.add(weight, place)
        for places, error in self._reading.start():
            if not report(self._state, self._count_logged(places), error):
                self._reject(places, error)

    def is_ready(self) -> bool:
        return self._reading.has_arrived()

    def resolve(self) -> object:
        event, values = self._event, self._reading.values
        if missing := self._reading.finish():
            report_missing(self._state, self._count_logged(missing))
        if len(values) > len(event.columns):
            weight = values.pop()
            if weight is not None and 0 <= weight < math.inf:
                event.weight = weight
            elif lost := len(values) - values.count(None):
                said = "values are lost as their weight n was lost, negative or not finite"
                self._state.lose(lost, said)
                values[:] = [None] * len(values)
        if self._scales is not None:
            for place, scale in self._scales.items():
                if values[place] is not None:
                    values[place] *= scale
        if has_unread(values):
            kept = [place for place in range(len(values)) if values[place] is not None]
            event.columns = [event.columns[place] for place in kept]
            values = [values[place] for place in kept]
        event.values = pack(values)
        return event

    def _add_vector(self, vector: Any, first: int) -> int:
        """Gives the place after its last element."""
        values, end = self._reading.values, first
        while end < len(values) and type(values[end]) is Element and values[end].vector is vector:
            end += 1
        places, indexes = list(range(first, end)), [each.index for each in values[first:end]]
        local = self._local(vector, places) if is_dtensor(vector) else vector
        if local is not None:
            self._reading.add_vector(local, places, indexes)
        return end

    def _local(self, dtensor: Any, places: list[int]) -> Any:
        """This rank's part, which may need its own rule between ranks. None if it is refused."""
        event, merges_all_ranks = self._event, self._state.merges_all_ranks
        rule = event.columns[places[0]].rule
        try:
            part = dtensors.local_part(
                dtensor, rule.reduce, rule.across, merges_all_ranks=merges_all_ranks
            )
        except Exception as error:
            self._reject(places, error)
            return None
        if self._scales is None:
            self._scales, event.columns = {}, list(event.columns)  # other events share those
        for place in places:
            column = event.columns[place]
            old = column.rule
            new = rules.rule(old.reduce, part.across or old.across, old.role, old.is_evaluation)
            event.columns[place] = column.series.column(new)
            self._scales[place] = part.scale
        return part.tensor

    def _count_logged(self, places: list[int]) -> int:
        """A count's rate, and the weight, are no values of their own."""
        columns = self._event.columns
        return len([at for at in places if at < len(columns) and columns[at].rule.is_logged])

    def _reject(self, places: list[int], error: Exception) -> None:
        """They share one fault, as a vector's elements do, so the warning names only the first."""
        columns = self._event.columns
        name = "n" if places[0] == len(columns) else columns[places[0]].series.name
        for place in places:
            self._reading.values[place] = None
            if place == len(columns) or columns[place].rule.is_logged:
                self._state.names.reject(name, error)


def report(state: RunState, count: int, error: Exception) -> bool:
    """Say why so many values could not be copied, if that is no fault of their own."""
    if isinstance(error, snapshots.Capturing):
        state.lose(0, "tensors logged during graph capture are skipped; log after each replay")
    elif isinstance(error, snapshots.NoRoom):
        state.lose(count, "too many values are waiting for their device, so new ones are lost")
    else:
        return False
    return True


def report_missing(state: RunState, count: int) -> None:
    state.lose(count, "a device did not finish its work in time, so values logged from it are lost")


def wait_for_devices(timeline: Timeline, deadline: Deadline, *, needs_times: bool = True) -> bool:
    """Wait for the values logged so far, and for the timeline's device times, which it publishes.

    False if a device is still busy at the end. Even a deadline of never has one.
    """
    if deadline.left_s >= threading.TIMEOUT_MAX:
        deadline = Deadline(_WAIT_S)
    state, times = timeline.state, timeline.device_times
    waiting = state.dispatcher.pending()
    while True:
        while waiting and waiting[-1].is_ready():
            waiting.pop()
        is_done = (times is None or times.poll() or not needs_times) and not waiting
        if is_done or deadline.passed:
            return is_done
        if error := backends.fault():
            state.lose(0, f"the device has failed: {text.describe(error)}")
            state.dispatcher.give_up_at(Deadline(0))
            return False
        time.sleep(_POLL_S)
