"""A `log` or `count` call that holds device tensors or DTensors."""

from __future__ import annotations

import math
import threading
import time
from typing import Any, Final, NamedTuple

from evbus._bus.compact import Logged
from evbus._bus.internal import Pending
from evbus._core import text
from evbus._core.clock import Deadline
from evbus._device import backends, dtensors, snapshots
from evbus._loop.state import RunState, Timeline
from evbus._values import rules, scalars

_WAIT_S = 600.0  # for a wait with no limit; as long as NCCL waits by default
_POLL_S: Final = 0.001
_LOAD: Final = 100


class _Unread(NamedTuple):
    key: object
    tensor: Any
    places: range | None  # of its value among the event's; None for the weight `n`
    scale: float = 1.0


class _DeviceLog(Pending):
    """A call that gets its values once the copies from the device have arrived."""

    def __init__(self, state: RunState, event: Logged, has_late_weight: bool) -> None:
        self._state, self._event = state, event
        self._copies: list[tuple[list[_Unread], snapshots.Snapshot]] = []
        self._lost: set[int] = set()  # places
        event.columns = list(event.columns)
        if has_late_weight:
            event.weight = math.nan

    def capture(self, values: list[_Unread]) -> None:
        by_device: dict[backends.Device, list[_Unread]] = {}
        for value in values:
            try:
                value = self._local(value) if scalars.is_dtensor(value.tensor) else value
                if scalars.is_behind(value.tensor):
                    device = backends.Device(value.tensor.device.type, value.tensor.device.index)
                    by_device.setdefault(device, []).append(value)
                else:
                    self._fill(value, scalars.scalar(value.tensor))
            except Exception as error:
                self._drop([value])
                self._state.names.reject(value.key, error)
        for device, group in by_device.items():
            self._copy(device, group)

    def is_ready(self) -> bool:
        return all(snapshot.has_arrived() for _, snapshot in self._copies)

    def resolve(self) -> Logged:
        for group, snapshot in self._copies:
            if snapshot.has_arrived():
                for value, number in zip(group, snapshot.values(), strict=True):
                    self._fill(value, number)
            else:
                said = "a device did not finish its work in time, so values logged from it are lost"
                self._drop(group, said)
        event = self._event
        kept = [place for place in range(len(event.values)) if place not in self._lost]
        if not 0 <= event.weight < math.inf:
            if kept:
                said = "values are lost as their weight n was lost, negative or not finite"
                self._state.lose(len(kept), said)
            kept = []
        event.columns = [event.columns[place] for place in kept]
        event.values = [event.values[place] for place in kept]
        return self._event

    def _copy(self, device: backends.Device, group: list[_Unread]) -> None:
        try:
            snapshot = snapshots.take(device, [value.tensor for value in group])
            self._copies.append(([value._replace(tensor=None) for value in group], snapshot))
        except snapshots.Capturing:
            self._drop(group)
            said = "tensors logged during graph capture are skipped; log after each replay"
            self._state.lose(0, said)
        except snapshots.NoRoom:
            self._drop(group, "too many values are waiting for their device, so new ones are lost")
        except Exception as error:
            self._drop(group)
            for value in group:
                self._state.names.reject(value.key, error)

    def _local(self, value: _Unread) -> _Unread:
        """This rank's part of a DTensor, which may need a rule of its own between ranks."""
        columns, places = self._event.columns, value.places or range(0)
        rule, merges_all_ranks = columns[places[0]].rule, self._state.merges_all_ranks
        part = dtensors.local_part(
            value.tensor, rule.reduce, rule.across, merges_all_ranks=merges_all_ranks
        )
        for place in places:
            old = columns[place].rule
            new = rules.rule(old.reduce, part.across or old.across, old.role, old.is_evaluation)
            columns[place] = columns[place].series.column(new)
        return value._replace(tensor=part.tensor, scale=part.scale)

    def _fill(self, value: _Unread, number: float) -> None:
        if value.places is None:
            self._event.weight = number
        for place in value.places or ():
            self._event.values[place] = number * value.scale

    def _drop(self, group: list[_Unread], reason: str | None = None) -> None:
        self._lost.update(place for value in group for place in value.places or ())
        if reason:
            self._state.lose(len(group), reason)


def publish(
    state: RunState, event: Logged, unread: dict[Any, tuple[Any, range]], weight: Any
) -> None:
    """`unread` has each key's tensor and places. `weight` is `n`, if that is on a device too."""
    call = _DeviceLog(state, event, weight is not None)
    if not state.dispatcher.is_stopped:  # as in a forked child, where the device cannot be used
        values = [_Unread(key, *each) for key, each in unread.items()]
        call.capture(values if weight is None else [*values, _Unread("n", weight.tensor, None)])
    state.dispatcher.post(call, _LOAD + len(event.values))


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
            snapshots.release_arrived()
            return is_done
        if error := backends.fault():
            state.lose(0, f"the device has failed: {text.describe(error)}")
            state.dispatcher.give_up_at(Deadline(0))
            return False
        time.sleep(_POLL_S)
