"""The real capture code, against the simulated device of `fake_device`."""

import gc
import math
import os
import struct
import threading
import time
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch

import evbus
from evbus._bus import dispatcher
from evbus._device import arena, snapshots
from evbus._loop import device_values
from tests.fake_device import Event, Gpu


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(snapshots, "_pools", {})
    monkeypatch.setattr(snapshots, "_in_flight", deque())
    gpu = Gpu(monkeypatch)
    yield gpu
    assert gpu.violations == []


@pytest.fixture
def run(gpu, make_run):
    return make_run(close_timeout_s=20)


def seen(run, kind):
    events = []
    run.on(kind)(events.append)
    return events


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_value_arrives_with_no_further_call_and_not_before_its_time(gpu, run):
    metrics = seen(run, evbus.Metric)
    run.log({"loss": gpu.tensor(7.0), "lr": 0.5})
    run.log({"lr": 0.25})
    assert not run.flush(0.02)
    gpu.streams[0].run(2)  # the kernel and the copy, but not the echo
    assert not run.flush(0.02)
    assert metrics == []
    gpu.run()
    until(lambda: len(metrics) == 2)
    assert [m.values for m in metrics] == [{"loss": 7.0, "lr": 0.5}, {"lr": 0.25}]


def test_later_writes_and_replays_do_not_show_through(gpu, run, points):
    output, other = gpu.tensor(0.0), gpu.tensor(0.0, shape=(1, 1))
    for value in (1, 2, 3):
        output.write(value)
        other.write(-value)
        run.log({"alone": output}, value)
        run.log({"a": output, "nested": {"b": other}}, value)
    output.write(0)
    gpu.run()
    got = points(run)
    assert got["alone"] == got["a"] == {1: 1, 2: 2, 3: 3}
    assert got["nested/b"] == {1: -1, 2: -2, 3: -3}


def test_streams_and_devices_finish_in_any_order(gpu, run, points):
    with gpu.side_stream() as side:
        run.log({"x": gpu.tensor(1.0)})
    run.log({"x": gpu.tensor(2.0), "y": gpu.tensor(3.0, index=1)})
    gpu.streams[0].run()
    side.run()
    assert not run.flush(0.02)
    gpu.run()
    assert points(run) == {"x": {0: 1, 1: 2}, "y": {1: 3}}


@pytest.mark.parametrize("mode", ["plain", "autocast", "inference"])
def test_each_dtype_keeps_its_exact_value(gpu, run, points, mode):
    exact = {
        torch.float64: 0.1,
        torch.float32: -math.inf,
        torch.float16: 65504.0,
        torch.bfloat16: -3.140625,
        torch.float8_e4m3fn: 1.5,
        torch.int64: 2**40 + 1,
        torch.int32: -(2**24) - 1,
        torch.int16: 1001,
        torch.int8: -5,
        torch.uint8: 200,
        torch.bool: True,
    }
    contexts = {
        "plain": torch.enable_grad,
        "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
        "inference": torch.inference_mode,
    }
    with contexts[mode]():
        run.log({f"{d}/{i}": gpu.tensor(v, d) for d, v in exact.items() for i in range(2)})
    run.log({"outside": gpu.tensor(4.0)})
    gpu.run()
    expected = {f"{d}/{i}": {0: v} for d, v in exact.items() for i in range(2)}
    assert points(run) == {**expected, "outside": {1: 4}}


@pytest.mark.parametrize("sentinel", [snapshots._NO_VALUE, snapshots._NO_ECHO])
def test_a_value_may_look_like_an_empty_slot(gpu, run, points, sentinel):
    (value,) = struct.unpack("f", sentinel * 4)
    run.log({"x": gpu.tensor(value)})
    assert not run.flush(0.01)
    gpu.run()
    assert run.flush(20)
    assert points(run) == {"x": {0: value}}


def test_launches_do_not_grow_with_the_number_of_tensors(gpu, run, points):
    run.log({"one": gpu.tensor(1.0)})
    assert gpu.launches == ["copy", "copy"]
    gpu.launches.clear()
    run.log({f"x{i}": gpu.tensor(i) for i in range(200)}, n=gpu.tensor(8, torch.int64))
    assert gpu.launches == ["stack", "copy", "copy", "copy"]
    gpu.run()
    got = points(run)
    assert [got[f"x{i}"][1] for i in range(200)] == list(range(200))


def test_device_weights_counts_and_results(gpu, run, points):
    loop = run.steps(range(2), accumulate=2)
    for i in loop:
        run.log({"loss": gpu.tensor(1.0 + 4 * i), "host": 1.0 + 4 * i}, n=gpu.tensor(1 + 2 * i))
        run.log({"floats": 1.0 + 4 * i}, n=gpu.tensor(1 + 2 * i))
        run.count({"tokens": gpu.tensor(10, torch.int64)})
    with pytest.raises(TimeoutError):
        loop.result(timeout_s=0.02)
    finishing = threading.Timer(0.02, gpu.run)
    finishing.start()
    assert loop.result() == {"loss": 4, "host": 4, "floats": 4, "tokens": 20}
    finishing.join()
    assert points(run)["train/loss"] == {1: 4}


def test_a_bad_device_weight_is_reported(gpu, run, points):
    alerts = seen(run, evbus.Alert)
    run.flush()
    run.log({"x": 1.0}, n=gpu.tensor(-1.0))
    run.log({"x": 2.0})
    gpu.run()
    assert points(run) == {"x": {1: 2}}
    assert run.stats()["dropped"] == 1
    assert "weight n" in alerts[0].text


def test_a_batch_published_by_hand_weighs_device_values(gpu, run, points):
    for value, size in [(1.0, 1), (5.0, 3)]:
        run.publish(evbus.StepStart(step=0, split="val"))
        run.log({"loss": gpu.tensor(value)})
        run.log({"own": gpu.tensor(value)}, n=gpu.tensor(2))
        run.publish(evbus.BatchEnd(step=0, split="val", size=size))
    assert not run.flush(0.02)
    gpu.run()
    got = points(run)
    assert (got["val/loss"], got["val/own"]) == ({0: 4}, {0: 3})


def test_what_is_not_one_real_number_is_rejected_unread(gpu, run, points):
    with pytest.warns(RuntimeWarning, match="not one element"):
        run.log({"vector": gpu.tensor(1.0, shape=(3,))})
    with pytest.warns(RuntimeWarning, match="not real"):
        run.log({"complex": gpu.tensor(1.0, torch.complex64), "real": gpu.tensor(2.0)}, 1)
    with pytest.raises(TypeError, match="not a weight"):
        run.log({"x": 1.0}, n=gpu.tensor(1.0, shape=(3,)))
    gpu.run()
    assert points(run) == {"real": {1: 2}}


def test_a_strict_refusal_of_a_shaped_tensor_changes_nothing(gpu, make_run):
    run = make_run(strict=True)
    run.log({"a": 1.0, "b": 1.0})
    step = run.step
    with pytest.raises(TypeError, match="'b'"):
        run.log({"a": gpu.tensor(1.0), "b": gpu.tensor(1.0, shape=(3,))})
    assert run.step == step
    gpu.run()


def test_no_tensor_is_held_once_its_copy_is_queued(gpu, run, points):
    tensors = [gpu.tensor(1.0), gpu.tensor(2.0), gpu.tensor(3.0, shape=(2,)), gpu.tensor(4)]
    gpu.run()
    held = [weakref.ref(tensor) for tensor in tensors]
    run.log({"a": tensors[0], "b": tensors[1], "v": evbus.Vector(tensors[2])}, n=tensors[3])
    del tensors
    assert [each() for each in held] == [None] * 4
    gpu.run()
    assert points(run) == {"a": {0: 1}, "b": {0: 2}, "v/0": {0: 3}, "v/1": {0: 3}}


def test_a_vector_is_one_copy_and_follows_the_rules_of_scalars(gpu, run, points):
    loads = gpu.tensor(0, torch.int64, shape=(300,))
    for index in run.steps(range(2), accumulate=2):
        loads.write(torch.arange(300) * (1 + 4 * index))
        gpu.launches.clear()
        run.log({"load": evbus.Vector(loads)}, n=1 + 2 * index)
        assert gpu.launches == ["copy", "copy"]  # and its echo
        pair = evbus.Vector(gpu.tensor(torch.tensor([3, 5]), shape=(2,)), ["en", "de"])
        run.count({"all": gpu.tensor(8), "tokens": pair, "host": 1})
    loads.write(0)
    gpu.run()
    got = points(run)
    assert [got[f"train/load/{index}"][1] for index in range(300)] == [*range(0, 1200, 4)]
    counts = {"all": 16, "tokens/en": 6, "tokens/de": 10, "host": 2}
    assert {name: got[f"train/{name}"][1] for name in counts} == counts
    rates = {name: got[f"rate/train/{name}"][1] * got["time/train/step"][1] for name in counts}
    assert rates == pytest.approx(counts)


def test_the_same_keys_may_be_floats_and_tensors_of_any_dtype_in_turn(gpu, run, points):
    kinds = [float, gpu.tensor, lambda x: gpu.tensor(x, torch.int64), torch.tensor]
    for step in range(32):
        run.log({"a": kinds[step % 4](step), "b": kinds[step // 4 % 4](-step)})
        if step % 5 == 0:  # so that slots are used again
            gpu.run()
    gpu.run()
    assert points(run) == {"a": {s: s for s in range(32)}, "b": {s: -s for s in range(32)}}


def test_the_same_counters_may_be_floats_and_tensors_in_turn(gpu, run, points):
    kinds = [float, gpu.tensor]
    for step in run.steps(range(1, 9)):
        run.count({name: kinds[step >> bit & 1](step + bit) for bit, name in enumerate("abc")})
    gpu.run()
    got = points(run)
    for bit, name in enumerate("abc"):
        counts = {step: step + bit for step in range(1, 9)}
        rates, seconds = got[f"rate/train/{name}"], got["time/train/step"]
        assert got[f"train/{name}"] == counts
        assert {step: rates[step] * seconds[step] for step in rates} == pytest.approx(counts)


def test_a_full_arena_drops_and_counts_then_recovers(gpu, run, points, monkeypatch):
    monkeypatch.setattr(arena, "_BLOCK_BYTES", (64,))
    monkeypatch.setattr(arena, "_SHARE_BYTES", 128)
    alerts = seen(run, evbus.Alert)
    run.flush()
    for step in range(4):
        run.log({"x": gpu.tensor(step), "host": 1.0}, step)
    until(lambda: alerts)  # though the head of the queue is blocked
    for step in range(4, 10):
        gpu.run()
        run.log({"x": gpu.tensor(step), "host": 1.0}, step)
    gpu.run()
    got = points(run)
    assert got["x"] == {step: step for step in (0, 1, *range(4, 10))}
    assert len(got["host"]) == 10
    assert (run.stats()["dropped"], len(alerts), len(gpu.pinned)) == (2, 1, 1)


def test_a_capture_sees_nothing_of_evbus(gpu, run, points):
    output = gpu.tensor(1.0)
    for step in run.steps(range(1, 4)):
        run.log({"before": output})
        gpu.launches.clear()
        with gpu.capture(), run.span("graph"), run.batch(split="warmup"):
            run.log({"/inside": output, "/host": step})
        assert gpu.launches == []
    gpu.run()
    got = points(run)
    assert got["train/before"] == {1: 1, 2: 1, 3: 1}
    assert got["host"] == {1: 1, 2: 2, 3: 3}
    assert not {"inside", "device/train/graph", "device/warmup/step"} & set(got)


def test_a_hung_device_holds_up_neither_flush_nor_close(gpu, make_run, points, monkeypatch, capfd):
    monkeypatch.setattr(device_values, "_WAIT_S", 0.02)
    run = make_run(close_timeout_s=3)
    for _ in run.steps(range(3)):
        run.log({"loss": gpu.tensor(1.0), "lr": 0.5})
    assert run.flush() is False
    got = points(run)
    assert "train/loss" not in got
    assert got["train/lr"] == {1: 0.5, 2: 0.5, 3: 0.5}
    assert "3 values did not arrive from a device" in capfd.readouterr().err


def test_a_count_that_never_arrives_is_one_lost_value(gpu, make_run, monkeypatch):
    monkeypatch.setattr(device_values, "_WAIT_S", 0.02)
    run = make_run(close_timeout_s=1)
    for _ in run.steps(range(3)):
        run.count({"tokens": gpu.tensor(5.0)})
    run.close()
    assert run.stats()["dropped"] == 3


def test_log_never_sleeps_for_a_device_and_the_queue_stays_bounded(gpu, run, points, monkeypatch):
    monkeypatch.setattr(dispatcher, "_CAPACITY", 100)
    monkeypatch.setattr(dispatcher, "_MAX_BEHIND_DEVICE", 600)
    run.log({"x": gpu.tensor(1.0), "host": 1.0})
    until(lambda: run._state.dispatcher.waits_for_device)
    with monkeypatch.context() as patch:
        no_sleep = SimpleNamespace(**{**vars(time), "sleep": lambda _: pytest.fail("it slept")})
        patch.setattr(dispatcher, "time", no_sleep)
        for _ in range(300):
            run.log({"host": 1.0})
    assert run.stats()["dropped"] == 0
    for _ in range(600):
        run.log({"host": 1.0})
    until(lambda: run.stats()["dropped"] == 1)
    assert len(points(run)["host"]) == 901


@pytest.fixture
def timed(clock, gpu, make_run):
    gpu.host_clock = clock
    return make_run()


def wait_for(gpu, clock):
    """The program's own blocking copy."""
    gpu.run()
    clock.now = max(clock.now, *(stream.now for stream in gpu.streams))


@pytest.mark.parametrize(("load_s", "step_s", "idle_s"), [(0.05, 0.09, 0), (0.145, 0.15, 0.06)])
def test_device_time_tells_a_hidden_wait_from_starvation(
    gpu, clock, timed, points, load_s, step_s, idle_s
):
    def loader():
        for item in range(12):
            clock.sleep(load_s)
            yield item

    gpu.kernel(0, index=1)  # while the current device stays 0, where nothing may be touched
    for _ in timed.steps(loader()):
        with timed.span("forward"), timed.span("forward"):
            gpu.kernel(0.06, index=1)
        with timed.span("step"):
            gpu.kernel(0.03, index=1)
        clock.sleep(0.005)
    gpu.run()
    got = points(timed)
    assert got["time/train/data"][12] == pytest.approx(load_s)
    assert got["device/train/step"][12] == pytest.approx(step_s)
    assert got["device/train/data"][12] == pytest.approx(idle_s)
    assert got["device/train/forward"][12] == pytest.approx(0.06)
    assert got["device/train/step_span"][12] == pytest.approx(0.03)
    assert got["system/gpu/allocated_bytes"][1] == 1000
    assert got["system/gpu/reserved_bytes"][1] == 4000


def test_fast_steps_are_sampled_with_pooled_events(gpu, clock, timed, points):
    gpu.kernel(0)
    for _ in timed.steps(range(800), accumulate=2):
        with timed.span("forward"):
            gpu.kernel(0.005)
        wait_for(gpu, clock)
    gpu.run()
    got = points(timed)
    sampled = [step for step in got["device/train/step"] if step > 32]
    assert 21 <= len(sampled) <= 25  # one in 16
    assert {step % 4 for step in sampled} == {0, 1, 2, 3}  # so recurring work is no bias
    assert got["device/train/step"][sampled[-1]] == pytest.approx(0.01)
    assert got["device/train/forward"][sampled[-1]] == pytest.approx(0.01)
    assert [*got["system/gpu/reserved_bytes"]] == [1, 233]
    assert len(got["time/train/step"]) == 400
    assert gpu.events_made <= 20


def test_a_pass_gives_its_mean_batch_and_is_no_part_of_the_step(gpu, clock, timed, points):
    gpu.kernel(0)
    for step in timed.steps(range(1, 4)):
        with gpu.side_stream(), timed.span("side"):
            gpu.kernel(0.2)
        gpu.kernel(0.3)
        wait_for(gpu, clock)
        if step == 2:
            for seconds in timed.steps([0.2, 0.4], split="val"):
                with timed.span("forward"):
                    gpu.kernel(seconds)
                wait_for(gpu, clock)
    gpu.run()
    got = points(timed)
    assert got["device/val/step"] == got["device/val/forward"] == pytest.approx({2: 0.3})
    assert got["device/train/step"] == pytest.approx({1: 0.3, 3: 0.3})
    assert got["device/train/side"] == pytest.approx({1: 0.2, 2: 0.2, 3: 0.2})


def test_timing_starts_only_once_the_program_uses_a_device(gpu, clock, timed, points):
    for step in timed.steps(range(1, 5)):
        if step == 2:
            assert gpu.launches == []
            timed.log({"loss": gpu.tensor(1.0)})
        clock.sleep(1)
    gpu.run()
    assert points(timed)["device/train/step"] == {3: 1, 4: 1}


def test_a_device_that_comes_into_use_is_found_though_no_tensor_is_logged(gpu, run):
    for _ in run.steps(range(2000)):
        gpu.kernel(0.01)
        gpu.run()
        time.sleep(0.01)  # until the bus's next tick, which no injected clock can bring on
        if "device/train/step" in run.meters:
            break
    assert run.meters["device/train/step"].last == pytest.approx(0.01)


def test_a_failing_driver_ends_the_timing_and_not_the_training(gpu, run, monkeypatch, capfd):
    def fail(**_):
        raise RuntimeError("CUDA error: out of luck")

    gpu.kernel(0)
    monkeypatch.setattr(torch.cuda, "Event", fail)
    assert [*run.steps(range(3))] == [0, 1, 2]
    run.close()
    assert capfd.readouterr().err.count("out of luck") == 1


def test_a_device_fault_ends_the_wait_and_is_reported(gpu, run, monkeypatch, capfd):
    def query(stream):
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(type(torch.cuda.current_stream(0)), "query", query)
    loop = run.steps([1], split="val")
    for _ in loop:
        run.log({"lost": gpu.tensor(1.0), "kept": 2.0})
    assert loop.result() == {"kept": 2.0}
    run.close()
    assert "device-side assert triggered" in capfd.readouterr().err


def test_device_times_do_not_break_a_run_of_calls_for_a_past_step(gpu, clock, timed, points):
    gpu.kernel(0)
    timed.step = 5
    for value in timed.steps(range(12)):
        gpu.kernel(0.01)
        clock.sleep(0.01)
        timed.log({"score": value}, step=3)
        gpu.run()
    found = points(timed)
    assert len(found["device/train/step"]) > 2
    assert found["train/score"] == {3: 5.5}


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no selective checkpointing")
def test_selective_checkpointing_may_run_a_call_again(gpu, run, points):
    from torch.utils import checkpoint

    weight, aux = torch.ones(4, 4, requires_grad=True), gpu.tensor(3.0)

    def block(x):
        run.log({"aux": aux})
        return (x @ weight)[:, :2].sin()

    def keep_products():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    run.log({"before": aux}, 0)
    gpu.run()  # which frees a slot for the forward pass, and none for the second one
    for _ in run.steps(range(2)):
        options = {"use_reentrant": False, "context_fn": keep_products}
        checkpoint.checkpoint(block, torch.ones(4, 4), **options).sum().backward()
        gpu.run()
    assert points(run)["train/aux"] == {1: 3, 2: 3}


def test_a_meter_takes_nothing_from_a_capture(gpu):
    meter, loss = evbus.AverageMeter(), gpu.tensor(3.0)
    meter.update(1.0)
    with gpu.capture(), pytest.warns(RuntimeWarning, match="update it after each replay"):
        meter.update(loss)
    assert (meter.val, meter.count) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_frees_no_event_of_an_earlier_run(gpu, monkeypatch):
    freed = []
    monkeypatch.setattr(Event, "__del__", lambda self: freed.append(1), raising=False)
    gc.collect()
    gc.disable()
    try:
        with evbus.Run(None, sinks=[]) as run:
            gpu.kernel(0.01)
            for _ in run.steps(range(3)):
                gpu.run()
        with evbus.Run(None, sinks=[]) as run:  # after which nothing refers to the first
            pass
        freed.clear()
        if not (child := os.fork()):
            gc.collect()
            os._exit(len(freed))
        gc.collect()
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0
    assert freed  # here they were garbage


def test_a_meter_that_lacks_the_pass_just_ended_says_so(gpu, run):
    for loss in 3.0, 1.0:
        for _ in run.steps(range(1)):
            run.log({"loss": 1})
        for _ in run.steps(range(2), split="val"):
            run.log({"loss": gpu.tensor(loss)})  # which holds the bus up
        if loss == 1:
            assert run.meters["train/loss"].last == 1
            assert {name: meter.last for name, meter in run.meters.items()}["val/loss"] == 3
            with pytest.warns(RuntimeWarning, match=r"'val/loss'.* at step 2 yet.*result"):
                assert run.meters["val/loss"].last == 3
        gpu.run()
        assert run.flush()
        assert run.meters["val/loss"].last == loss


def test_a_meter_that_is_shown_as_training_goes_on_gets_no_warning(gpu, run):
    for _ in run.steps(range(2), split="val"):
        run.log({"loss": gpu.tensor(3.0)})
    for _ in run.steps(range(1)):
        assert math.isnan(run.meters["val/loss"].last)
    gpu.run()
