import gc
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import evbus
from evbus._bus.internal import Tick
from evbus._subscribers.events import MergedRows
from evbus._subscribers.mfu import Mfu
from evbus._subscribers.system import nvml, sampler
from evbus._subscribers.system.gc_pauses import GcPauses
from evbus._values import rules
from evbus._values.names import Names
from evbus._values.points import new_point
from evbus._values.rows import row_of
from tests.jobs import forker, jobs  # noqa: F401

RSS, CPU, GC = "system/memory/process_bytes", "system/cpu/process_percent", "system/gc/pause_s"


class FakeNvml:
    """Three devices, whose readings tell them apart."""

    nvmlInit = nvmlShutdown = staticmethod(lambda: None)
    nvmlDeviceGetCount = staticmethod(lambda: 3)
    nvmlDeviceGetHandleByIndex = staticmethod([0, 1, 2].__getitem__)
    nvmlDeviceGetHandleByUUID = staticmethod(["GPU-aaaa", "GPU-bbbb", "GPU-cccc"].index)
    nvmlDeviceGetUUID = staticmethod(["GPU-aaaa", "GPU-bbbb", "GPU-cccc"].__getitem__)
    nvmlDeviceGetUtilizationRates = staticmethod(lambda n: SimpleNamespace(gpu=10 * n))
    nvmlDeviceGetMemoryInfo = staticmethod(lambda n: SimpleNamespace(used=n))
    nvmlDeviceGetPowerUsage = staticmethod(lambda n: 100_000 * n)


@pytest.fixture
def fake_nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", fake := FakeNvml())
    for variable in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK"):
        monkeypatch.delenv(variable, raising=False)
    return fake


@pytest.fixture
def sampling(monkeypatch):
    for name, value in {"_IS_ON": True, "_FIRST_S": 0.02, "_PERIOD_S": 0.02}.items():
        monkeypatch.setattr(sampler, name, value)


def sample(run, values):
    """As if the sampler had just read `values`."""
    assert run.flush(10)
    run._parts._sampler.latest = values
    dispatcher = run._parts._dispatcher
    dispatcher.ask(lambda: dispatcher.emit(Tick())).result(10)


@pytest.mark.usefixtures("sampling", "fake_nvml")
def test_real_samples_reach_the_files_and_close_leaves_nothing(make_run, tmp_path):
    callbacks, deadline = list(gc.callbacks), time.monotonic() + 30
    with make_run() as run:
        assert len(gc.callbacks) == len(callbacks) + 1
        while RSS not in (history := evbus.read(tmp_path)):
            assert time.monotonic() < deadline
            run.flush()
        assert run.stats()["published"] == 0
    assert set(history) == set(sampler.RULES)
    assert history[RSS].values[0] > 10e6
    assert 0 < history["system/memory/machine_percent"].values[0] < 100
    assert (run.step, history.alerts) == (0, [])
    assert gc.callbacks == callbacks
    run._parts._sampler._thread.join(10)
    assert "evbus-system" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.usefixtures("sampling")
def test_nvml_that_hangs_holds_up_nothing(fake_nvml, make_run, points):
    has_begun, may_end = threading.Event(), threading.Event()
    fake_nvml.nvmlInit = lambda: (has_begun.set(), may_end.wait(60))
    run = make_run()
    try:
        assert has_begun.wait(30)
        run.log({"loss": 1}, 1)
        assert run.flush(10)
        assert points(run) == {"loss": {1: 1}}
        assert run._parts._sampler._thread.is_alive()
    finally:
        may_end.set()


@pytest.mark.parametrize(
    ("variables", "device"),
    [
        ({}, 0),
        ({"LOCAL_RANK": "1"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "2", "LOCAL_RANK": "1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0,GPU-cc", "LOCAL_RANK": "1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None),
    ],
)
def test_the_device_is_found_by_the_environment(fake_nvml, monkeypatch, variables, device):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    gpu = nvml.Gpu()
    gpu.open()
    assert gpu.read().get(nvml.USED) == device


def test_the_device_is_found_by_torchs_uuid_and_may_lack_a_reading(fake_nvml, monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        get_device_properties=lambda n: SimpleNamespace(uuid=["aaaa", "cccc"][n]),
        memory_stats_as_nested_dict=lambda n: {
            kind: {"all": {"current": n}} for kind in ("allocated_bytes", "reserved_bytes")
        },
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    gpu = nvml.Gpu()
    gpu.open()
    assert gpu.read() == {nvml.UTILIZATION: 20, nvml.USED: 2, nvml.POWER: 200}
    fake_nvml.nvmlDeviceGetPowerUsage = lambda n: 1 / 0
    assert gpu.read() == {nvml.UTILIZATION: 20, nvml.USED: 2}


def test_gc_pauses_are_timed_with_no_python_frame_to_swallow_a_signal():
    pauses, frames = GcPauses(), []
    pauses.start()
    ours = gc.callbacks[-1]
    try:
        began = time.perf_counter()
        gc.collect(1)
        assert pauses.total_s > 0
        before = pauses.total_s
        sys.setprofile(lambda frame, event, _: frames.append(event))
        ours("start", {})
        ours("stop", {})
        sys.setprofile(None)
        assert 0 <= pauses.total_s - before <= time.perf_counter() - began
    finally:
        pauses.stop()
    assert "call" not in frames


def test_samples_land_on_the_current_step_and_are_no_part_of_training(make_run, points, tmp_path):
    run = make_run(sinks=[evbus.sinks.LogFile()], window=1)
    for step in run.steps(range(1, 4)):
        run.log({"loss": 1})
        for value in (10, 40, 10) if step == 1 else (10,):
            sample(run, {RSS: value, CPU: value, GC: value})
    found = points(run)
    assert found[RSS] == {1: 10, 2: 40, 3: 10}
    assert found[CPU] == {1: 10, 2: 20, 3: 10}
    assert found[GC] == {1: 10, 2: 60, 3: 10}
    assert "system" not in (tmp_path / "train.log").read_text().replace(str(tmp_path), "")
    assert '"system/' not in (tmp_path / "run.json").read_text()
    assert (run.step, evbus.read(tmp_path).alerts) == (3, [])


def test_evaluating_adds_no_samples_and_resuming_replaces_them(make_run, points, tmp_path):
    with make_run(sinks=[evbus.sinks.TensorBoard()]) as run:
        for _ in run.steps(range(4)):
            sample(run, {RSS: 1})
    with make_run(sinks=[evbus.sinks.TensorBoard()]) as run:
        sample(run, {RSS: 2})
        run.step = 2
        sample(run, {RSS: 2})
        run.log({"acc": 1}, split="val")
    assert RSS.encode() not in max((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert points(run)[RSS] == {1: 1, 2: 1, 3: 1, 4: 1}
    with make_run() as run:
        run.step = 2
        for _ in run.steps(range(1)):
            pass
        sample(run, {RSS: 3})
    assert points(run)[RSS] == {1: 1, 2: 1, 3: 3}


def test_a_flops_counter_and_a_peak_give_mfu(clock, make_run, points, tmp_path):
    run = make_run(config={"peak_flops": "1e12"}, sinks=[evbus.sinks.LogFile()])
    for flops in run.steps([1e11, 3e11]):
        run.count({"flops": flops, "tokens": 5})
        clock.sleep(0.5)
    assert points(run)["rate/train/mfu"] == pytest.approx({1: 0.2, 2: 0.6})
    assert "40.0% MFU" in (tmp_path / "train.log").read_text()


def test_a_peak_that_is_no_number_is_named(run):
    with pytest.warns(RuntimeWarning, match="peak_flops='H100' is not a positive number"):
        run.update_config({"peak_flops": "H100"})


@pytest.mark.parametrize(
    ("across", "present", "expected"),
    [("sum", 0, 0.1), ("sum", 2, 0.2), ("mean", 0, 0.4)],
)
def test_mfu_divides_by_the_ranks_that_are_in_the_rate(across, present, expected):
    mfu = Mfu(names := Names(strict=True))
    mfu.configure({"peak_flops": 100})
    flops = new_point(names.add("rate/train/flops"), rules.rule("mean", across, "rate"), 40.0, 1.0)
    row = row_of(1, 0.0, [flops])
    row.ranks = present
    mfu.handlers()[MergedRows](event := MergedRows([row], world=4))
    (row,) = event.rows
    assert ([point.value for point in row.points], row.ranks) == ([40, expected], present)


JOB = """
from evbus._bus.internal import Tick
from evbus._core import clock
now = [0.0]
clock.source = lambda: lambda: now[0]
init()
from evbus._subscribers import steps
steps.time = type("Wall", (), {"time": lambda: 1e9 + now[0]})  # the ranks begin together
run = evbus.Run("run", sinks=[], config={"peak_flops": 100})
for _ in run.steps(range(2)):
    run.count({"flops": [10, 50][rank]})
    now[0] += [2.0, 1.0][rank]
parts = run._parts
own = {"system/gpu/used_bytes": [1, 9][rank], "system/gpu/power_w": [100, 300][rank]}
if rank:
    parts._sampler.latest = own
    wait_for("seen")
else:
    while not parts._ranks.role.link.samples():
        time.sleep(0.02)
    parts._sampler.latest = own
    run.flush()
    parts._dispatcher.ask(lambda: parts._dispatcher.emit(Tick())).result()
    mark("seen")
run.close()
"""


def test_ranks_combine_their_samples_and_their_mfu(jobs):  # noqa: F811
    history = jobs.start(JOB).succeeds().read()
    assert history["rate/train/mfu"].values == pytest.approx([60 / 2 / 200] * 2)
    assert history["system/gpu/used_bytes"].values == [9]
    assert history["system/gpu/power_w"].values == [200]
    assert history.alerts == []


def test_the_last_samples_are_kept_though_the_step_stood_still(make_run, points):
    run = make_run()
    run.log({"loss": 1}, 5)
    for memory in 1.0, 9.0, 2.0:
        sample(run, {RSS: memory, GC: 0.5})
    found = points(run)
    assert (found[RSS], found[GC]) == ({5: 9}, {5: 1.5})
