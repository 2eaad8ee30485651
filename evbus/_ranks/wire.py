"""What ranks send each other. The store takes any client, so nothing here is pickled or trusted."""

from __future__ import annotations

import itertools
import json
import operator
import struct
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from evbus._core.checks import MAX_STEP
from evbus._values import rules
from evbus._values.points import Series
from evbus._values.rows import KINDS, RowWriter, StepRow

# Steps can be set back. So between ranks a step is a *moment*: above its own bits it has the
# number of times that has happened, and moments only grow.
ERA_SHIFT: Final = MAX_STEP.bit_length()
MAX_ERA: Final = 1_000
NEVER: Final = 2**63 - 1

Totals = dict[str, tuple[int, float, float]]  # of a loop: each name's rule's code, value and weight

# A point: its row's kind, moment and time, then its name's number, its rule, value and weight.
POINT: Final = struct.Struct("<BqdIHdd")
_ROW_OF_POINT: Final = operator.itemgetter(0, 1, 2)
_LENGTH: Final = struct.Struct("<I")
_LATEST_TIME: Final = 2.0**33  # in the year 2242


class Place(NamedTuple):
    """How far a rank has come, in moments."""

    reached: int = -1
    done: int = -1  # its training rows are out up to here
    in_step: bool = False
    passes: Sequence[int] = ()  # where those under way began


class Letter(NamedTuple):
    number: int  # from 1
    place: Place  # after these points
    names: list[str]  # those that are new; a point's name is its index among all of them
    notes: list[tuple[str, int, str]]  # kind, step, text
    status: str | None  # in the last one
    body: bytes


class Mailbox(NamedTuple):
    """A rank's key in the store. It is overwritten, so it repeats what is not acknowledged."""

    beat: int
    letters: list[Letter]
    asks: dict[str, Totals]  # for `result()`
    has_left: bool
    system: dict[str, float] | None = None  # its newest sample: a state, so it is no news


class Reply(NamedTuple):
    """Rank 0's key for one rank."""

    beat: int
    ack: int  # the newest letter that it has
    state: str  # open, closing or closed
    answers: dict[str, dict[str, Any]]  # for each ask: `values` or `missing`, and `is_final`


def pack_rows(rows: list[StepRow], era: int, numbers: dict[Series, int]) -> bytes:
    """`numbers` has each name's number between ranks, and gains the names that are new."""
    packed = []
    for row in rows:
        kind, moment = KINDS.index(row.kind), era + row.step
        for place, column in enumerate(row.columns):
            number, code = numbers.setdefault(column.series, len(numbers)), column.rule.code
            value, weight = row.value(place), row.weight(place)
            packed.append(POINT.pack(kind, moment, row.time, number, code, value, weight))
    return b"".join(packed)


def unpack_rows(body: bytes, names: Sequence[Series | None]) -> list[StepRow]:
    """Rows whose steps are moments. A point that is damaged, or has no name, is left out."""
    rows, writer = [], RowWriter()
    for head, group in itertools.groupby(POINT.iter_unpack(body), _ROW_OF_POINT):
        (kind, moment, time), points = head, list(group)
        if not (kind < len(KINDS) and moment >= 0 and 0 <= time < _LATEST_TIME):
            continue
        writer.begin(len(points))
        for _, _, _, number, code, value, weight in points:
            series = names[number] if number < len(names) else None
            if series is not None and code < len(rules.ALL) and weight >= 0:
                writer.add(series.column(rules.ALL[code]), value, weight)
        if (row := writer.end(moment, time, KINDS[kind])) is not None:
            rows.append(row)
    return rows


def in_steps(row: StepRow) -> StepRow:
    """A row of the merger's or of `unpack_rows`, with its step in place of its moment."""
    row.step &= MAX_STEP
    return row


def encode_mailbox(mailbox: Mailbox) -> bytes:
    heads = [(*letter[:-1], len(letter.body)) for letter in mailbox.letters]
    head = json.dumps([mailbox.beat, heads, *mailbox[2:]]).encode()
    return b"".join([_LENGTH.pack(len(head)), head, *(each.body for each in mailbox.letters)])


def decode_mailbox(data: bytes) -> Mailbox:
    """Raises for anything that `encode_mailbox` did not make."""
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    beat, heads, asks, has_left, system = json.loads(data[_LENGTH.size : start])
    letters = []
    for number, (reached, done, in_step, passes), names, notes, status, size in heads:
        body, start = data[start : start + size], start + size
        if len(body) != size or size % POINT.size:
            raise ValueError("a letter is cut short")
        place = Place(_moment(reached), _moment(done), bool(in_step), [*map(_moment, passes)])
        notes = [(str(kind), _moment(step) & MAX_STEP, str(text)) for kind, step, text in notes]
        status = None if status is None else str(status)
        letters.append(Letter(int(number), place, [*map(str, names)], notes, status, body))
    asks = {key: _totals(asks[key]) for key in asks}
    system = None if system is None else {name: float(system[name]) for name in system}
    return Mailbox(int(beat), letters, asks, bool(has_left), system)


def encode_reply(reply: Reply) -> bytes:
    return json.dumps(reply).encode()


def decode_reply(data: bytes) -> Reply:
    beat, ack, state, answers = json.loads(data)
    return Reply(int(beat), int(ack), str(state), dict(answers))


def _moment(value: Any) -> int:
    return min(max(int(value), -1), NEVER)


def _totals(totals: dict[str, Any]) -> Totals:
    return {
        name: (rules.ALL[rule].code, float(value), float(weight))
        for name, (rule, value, weight) in totals.items()
    }
