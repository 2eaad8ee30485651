"""What only a GPU can show, through the public API: `pytest -m gpu`.

With `EVBUS_TEST_DEVICE=cpu` the same tests are rehearsed on the CPU.
"""

import json
import math
import os
import socket
import sys
import time
import weakref
from contextlib import nullcontext
from statistics import mean, median

import pytest
import torch

import evbus
from evbus._subscribers.system import sampler
from evbus.testing import CaptureSink
from tests.children import programs, until
from tests.hardware import Gpu, Rehearsal

IS_REHEARSAL = os.environ.get("EVBUS_TEST_DEVICE") == "cpu"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]
only_on_hardware = pytest.mark.skipif(IS_REHEARSAL, reason="has no meaning on the CPU")
on_two_gpus = pytest.mark.skipif(
    sys.platform != "linux" or not (IS_REHEARSAL or torch.cuda.device_count() >= 2),
    reason="needs two GPUs, on Linux",
)

MIXED = {
    "float64": 0.1,
    "float32": 2.0**24 - 1,
    "float16": 2047,
    "bfloat16": -(2.0**100),
    "int64": 2**53 - 1,
    "int32": 2**24 + 1,
    "int16": -1001,
    "int8": -37,  # 0xdb
    "uint8": 165,  # 0xa5
    "bool": True,
}


@pytest.fixture(scope="module")
def gpu():
    return Rehearsal() if IS_REHEARSAL else Gpu()


@pytest.fixture
def sink():
    return CaptureSink()


@pytest.fixture
def run(gpu, make_run, sink):
    yield make_run(sinks=[sink], strict=True)
    gpu.wait()


@pytest.fixture
def scalar(gpu):
    """By a fill, since `torch.tensor` would wait for its copy."""
    return lambda value, dtype=torch.float32: torch.full((), value, dtype=dtype, device=gpu.device)


@pytest.fixture
def while_busy(gpu, run):
    """Calls `program(run)` with the device busy, and fails if that waits for the device.

    It is called with another run first, as the driver may wait when it loads a kernel or allocates.
    """

    def call(program):
        with evbus.Run(None, sinks=[], strict=True) as warm_up:
            program(warm_up)
        gpu.wait()
        with gpu.busy():
            program(run)

    return call


@only_on_hardware
def test_the_guards_of_these_tests_catch_a_sync(gpu, scalar):
    value = scalar(1.0)
    with pytest.raises(RuntimeError, match="synchronizing"), gpu.no_sync():
        value.item()
    with pytest.raises(AssertionError, match="waited"), gpu.busy(0.05):
        gpu.wait()


def test_a_value_reaches_the_sink_later_with_no_further_call(while_busy, scalar, sink):
    while_busy(lambda run: run.log({"loss": scalar(3.5) * 2}, step=1))
    until(lambda: sink.points("loss"))
    assert sink.points("loss") == {1: 7.0}


def test_weighted_updates_with_a_nan_never_sync(gpu, run, scalar, points):
    meter = evbus.AverageMeter()
    with gpu.no_sync():
        for step in run.steps(range(1, 1001)):
            loss, n = scalar(math.nan if step == 500 else step), scalar(step % 7 + 1, torch.int64)
            run.log({"loss": loss}, n=n)
            meter.update(loss, n)

    losses = points(run)["train/loss"]
    assert math.isnan(losses.pop(500))
    assert losses == {step: step for step in range(1, 1001) if step != 500}
    weighted = sum(step * (step % 7 + 1) for step in losses) / sum(s % 7 + 1 for s in losses)
    assert (meter.avg, meter.nonfinite) == (pytest.approx(weighted), 1)


def test_result_waits_for_values_and_weights(gpu, run, scalar):
    val = run.steps([(1.0, 3), (5.0, 1)], split="val")
    for loss, n in val:
        gpu.work(0.1)
        run.log({"loss": scalar(loss)}, n=scalar(n, torch.int64))
    assert val.result() == {"loss": 2.0}


@pytest.mark.parametrize("names", ["a", "abc"])
def test_later_writes_in_place_do_not_show(while_busy, run, scalar, points, names):
    def program(run):
        values = {name: scalar(0.0) for name in names}
        for step in (1, 2, 3):
            for value in values.values():
                value.fill_(step)
            run.log(values, step)
        for value in values.values():
            value.zero_()

    while_busy(program)
    found = points(run)
    assert [found[name] for name in names] == [{1: 1, 2: 2, 3: 3}] * len(names)


def test_each_replay_of_a_graph_keeps_its_value(gpu, while_busy, run, scalar, points):
    output = scalar(-1.0).add_(1)
    replay = gpu.capture(lambda: output.add_(1))

    def program(run):
        for step in (1, 2, 3):
            replay()
            run.log({"output": output}, step)
        output.zero_()

    while_busy(program)
    assert points(run)["output"] == {1: 1, 2: 2, 3: 3}


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_closing_at_once_waits_for_the_last_value(gpu, run, scalar, points, on_side_stream):
    value = scalar(0.0)
    with gpu.side_stream() if on_side_stream else nullcontext():
        gpu.work(0.3)
        run.log({"last": value.fill_(7.0)}, step=1)
    assert points(run)["last"] == {1: 7.0}


def test_streams_that_finish_out_of_order_keep_their_values(gpu, run, scalar, points):
    for step in range(1, 21):
        with gpu.side_stream():
            gpu.work(0.02)
            run.log({"slow": scalar(step), "also": scalar(2 * step)}, step)
        run.log({"fast": scalar(-step)}, step)
    found = points(run)
    for name, factor in {"slow": 1, "also": 2, "fast": -1}.items():
        assert found[name] == {step: factor * step for step in range(1, 21)}


def test_captures_survive_pending_values(gpu, run, scalar, points):
    count = scalar(-1.0).add_(1)
    for capture in range(100):
        gpu.work(0.02)
        for index in run.steps(range(50)):
            run.log({"value": scalar(50 * capture + index + 1)})
        # It lasts, so that evbus's threads wake during many of the captures.
        gpu.capture(lambda: (count.add_(1), time.sleep(0.01)))()
    assert count.item() == 100
    assert points(run)["train/value"] == {step: step for step in range(1, 5001)}


def test_calls_inside_a_capture_leave_it_whole(gpu, run, scalar, points, sink):
    output = scalar(-1.0).add_(1)

    def step():
        with run.span("forward"):
            run.log({"inside": output.add_(1)})

    for _ in run.steps(range(20)):
        gpu.capture(step)()
        run.log({"after": output})
    found = points(run)
    assert found["train/after"] == {step: step for step in range(1, 21)}
    if gpu.is_real:
        assert "train/inside" not in found
        assert sum("graph capture" in note.text for note in sink.notes if note.kind == "alert") == 1


@pytest.mark.parametrize("mode", ["plain", "float16", "bfloat16", "inference"])
def test_mixed_dtypes_and_shapes_stay_exact(gpu, while_busy, run, scalar, points, mode):
    if mode == "bfloat16" and gpu.is_real and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")

    def context():
        if mode in ("plain", "inference"):
            return torch.inference_mode(mode == "inference")
        return torch.autocast(gpu.device.type, getattr(torch, mode))

    def program(run):
        with context():
            values = {name: scalar(value, getattr(torch, name)) for name, value in MIXED.items()}
            boxed = {name: value.reshape(1) for name, value in values.items()}
            run.log({**values, "boxed": boxed, "host": torch.tensor(1.5), "float": 2.5}, step=1)
        run.log(values, step=2)
        for name, value in values.items():
            run.log({name: value}, step=3)

    while_busy(program)
    found = points(run)
    for name, value in MIXED.items():
        assert found[name] == {1: value, 2: value, 3: value}, name
        assert found[f"boxed/{name}"] == {1: value}, name
    assert (found["host"], found["float"]) == ({1: 1.5}, {1: 2.5})


def test_training_under_autocast_matches_item_and_keeps_no_graph(gpu, run, points):
    model = torch.nn.Linear(64, 1).to(gpu.device)
    batches, losses, allocated = torch.randn(30, 4096, 64, device=gpu.device), [], []
    for batch in run.steps(batches.unbind()):
        with gpu.no_sync(), run.span("forward"), torch.autocast(gpu.device.type):
            loss = model(batch).square().mean()
            run.log({"loss": loss})
        losses.append(loss.item())
        allocated.append(torch.cuda.memory_allocated() if gpu.is_real else 0)
    assert list(points(run)["train/loss"].values()) == losses
    assert allocated[-1] - allocated[5] < 2**16  # a step's graph holds over 2**19 bytes


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # torch's own
@pytest.mark.filterwarnings("ignore:.*torch.compile traces record nothing")
@pytest.mark.filterwarnings("ignore:.*calls inside a CUDA graph")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_steps_log_right_with_one_graph(gpu, run, scalar, points, mode):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, mode=mode)
    def doubled(x):
        with run.span("inside"):
            run.log({"inside": x})
            return x * 2

    for _ in range(3):  # it compiles, warms up and captures
        doubled(scalar(0.0))
    with torch._dynamo.config.patch(error_on_recompile=True), gpu.no_sync():
        for step in run.steps(range(1, 21)):
            gpu.work(0.005)
            with run.span("forward"):
                run.log({"output": doubled(scalar(float(step)))})
    found = points(run)
    assert found["train/output"] == {step: 2 * step for step in range(1, 21)}
    assert "span/train/inside" not in found
    inside = found.get("train/inside", {})
    is_replayed = gpu.is_real and mode == "reduce-overhead"  # and a replay runs no Python
    assert inside == {step: step for step in (inside if is_replayed else range(1, 21))}


def device_times(gpu, found, name):
    """The host's clock stands in for the device's in a rehearsal."""
    on_host = "time" if name in ("step", "data") else "span"
    return list(found[f"{'device' if gpu.is_real else on_host}/train/{name}"].values())


def test_step_times_are_the_devices_with_no_sync(gpu, run, scalar, points):
    loss = scalar(1.0)
    gpu.wait()
    began = time.perf_counter()
    with gpu.no_sync():
        for _ in run.steps(range(200)):
            with run.span("forward"):
                gpu.work(0.003)
            with run.span("backward"):
                gpu.work(0.007)
            run.log({"loss": loss})
    gpu.wait()
    step_s = (time.perf_counter() - began) / 200

    found = points(run)
    assert mean(device_times(gpu, found, "step")[1:]) == pytest.approx(step_s, rel=0.05)
    for span, share in {"forward": 0.3, "backward": 0.7}.items():
        assert median(device_times(gpu, found, span)) == pytest.approx(share * step_s, rel=0.15)


@pytest.mark.parametrize(("period_s", "idle_s"), [(0, 0), (0.15, 0.06)], ids=["ready", "slow"])
def test_the_loader_is_blamed_only_while_the_device_idles(
    gpu, run, scalar, points, period_s, idle_s
):
    def loader():
        for _ in range(20):
            due = time.perf_counter() + period_s
            # A blocking copy, in which the host waits for the last step's work.
            yield torch.ones(8) if period_s else torch.ones(8).to(gpu.device)
            time.sleep(max(due - time.perf_counter(), 0))

    loss = scalar(1.0)
    for _ in run.steps(loader()):
        gpu.work(0.09)
        run.log({"loss": loss})

    found = points(run)
    assert median(device_times(gpu, found, "data")) == pytest.approx(idle_s, abs=0.015)
    assert median(device_times(gpu, found, "step")) == pytest.approx(0.09 + idle_s, abs=0.015)


@only_on_hardware
def test_memory_is_sampled(gpu, run, points):
    held = torch.empty(2**26, dtype=torch.uint8, device=gpu.device)
    for _ in run.steps(range(40)):
        gpu.work(0.1)
        gpu.wait()
    found = points(run)
    for kind in ("allocated", "reserved"):
        assert min(found[f"system/gpu/{kind}_bytes"].values()) >= held.numel()


@only_on_hardware
def test_a_hung_device_cannot_hang_the_close(gpu, make_run, scalar, points):
    run, value = make_run(close_timeout_s=1), scalar(1.0)
    run.log({"loss": value}, step=1)
    assert run.flush()
    with gpu.busy(5):
        run.log({"loss": value}, step=2)
        assert not run.flush(timeout_s=0.1)
        run.close()
    gpu.wait()
    assert points(run)["loss"] == {1: 1.0}
    assert run.stats()["dropped"] == 1


def test_the_first_value_of_a_process_may_come_in_inference_mode(gpu, tmp_path):
    with programs(tmp_path) as launch:
        program = launch(f"""
            import torch
            with start(strict=True) as run:
                for step in run.steps(range(1, 4)):
                    with torch.inference_mode(step == 1):
                        run.log({{"loss": torch.full((), step, device="{gpu.device}")}})
        """)
        assert program.succeeds().recorded() == ("finished", 3)


TWO_RANKS = """
    import json, torch, torch.distributed as dist

    def train(rank, kind, port):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        is_real = kind == "cuda"
        device = torch.device(kind, rank) if is_real else torch.device(kind)
        if is_real:
            torch.cuda.set_device(device)
        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("nccl" if is_real else "gloo", address, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
        losses = []
        with start(strict=True) as run:
            for batch in run.steps(torch.randn(20, 1 + 2 * rank, 4, device=device).unbind()):
                loss = model(batch).square().mean()
                loss.backward()
                run.log({"loss": loss})
                losses.append(loss.detach())
            val = run.steps(range(1 + 2 * rank), split="val", size=1)
            for _ in val:
                run.log({"rank": torch.full((), rank, device=device)})
            assert val.result() == {"rank": 0.75}
        with open(f"losses-{rank}.json", "w") as file:
            json.dump(torch.stack(losses).tolist(), file)
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, ARGUMENTS, nprocs=2)
"""


@on_two_gpus
def test_two_ranks_merge_by_weight(gpu, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        arguments = gpu.device.type, probe.getsockname()[1]
    with programs(tmp_path) as launch:
        program = launch(TWO_RANKS.replace("ARGUMENTS", repr(arguments))).succeeds()
    losses = [json.loads((program.folder / f"losses-{rank}.json").read_text()) for rank in (0, 1)]
    merged = [(first + 3 * second) / 4 for first, second in zip(*losses, strict=True)]
    assert list(program.read()["train/loss"].values) == pytest.approx(merged, rel=1e-12)


@on_two_gpus
def test_a_process_on_gpu_1_puts_no_context_on_gpu_0(gpu, tmp_path):
    with programs(tmp_path) as launch:
        program = launch(f"""
            import torch
            if is_real := {gpu.is_real}:
                torch.cuda.set_device(1)
            loss = torch.zeros((), device="{gpu.device}")
            with start(strict=True) as run:
                for _ in run.steps(range(30)):
                    with run.span("forward"):
                        time.sleep(0.05)
                    run.log({{"loss": loss.add_(1), "again": loss}})
            if is_real:
                assert [torch._C._cuda_hasPrimaryContext(gpu) for gpu in (0, 1)] == [False, True]
        """)
        assert program.succeeds().recorded() == ("finished", 30)
        assert ("device/train/forward" in program.read()) == gpu.is_real


def test_a_loss_that_owns_much_memory_is_not_held(gpu, run, points):
    inputs = torch.ones(2**22 if gpu.is_real else 8, device=gpu.device)
    target, references = torch.zeros_like(inputs), []
    with evbus.Run(None, sinks=[]) as warm_up:
        warm_up.log({"loss": torch.nn.functional.mse_loss(inputs, target)})
    gpu.wait()
    before = torch.cuda.memory_allocated() if gpu.is_real else 0
    with gpu.busy():
        for _ in run.steps(range(10)):
            run.log({"loss": (loss := torch.nn.functional.mse_loss(inputs, target))})
            references.append(weakref.ref(loss))
        del loss
        assert [each() for each in references] == [None] * 10
        assert not gpu.is_real or torch.cuda.memory_allocated() - before < inputs.nbytes
    assert points(run)["train/loss"] == dict.fromkeys(range(1, 11), 1)


def test_logging_goes_on_during_a_large_copy_to_the_host(gpu, run, scalar, points):
    size = 2**30 if gpu.is_real else 2**10  # 4 GB of float32
    weights = torch.ones(size, device=gpu.device)
    checkpoint = torch.empty(size, pin_memory=gpu.is_real)
    run.log({"loss": scalar(0.0)}, 0)
    gpu.wait()
    with gpu.no_sync():
        with gpu.side_stream():
            checkpoint.copy_(weights, non_blocking=True)
        for step in range(1, 201):
            run.log({"loss": scalar(step)}, step)
    assert points(run)["loss"] == {step: step for step in range(201)}
    gpu.wait()
    assert checkpoint[-1] == 1


def test_a_million_values_arrive_whole_and_in_their_places(gpu, run, points):
    steps, width = 10_000 if gpu.is_real else 200, 100
    table = torch.randn(steps, width, dtype=torch.float64, generator=torch.manual_seed(0))
    names = [f"value/{index}" for index in range(width)]
    for step, row in enumerate(table.to(gpu.device), 1):
        run.log(dict(zip(names, row.unbind(), strict=True)), step)
    found = points(run)
    assert [list(found[name].values()) for name in names] == table.T.tolist()
    assert run.stats()["dropped"] == 0


def test_a_backward_hook_logs_into_the_loop_that_called_backward(gpu, run, points):
    weight = torch.ones(3, device=gpu.device, requires_grad=True)
    weight.register_hook(lambda gradient: run.log({"gradient": gradient.sum()}))
    for size in run.steps([1, 3], accumulate=2, size=lambda size: size):
        (weight * size).sum().backward()
    assert points(run)["train/gradient"] == {1: (3 * 1 + 9 * 3) / 4}


def test_watch_never_syncs(gpu, run, points):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.to(gpu.device).parameters(), lr=0.01)
    inputs, norms = torch.ones(4, 8, device=gpu.device), []
    run.watch(model, optimizer, every=2, activations=["0"], updates=True)
    with gpu.no_sync():
        for _ in run.steps(range(6)):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            norms.append(model[0].weight.grad.norm())
            optimizer.step()
    found = points(run)
    wanted = {step: norms[step - 1].item() for step in (2, 4, 6)}
    assert found["layers/grad_norm/0.weight"] == pytest.approx(wanted, rel=1e-5)
    assert list(found["layers/activation_rms/0"]) == list(found["layers/update_ratio/2.weight"])


def test_captures_survive_the_system_sampler(gpu, make_run, scalar, points, monkeypatch):
    for name, value in {"_IS_ON": True, "_FIRST_S": 0, "_PERIOD_S": 0.002}.items():
        monkeypatch.setattr(sampler, name, value)
    run, count = make_run(), scalar(-1.0).add_(1)
    for _ in run.steps(range(100)):
        gpu.capture(lambda: (count.add_(1), time.sleep(0.01)))()
    assert count.item() == 100
    assert points(run)["system/gpu/used_bytes" if gpu.is_real else "system/cpu/process_percent"]
