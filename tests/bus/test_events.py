import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from unittest import mock

import anyio
import pytest
import torch

import evbus
from evbus._bus import reply
from evbus._compiled import IS_COMPILED
from evbus._core.clock import Deadline
from evbus.testing import CaptureSink
from tests.children import until


class Saved(evbus.Event):
    path: str
    size: int = 0


def collect(bus, event_type):
    seen = []
    bus.on(event_type)(lambda event: seen.append(event))
    return seen


def test_events_are_immutable_keyword_built_and_stamped():
    before = time.time()
    event = Saved(path="a")
    assert before <= event.time <= time.time()
    assert event == Saved(path="a", size=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.path = "b"
    with pytest.raises(TypeError):
        Saved("a")


LOOP_EVENTS = pytest.mark.parametrize(
    ("kind", "needed", "optional"),
    [
        (evbus.StepStart, {"step": 3}, {"split": "val"}),
        (evbus.BatchEnd, {"step": 3}, {"split": "val", "size": 8}),
        (evbus.Metric, {"values": {"a": 1.0}}, {"step": 3}),
        (evbus.Span, {"name": "forward", "duration_s": 0.5, "step": 3}, {}),
    ],
)


@LOOP_EVENTS
def test_a_loops_events_are_made_as_any_dataclass_is(kind, needed, optional):
    """Compiled code makes these itself, which `type.__call__` goes round."""
    fields = [*optional.items(), ("time", 5.0)]
    for count in range(len(fields) + 1):
        for chosen in itertools.combinations(fields, count):
            for given in itertools.permutations([*needed.items(), *chosen]):
                before = time.time()
                event, usual = kind(**dict(given)), type.__call__(kind, **dict(given))
                assert type(event) is kind
                assert [*vars(event)] == [*vars(usual)]
                assert event == usual == pickle.loads(pickle.dumps(event))
                assert event.time == 5.0 if "time" in dict(given) else before <= event.time
                assert event.time <= usual.time
    assert kind(**json.loads(json.dumps(needed))) == kind(**needed)
    assert dataclasses.replace(event, step=4).step == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.step = 4


@LOOP_EVENTS
def test_a_loops_events_name_a_wrong_argument(kind, needed, optional):
    with pytest.raises(TypeError, match=f"{kind.__name__}.*missing.*{next(iter(needed))}"):
        kind()
    with pytest.raises(TypeError, match="unexpected keyword argument 'stpe'"):
        kind(**needed, stpe=1)
    with pytest.raises(TypeError, match="positional"):
        kind(1, **needed)


@LOOP_EVENTS
def test_compiled_code_makes_a_loops_events_with_no_python_call(kind, needed, optional):
    called, profiler = [], sys.getprofile()
    sys.setprofile(lambda frame, what, _: what == "call" and called.append(frame.f_code.co_name))
    kind(**needed, **optional)
    sys.setprofile(profiler)
    assert ("__init__" not in called) == IS_COMPILED


@LOOP_EVENTS
def test_a_patched_init_of_a_loops_event_is_called(kind, needed, optional):
    with mock.patch.object(kind, "__init__", return_value=None) as init:
        kind(**needed)
    init.assert_called_once_with(**needed)


def test_a_subclass_of_a_loops_event_is_made_in_its_own_way():
    class Checked(evbus.StepStart):
        split: str = "val"

        def __post_init__(self):
            if self.step < 0:
                raise ValueError("too early")

    assert (type(Checked(step=1)), Checked(step=1).split) == (Checked, "val")
    with pytest.raises(ValueError, match="too early"):
        Checked(step=-1)


def test_an_event_type_may_also_be_decorated_as_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Decorated(evbus.Event):
        value: int

    assert Decorated(value=1).value == 1


def test_a_loop_publishes_its_events_in_order(run, clock):
    seen = collect(run, evbus.Event)
    for _ in run.steps([torch.zeros(3), torch.zeros(2)], accumulate=2):
        with run.span("forward"):
            run.publish(Saved(path="a"))
        run.log({"loss": torch.tensor(0.5)})
    assert run.flush()
    batch = [Saved, evbus.Span, evbus.Metric, evbus.BatchEnd]
    assert [type(event) for event in seen] == [evbus.StepStart, *batch, *batch]
    assert seen[0] == evbus.StepStart(step=1)
    assert seen[3] == evbus.Metric(values={"train/loss": 0.5}, step=1)
    assert type(seen[3].values["train/loss"]) is float
    assert [event.size for event in seen if type(event) is evbus.BatchEnd] == [3, 2]
    assert run.stats()["published"] == len(seen)


def test_events_carry_the_time_of_the_call_not_of_delivery(clock, make_run):
    run = make_run()
    seen = collect(run, evbus.Metric)
    run.log({"a": 1})
    clock.sleep(60)
    run.log({"a": 2})
    run.flush()
    assert seen[1].time - seen[0].time == pytest.approx(60, abs=1e-3)


def test_events_published_by_hand_drive_the_run(clock, make_run, points):
    run = make_run()
    for step in (1, 2):
        clock.sleep(1)
        run.publish(evbus.StepStart(step=step))
        run.publish(evbus.Metric(values={"loss": step}))
        clock.sleep(2)
        run.publish(evbus.BatchEnd(step=step, size=6))
    for loss, size in [(0.5, 100), (0.5, 100), (1.0, 10)]:
        run.publish(evbus.StepStart(step=2, split="val"))
        run.publish(evbus.Metric(values={"loss": loss}))
        run.publish(evbus.BatchEnd(step=2, split="val", size=size))
    assert run.step == 2
    series = points(run)
    assert series["train/loss"] == {1: 1, 2: 2}
    assert series["val/loss"] == {2: pytest.approx(110 / 210)}
    assert (series["time/train/data"][2], series["time/train/model"][2]) == (1, 2)
    assert series["rate/train/samples"][2] == 2


def test_batches_published_by_hand_under_one_step_accumulate(run, points):
    for loss, size in [(1.0, 3), (5.0, 1)]:
        run.publish(evbus.StepStart(step=7))
        run.log({"loss": loss})
        run.publish(evbus.BatchEnd(step=7, size=size))
    assert points(run)["train/loss"] == {7: 2.0}


def test_flush_does_not_wait_for_the_end_of_a_batch_published_by_hand(run, tmp_path):
    run.publish(evbus.StepStart(step=1))
    run.log({"loss": 2.0})
    assert run.flush(5)
    assert evbus.read(tmp_path)["train/loss"].values == [2.0]


@pytest.fixture(params=["bus", "run"])
def bus(request, make_run):
    with evbus.Bus() if request.param == "bus" else make_run(None) as bus:
        yield bus


def test_async_and_plain_subscribers_get_their_types_in_order(bus):
    plain, awaited = collect(bus, Saved), []

    @bus.on(evbus.Message)
    @bus.on(Saved)
    async def both(event):
        await anyio.sleep(0)
        awaited.append(event)

    events = [e for i in range(500) for e in (Saved(path=str(i)), evbus.Message(text=str(i)))]
    for event in events:
        bus.publish(event)
    assert bus.flush()
    assert awaited == events
    assert plain == events[::2]


def test_a_subscriber_sees_nothing_from_before_it_subscribed(bus):
    bus.publish(Saved(path="early"))
    seen = collect(bus, Saved)
    bus.publish(Saved(path="late"))
    bus.flush()
    assert [event.path for event in seen] == ["late"]


def test_a_subscriber_that_blocks_its_event_loop_delays_no_other(bus):
    release, arrived = threading.Event(), threading.Event()

    @bus.on(Saved)
    async def blocks(event):
        release.wait()

    @bus.on(Saved)
    async def other(event):
        arrived.set()

    bus.publish(Saved(path="a"))
    assert arrived.wait(10)
    assert not bus.flush(0.05)
    release.set()
    assert bus.flush()


def test_a_subscriber_that_raises_is_reported_once_and_keeps_its_subscription(bus, capsys):
    seen = []

    @bus.on(Saved)
    def fragile(event):
        seen.append(1 / event.size)

    for size in (0, 1, 0, 2):
        bus.publish(Saved(path="a", size=size))
    bus.close()
    assert seen == [1, 0.5]
    errors = capsys.readouterr().err
    assert errors.count("fragile raised ZeroDivisionError") == 1
    assert "did not handle 2 events" in errors


def test_a_metric_is_captured_when_it_is_published(bus):
    seen, tensor = collect(bus, evbus.Metric), torch.ones(())
    bus.publish(evbus.Metric(values={"a": tensor}, step=3))
    tensor.zero_()
    bus.flush()
    assert seen == [evbus.Metric(values={"a": 1.0}, step=3)]


def test_what_a_subscriber_logs_reaches_the_files(run, points):
    @run.on(evbus.Metric)
    def double(event):
        if "a" in event.values:
            run.log({"twice": 2 * event.values["a"]}, event.step)

    for step in range(3):
        run.log({"a": step}, step)
    assert points(run)["twice"] == {0: 0, 1: 2, 2: 4}


def test_wrong_arguments_name_the_fix(bus):
    with pytest.raises(TypeError, match=r"'loss'.*evbus\.Metric"):
        bus.on("loss")
    with pytest.raises(TypeError, match="instance of an evbus"):
        bus.publish({"loss": 1})


def test_closing_waits_for_subscribers_that_feed_each_other(run, points):
    run.on(Saved)(lambda event: run.publish(evbus.Message(text=event.path)))
    run.on(evbus.Message)(lambda event: run.log({event.text: 1}, 0))
    run.publish(Saved(path="last"))
    assert points(run)["last"] == {0: 1}


def test_a_wait_whose_time_is_nearly_up_still_ends():
    for nanoseconds in range(1, 2000, 7):
        assert reply.answer(reply.Reply(), Deadline(nanoseconds * 1e-9)) is None
        with pytest.raises(concurrent.futures.TimeoutError):
            reply.Reply().result(nanoseconds * 1e-9)


def test_events_of_subclasses_are_recorded_as_the_calls_would_be(clock, make_run):
    class Began(evbus.StepStart):
        epoch: int

    class Scored(evbus.Metric):
        source: str

    class Timed(evbus.Span):
        pass

    class Done(evbus.BatchEnd):
        pass

    def by_calls(run, step):
        with run.batch(size=4):
            with run.span("forward"):
                clock.sleep(2)
            run.log({"loss": torch.tensor(step / 2)})

    def by_hand(run, step):
        run.publish(Began(step=step, epoch=7))
        clock.sleep(2)
        run.publish(Timed(name="forward", duration_s=2, step=step))
        run.publish(Scored(values={"loss": torch.tensor(step / 2)}, source="me"))
        run.publish(Done(step=step, size=4))

    def record(program):
        with make_run(None, sinks=[sink := CaptureSink()]) as run:
            seen = collect(run, evbus.Event)
            for step in (1, 2, 3):
                program(run, step)
        return [(row.step, dict(row.values)) for row in sink.rows], seen

    (expected, _), (rows, seen) = record(by_calls), record(by_hand)
    assert rows == expected
    assert [type(event) for event in seen[:4]] == [Began, Timed, Scored, Done]
    assert (seen[0].epoch, seen[2].source, seen[2].values) == (7, "me", {"train/loss": 0.5})


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [(None, "finished", None), (ValueError("no data"), "failed", "ValueError: no data")],
)
def test_a_runs_last_event_says_how_it_ended(make_run, error, status, said):
    with contextlib.suppress(ValueError), make_run() as run:
        seen = collect(run, evbus.Event)
        list(run.steps(range(3)))
        if error:
            raise error
    assert seen[-1] == evbus.RunEnded(status=status, error=said, step=3)
    assert sum(isinstance(event, evbus.RunEnded) for event in seen) == 1


def test_a_finalizer_on_the_bus_thread_cannot_make_it_wait_for_itself(run, points):
    errors = []

    def finalizer():  # the garbage collector runs these on whichever thread it finds itself
        try:
            run.flush(5)
        except RuntimeError as error:
            errors.append(str(error))

    run._state.dispatcher.call(finalizer)
    run.log({"a": 1})
    assert points(run) == {"a": {0: 1}}
    assert "__del__" in errors[0]


def test_a_subscriber_cannot_close_its_run_with_a_with_block(run, points):
    errors = []

    @run.on(evbus.Message)
    def leave(event):
        try:
            with run:
                pass
        except RuntimeError as error:
            errors.append(str(error))

    run.print("now")
    assert run.flush(10)
    run.log({"a": 1})
    assert points(run) == {"a": {0: 1}}
    assert "close() would wait for the sink or subscriber" in errors[0]


def test_an_endless_chain_of_events_is_cut_at_the_end_with_a_word(bus, capsys):
    bus.on(Saved)(lambda event: bus.publish(event))
    bus.publish(Saved(path="a"))
    bus.close()
    assert "still being published at the end" in capsys.readouterr().err


def test_a_slow_sink_gets_no_note_after_its_close(make_run):
    calls, has_printed = [], threading.Event()

    class Slow(evbus.Sink):
        def write(self, rows):
            pass

        def note(self, note):
            calls.append(note.kind)
            if note.kind == "end":
                has_printed.wait(30)

        def close(self):
            calls.append("close")

    def say_goodbye(event):
        run.print("goodbye")
        run._state.dispatcher.ask(lambda: None).result(30)
        has_printed.set()

    with make_run(sinks=[Slow()]) as run:
        run.on(evbus.RunEnded)(say_goodbye)
    assert calls[-2:] == ["end", "close"]


def test_an_exit_while_closing_still_ends_the_run(make_run, tmp_path):
    def leave(*_):
        raise SystemExit(143)

    run, has_left, main = make_run(), threading.Event(), threading.main_thread().ident

    @run.on(evbus.Metric)
    def hold_up(event):
        until(lambda: "_settle" in str(traceback.extract_stack(sys._current_frames()[main])))
        signal.pthread_kill(main, signal.SIGUSR1)
        has_left.wait(30)

    earlier = signal.signal(signal.SIGUSR1, leave)
    try:
        run.log({"a": 1})
        with pytest.raises(SystemExit):
            run.close()
    finally:
        has_left.set()
        signal.signal(signal.SIGUSR1, earlier)
    assert evbus.read(tmp_path).status == "interrupted"


@pytest.mark.parametrize("lost", [1, 4])
def test_a_rollback_hides_what_was_derived_from_the_hidden_steps(tmp_path, lost):
    def train(steps, offset=0):
        for _ in run.steps(range(steps)):
            run.log({"a": run.step + offset})

    def double(event):
        if "train/a" in event.values:
            run.log({"twice": 2 * event.values["train/a"]}, event.step)

    with evbus.Run(tmp_path, sinks=[]) as run:
        run.on(evbus.Metric)(double)
        train(3)
        assert run.flush()
        saved = run.state_dict()
        train(lost, offset=100)
        run.load_state_dict(saved)
        assert run.flush()
        assert run.step == 3
        train(2)
    assert evbus.read(tmp_path)["twice"].values == [2, 4, 6, 8, 10]
    hidden = evbus.read(tmp_path, before_rollback=1)["twice"].values
    assert hidden == [2, 4, 6, 208, 210, 212, 214][: 3 + lost]


def test_a_subscriber_that_moves_the_step_still_does_after_a_rollback(run, points):
    run.on(Saved)(lambda event: run.log({"a": 1}, int(event.path)))
    for start, end in (0, 10), (3, 6):
        run.step = start
        for step in range(start + 1, end + 1):
            run.publish(Saved(path=str(step)))
        assert run.flush()
        assert run.step == end
    assert list(points(run)["a"]) == [1, 2, 3, 4, 5, 6]


def test_a_slow_subscriber_does_not_undo_a_rollback(run):
    release = threading.Event()
    run.on(evbus.StepStart)(lambda event: release.wait() and run.log({"late": 1}, event.step))
    for _ in run.steps(range(7)):
        pass
    run.step = 3
    release.set()
    assert run.flush()
    assert run.step == 3


def test_a_subscriber_that_logs_for_each_batch_of_a_pass_gets_one_warning(run):
    run.on(evbus.BatchEnd)(lambda event: run.log({"size": event.size}, event.step))

    def validate():
        list(run.steps(range(3), split="val", size=2))
        assert run.flush()

    with pytest.warns(RuntimeWarning, match="'size' twice for step 0") as warned:
        validate()
    assert len(warned) == 1


def test_a_generator_is_no_subscriber(bus):
    def lazy(event):
        yield

    with pytest.warns(RuntimeWarning, match="lazy.* never runs"):
        bus.on(Saved)(lazy)


def test_a_harmless_error_does_not_hide_one_of_another_type(capsys):
    errors = [KeyError("a"), KeyError("b"), PermissionError("best.pt")]

    def save(event):
        raise errors.pop(0)

    with evbus.Bus() as bus:
        bus.on(Saved)(save)
        for _ in range(3):
            bus.publish(Saved(path=""))
    assert re.findall(r"raised (\w+)", capsys.readouterr().err) == ["KeyError", "PermissionError"]
