"""The size of each batch of a loop, from what the batch and its loader show.

Looking a batch over is slow. So it is done for the first, and again only when the place where the
size was found no longer reads as it did.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Final

from evbus._values import layout, loaders
from evbus._values.layout import NOWHERE, Attribute, Counts, Layout, Place, agreed

_LENGTH: Final = layout.LENGTH
_NOTHING: Final = layout.NOTHING
_PLAIN: Final = layout.PLAIN
_OWN_LENGTH: Final = Place((), _LENGTH)
_CHANGED: Final = -2  # as a count: the batch is laid out otherwise than the last
_NO_TENSOR: Final = "it has no tensor that surely counts its samples"
_EITHER: Final = "it has several lengths that may count its samples"
_PACKED: Final = "its one row packs several sequences"


class Sizer:
    """For one pass over `source`. A size of -1 is not known."""

    def __init__(self, source: Any = None) -> None:
        self.doubt: str | None = None  # why the sizes may be wrong, once the batches also differ
        self._full, self._left = loaders.batching(source)
        self._is_exact = self._left >= 0  # else the loader knows only the size of a full batch
        self._is_numbered = loaders.is_numbered(source)
        # What the batches so far have shown.
        self._confirmed: Place | None = None  # by the loader
        self._possible: Counts = {}  # the places that have fitted them all
        self._counts: list[int] | None = None
        self._reason: str | None = None
        self._have_differed = False
        self._first: tuple[int, int] | None = None  # the first one's count, and the loader's
        # How to read the next one without a look, if it is like the last.
        self._type: type | None = None
        self._keys: tuple[Any, ...] = ()
        self._what = _NOTHING
        self._length = self._count = self._expected = self._size = -1
        self._follows = False  # the size is whatever that place holds

    def size_of(self, batch: Any) -> int:
        expected = self._full
        if self._is_exact:
            expected = min(expected, self._left) or expected
            self._left = max(self._left - expected, 0)
        if type(batch) is self._type:
            count = self._read(batch)
            if count == self._count and expected == self._expected:
                return self._size
            if self._follows and count >= 0:
                return count
        return self._look_over(batch, expected)

    def _read(self, item: Any) -> int:
        try:
            if self._length >= 0 and len(item) != self._length:
                return _CHANGED
            for key in self._keys:
                item = getattr(item, key) if type(key) is Attribute else item[key]
            if self._what < _LENGTH:
                return int(item.shape[self._what])
            if self._what == _NOTHING:
                return -1 if _holds_nothing(item) else _CHANGED
            return len(item) if self._what == _LENGTH else layout.stated_size(item)
        except Exception:
            return _CHANGED

    def _look_over(self, batch: Any, expected: int) -> int:
        found = Layout(batch, self._is_numbered)
        has_loader = expected > 0 and not found.is_stated
        sequences = 0 if found.is_stated else layout.packed_sequences(batch)
        may_be_joined = has_loader and self._full > 1 and not self._confirmed
        if sequences != 0 and may_be_joined and _is_one_row(found):
            return self._size_of_packed(sequences, expected)
        counts: Counts = {}
        for field in found.fields:
            counts.update(field)
        shown = [expected, *counts.values()]
        self._have_differed |= self._counts is not None and shown != self._counts
        self._counts = shown
        for place, count in found.others.items():
            counts.setdefault(place, count)

        has_crops = self._first is not None and self._first[0] > self._first[1]
        confirmed = self._ask_loader(counts, expected) if has_loader and not has_crops else None
        if confirmed is not None:
            place, size, is_settled = confirmed, counts[confirmed], True
            self._compare(expected, expected)
        elif has_loader and self._is_exact:
            place, is_settled = next(iter(found.fields[0])), True
            size = self._choose(found, counts[place], expected)
        else:
            place = self._ask_batch(found)
            size = counts[place]
            if has_loader and size < 0:
                self._reason, self._have_differed = _NO_TENSOR, True  # any batch may be short
            elif size == 1 and sequences > 1:
                self._reason, self._have_differed = _PACKED, True
            elif has_loader and 1 < expected < size:
                self._reason = _disagreement(size, expected)
            # Only a look sees a change in another field, or in the length of an inner list.
            rivals = [each for each in self._possible if each not in (place, NOWHERE, _OWN_LENGTH)]
            is_settled = not rivals and bool(self._possible)
        if self._have_differed:
            self.doubt = self._reason

        self._type = type(batch) if is_settled or self.doubt else None
        self._keys, self._what = place
        self._length = -1 if place == _OWN_LENGTH else counts.get(_OWN_LENGTH, -1)
        self._count, self._expected, self._size = counts[place], expected, size
        self._follows = self._have_differed and not (has_loader and self._is_exact)
        return size

    def _size_of_packed(self, sequences: int, expected: int) -> int:
        """A collate function has joined the loader's samples, which may be packed themselves."""
        self._type = None
        if 0 < sequences <= expected:
            return sequences
        if not self._is_exact:
            self.doubt = _PACKED
        return expected

    def _ask_loader(self, counts: Counts, expected: int) -> Place | None:
        """The place that holds the loader's count, or did so before this shorter batch."""
        place = self._confirmed
        count = -1 if place is None else counts.get(place, -1)
        if count == expected:
            return place
        match = next(iter([each for each in counts if counts[each] == expected]), None)
        if not 0 <= count < expected:
            self._confirmed = match
        elif match is not None and self._is_exact:
            self._reason = _disagreement(count, expected)
        return self._confirmed

    def _choose(self, found: Layout, count: int, expected: int) -> int:
        """Between a loader that knows and a batch that shows something else."""
        if count < 0:
            return expected
        self._compare(count, expected)
        # A collate function may drop bad samples, or unwrap a batch that the dataset has made.
        is_credible = 1 < count < expected or self._full == 1
        if is_credible and agreed(found.fields):
            return count
        if count < expected:
            self._reason = _disagreement(count, expected)
        return expected

    def _compare(self, count: int, expected: int) -> None:
        """If each sample gives as many rows, such as crops, either count gives the same means."""
        first = self._first = self._first or (count, expected)
        if count * first[1] != expected * first[0]:
            self._reason = _disagreement(*(first if count == expected else (count, expected)))

    def _ask_batch(self, found: Layout) -> Place:
        before, now = self._possible, agreed(found.fields)
        if not now:
            counts = dict.fromkeys([next(iter(field.values())) for field in found.fields])
            self._reason = f"its fields have the lengths {', '.join(map(str, [*counts][:4]))}"
            self._possible = {}
            firsts = [next(iter(field)) for field in found.fields]
            return [*[each for each in firsts if each.what == layout.LEADING], *firsts][0]
        kept = {place: now[place] for place in before if place in now}
        self._possible = kept or now
        chosen = next(iter(self._possible))
        if kept:
            has_moved = before[chosen] != next(iter(before.values()))
            varied = [each for each in kept if each != chosen and kept[each] != before[each]]
            if has_moved or varied:
                self._reason = _NO_TENSOR if NOWHERE in before else _EITHER
        return chosen


def _is_one_row(found: Layout) -> bool:
    return all(next(iter(field.values())) == 1 for field in found.fields)


def _holds_nothing(item: Any) -> bool:
    """Of an item like one that had no size. A batch whose samples were all dropped is such."""
    if isinstance(item, _PLAIN):
        return True
    if isinstance(item, (tuple, list, dict)):
        for member in item.values() if isinstance(item, dict) else item:
            if not isinstance(member, _PLAIN):
                return False
        return True
    return not isinstance(item, Mapping) and not dataclasses.is_dataclass(item)


def _disagreement(count: int, expected: int) -> str:
    return f"the loader says {expected}, but the batch shows {count}"


def leading_dimension(item: Any) -> int | None:
    """For one batch by itself."""
    size = Sizer().size_of(item)
    return None if size < 0 else size
