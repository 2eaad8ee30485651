import math
import random
import threading
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import evbus
from evbus.sinks import Note, Row, RunInfo, Sink, TensorBoard, Throttled
from evbus.sinks._throttle.throttle import Throttle
from evbus.testing import CaptureSink
from tests.children import until


def rows_of(values, start=1, name="loss", reduce="mean"):
    return [
        Row(step, float(step), {name: value}, {name: 1.0}, {name: reduce})
        for step, value in enumerate(values, start)
    ]


def block(names, first_step, values):
    """Rows from an array of steps by names."""
    return [
        Row(step, step / 100, dict(zip(names, row, strict=True)))
        for step, row in enumerate(values.tolist(), first_step)
    ]


class Thinner:
    """Calls a `Throttled` as a run does. Each method gives the rows that it let through."""

    def __init__(self, **limits):
        self._sink = CaptureSink()
        self._throttled = Throttled(self._sink, **limits)
        self._throttled.open(RunInfo(None, {}))

    def write(self, rows):
        self._throttled.write(rows)
        return self._news()

    def note(self, kind, step=0):
        self._throttled.note(Note(kind, step, ""))
        return self._news()

    def _news(self):
        rows, self._sink.rows = self._sink.rows, []
        return rows


@pytest.fixture
def timer(clock, monkeypatch):
    """The real time that a throttle's budget counts in."""
    monkeypatch.setattr("evbus.sinks._throttle.sink.time", SimpleNamespace(monotonic=clock))
    return clock


def pairs(rows, name="loss"):
    return [(row.step, row.values[name]) for row in rows if name in row.values]


def through(throttle, rows, size=7):
    batches = [rows[index : index + size] for index in range(0, len(rows), size)]
    return [*(row for batch in batches for row in throttle.write(batch)), *throttle.note("end")]


class Meter:
    """What a throttle gave, and when."""

    def __init__(self, clock):
        self.clock, self.rows, self.log = clock, [], []

    def add(self, rows):
        rows = list(rows)
        self.rows += rows
        self.log.append((self.clock(), sum(len(row.values) for row in rows)))

    def busiest_minute(self):
        times, counts = np.array(self.log).T
        return max(counts[(times >= at) & (times <= at + 60)].sum() for at in times)


def test_a_run_of_1037_steps_keeps_its_ends_its_spike_and_its_nan(make_run):
    sink, rng = CaptureSink(), random.Random(0)
    run = make_run(sinks=[Throttled(sink, every_steps=100)])
    losses = {step: 1 + 2 / math.sqrt(step) + rng.gauss(0, 0.05) for step in range(1, 1038)}
    losses[450], losses[777] = 9.0, math.nan
    for step, _ in enumerate(run.steps(range(1037)), 1):
        run.log({"loss": losses[step]})
        if step % 50 == 0:
            run.flush()
    run.close()
    sent = sink.points("train/loss")
    assert list(sent) == sorted([1, 449, 450, 776, 777, 1036, 1037, *range(100, 1001, 100)])
    assert [sent[step] for step in (1, 450, 1037)] == [losses[1], 9.0, losses[1037]]
    assert math.isnan(sent[777])
    assert sent[800] == pytest.approx(np.mean([losses[step] for step in range(778, 801)]))
    assert len(sink.rows) < 30
    assert sink.closed
    assert run.stats()["sinks"]["Throttled(CaptureSink)"]["dropped"] == 0


def test_300000_values_a_minute_fit_the_budget(timer):
    throttle, meter = Thinner(per_minute=12_000), Meter(timer)
    names, rng = [f"m{index}" for index in range(50)], np.random.default_rng(0)
    values = rng.normal(5, 0.1, (15_000, 50))
    for start in range(0, len(values), 100):
        timer.sleep(1)
        meter.add(throttle.write(block(names, start + 1, values[start : start + 100])))
        if start % 2000 == 0:
            sent = throttle.write([Row(start + 100, 0.0, {"val/loss": float(start)})])
            assert pairs(sent, "val/loss") == [(start + 100, start)]
            meter.add(sent)
        meter.add(throttle.note("tick"))
    meter.add(throttle.note("end"))
    assert 6_000 < meter.busiest_minute() <= 12_000
    counts = Counter(name for row in meter.rows for name in row.values if name != "val/loss")
    assert max(counts.values()) - min(counts.values()) <= 3
    for index, name in enumerate(names):
        steps, sent = np.array(pairs(meter.rows, name)).T
        edges = np.append(0, steps).astype(int)
        means = np.add.reduceat(values[:, index], edges[:-1]) / np.diff(edges)
        np.testing.assert_allclose(sent, means)
        assert list(steps[[0, -2, -1]]) == [1, 14_999, 15_000]


@pytest.mark.parametrize("seed", range(8))
def test_the_budget_holds_in_a_storm_and_loses_nothing(timer, seed):
    rng = np.random.default_rng(seed)
    budget = int(rng.choice([24, 60, 500]))
    throttle = Thinner(per_minute=budget, every_steps=[None, 10][seed % 2])
    meter, names, step = Meter(timer), ["a", "b", "c", "d", "val/e"], 1
    for _ in range(80):
        values = rng.normal(5, 0.1, (int(rng.integers(1, 60)), 5))
        values[rng.random(values.shape) < 0.03] = 100.0
        values[rng.random(len(values)) < 0.2, 0] = math.nan
        timer.sleep(rng.exponential(3))
        meter.add(throttle.write(block(names, step, values)))
        meter.add(throttle.note("tick"))
        step += len(values)
    before_closing = Counter(name for row in meter.rows for name in row.values)
    meter.add(throttle.note("end"))
    assert meter.busiest_minute() <= budget
    for index, name in enumerate(names):
        sent = pairs(meter.rows, name)
        np.testing.assert_equal(sent[-1], (step - 1, values[-1, index]))
        assert [at for at, _ in sent] == sorted({at for at, _ in sent})
        assert sum(row.weights.get(name, 0) for row in meter.rows) == step - 1
        assert before_closing[name] >= 2


def watched(timer, layers, steps_a_second):
    """Three minutes of twenty names at every step, and of `layers` series at every tenth."""
    throttle, meter = Thinner(per_minute=3000), Meter(timer)
    names = {f"m{index}": 1.0 for index in range(20)}
    norms = {f"layers/grad_norm/{index}": 1.0 for index in range(layers)}
    for first in range(0, 180 * steps_a_second, 2 * steps_a_second):
        timer.sleep(2)
        steps = range(first + 1, first + 2 * steps_a_second + 1)
        meter.add(throttle.write([Row(n, n, names if n % 10 else names | norms) for n in steps]))
    while_training = Counter(name for row in meter.rows for name in row.values)
    meter.add(throttle.note("end"))
    assert meter.busiest_minute() <= 3000
    assert {name for row in meter.rows if row.step == steps[-1] for name in row.values} == {
        *names,
        *norms,
    }
    return [while_training[name] for name in names], [while_training[name] for name in norms]


def test_the_budget_goes_to_other_names_before_layers(timer):
    (alone, _), (beside, layers) = watched(timer, 0, 5), watched(timer, 300, 5)
    assert beside == alone
    assert min(layers) >= 1


def test_layers_get_what_the_other_names_leave(timer):
    others, layers = watched(timer, 100, 1)
    assert set(others) == {180}
    assert min(layers) >= 17


def reference(points, every, rule):
    """`points` is {step: (value, weight)}, with no spikes."""
    steps, groups, group = list(points), defaultdict(list), 0
    was_apart, before = True, None
    for step in steps:
        is_apart = step in (steps[0], steps[-1]) or step - before >= every
        group += is_apart or was_apart or (step - 1) // every != (before - 1) // every
        groups[group].append(step)
        was_apart, before = is_apart, step
    reduced = {}
    for members in groups.values():
        values, weights = zip(*(points[step] for step in members), strict=True)
        choices = {"sum": sum(values), "min": min(values), "max": max(values), "last": values[-1]}
        reduced[members[-1]] = choices.get(rule, np.average(values, weights=weights))
    return reduced


@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_a_plain_reference_however_rows_are_batched_or_revised(seed):
    rng = random.Random(seed)
    every = rng.choice([1, 3, 10, 50])
    density = {rule: rng.choice([0.1, 0.6, 1]) for rule in ("mean", "sum", "min", "max", "last")}
    rows, truth = [], defaultdict(dict)
    for step in range(1, 250):
        for _ in range(rng.choice([1, 1, 1, 3])):
            chosen = [rule for rule in density if rng.random() < density[rule]]
            values = {rule: rng.uniform(1, 2) for rule in chosen}
            weights = {rule: float(rng.randint(1, 9)) for rule in chosen}
            rows.append(Row(step, 0.0, values, weights, {rule: rule for rule in chosen}))
            for rule in chosen:
                truth[rule][step] = values[rule], weights[rule]
    sent = through(Thinner(every_steps=every), rows, rng.choice([2, 5, 40, 1000]))
    for rule, points in truth.items():
        assert dict(pairs(sent, rule)) == pytest.approx(reference(points, every, rule))


def test_seconds_are_the_rows_own():
    sent = through(Thinner(every_s=10), rows_of([1.0] * 35, reduce="sum"))
    assert pairs(sent) == [(1, 1), (10, 9), (20, 10), (30, 10), (34, 4), (35, 1)]


@pytest.mark.parametrize("has_sizes", [True, False])
def test_samples_are_the_runs_for_all_names(make_run, clock, has_sizes):
    sink = CaptureSink()
    run = make_run(sinks=[Throttled(sink, every_samples=320)])
    for step in range(1, 36):
        if has_sizes:
            run.publish(evbus.StepStart(step=step))
        run.log({"loss": 1.0}, step=step, n=5000 if has_sizes else 32)
        run.log({"lr": 0.1}, step=step, n=1)
        clock.sleep(0.3)
        if has_sizes:
            run.publish(evbus.BatchEnd(step=step, size=32))
    run.close()
    names = {name for row in sink.rows for name in row.values if name.endswith(("loss", "lr"))}
    assert [list(sink.points(name)) for name in names] == [[1, 10, 20, 30, 34, 35]] * 2


def test_a_non_finite_stretch_is_sent_once_and_spoils_no_mean():
    values = [1.0] * 10 + [math.inf] * 5 + [2.0] * 5 + [math.inf, 3.0]
    sent = pairs(through(Thinner(every_steps=100), rows_of(values)))
    inf = math.inf
    assert sent == [(1, 1), (10, 1), (11, inf), (14, inf), (15, inf), (20, 2), (21, inf), (22, 3)]


def test_steps_that_go_backwards_recover():
    rows = rows_of([1.0] * 25) + rows_of([2.0] * 17, start=6)
    for size in (1, 7, 100):
        sent = pairs(through(Thinner(every_steps=10), rows, size))
        assert sent[:5] == [(1, 1), (10, 1), (20, 1), (24, 1), (25, 1)]
        assert sent[5:] == [(6, 2), (10, 2), (20, 2), (21, 2), (22, 2)]


def test_a_rollback_discards_what_it_supersedes():
    throttle = Thinner(every_steps=10)
    throttle.write(rows_of([9.0] * 25) + rows_of([1.0] * 3, name="early"))
    throttle.note("rollback", 15)
    sent = through(throttle, rows_of([2.0] * 7, start=15))
    assert pairs(sent) == [(15, 2), (20, 2), (21, 2)]
    assert pairs(sent, "early") == [(2, 1), (3, 1)]


def test_a_quiet_name_is_released_and_a_slow_one_is_not(timer):
    throttle = Thinner(every_steps=100)
    throttle.write(rows_of([1.0, 2.0, 4.0, 8.0]))
    timer.sleep(29)
    assert not throttle.note("tick")
    timer.sleep(2)
    assert pairs(throttle.note("tick")) == [(3, 3), (4, 8)]
    assert not throttle.note("end")
    for row in rows_of([1.0] * 20, start=5):
        timer.sleep(100)
        assert not throttle.note("tick")
        assert not throttle.write([row])


@pytest.mark.parametrize("limits", [{}, {"every_steps": 3}, {"every_s": 0.05}])
def test_per_name_caps_even_a_wild_name(limits):
    throttle, rng = Throttle(per_name=200, **limits), np.random.default_rng(0)
    throttle.total_steps = 5000
    names, values = ["calm", "wild", "val/each_step"], rng.normal(5, 0.1, (5000, 3))
    values[::40, 1], values[2500::7, 1], values[4444, 0] = 100.0, math.nan, 100.0
    sent = [
        row
        for start in range(0, 5000, 125)
        for row in throttle.take(block(names, start + 1, values[start : start + 125]))
    ]
    sent += throttle.drain()
    for name in names:
        assert 150 < len(pairs(sent, name)) <= 200
        assert pairs(sent, name)[-1][0] == 5000
    assert (4445, 100.0) in pairs(sent, "calm")


def test_media_is_not_thinned():
    rows = [Row(step, 0.0, {"loss": 1.0}, media={"image": step}) for step in range(1, 21)]
    sent = through(Thinner(every_steps=100, per_minute=10), rows)
    assert [row.media["image"] for row in sent if row.media] == list(range(1, 21))
    assert [step for step, _ in pairs(sent)] == [1, 19, 20]


STEPS = np.arange(3000.0)
NOISE = np.random.default_rng(0).normal(0, 1, 3000)


def spikes_in(values, size=3000):
    """The indexes of the finite values that come through unreduced, between the first and last."""
    sent = through(Thinner(every_steps=10**6), rows_of(values.tolist()), size)[1:-1]
    alone = [row for row in sent if row.weights["loss"] == 1 and math.isfinite(row.values["loss"])]
    return [row.step - 1 for row in alone]


@pytest.mark.parametrize(
    "curve",
    [
        NOISE,
        1 + 10 * np.exp(-STEPS / 30) + NOISE / 50,
        np.minimum(STEPS / 200, 1) * (1 + np.cos(STEPS / 1000)),
        0.1 ** (STEPS // 700),
        1 + np.cos(np.pi * (STEPS % 500) / 500),
        np.clip((STEPS - 500) / 100, 0, 1),
        STEPS % 100,
    ],
    ids=["noise", "fast start", "warm-up", "drops", "restarts", "late ramp", "counter"],
)
def test_what_is_no_spike(curve):
    assert spikes_in(curve) == []


@pytest.mark.parametrize("curve", [np.ones(3000), 5 / (1 + STEPS / 300), 2 + NOISE / 20])
def test_spikes_are_found_in_batches_of_any_size(curve):
    curve = curve[:700].copy()
    curve[[100, 110, 449]] *= 5
    curve[300], curve[600] = math.nan, 0
    for size in (1, 33, 700):
        assert spikes_in(curve, size) == [100, 110, 449, 600]


class Flaky(CaptureSink):
    """Every batch is refused once."""

    refused = None

    def write(self, rows):
        if rows is not self.refused:
            self.refused = rows
            raise ConnectionError("try again")
        super().write(rows)


class AsyncFlaky(Flaky):
    async def write(self, rows):
        super().write(rows)

    async def close(self):
        super().close()


@pytest.mark.parametrize("kind", [Flaky, AsyncFlaky])
def test_retries_neither_lose_nor_double(make_run, kind):
    sink = kind()
    run = make_run(sinks=[Throttled(sink, every_steps=10)])
    for step in range(1, 36):
        run.log({"tokens": 1}, step=step, reduce="sum")
    run.flush()
    run.flush()
    run.close()
    assert pairs(sink.rows, "tokens") == [(1, 1), (10, 9), (20, 10), (30, 10), (34, 4), (35, 1)]
    assert sink.closed


def test_a_batch_that_is_given_up_blocks_no_other():
    class Picky(CaptureSink):
        def write(self, rows):
            if rows[0].step == 1:
                raise ValueError("no")
            super().write(rows)

    throttled = Throttled(sink := Picky(), every_steps=10)
    with pytest.raises(ValueError, match="no"):
        throttled.write(rows_of([1.0] * 5))
    throttled.write(rows_of([1.0] * 6, start=6))
    throttled.close()
    assert pairs(sink.rows) == [(10, 1), (11, 1)]


@pytest.mark.parametrize("wanted", [set(), {"tick"}, {"tick", "flush", "status"}])
def test_the_sink_behind_gets_the_usual_notes_and_the_extra_ones_it_asks_for(make_run, wanted):
    class Asking(CaptureSink):
        def open(self, info):
            info.extra_notes.update(wanted)

        def note(self, note):
            super().note(note)
            threads.add(threading.current_thread().name)

    def kinds():
        return {note.kind for note in sink.notes[:]}

    sink, threads = Asking(), set()
    run = make_run(sinks=[Throttled(sink, every_s=5)])
    run.update_config({"lr": 0.1})
    for first in (1, 3):
        run.step = first - 1
        for _ in run.steps(range(5)):
            run.log({"loss": 1.0})
        run.flush()
    until(lambda: wanted <= kinds())
    run.close()
    assert kinds() == {"config", "progress", "rollback", "summary", "end", *wanted}
    notes = {note.kind: note for note in sink.notes}
    assert (notes["rollback"].step, notes["config"].data["config"]) == (3, {"lr": 0.1})
    assert threads == {"evbus-Throttled(Asking)"}


def test_tensorboard_shows_the_thinned_curve(make_run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = make_run(sinks=[Throttled(TensorBoard(), every_steps=10)])
    for step in range(1, 26):
        run.log({"loss": step}, step=step)
    run.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in events] == [
        (1, 1),
        (10, 6),
        (20, 15.5),
        (24, 22.5),
        (25, 25),
    ]


def test_it_can_serve_one_run_after_another():
    throttled = Throttled(sink := CaptureSink(), every_steps=10)
    for start in (1, 4):
        throttled.open(RunInfo(None, {}))
        throttled.write(rows_of([1.0] * 3, start=start))
        assert sink.rows[-1].step == start
        throttled.close()


@pytest.mark.parametrize(
    ("sink", "limits", "error", "message"),
    [
        (CaptureSink(), {}, ValueError, "no limit"),
        (CaptureSink(), {"every_steps": 0}, ValueError, "every_steps=0"),
        (CaptureSink(), {"every_samples": 1.5}, TypeError, "every_samples=1.5"),
        (CaptureSink(), {"every_s": math.nan}, ValueError, "every_s=nan"),
        (CaptureSink(), {"per_minute": "9"}, TypeError, "per_minute='9'"),
        (CaptureSink, {"every_s": 1}, TypeError, r"pass CaptureSink\(\)"),
        (Sink(), {"every_s": 1}, TypeError, "define write"),
    ],
)
def test_bad_arguments(sink, limits, error, message):
    with pytest.raises(error, match=message):
        Throttled(sink, **limits)


def test_a_runs_media_passes_the_throttle(make_run):
    run = make_run(sinks=[Throttled(sink := CaptureSink(), every_steps=100)])
    for step in range(1, 6):
        run.log({"loss": 1.0, "sample": evbus.Text(str(step))}, step=step)
    run.close()
    assert [row.step for row in sink.rows if row.media] == [1, 2, 3, 4, 5]
    assert list(sink.points("loss")) == [1, 4, 5]


def test_half_a_steps_sum_is_no_spike(make_run):
    rng, sink = random.Random(0), CaptureSink()
    with make_run(sinks=[Throttled(sink, every_steps=50)]) as run:
        for _ in run.steps(range(200), accumulate=2):
            run.count({"tokens": rng.randint(1000, 1010)})
            if run.step > 50:
                run.flush()
    assert list(sink.points("train/tokens")) == [1, 50, 99, 100]


def test_a_flush_sends_a_spike_of_the_open_step(make_run):
    rng, sink = random.Random(0), CaptureSink()
    with make_run(sinks=[Throttled(sink, every_steps=50)]) as run:
        for _ in run.steps(range(80)):
            run.log({"loss": 500 if run.step == 80 else rng.random()})
            if run.step == 80:
                run.flush()
                assert sink.points("train/loss")[80] == 500


@pytest.mark.parametrize(
    ("name", "at_10"),
    [("train/lr-SGD/pg1", 10), ("learning_rate", 10), ("psnr_lr", 6), ("controller", 6)],
)
def test_a_thinned_learning_rate_is_one_that_was_used(name, at_10):
    sent = through(Thinner(every_steps=10), rows_of(range(1, 13), name=name))
    assert dict(pairs(sent, name))[10] == at_10


def test_a_crowded_start_is_thinned_evenly(timer):
    sent = pairs(Thinner(per_minute=1_000).write(rows_of(range(1, 1_001))))
    assert sent[0] == (1, 1)
    assert max(np.diff([step for step, _ in sent])) <= 11


def test_the_peak_of_a_spike_that_takes_several_steps_goes_out(make_run):
    sink, hump = CaptureSink(), dict(enumerate([20, 28, 40, 55, 75, 100, 60, 20], 150))
    with make_run(sinks=[evbus.sinks.Throttled(sink, every_steps=100)]) as run:
        for step in range(1, 301):
            run.log({"loss": hump.get(step, 1 + step % 3 / 10)}, step)
    assert sink.points("loss")[155] == 100


@pytest.mark.parametrize(("per_minute", "names"), [(60, 20), (60, 25), (600, 250)])
def test_sums_add_up_even_if_the_close_has_no_room(per_minute, names):
    sink = CaptureSink()
    with evbus.Run(None, sinks=[Throttled(sink, per_minute=per_minute)]) as run:
        for step in range(1, 1001):
            run.log(dict.fromkeys(map(str, range(names)), 1.0), step, reduce="sum")
            if step % 100 == 0:
                run.flush()
    assert {sum(sink.points(str(name)).values()) for name in range(names)} == {1000}


@pytest.mark.parametrize("fault", [ValueError, ConnectionError])
def test_the_end_is_told_and_the_loss_counted_if_the_last_rows_fail(fault):
    class Failing(CaptureSink):
        def write(self, rows):
            if rows[-1].step == 50:
                raise fault("refused")
            super().write(rows)

    sink = Failing()
    with evbus.Run(None, sinks=[Throttled(sink, every_steps=100)]) as run:
        for step in range(1, 51):
            run.log({"loss": 1.0}, step)
    assert [note.kind for note in sink.notes].count("end") == 1
    counts = run.stats()["sinks"]["Throttled(Failing)"]
    assert counts["errors"] if fault is ValueError else counts["dropped"] == 2


def test_the_end_follows_last_rows_that_needed_a_second_try():
    class FailsOnce(CaptureSink):
        has_failed = False

        def write(self, rows):
            if rows[-1].step == 50 and not self.has_failed:
                self.has_failed = True
                raise ConnectionError("refused")
            super().write(rows)

        def note(self, note):
            if note.kind == "end":
                at_the_end.append(max(self.points("loss")))

    at_the_end = []
    with evbus.Run(None, sinks=[Throttled(FailsOnce(), every_steps=100)]) as run:
        for step in range(1, 51):
            run.log({"loss": 1.0}, step)
    assert at_the_end == [50]


@pytest.mark.parametrize("empty", [0.0, math.nan])
def test_an_empty_batch_is_neither_a_spike_nor_the_start_of_a_nan(make_run, empty):
    sink = CaptureSink()
    with make_run(sinks=[Throttled(sink, every_steps=10)]) as run:
        for step in run.steps(range(1, 101)):
            is_empty = step % 3 == 0 if math.isnan(empty) else step == 45
            run.log({"loss": empty if is_empty else 2.0}, n=0 if is_empty else 8)
    assert sink.points("train/loss") == dict.fromkeys([1, *range(10, 91, 10), 99, 100], 2.0)


def test_a_nan_before_an_empty_batch_spoils_no_later_mean(make_run):
    sink = CaptureSink()
    with make_run(sinks=[Throttled(sink, every_steps=10)]) as run:
        for step in run.steps(range(1, 61)):
            run.log({"loss": math.nan if 43 <= step <= 45 else 2.0}, n=0 if step == 45 else 8)
    sent = sink.points("train/loss")
    assert ([step for step in sent if math.isnan(sent[step])], sent[50]) == ([43, 44], 2.0)
