# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""A run's names: how a key gets its prefix, which names are refused, and how many there may be."""

from __future__ import annotations

import itertools
import numbers
import re
from typing import Any, Final

from evbus._core import text
from evbus._core.warn import warn
from evbus._values import scalars
from evbus._values.points import EVALUATION_PREFIXES, RESERVED_KEYS, Column, Series
from evbus._values.rules import Rule
from evbus._values.scalars import captured

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

if not cython.compiled:  # compiled code gets these from the .pxd
    from evbus._values.packed import doubles, room_for

    def _is_same(key: Any, known: Any) -> bool:
        return type(key) is str and type(known) is str and key == known


ETA: Final = "time/eta"
STEP_TIME: Final = "time/train/step"

MAX_NAMES = 20_000
_MAX_NAME_LENGTH: Final = 1_000
_MAX_PREFIXES = 1_000
_MAX_WARNINGS: Final = 100
_RECENT_KEY_SETS: Final = 6
_STEP_TIME_OF: Final = re.compile("time/(.+)/step", re.DOTALL)


def timed_split(name: str) -> str | None:
    """The split, if this is the name of a step time."""
    match = _STEP_TIME_OF.fullmatch(name)
    return None if match is None else match[1]


class _BadName(scalars.NotScalar):
    pass


class _TooManyNames(_BadName):
    pass


class Names:
    """Any thread may add a name, and none takes a lock."""

    def __init__(self, *, strict: bool) -> None:
        self.series: dict[str, Series] = {}
        self.logged: set[str] = set()  # by the program
        self.own: set[str] = set()  # evbus's
        self.rejected = 0  # values
        self._strict = strict
        self._indexes = itertools.count()
        self._media: set[str] = set()  # apart, so that they never use up the scalars' names
        self._prefixes: dict[str | None, Prefix] = {}
        self._warned: set[str] = set()
        # It gives the names that `train` does, but to a probe or an evaluation over that split.
        self.not_training = Prefix(self, "train")
        self._first_ways: dict[str, dict[Series, bool]] = {"loop": {}, "rule": {}}
        self._find(ETA)

    def prefix(self, split: str | None) -> Prefix:
        if (known := self._prefixes.get(split)) is not None:
            return known
        if len(self._prefixes) >= _MAX_PREFIXES:
            self._prefixes.clear()
        return self._prefixes.setdefault(split, Prefix(self, split))

    def add(self, name: str) -> Series:
        """For evbus's own few names, which need no check."""
        self.own.add(name)
        return self._find(name)

    def admit(self, name: str) -> Series:
        """Raises `NotScalar` for a name that is too long, or for one too many."""
        name = text.encodable(name)
        if name not in self.series:
            _check_room(name, len(self.series))
        return self._find(name)

    def admit_own(self, name: str) -> Series:
        """`admit`, for a name that evbus makes from a span's, a split's or a layer's."""
        return self.add(self.admit(name).name)

    def admit_media(self, name: str) -> str:
        name = text.encodable(name)
        if name not in self._media:
            _check_room(name, len(self._media))
            self._media.add(name)
        return name

    def note_training(self, series: Series, prefix: Prefix) -> None:
        """A `train` name is new to `prefix`. One that comes under both prefixes is mixed."""
        if self._is_first_mix("loop", series, prefix is self.not_training):
            warn(
                f"{series.name!r} is logged by training and also by a 'train' loop with gradients "
                "off or in a pass or pause, so their values are mixed; for a probe, or an "
                "evaluation over training data, pass a split of its own, such as split='train_eval'"
            )

    def note_rule(self, series: Series, rule: Rule) -> None:
        """No window or step can combine an amount with a value of another kind."""
        if self._is_first_mix("rule", series, rule.reduce == "sum"):
            warn(
                f"{series.name!r} is summed, by count() or reduce='sum', and is also logged by "
                "another rule, so their values are mixed; give each a name of its own"
            )

    def reject(self, key: object, error: Exception) -> None:
        """Count a value that cannot be logged, and warn once for its key. Raises if strict."""
        shown = repr(key) if len(repr(key)) < 200 else f"{repr(key)[:200]}..."
        message = f"cannot log {shown}: {scalars.explain(error)}"
        if self._strict:
            raise (ValueError if isinstance(error, _BadName) else TypeError)(message) from None
        self.rejected += 1
        is_full = isinstance(error, _TooManyNames)  # which is said even after many other warnings
        topic = "too many names" if is_full else shown
        if topic not in self._warned and (is_full or len(self._warned) < _MAX_WARNINGS):
            self._warned.add(topic)
            warn(message)

    def _find(self, name: str) -> Series:
        known = self.series.get(name)
        return known or self.series.setdefault(name, Series(name, next(self._indexes)))

    def _is_first_mix(self, topic: str, series: Series, way: bool) -> bool:
        """Whether the series was first logged the other way, and that has had no warning yet."""
        if self._first_ways[topic].setdefault(series, way) == way or topic in self._warned:
            return False
        self._warned.add(topic)
        return True


class KeySet:
    """The keys of one call, and their columns. A loop logs the same ones again and again."""

    def __init__(self, keys: list[Any], columns: list[Column], rule: Rule, has_rates: bool) -> None:
        self.keys = keys
        self.columns = columns  # with rates, each key has two
        self.rule = rule
        self.has_rates = has_rates
        self._had_only_numbers = True

    def read(self, values: dict[Any, Any]) -> Any:
        """A float for each column, packed. None unless these are the keys and all are numbers.

        It gives a list instead if some are tensors that are not to be read yet.
        """
        if len(values) != len(self.keys):
            return None
        packed = room_for(len(self.columns))
        numbers, keys, index = doubles(packed), self.keys, 0
        unread: list[Any] | None = None
        # After one tensor is left unread, so are all 0-d ones of its type, on whichever device.
        deferred_type: object = None
        for key, value in values.items():
            if index == len(keys) or (key is not keys[index] and not _is_same(key, keys[index])):
                return None
            number, place = value, 2 * index if self.has_rates else index
            if type(value) is not float and (type(value) is not deferred_type or value.ndim):
                number = captured(value, self._had_only_numbers)
                if number is None:
                    self._had_only_numbers = False
                    return None
                if type(number) is not float:
                    deferred_type = type(number)
                    unread = unread or [numbers[earlier] for earlier in range(place)]
            if unread is None:
                numbers[place] = numbers[place + self.has_rates] = number
            else:
                unread.append(number)
                if self.has_rates:
                    unread.append(number)
            index += 1
        return (unread or packed) if index == len(keys) else None


class Prefix:
    """The series for keys that are logged under one split, or under none.

    Each method gives None for a name that is rejected.
    """

    def __init__(self, names: Names, split: str | None) -> None:
        self.split = split
        self.is_evaluation = split not in (None, "train")
        self.recent: list[KeySet] = []  # replaced, never changed
        self.names = names
        self._values: dict[object, Series] = {}
        self._rates: dict[Series, Series] = {}
        self._spans: dict[str, Series] = {}

    def remember(self, key_set: KeySet) -> None:
        self.recent = [key_set, *self.recent[: _RECENT_KEY_SETS - 1]]

    def value(self, key: object) -> Series | None:
        series = self._values.get(key)
        if series is None:
            try:
                series = self._values[key] = self.names.admit(self._full_name(key))
                self.names.logged.add(series.name)
                if self.split == "train":
                    self.names.note_training(series, self)
            except scalars.NotScalar as error:
                self.names.reject(key, error)
        return series

    def rate(self, counter: Series) -> Series | None:
        series = self._rates.get(counter)
        if series is None:
            name = counter.name.removeprefix(f"{self.split}/")
            # The batches' sizes have taken `samples`.
            series = self.measured("rate", "samples_counted" if name == "samples" else name)
            if series is not None:
                self._rates[counter] = series
        return series

    def span(self, name: str) -> Series | None:
        series = self._spans.get(name)
        if series is None:
            series = self.measured("span", name)
            if series is not None:
                self._spans[name] = series
        return series

    def measured(self, family: str, name: str) -> Series | None:
        """Such as `time/train/step`."""
        full = f"{family}/{self.split}/{name}" if self.split else f"{family}/{name}"
        try:
            return self.names.admit_own(full)
        except scalars.NotScalar as error:
            self.names.reject(name if family == "span" else full, error)
            return None

    def media(self, key: object) -> str | None:
        try:
            return self.names.admit_media(self._full_name(key))
        except scalars.NotScalar as error:
            self.names.reject(key, error)
            return None

    def _full_name(self, key: object) -> str:
        key = scalars.spelled(key)
        if not isinstance(key, (str, numbers.Integral)):
            raise _BadName(f"a name is a string, not a {type(key).__name__}; pass str(key)")
        typed = str(key)
        name = typed.removeprefix("/")
        if not name or name in RESERVED_KEYS:
            raise _BadName(f"that name is {'reserved' if name else 'empty'}; choose another")
        prefixes = (f"{self.split}/", "train/", *EVALUATION_PREFIXES)
        if self.split is None or name != typed or name.startswith(prefixes):
            return name
        return f"{self.split}/{name}"


def _check_room(name: str, known: int) -> None:
    if len(name) > _MAX_NAME_LENGTH:
        raise _BadName(f"it is over {_MAX_NAME_LENGTH:,} characters long; shorten it")
    if known >= MAX_NAMES:
        raise _TooManyNames(
            f"the run has reached its limit of {MAX_NAMES:,} names, so all further new "
            "names are rejected; keep steps and ids out of names"
        )
