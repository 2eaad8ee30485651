"""Seeded properties of the merger and the wire format, with no processes."""

import itertools
import math
import random

import pytest

from evbus._ranks import merger as merger_module
from evbus._ranks import wire
from evbus._ranks.across import combine_totals
from evbus._ranks.apart import Apart
from evbus._ranks.merger import PATIENCE_S, Merger, Standing
from evbus._ranks.wire import ERA_SHIFT, NEVER, Letter, Mailbox, Place, Reply
from evbus._values import rules
from evbus._values.points import Series, new_point
from evbus._values.rows import KINDS, RowWriter, count_points, row_of
from evbus.sinks._rows import Rows

# A name is a number, and each has another rule between ranks.
RULES = [rules.rule("mean", across) for across in (*rules.ACROSS, "norm")]
ACROSS = range(len(RULES))
SERIES = [Series(str(name), name) for name in ACROSS]


def plainly(across, by_rank):
    """What `{rank: (value, weight)}` should come to."""
    values, weights = zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=True)
    if len(values) == 1:
        return values[0]
    mean = math.fsum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
    choices = [mean, math.fsum(values), min(values), max(values), values[-1], values[0]]
    return [*choices, math.hypot(*values)][across]


def point(step, name=0, value=1.0, weight=1.0, kind="current"):
    return kind, step, name, value, weight


def table(entries):
    """Rows, each of the neighbouring `point`s of one kind and step."""
    rows = []
    for (kind, step), group in itertools.groupby(entries, lambda entry: entry[:2]):
        points = [new_point(SERIES[name], RULES[name], *total) for _, _, name, *total in group]
        rows.append(row_of(step, 0.0, points, kind))
    return rows


def standing(done, awaited=None, in_step=(), in_pass=()):
    awaited = range(len(done)) if awaited is None else awaited
    return Standing([*done], [*done], [*awaited], [*in_step], [*in_pass], True)


def listed(rows):
    return [(row.step, p.series.index, p.value, row.ranks) for row in rows for p in row.points]


def random_steps(rng, moments):
    """One rank's steps, each a moment and some of the names."""
    steps = []
    for moment in moments[: rng.choice([len(moments), rng.randrange(len(moments))])]:
        names = rng.sample(ACROSS, rng.randrange(len(ACROSS) + 1))
        entries = [point(moment, name, rng.gauss(0, 9), rng.randint(1, 8)) for name in names]
        steps.append((moment, entries))
    return steps


@pytest.mark.parametrize("is_slow", [False, True], ids=["in time", "overdue"])
@pytest.mark.parametrize("seed", range(25))
def test_the_order_of_arrival_changes_no_point(seed, is_slow):
    rng, merger = random.Random(seed), Merger()
    moments = [(era << ERA_SHIFT) + step for era in range(2) for step in range(1, 13)]
    unsent = [random_steps(rng, moments) for _ in range(rng.randint(2, 6))]
    done, now = [0] * len(unsent), 0.0
    logged, written, too_late = {}, [], 0
    while min(done) < NEVER:
        rank = rng.choice([rank for rank, at in enumerate(done) if at < NEVER])
        count = rng.randint(1, 9)
        steps, unsent[rank] = unsent[rank][:count], unsent[rank][count:]
        entries = [entry for _, entries in steps for entry in entries]
        if entries and rng.random() < 0.3:  # as `flush` sends a step that then grows
            too_late += merger.add(rank, table([point(*entries[0][1:3], 1e6)]), now)
        too_late += merger.add(rank, table(entries), now)
        for _, moment, name, value, weight in entries:
            logged.setdefault((moment, name), {})[rank] = value, weight
        done[rank] = steps[-1][0] if unsent[rank] else NEVER
        if rng.random() < 0.3:
            merger.peek(standing(done))
        now += rng.uniform(0, 2 * PATIENCE_S) * is_slow
        written += listed(merger.release(standing(done), now))

    assert (merger.is_idle, too_late) == (True, 0)
    final = {(moment, name): value for moment, name, value, _ in written}
    assert final == pytest.approx({cell: plainly(cell[1], logged[cell]) for cell in logged})
    if not is_slow:  # each goes out once, whole and in order
        assert [(moment, name, ranks) for moment, name, _, ranks in written] == [
            (*cell, 0) for cell in sorted(logged)
        ]


@pytest.mark.parametrize("seed", range(25))
def test_totals_merge_by_name_whatever_the_order_of_ranks(seed):
    rng = random.Random(seed)
    by_rank, logged = {}, {}
    for rank in rng.sample(range(9), rng.randint(1, 9)):
        by_rank[rank] = {}
        for across in rng.sample(ACROSS, rng.randrange(len(ACROSS) + 1)):
            total = logged.setdefault(across, {})[rank] = rng.gauss(0, 9), rng.randint(1, 8)
            by_rank[rank][str(across)] = RULES[across].code, *total
    merged = combine_totals(by_rank)
    assert merged == pytest.approx({str(each): plainly(each, logged[each]) for each in logged})
    assert list(combine_totals(dict(sorted(by_rank.items()))).items()) == list(merged.items())


def test_a_row_goes_out_without_a_slow_rank_and_again_with_it():
    merger = Merger()
    for rank in (0, 2):
        merger.add(rank, table([point(1, value=rank)]), 0.0)
    assert listed(merger.release(standing([1, 0, 1]), PATIENCE_S - 0.1)) == []
    assert listed(merger.release(standing([1, 0, 1]), PATIENCE_S + 0.1)) == [(1, 0, 1.0, 2)]
    merger.add(1, table([point(1, value=5.0, weight=2.0)]), 60.0)
    assert listed(merger.release(standing([1, 1, 1]), 60.0)) == [(1, 0, 3.0, 0)]


def test_a_rank_that_is_not_awaited_holds_nothing_up():
    merger = Merger()
    merger.add(0, table([point(1)]), 0.0)
    assert listed(merger.release(standing([1, 0], [0]), 0.0)) == [(1, 0, 1.0, 1)]


@pytest.mark.parametrize(("kind", "busy"), [("current", "in_step"), ("pass", "in_pass")])
def test_a_live_rank_is_awaited_through_a_long_step_or_pass(kind, busy):
    merger, where = Merger(), standing([5, 4], **{busy: [5]})
    merger.add(0, table([point(5, kind=kind)]), 0.0)
    assert listed(merger.release(where, 600.0)) == []
    assert listed(merger.overdue(lambda: where, 600.0)) == [(5, 0, 1.0, 1)]
    merger.add(1, table([point(5, value=3.0, kind=kind)]), 600.0)
    assert listed(merger.release(standing([5, 5]), 600.0)) == [(5, 0, 2.0, 0)]


def test_a_revision_leaves_the_same_step_before_a_rollback_alone():
    merger, again = Merger(), (1 << ERA_SHIFT) + 7
    merger.add(0, table([point(7), point(again)]), 0.0)
    merger.release(standing([again, again]), 0.0)
    merger.add(1, table([point(again, value=3.0, kind="late")]), 0.0)
    assert listed(merger.release(standing([again, again]), 60.0)) == [(again, 0, 2.0, 0)]


def test_points_that_come_after_their_row_is_forgotten_are_counted_and_replace_nothing(monkeypatch):
    monkeypatch.setattr(merger_module, "_KEPT_POINTS", 5)
    monkeypatch.setattr(merger_module, "_KEPT_POINTS_FOR_LAGGARDS", 10)
    merger = Merger()
    for step in range(1, 31):
        merger.add(0, table([point(step)]), 0.0)
        merger.release(standing([step, 0], [0]), 0.0)
    too_late = merger.add(1, table([point(step, value=3.0) for step in range(1, 31)]), 0.0)
    revised = listed(merger.release(standing([30, 30]), 0.0))
    assert revised == [(step, 0, 2.0, 0) for step in range(21, 31)]
    assert too_late == 20


def test_a_row_from_within_a_step_stays_partial_on_the_wire():
    rows = table([point(1), point(2)])
    rows[1].is_partial = True
    arrived = wire.unpack_rows(wire.pack_rows(rows, 0, {}), SERIES, RowWriter())
    assert [(row.kind, row.is_partial) for row in arrived] == [
        ("current", False),
        ("current", True),
    ]


def random_mailbox(rng):
    values = [0.0, -1.5, 1e308, 5e-324, math.inf, -math.inf]
    texts = ["loss", "", "é\n\x00\N{ROCKET}", '"]', "\ud800"]
    letters = []
    for number in range(1, rng.randint(2, 4)):
        entries = [
            point(rng.getrandbits(62), rng.choice(ACROSS), rng.choice(values), rng.random(), kind)
            for kind in rng.choices(KINDS, k=rng.randrange(12))
        ]
        body = wire.pack_rows(table(entries), 0, numbers := {})
        rows = wire.unpack_rows(body, [*numbers], RowWriter())
        arrived = [(row, p) for row in rows for p in row.points]
        assert [(r.kind, r.step, p.series.index, p.value, p.weight) for r, p in arrived] == entries
        assert all(p.rule is RULES[p.series.index] and row.time == 0 for row, p in arrived)
        place = Place(
            rng.getrandbits(62), -1, rng.random() < 0.5, number % 2 == 0, [rng.getrandbits(62)]
        )
        notes = [("dropped", rng.getrandbits(50), rng.choice(texts))]
        status = rng.choice([None, "finished"])
        letters.append(Letter(number, place, rng.sample(texts, 2), notes, status, body))
    asks = {
        "1 val": {name: (rules.rule("sum", "sum").code, rng.choice(values), 2.0) for name in texts}
    }
    return Mailbox(rng.getrandbits(20), letters, asks, rng.random() < 0.5)


@pytest.mark.parametrize("seed", range(10))
def test_what_is_sent_is_what_arrives(seed):
    rng = random.Random(seed)
    mailbox = random_mailbox(rng)
    data = wire.encode_mailbox(mailbox)
    for ack in range(len(mailbox.letters) + 1):
        news = mailbox.letters[ack:]
        names = [name for each in news for name in each.names]
        notes = [note for each in news for note in each.notes]
        body = b"".join(each.body for each in news)
        wanted = [
            (last.number, last.place.fields(), names, notes, last.status, body)
            for last in news[-1:]
        ]
        found = wire.decode_mailbox(data, ack)
        assert found._replace(letters=[]) == mailbox._replace(letters=[])
        assert wanted == [
            (each.number, each.place.fields(), [*each.names], [*each.notes], each.status, each.body)
            for each in found.letters
        ]
    replies = wire.encode_replies(seed, [2, 5], "open", {"1 val": [0, 3]})
    assert wire.decode_reply(replies[1]) == Reply(seed, 5, "open", {"1 val": [0, 3]})
    for size in range(4, len(data), 7):
        with pytest.raises(ValueError):  # noqa: PT011
            wire.decode_mailbox(data[:size])


@pytest.mark.parametrize("seed", range(10))
def test_damaged_points_are_left_out_or_make_sound_rows(seed):
    rng, merger = random.Random(seed), Merger()
    body = bytearray(wire.pack_rows(table([point(step) for step in range(600)]), 0, {}))
    for _ in range(30):
        at = rng.randrange(len(body) // 10, len(body) - 1)
        body[at : at + 2] = rng.choice([rng.randbytes(2), b"\xff\x7f", b"\xff\xff"])
    rows = wire.unpack_rows(bytes(body), [Series("loss", 0)], RowWriter())
    assert 0 < count_points(rows) < 600
    merger.add(1, rows, 0.0)
    merged = merger.release(standing([0, 0]), 0.0, force=True)
    for row in Rows([*map(wire.in_steps, merged)]):
        assert row.step >= 0
        assert 0 <= row.time < 2**33
        assert row.weights["loss"] >= 0
        assert row.reducers["loss"] in rules.REDUCERS


@pytest.mark.parametrize(
    ("passes", "is_apart"),
    [([{1}, {0}, {0}, {0}], True), ([{1}, {0}, {0, 1}], False), ([{0}, {0}, {0}], False)],
)
def test_only_a_pass_of_both_sides_shows_that_they_are_not_apart(passes, is_apart):
    apart = Apart(lambda rank: True)
    for step, ranks in enumerate(passes):
        apart.take(step, [Series("time/val/step")], lambda series, ranks=ranks: ranks)
    assert (apart.news(have_all_finished=True) is not None) == is_apart


@pytest.mark.parametrize("seed", range(20))
def test_steps_add_up_to_the_time_that_has_passed(seed):
    """Each rank works, waits for the others' gradients, and then works on by itself."""
    rng, merger = random.Random(seed), Merger()
    world = rng.randint(2, 5)
    step_time, rate = Series("time/train/step", 0), Series("rate/train/samples", 1)
    ends = [0.0] * world
    for step in range(1, 41):
        reduced_at = max(end + rng.uniform(0.01, 0.02) for end in ends)
        for rank, began in enumerate(ends[:]):
            ends[rank] = reduced_at + rng.choice([0.001, 0.001, 0.3])
            seconds = ends[rank] - began
            points = [
                new_point(rate, rules.rule("mean", "sum", "rate"), 8 / seconds, seconds),
                new_point(step_time, rules.rule("mean", "max", "step_time"), seconds, 1),
            ]
            merger.add(rank, [row_of(step, ends[rank], points)], 0.0)
    rows = [row.points for row in merger.release(standing([40] * world), 0.0)]
    assert math.fsum(time.value for time, _ in rows) == pytest.approx(max(ends))
    assert [time.value * rate.value for time, rate in rows] == pytest.approx([8 * world] * 40)
    assert all(rate.weight == time.value for time, rate in rows)


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ([[(5, 5), (1, 6)], [(1, 1), (5, 6)]], [5, 1]),
        ([[(5, 5), (1, 6)], [(1, 5), (1, 6)]], [5, 1]),
        ([[(5, 5), (5, 10)], [(1, 5), (1, 10)]], [5, 5]),
        ([[(2, 2), (2, 4)], [(1, 10), (1, 11)]], [2, 2]),
        ([[(2, 2), (2, 4)], [(2, 3.5)]], [2, 2]),
    ],
    ids=["a wait in the next step", "in a pause", "at each step", "no wait", "a fast clock leaves"],
)
def test_the_time_of_a_step(steps, seconds):
    """Each rank has each step's length and end."""
    merger, series = Merger(), Series("time/train/step", 0)
    for rank, own in enumerate(steps):
        for step, (length, end) in enumerate(own, 1):
            points = [new_point(series, rules.rule("mean", "max", "step_time"), length, 1)]
            merger.add(rank, [row_of(step, 1e9 + end, points)], 0.0)
    assert [row.value(0) for row in merger.release(standing([2, 2]), 0.0)] == seconds
