# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""What ranks send each other. The store takes any client, so nothing here is pickled or trusted."""

from __future__ import annotations

import json
import struct
from array import array
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import orjson

from evbus._core.cause import Cause, stored
from evbus._core.checks import MAX_STEP
from evbus._values import rules
from evbus._values.points import Column, Series
from evbus._values.rows import KINDS, RowWriter, StepRow

try:
    import cython
except ModuleNotFoundError:
    from evbus._core import no_cython as cython

# Steps can be set back. So between ranks a step is a *moment*: above its own bits it has the
# number of times that has happened, and moments only grow.
ERA_SHIFT: Final = MAX_STEP.bit_length()
MAX_ERA: Final = 1_000
NEVER: Final = 2**63 - 1

LoopTotals = dict[str, tuple[int, float, float]]  # each name's rule's code, value and weight

# A row is 8-byte words: its moment, time, kind and size, and how many labels follow. Then come the
# labels, and a value and a weight for each point. The kind's lowest bit says that the row is
# partial. A label has a name's number above its rule's code. A row with the columns of the one
# before has no labels.
_ROW: Final = struct.Struct("=qdqqq")
_ROW_WORDS: Final = 5
_CODE_BITS: Final = 16
_RULES: Final = rules.ALL
_LATEST_TIME: Final = 2.0**33  # in the year 2242

# Each head ends with the sizes of what follows it. Whatever is seldom there is JSON.
_MAILBOX: Final = struct.Struct("=q?III")  # beat, has_left, the whole, asks, system
_LETTER: Final = struct.Struct("=qqq??II")  # number, a place's first four, the rest, body
_LETTER_BYTES: Final = _LETTER.size
_REPLY: Final = struct.Struct("=qq")  # beat, ack
_NO_REST: Final[list[Any]] = [(), (), (), None, None]  # passes, names, notes, status, cause


@cython.no_gc
@cython.cclass
class Place:
    """How far a rank has come, in moments."""

    def __init__(
        self,
        reached: int = -1,
        done: int = -1,
        in_step: bool = False,
        is_counted: bool = False,
        passes: Sequence[int] = (),
    ) -> None:
        self.reached = reached
        self.done = done  # its training rows are out up to here
        self.in_step = in_step
        self.is_counted = is_counted  # its bare `log` calls are its steps
        self.passes = tuple(passes)  # where those under way began

    def fields(self) -> tuple[int, int, bool, bool, tuple[int, ...]]:
        """For comparing two places, and for sending one."""
        return self.reached, self.done, self.in_step, self.is_counted, self.passes


@cython.no_gc
@cython.cclass
class Letter:
    """A rank's news since its last letter: its rows, new names, alerts and place."""

    def __init__(
        self,
        number: int,
        place: Place,
        names: Sequence[str],
        notes: Sequence[tuple[str, int, str]],
        status: str | None,
        body: bytes,
        cause: Cause | None = None,
    ) -> None:
        self.number = number  # from 1
        self.place = place  # after these points
        self.names = tuple(names)  # the new ones; a point's name is its index among all of them
        self.notes = tuple(notes)  # kind, step, text
        self.status = status  # in the last one
        self.body = body
        self.cause = cause  # of that status
        self.rank = 0  # of its sender, once rank 0 has it


class Mailbox(NamedTuple):
    """A rank's key in the store. It is overwritten, so it repeats what is not acknowledged."""

    beat: int
    letters: list[Letter]  # once decoded, those that are not acknowledged are joined into one
    asks: dict[str, LoopTotals]  # for `result()`
    has_left: bool
    system: bytes = b""  # its newest sample: a state, so it is no news


class Reply(NamedTuple):
    """Rank 0's key for one rank."""

    beat: int
    ack: int  # the newest letter that it has
    state: str  # open, closing or closed
    missing: dict[str, list[int]]  # for each question of `result()`, the ranks yet to ask it


def pack_rows(rows: list[StepRow], era: int, numbers: dict[Series, int]) -> bytes:
    """`numbers` has each name's number between ranks, and gains the names that are new."""
    packed, columns = [], None
    for row in rows:
        labels = [
            numbers.setdefault(column.series, len(numbers)) << _CODE_BITS | column.rule.code
            for column in (() if row.columns is columns else row.columns)
        ]
        columns, points = row.columns, []
        for place in range(row.size):
            points += [row.value(place), row.weight(place)]
        kind = KINDS.index(row.kind) << 1 | row.is_partial
        head = _ROW.pack(era + row.step, row.time, kind, row.size, len(labels))
        packed += [head, array("q", labels).tobytes(), array("d", points).tobytes()]
    return b"".join(packed)


def unpack_rows(body: bytes, names: list[Series | None], writer: RowWriter) -> list[StepRow]:
    """Rows whose steps are moments. What is damaged, or has no name, is left out."""
    words = memoryview(body)
    return _rows_in(words.cast("q"), words.cast("d"), names, writer) if body else []


def _rows_in(whole: Any, real: Any, names: list[Series | None], writer: RowWriter) -> list[StepRow]:
    rows: list[StepRow] = []
    columns: list[Column | None] = []
    at, end, labelled_at = 0, len(whole), 0
    while at + _ROW_WORDS <= end:
        moment, time, kind = whole[at], real[at + 1], whole[at + 2]
        size, labels = whole[at + 3], whole[at + 4]
        at += _ROW_WORDS
        if not (0 <= labels <= size <= end and at + labels + 2 * size <= end):
            break
        if labels and not (labels == len(columns) and _same_labels(whole, labelled_at, at, labels)):
            columns = [_column(whole[at + place], names) for place in range(labels)]
            labelled_at = at
        start = at + labels
        at = start + 2 * size
        is_sound = moment >= 0 and 0 <= time < _LATEST_TIME and 0 <= kind >> 1 < len(KINDS)
        if is_sound and size == len(columns):
            writer.begin(size)
            writer.add_pairs(columns, real, start)
            row = writer.end(moment, time, KINDS[kind >> 1])
            if row is not None:
                row.is_partial = kind & 1 == 1
                rows.append(row)
    return rows


def _same_labels(whole: Any, first: int, second: int, size: int) -> bool:
    """Each letter labels its first row, so joined ones have the same labels again and again."""
    for place in range(size):  # noqa: SIM110  (compiled, this loop makes no call)
        if whole[first + place] != whole[second + place]:
            return False
    return True


def _column(label: int, names: list[Series | None]) -> Column | None:
    number, code = label >> _CODE_BITS, label & ((1 << _CODE_BITS) - 1)
    series = names[number] if 0 <= number < len(names) else None
    return series.column(_RULES[code]) if series is not None and code < len(_RULES) else None


def in_steps(row: StepRow) -> StepRow:
    """A row of the merger's or of `unpack_rows`, with its step in place of its moment."""
    row.step &= MAX_STEP
    return row


def encode_mailbox(mailbox: Mailbox) -> bytes:
    asks = json.dumps(mailbox.asks).encode() if mailbox.asks else b""
    parts = [asks, mailbox.system]
    for letter in mailbox.letters:
        number, body = letter.number, letter.body
        *place, passes = letter.place.fields()
        given = [passes, letter.names, letter.notes, letter.status, letter.cause]
        rest = b"" if given == _NO_REST else json.dumps(given).encode()
        parts += [_LETTER.pack(number, *place, len(rest), len(body)), rest, body]
    sizes = sum(map(len, parts)), len(asks), len(mailbox.system)
    return b"".join([_MAILBOX.pack(mailbox.beat, mailbox.has_left, *sizes), *parts])


def decode_mailbox(data: bytes, ack: int = 0) -> Mailbox:
    """Raises for what `encode_mailbox` did not make."""
    at = _MAILBOX.size
    if len(data) < at:
        raise ValueError("a mailbox is cut short")
    beat, has_left, size, asks_size, system_size = _MAILBOX.unpack_from(data)
    if len(data) != at + size or asks_size + system_size > size:
        raise ValueError("a mailbox is cut short")
    asks = json.loads(data[at : at + asks_size]) if asks_size else {}
    for question in asks:
        asks[question] = _totals(asks[question])
    at += asks_size + system_size
    letter = _joined_letters(data, at, ack)
    letters = [] if letter is None else [letter]
    return Mailbox(beat, letters, asks, has_left, data[at - system_size : at])


def _joined_letters(data: bytes, at: int, ack: int) -> Letter | None:
    """The letters that follow `ack`, as one."""
    names, notes, bodies = [], [], []
    while at < len(data):
        head = _LETTER.unpack_from(data, at)
        rest_size, body_size = head[5], head[6]
        body_at = at + _LETTER_BYTES + rest_size
        at = body_at + body_size
        if at > len(data) or body_size % 8:
            raise ValueError("a letter is cut short")
        if head[0] == ack + 1:
            ack, last, rest = head[0], head, _NO_REST
            if rest_size:
                rest = _rest(data[body_at - rest_size : body_at])
                names += rest[1]
                notes += rest[2]
            bodies.append(data[body_at:at])
    if not bodies:
        return None
    place = Place(last[1], last[2], last[3], last[4], rest[0])
    return Letter(ack, place, names, notes, rest[3], b"".join(bodies), rest[4])


def decode_system(data: bytes) -> dict[str, float]:
    return {name: float(value) for name, value in orjson.loads(data).items()}


def encode_replies(
    beat: int, acks: list[int], state: str, missing: dict[str, list[int]]
) -> list[bytes]:
    rest = json.dumps([state, missing]).encode()
    return [_REPLY.pack(beat, ack) + rest for ack in acks]


def decode_reply(data: bytes) -> Reply:
    beat, ack = _REPLY.unpack_from(data)
    state, missing = json.loads(data[_REPLY.size :])
    return Reply(beat, ack, str(state), dict(missing))


def _rest(data: bytes) -> list[Any]:
    passes, names, notes, status, cause = json.loads(data)
    return [
        [*map(_moment, passes)],
        [*map(str, names)],
        [(str(kind), _moment(step) & MAX_STEP, str(text)) for kind, step, text in notes],
        None if status is None else str(status),
        stored(cause),
    ]


def _moment(value: Any) -> int:
    return min(max(int(value), -1), NEVER)


def _totals(totals: dict[str, Any]) -> LoopTotals:
    return {
        name: (rules.ALL[rule].code, float(value), float(weight))
        for name, (rule, value, weight) in totals.items()
    }
