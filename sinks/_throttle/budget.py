"""At most so many points in any minute, shared fairly among the names.

`layers/` series come by the hundred, and would thin the loss to nothing. So the other names share
the budget as if they were alone, and the layers get what those leave.

A point is `vital`, a `spike` or `ordinary` (see `Held`), and each kind has its own share. Ordinary
points are paid for with tokens, which are earned evenly over time.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Final

from evbus.sinks._throttle.curve import Curve, Held

_MINUTE_S: Final = 60.0
# Shares of a minute, after the room for closing. No kind of point can starve another.
_VITAL_SHARE: Final = 0.7
_SPIKE_SHARE: Final = 0.15
_PACED_SHARE: Final = 0.65  # ordinary points, spread evenly over the minute
_BURST_SHARE: Final = 0.1  # more of them, saved up
_LAYERS_SHARE: Final = 0.05  # for `layers/` series, when the other names leave nothing
_KINDS: Final = ("vital", "spike", "ordinary")


class Queue:
    """One name's points that are due. They leave in order, so one takes those before it along."""

    def __init__(self, curve: Curve, points: list[Held]) -> None:
        self.curve = curve
        self.points = points
        self.going = 0  # how many of them go now
        # It is crowded if it had more ordinary points than its share. It is stuck once a point has
        # found no room, as those behind that one must wait too.
        self.is_crowded = self.is_stuck = False
        # A fast loop has thousands of ordinary points, and few of the other kinds.
        self._special = [held for held in self.points if held.kind != "ordinary"]

    def count(self, kind: str) -> int:
        if kind == "ordinary":
            return len(self.points) - len(self._special)
        return len([held for held in self._special if held.kind == kind])

    def keep(self, kind: str, count: int) -> None:
        """Make ordinary points of all but the first `count` of a kind."""
        for held in [held for held in self._special if held.kind == kind][count:]:
            held.kind = "ordinary"
        self._special = [held for held in self._special if held.kind != "ordinary"]

    def pop(self) -> Held:
        last = self.points.pop()
        self._special = [held for held in self._special if held is not last]
        return last

    def reach(self, kind: str) -> int:
        """How many must go for the last one of that kind to go."""
        if kind == "ordinary":  # all, but a crowded name's newest is better reduced with the next
            return len(self.points) - (self.is_crowded and self.points[-1] is self.curve.newest)
        found = [index for index, held in enumerate(self.points, 1) if held.kind == kind]
        return found[-1] if found else 0

    def squeeze(self, share: int) -> None:
        """Reduce the ordinary points to about `share`."""
        count, size = self.count("ordinary"), len(self.points)
        self.is_crowded = count > share
        if not self.is_crowded:
            return
        # What comes before a point that must go is paid for by that point, so it becomes one.
        start = size if count < size else 0
        while start and self.points[start - 1].kind == "ordinary":
            start -= 1
        squeezed: list[Held] = []
        index, open_part = 0, -1
        for held in self.points:
            part = 0 if index < start else (index - start) * share // (size - start)
            if held.kind != "ordinary" or held is self.curve.newest:
                squeezed.append(held)
                open_part = -1
            elif part == open_part:
                last = squeezed[-1]
                last.absorb(held)
            else:
                squeezed.append(held)
                open_part = part
            index += 1  # noqa: SIM113
        self.points = squeezed


class Budget:
    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._spent: deque[tuple[float, list[int]]] = deque()
        self._used = [0, 0, 0]  # this minute, by kind
        self._tokens = math.inf  # one for each ordinary point that may go
        self._spare = math.inf  # tokens for `layers/` series
        self._filled_at = -math.inf

    def admit(self, queues: list[Queue], names: int, layers: int, now: float) -> None:
        """Reduce the queues as far as they have to be, and say how many of each go now.

        `layers` of the `names` are `layers/` series.
        """
        self._forget(now)
        usable = self._usable(names - layers)
        earned = (now - self._filled_at) * usable / _MINUTE_S
        tokens, most = self._tokens + earned * _PACED_SHARE, max(usable * _BURST_SHARE, 1.0)
        self._spare = min(self._spare + earned * _LAYERS_SHARE + max(tokens - most, 0.0), most)
        self._tokens, self._filled_at = min(tokens, most), now
        self._admit_others([q for q in queues if not q.curve.is_layer], names - layers, now)
        self._admit_layers([q for q in queues if q.curve.is_layer], names, now)

    def close(self, queues: list[Queue], now: float) -> None:
        """Like `admit`, with no later chance. Each name's last point goes, room or not."""
        self._forget(now)
        layers = [queue for queue in queues if queue.curve.is_layer]
        self._close([queue for queue in queues if not queue.curve.is_layer], len(layers), now)
        self._close(layers, 0, now)

    def _usable(self, names: int) -> int:
        """What is left of a minute after the room for closing."""
        return self._per_minute - min(2 * names, self._per_minute // 2)

    def _admit_others(self, queues: list[Queue], names: int, now: float) -> None:
        usable = self._usable(names)
        room = max(usable - sum(self._used), 0)
        vital = math.ceil(usable * _VITAL_SHARE) - self._used[0]
        spikes = max(math.ceil(usable * _SPIKE_SHARE), 2) - self._used[1]
        limits = [max(min(limit, room), 0) for limit in (vital, spikes, int(self._tokens))]
        counts = [_count(queues, kind) for kind in _KINDS]
        if sum(counts) <= room and all(map(int.__le__, counts, limits)):
            for queue in queues:
                queue.going = len(queue.points)
        else:
            # A spike with no room becomes ordinary at once. Vital points wait, up to a minute's
            # worth.
            _keep(queues, "spike", limits[1] // 2)
            _keep(queues, "vital", max(self._per_minute, 2 * names))
            _squeeze(queues, limits[2])
            counts = []
            for kind, limit in zip(_KINDS, limits, strict=True):
                counts.append(_let_go(queues, kind, min(limit, room - sum(counts))))
        self._tokens -= counts[2]
        self._spend(queues, counts, now)

    def _admit_layers(self, queues: list[Queue], names: int, now: float) -> None:
        """Every kind of point is paid for with spare tokens, so none can use up the minute."""
        room = max(min(int(self._spare), self._usable(names) - sum(self._used)), 0)
        if sum(len(queue.points) for queue in queues) <= room:
            for queue in queues:
                queue.going = len(queue.points)
        else:
            _keep(queues, "spike", room // 2)
            _keep(queues, "vital", 2 * names)
            _squeeze(queues, room)
            for kind in _KINDS:
                room -= _let_go(queues, kind, room)
        going = sum(queue.going for queue in queues)
        self._spare -= going
        self._spend(queues, [0, 0, going], now)

    def _close(self, queues: list[Queue], kept: int, now: float) -> None:
        """Let all go that fits, but leave room for `kept` further points."""
        room = self._per_minute - sum(self._used) - kept
        if sum(len(queue.points) for queue in queues) > room:
            ending = [queue for queue in queues if queue.points[-1] is queue.curve.newest]
            lasts = [queue.pop() for queue in ending]
            room = max(room - len(lasts), 0)
            others = [queue for queue in queues if queue.points]
            pairs = max(room - len(others), 0) // 2
            _keep(others, "vital", pairs)
            _keep(others, "spike", pairs - _count(others, "vital"))
            _squeeze(others, room - 2 * (_count(others, "vital") + _count(others, "spike")))
            _let_go(others, "ordinary", room)
            for queue, last in zip(ending, lasts, strict=True):
                _take_in(last, queue.points[queue.going :])
                queue.points[queue.going :] = [last]
                queue.going += 1
            for queue in others:
                del queue.points[queue.going :]
        for queue in queues:
            queue.going = len(queue.points)
        self._spend(queues, [sum(queue.going for queue in queues), 0, 0], now)

    def _forget(self, now: float) -> None:
        while self._spent and now - self._spent[0][0] > _MINUTE_S:
            counts = self._spent.popleft()[1]
            self._used = [used - count for used, count in zip(self._used, counts, strict=True)]

    def _spend(self, queues: list[Queue], counts: list[int], now: float) -> None:
        for queue in queues:
            if queue.going:
                queue.curve.served_at = now
                queue.curve.sent += queue.going
        if any(counts):
            self._used = [used + count for used, count in zip(self._used, counts, strict=True)]
            self._spent.append((now, counts))


def _take_in(last: Held, rest: list[Held]) -> None:
    """A sum takes in the earlier points that have no room, so that its points still add up."""
    rest = [held for held in rest if held.step < last.step]
    if rest and last.rule.reduce == "sum" and not last.is_evaluation():
        for held in [*rest[1:], last]:
            rest[0].absorb(held)
        last.value, last.weight = rest[0].value, rest[0].weight


def _count(queues: list[Queue], kind: str) -> int:
    return sum(queue.count(kind) for queue in queues)


def _shares(queues: list[Queue], wanted: list[int], room: int) -> list[int]:
    """Give each name one point, then each a second, and so on. The longest unserved name leads."""
    order = sorted(
        range(len(queues)), key=lambda i: (queues[i].curve.served_at, queues[i].curve.sent)
    )
    shares = [0] * len(queues)
    while room > 0 and (order := [index for index in order if shares[index] < wanted[index]]):
        each = max(room // len(order), 1)
        for index in order:
            more = min(each, wanted[index] - shares[index], room)
            shares[index] += more
            room -= more
    return shares


def _keep(queues: list[Queue], kind: str, count: int) -> None:
    """Make ordinary points of all but `count` of a kind."""
    wanted = [queue.count(kind) for queue in queues]
    for queue, share in zip(queues, _shares(queues, wanted, count), strict=True):
        queue.keep(kind, share)


def _squeeze(queues: list[Queue], room: int) -> None:
    names = sum(queue.count("ordinary") > 0 for queue in queues)
    for queue in queues:
        queue.squeeze(max(room // max(names, 1), 1))


def _let_go(queues: list[Queue], kind: str, room: int) -> int:
    """Let points of a kind go, with those before them, and say how many that makes."""
    wanted = [0 if q.is_stuck else max(q.reach(kind) - q.going, 0) for q in queues]
    shares = _shares(queues, wanted, room)
    for queue, share, wants in zip(queues, shares, wanted, strict=True):
        queue.going += share
        queue.is_stuck |= share < wants
    return sum(shares)
