"""The places in a batch that may hold its number of samples.

A list is the hard case. `[images, labels]` has fields, whose leading dimension is the size, while
`[clip, clip]` has samples, and its own length is. Where one batch cannot tell, both are offered.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sized
from numbers import Number
from typing import Any, Final, NamedTuple

# What is read at a place. The first two are an array's axes.
LEADING: Final = 0
SECOND: Final = 1
LENGTH: Final = 2
STATED: Final = 3
NOTHING: Final = 4

PLAIN: Final = (int, float, str, bytes, type(None))  # what holds no size

_MAX_DEPTH: Final = 4
_MAX_FIELDS: Final = 32  # a long list is not searched to its end
_MAX_VISITS: Final = 500
# As PyTorch Geometric, DGL and fairseq call it, and packed sequences for flash attention.
_SIZE_NAMES: Final = ("batch_size", "num_graphs", "nsentences")
_OFFSET_NAMES: Final = ("cu_seqlens", "cu_seq_lens_q")


class Attribute(str):
    """A key that is read with `getattr`."""


class Place(NamedTuple):
    keys: tuple[Any, ...]  # from the batch down to the thing
    what: int


NOWHERE: Final = Place((), NOTHING)  # its count is -1: the size is not known

Counts = dict[Place, int]  # the likeliest first


class Layout:
    """Never raises, and never reads a device."""

    def __init__(self, batch: Any, is_numbered: bool) -> None:
        """A batch from `enumerate` is numbered, and is read as it would be without its number."""
        self.others: Counts = {}  # that count only if the loader says so
        self._visits = 0
        self._top = (1,) if is_numbered else ()
        fields = self._fields(batch[1] if is_numbered else batch, self._top)
        seconds = [place for place in self.others if place.what == SECOND]
        if len(seconds) < len(fields) and agreed(fields):  # with labels, so time is not first
            self.others = self._hints()
        stated = [each for each in fields if [place.what for place in each] == [STATED]]
        self.is_stated = bool(stated)
        # What each field may mean. There is always one.
        self.fields = stated[:1] or fields or [{NOWHERE: -1, **self._hints()}]

    def _hints(self) -> Counts:
        return {place: count for place, count in self.others.items() if place.what != SECOND}

    def _fields(self, item: Any, keys: tuple[Any, ...]) -> list[Counts]:
        if isinstance(item, PLAIN) or len(keys) > _MAX_DEPTH or self._visits > _MAX_VISITS:
            return []
        self._visits += 1
        try:
            if (size := stated_size(item)) >= 0:
                if _batch_axes(item):  # a loader may say that only the first counts samples
                    return [{Place(keys, STATED): size, Place(keys, LEADING): item.shape[0]}]
                return [{Place(keys, STATED): size}]
            if shape := getattr(item, "shape", None):
                if len(shape) > 1 and isinstance(shape[1], int):  # time may come first
                    self.others[Place(keys, SECOND)] = shape[1]
                return [{Place(keys, LEADING): int(shape[0])}]
            if isinstance(item, Mapping):
                return self._record(item.items(), keys)
            if dataclasses.is_dataclass(item):
                names = [Attribute(field.name) for field in dataclasses.fields(item)]
                return self._record(((name, getattr(item, name)) for name in names), keys)
            if isinstance(item, (list, tuple)):
                return self._sequence(item, keys)
            self._look_inside(item, keys)
        except Exception:
            pass
        return []

    def _record(self, members: Iterable[tuple[Any, Any]], keys: tuple[Any, ...]) -> list[Counts]:
        first = itertools.islice(members, _MAX_FIELDS)
        return [field for key, member in first for field in self._fields(member, (*keys, key))]

    def _sequence(self, items: Any, keys: tuple[Any, ...]) -> list[Counts]:
        length = {Place(keys, LENGTH): len(items)}
        head = items[:_MAX_FIELDS]
        is_mixed = len({_kind(each) for each in head}) != 1
        if not (is_mixed and head and all(hasattr(each, "shape") for each in head)):
            self.others.update(length)  # but inputs and labels are not two samples
        fields = self._record(enumerate(head), keys)
        if hasattr(items, "_fields") or is_mixed:
            return fields
        is_tuple = isinstance(items, tuple)
        is_record = is_tuple and keys == self._top  # as a collate function's `return x, y` is
        if not fields:  # texts or labels, unless it is a tuple such as an image's (height, width)
            return [] if is_record or (is_tuple and isinstance(head[0], Number)) else [length]
        are_arrays = hasattr(head[0], "shape")
        shared = agreed(fields)
        if not shared:  # samples of different lengths have the same features
            differ = are_arrays and len({each.shape[1:][-1:] for each in head}) > 1
            return fields if is_record or differ else [length]
        if next(iter(shared)).what == LENGTH and not is_record:  # rows of a table, or its columns
            return [{**length, **shared} if keys else {NOWHERE: -1, **length, **shared}]
        are_samples = len(items) > 2 and not (are_arrays or is_record)
        return [{**length, **shared} if are_samples else {**shared, **length}]

    def _look_inside(self, item: Any, keys: tuple[Any, ...]) -> None:
        """An object of the user's own may as well be one sample as a batch."""
        members = getattr(item, "__dict__", {})
        members = members.get("_store", members)  # as PyTorch Geometric keeps them
        for name, value in itertools.islice(members.items(), _MAX_FIELDS):
            if shape := getattr(value, "shape", None):
                self.others[Place((*keys, Attribute(name)), LEADING)] = int(shape[0])
        if isinstance(item, Sized):
            self.others[Place(keys, LENGTH)] = len(item)


def agreed(fields: list[Counts]) -> Counts:
    """The first field's counts that all the others allow."""
    return {
        place: count
        for place, count in fields[0].items()
        if all(count in field.values() for field in fields)
    }


def stated_size(item: Any) -> int:
    """What a batch says of itself, or -1."""
    if isinstance(item, tuple):  # a `PackedSequence` keeps these on the CPU
        return int(item.batch_sizes[0]) if hasattr(item, "batch_sizes") else -1
    if hasattr(type(item), "shape"):
        if axes := _batch_axes(item):
            return math.prod(axes)
        return int(item.size(0)) if getattr(item, "is_nested", False) is True else -1
    for name in _SIZE_NAMES:
        if type(size := _member(item, name)) is int and size >= 0:
            return size
    for name in _OFFSET_NAMES:
        if shape := getattr(_member(item, name), "shape", None):
            return int(shape[0]) - 1 if len(shape) == 1 else -1
    return -1


def _batch_axes(item: Any) -> tuple[int, ...]:
    """Those of a `TensorDict` that has several, such as environments and frames."""
    axes = getattr(item, "batch_size", None)
    return axes if isinstance(axes, tuple) and len(axes) > 1 else ()


def packed_sequences(batch: Any) -> int:
    """A padding-free batch is one row with no mask, whose positions start again with each sequence.

    It is 0 for any other batch, and -1 where counting would wait for a device.
    """
    try:
        positions, mask = _member(batch, "position_ids"), _member(batch, "attention_mask")
        if mask is not None or positions.shape[:-1] != (1,):
            return 0
        return int((positions == 0).sum()) if positions.is_cpu else -1
    except Exception:
        return 0


def _member(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _kind(item: Any) -> object:
    """The samples of one batch are all of one kind."""
    if isinstance(item, PLAIN):
        return Number if isinstance(item, Number) else type(item)
    if (shape := getattr(item, "shape", None)) is not None:
        return len(shape), str(getattr(item, "dtype", ""))
    return frozenset(item) if isinstance(item, Mapping) else type(item)
