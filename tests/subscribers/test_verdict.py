"""The verdict and the `straggler` alert, on runs with a planted cause."""

import json
from collections import deque

import numpy as np
import pytest

from evbus._device import snapshots
from evbus._subscribers.diagnosis.lineup import LineUp
from evbus._subscribers.diagnosis.stragglers import Stragglers
from evbus._values import rules
from evbus._values.names import Names
from evbus._values.points import new_point
from evbus._values.rows import row_of
from evbus.integrations import Driver
from evbus.sinks import LogFile
from tests.children import until
from tests.fake_device import Gpu
from tests.jobs import forker, jobs  # noqa: F401


def manifest(directory):
    return json.loads((directory / "run.json").read_text())


@pytest.fixture
def train(clock, make_run, tmp_path):
    """Gives the diagnosis. `load_s` is a number, or a function of the batch's index."""

    def train(steps=40, load_s=0.001, model_s=0.1, after_step=lambda run: None):
        def loader():
            for index in range(steps):
                clock.sleep(load_s(index) if callable(load_s) else load_s)
                yield index

        with make_run(sinks=[LogFile()]) as run:
            for _ in run.steps(loader()):
                with run.span("forward"):
                    clock.sleep(model_s)
                after_step(run)
        return manifest(tmp_path)["diagnosis"]

    return train


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        ("", "To time its parts"),
        ("a", "No span stands out"),
        ("aaaaa", "Profile a"),
        (["data_fetch"] * 5, "name it 'data'"),
    ],
)
def test_the_advice_fits_the_spans_that_there_are(clock, make_run, tmp_path, names, advice):
    with make_run() as run:
        for _ in run.steps(range(40)):
            clock.sleep(0.1 - 0.01 * len(names))
            for name in names:
                with run.span(name):
                    clock.sleep(0.01)
    assert advice in manifest(tmp_path)["diagnosis"]["verdict"]["text"]


def test_a_slow_loader(train, tmp_path):
    diagnosis = train(load_s=0.3)
    assert diagnosis == manifest(tmp_path)["attempts"][0]["diagnosis"]
    verdict = diagnosis.pop("verdict")
    assert diagnosis.pop("overhead_s") > 0
    assert diagnosis == {
        "wall_s": pytest.approx(16),
        "step_s": pytest.approx(0.4),
        "parts": pytest.approx({"model": 4, "data": 12, "other": 0}, abs=1e-6),
        "spans": pytest.approx({"forward": 4}),
        "ranks": [],
    }
    assert (verdict["kind"], verdict["rank"]) == ("input_bound", None)
    assert "300 ms of each 400 ms step, and 75% of the run's time" in verdict["text"]
    log = " ".join((tmp_path / "train.log").read_text().split())
    assert f"Verdict: input_bound. {verdict['text']}" in log


def test_a_loader_that_stalls_in_bursts(train):
    assert train(load_s=lambda i: 0.8 * (i % 4 == 0))["verdict"]["kind"] == "input_bound"


def test_a_slow_model_despite_worker_start_and_one_hiccup(train):
    verdict = train(load_s=lambda i: {0: 30, 1: 5, 20: 10}.get(i, 0.001))["verdict"]
    assert verdict["kind"] == "compute_bound"
    assert "Profile forward" in verdict["text"]


def test_a_hiccup_as_long_as_the_first_wait_is_left_out(train):
    assert train(load_s=lambda i: {0: 3, 20: 2}.get(i, 0))["step_s"] == pytest.approx(0.1)


@pytest.mark.parametrize("epochs", [2, 3, 5])
def test_a_wait_at_each_epochs_start_is_part_of_the_usual_step(clock, make_run, tmp_path, epochs):
    with make_run() as run:
        for _ in range(epochs):
            for _ in run.steps(clock.sleep(0.6 * (index == 0)) for index in range(50)):
                clock.sleep(0.01)
    diagnosis = manifest(tmp_path)["diagnosis"]
    assert diagnosis["step_s"] == pytest.approx(0.022, rel=0.02)
    assert diagnosis["verdict"]["kind"] == "input_bound"


@pytest.mark.parametrize(("gap_s", "is_named"), [(0.2, False), (1.5, True)])
def test_much_unmarked_work_between_epochs_is_named(clock, make_run, tmp_path, gap_s, is_named):
    with make_run() as run:
        for _ in range(5):
            for _ in run.steps(range(20)):
                clock.sleep(0.1)
            clock.sleep(gap_s)
    verdict = manifest(tmp_path)["diagnosis"]["verdict"]
    assert (verdict["kind"], "run.paused" in verdict["text"]) == ("compute_bound", is_named)


def test_work_between_marked_batches_may_be_no_wait(train, clock, make_run, tmp_path):
    assert "run.paused" not in train(load_s=0.3)["verdict"]["text"]
    with make_run() as run:
        for _ in range(40):
            with run.batch():
                clock.sleep(0.1)
            clock.sleep(0.3)
    assert "such as a callback's" in manifest(tmp_path)["diagnosis"]["verdict"]["text"]


def test_work_after_an_epochs_last_batch_is_between_the_loops(clock, tmp_path):
    driver = Driver(tmp_path, sinks=[])
    for _ in range(4):
        for _ in range(10):
            driver.begin("train")
            clock.sleep(0.1)
            driver.end("train")
        clock.sleep(9)
        driver.stop("train")
    driver.close()
    assert "between training loops" in manifest(tmp_path)["diagnosis"]["verdict"]["text"]


def test_slow_checkpoints(train, clock):
    def save(run):
        if run.step % 10 == 0:
            with run.paused("save\x1b\udcff"):
                clock.sleep(3)

    diagnosis = train(after_step=save)
    assert diagnosis["parts"]["save\x1b\\udcff (paused)"] == pytest.approx(12)
    assert diagnosis["verdict"]["kind"] == "pause_bound"
    assert "75% of the run's time, 12 s of it for save\\x1b\\udcff" in diagnosis["verdict"]["text"]


def test_a_long_warm_up_does_not_make_the_verdict_on_pauses_look_wrong(train, clock):
    def save(run):
        if run.step % 10 == 0:
            with run.paused("save"):
                clock.sleep(3)

    verdict = train(load_s=lambda i: 0.001 if i else 104, after_step=save)["verdict"]
    assert "still 10% of the run's time (75% after the warm-up), 12 s of it" in verdict["text"]


@pytest.mark.parametrize(
    ("every", "advice"),
    [(10, "Run test less often, or on fewer batches."), (40, "Run test on fewer batches.")],
)
def test_only_what_recurs_can_be_run_less_often(train, clock, every, advice):
    def evaluate(run):
        if run.step % every == 0:
            for _ in run.steps([0], split="test"):
                clock.sleep(5)

    assert train(after_step=evaluate)["verdict"]["text"].endswith(advice)


@pytest.mark.parametrize(("val_s", "kind"), [(0.1, "compute_bound"), (2, "pause_bound")])
def test_validation(train, clock, val_s, kind):
    def validate(run):
        if run.step % 10 == 0:
            for _ in run.steps([0], split="val"):
                clock.sleep(val_s)

    diagnosis = train(after_step=validate)
    assert diagnosis["parts"]["val"] == pytest.approx(4 * val_s)
    assert diagnosis["verdict"]["kind"] == kind


@pytest.mark.parametrize(
    ("steps", "load_s", "reason"),
    [(0, 1, "No training step"), (9, 1, "9 steps"), (50, 1e-4, "5 ms"), (4000, 5e-5, "too short")],
)
def test_thin_evidence(train, steps, load_s, reason):
    verdict = train(steps, load_s, model_s=0)["verdict"]
    assert verdict["kind"] == "unknown"
    assert reason in verdict["text"]


def test_untimed_work_between_epochs_is_not_called_compute(clock, run, tmp_path):
    for _ in range(3):
        for _ in run.steps(range(10)):
            clock.sleep(0.1)
        clock.sleep(10)
    run.close()
    verdict = manifest(tmp_path)["diagnosis"]["verdict"]
    assert verdict["kind"] == "unknown"
    assert "run.paused" in verdict["text"]


def test_a_live_run_has_its_own_diagnosis(train, clock, make_run, tmp_path):
    train(load_s=0.3)
    run = make_run()
    assert "diagnosis" not in manifest(tmp_path)
    for _ in run.steps(range(20)):
        clock.sleep(0.1)
    run.flush()
    for seconds, wall_s in (4, 6), (31, 37):
        clock.sleep(seconds)
        wanted = pytest.approx(wall_s)
        until(lambda w=wanted: manifest(tmp_path).get("diagnosis", {}).get("wall_s") == w)
    kinds = [each["diagnosis"]["verdict"]["kind"] for each in manifest(tmp_path)["attempts"]]
    assert kinds == ["input_bound", "compute_bound"]


@pytest.mark.parametrize(
    ("load_s", "kind", "said", "idle"),
    [(0.05, "compute_bound", "hides the host's 50 ms", 0), (0.145, "input_bound", "60 ms", 0.4)],
)
def test_device_times_decide(clock, make_run, monkeypatch, tmp_path, load_s, kind, said, idle):
    monkeypatch.setattr(snapshots, "_pools", {})
    monkeypatch.setattr(snapshots, "_in_flight", deque())
    gpu = Gpu(monkeypatch)
    gpu.host_clock = clock

    def loader():
        for item in range(40):
            clock.sleep(load_s)
            yield item

    gpu.kernel(0)
    with make_run() as run:
        for _ in run.steps(loader()):
            gpu.run()  # a blocking copy
            clock.now = max(clock.now, gpu.streams[0].now)
            gpu.kernel(0.09)
            clock.sleep(0.005)
        gpu.run()
    diagnosis = manifest(tmp_path)["diagnosis"]
    assert diagnosis["verdict"]["kind"] == kind
    assert said in diagnosis["verdict"]["text"]
    assert diagnosis["parts"]["data"] / diagnosis["wall_s"] == pytest.approx(idle, abs=0.01)
    assert gpu.violations == []


def alerts(world, extra, *, steps=200, waits_in="backward", coupled=True, source="span", seed=0):
    """Of simulated ranks with noisy times. `extra(rank, phase, step)` gives added seconds."""
    names, random = Names(strict=True), np.random.default_rng(seed)
    line_up, stragglers, found = LineUp(), Stragglers(), []
    rule = rules.rule("mean", "max", "duration")
    base = {"data": 0.002, "forward": 0.02, waits_in: 0.04, "optimizer": 0.005}
    for step in range(1, steps + 1):
        times = [
            {p: s * random.lognormal(0, 0.15) + extra(rank, p, step) for p, s in base.items()}
            for rank in range(world)
        ]
        longest = max(sum(each.values()) for each in times)
        for rank, each in enumerate(times):
            each[waits_in] += coupled * (longest - sum(each.values()))
            each["step"] = sum(each.values())
            own = "time" if source == "span" else source
            full = [f"{own if p in ('data', 'step') else source}/train/{p}" for p in each]
            timed = zip(map(names.add, full), each.values(), strict=True)
            points = [new_point(series, rule, seconds, 1) for series, seconds in timed]
            line_up.take(rank, [row_of(step, 0, points)], world)
            if step % 13 == 0 and rank == 0:  # while the others' times are on their way
                found += [lag for block in line_up.blocks() for lag in stragglers.take(block)]
    return [(lag.rank, lag.phase) for lag in found]


def test_steps_that_only_a_high_rank_has_timed_wait_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("evbus._subscribers.diagnosis.lineup._ROOM_PER_RANK", 1)
    world, line_up = 4096, LineUp()
    series = Names(strict=True).add("time/train/step")
    points = [new_point(series, rules.rule("mean", "max", "duration"), 0.1, 1)]
    rows = (row_of(step, 0, points) for step in range(1000))  # each is 32 kB of empty places
    assert any(line_up.take(world - 1, [row], world) or line_up.is_full for row in rows)


def slow(ranks, phase, steps=range(1000)):
    return lambda rank, at, step: 0.04 * (rank in ranks and at == phase and step in steps)


@pytest.mark.parametrize("world", [2, 3, 8])
@pytest.mark.parametrize("phase", ["data", "forward", "optimizer"])
@pytest.mark.parametrize("source", ["span", "device"])
def test_the_slow_rank_is_named_once(world, phase, source):
    assert alerts(world, slow([1], phase), steps=80, source=source) == [(1, phase)]


def test_ranks_that_only_wait_are_never_named():
    assert alerts(3, slow([1, 2], "forward"), waits_in="rest") == []
    assert alerts(2, slow([1], "optimizer"), waits_in="rest") == []
    assert alerts(3, slow([0], "data"), waits_in="rest") == [(0, "data")]
    assert alerts(3, slow([1, 2], "forward")) in ([(1, "forward")], [(2, "forward")])


def test_a_rank_that_waits_for_a_span_that_only_another_has_is_not_named():
    """DDP's forward waits to broadcast buffers, here for rank 0's average of the weights."""
    names, line_up = Names(strict=True), LineUp()
    rule = rules.rule("mean", "max", "duration")
    for rank, own in enumerate([{"forward": 0.01, "ema": 0.04}, {"forward": 0.05}]):
        times = {f"span/train/{name}": seconds for name, seconds in own.items()}
        times |= {"span/train/backward": 0.02, "time/train/data": 0, "time/train/step": 0.07}
        points = [new_point(names.add(name), rule, seconds, 1) for name, seconds in times.items()]
        line_up.take(rank, [row_of(step, 0, points) for step in range(1, 81)], 2)
    [block] = line_up.blocks()
    assert Stragglers().take(block) == []


def test_noise_a_short_stretch_and_independent_ranks_name_nobody():
    assert [alerts(3, slow([], "data"), seed=seed) for seed in range(5)] == [[]] * 5
    assert alerts(3, slow([1], "data", range(50, 58))) == []
    assert alerts(3, slow([1], "data"), coupled=False) == []


def test_a_rank_that_is_slow_on_and_off_is_named_once():
    assert alerts(3, slow([2], "data", [*range(50), *range(120, 200)])) == [(2, "data")]


DDP = """
import torch._dynamo  # which DDP needs, and which takes seconds: once for all three ranks
children = []
while len(children) < 2 and (pid := os.fork()):
    children.append(pid)
rank = 0 if pid else len(children) + 1
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3")
init()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))

def loader(seconds):
    for _ in range(29):
        if seconds:
            time.sleep(seconds)
        yield torch.ones(2, 4)

with start("loader") as run:
    for x in run.steps(loader(0.04 * (rank == 1))):
        model(x).sum().backward()

for name, slow_s in ("forward", 0.05), ("healthy", 0.025):
    with start(name) as run:
        for x in run.steps(loader(0)):
            with run.span("forward"):
                time.sleep(slow_s if rank == 2 else 0.025 if name == "healthy" else 0.01)
                loss = model(x).sum()
            loss.backward()

with start("uneven") as run:
    train(run, 5 + rank)
dist.destroy_process_group()
assert rank or not any(os.waitpid(child, 0)[1] for child in children)
os._exit(0)  # unloading torch takes seconds too
"""


def test_three_ranks_under_ddp(jobs):  # noqa: F811
    job = jobs.start(DDP, ranks=1).succeeds()
    for name, rank, phase in ("loader", 1, "data"), ("forward", 2, "forward"):
        (alert,) = job.read(name).alerts
        assert alert.kind == "straggler"
        assert alert.text.startswith(f"rank {rank} is slow in {phase}: ")
        assert alert.text in job.log(name)
        diagnosis = manifest(job.folder / name)["diagnosis"]
        assert (diagnosis["verdict"]["kind"], diagnosis["verdict"]["rank"]) == ("straggler", rank)
        assert [each["rank"] for each in diagnosis["ranks"]] == [0, 1, 2]
        assert max(diagnosis["ranks"], key=lambda each: each["phases"][phase])["rank"] == rank
        assert sum(diagnosis["parts"].values()) == pytest.approx(diagnosis["wall_s"])
    assert job.read("healthy").alerts == []
    verdict = manifest(job.folder / "healthy")["diagnosis"]["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("compute_bound", None)
    assert "Run finished at step 7 " in job.log("uneven")


RANK_0_ALONE = """
init()

def save(run):
    with run.paused("checkpoint"):
        time.sleep(0.5)

def validate(run):
    for _ in run.steps(range(2), split="val"):
        time.sleep(0.25)

def fit(name, work, *, has_barrier=False, hiccup_s=0):
    with start(name) as run:
        for epoch in range(3):
            for batch in run.steps(range(10)):
                dist.all_reduce(torch.ones(1))
                time.sleep(hiccup_s * (rank == batch == 1))
            if rank == 0:
                work(run)
            if has_barrier:
                with run.paused("wait"):
                    dist.barrier()

fit("save", save)
fit("validate", validate)
fit("unmarked", lambda run: time.sleep(0.5))
fit("fixed", save, has_barrier=True, hiccup_s=0.5)
with start("logs_after_its_wait") as run:
    for batch in run.steps(range(8)):
        time.sleep(0.3 * (rank == 1 and batch == 7))
    dist.barrier()
    run.log({"epoch": 0})
with start("independent") as run:
    for step in run.steps(range(12)):
        time.sleep(0.3 * rank)
        if step == 6:
            save(run)
"""


def test_a_wait_for_rank_0s_own_work_gets_one_alert_whose_advice_works(jobs):  # noqa: F811
    job = jobs.start(RANK_0_ALONE, ranks=2).succeeds()
    for name in "save", "validate", "unmarked":
        (alert,) = job.read(name).alerts
        assert (alert.kind, alert.step) == ("straggler", 11)
        assert "for what rank 0 did outside its steps" in alert.text
        assert job.read(name)["time/train/step"].values[10] > 0.25
    for name in "fixed", "independent", "logs_after_its_wait":
        assert job.read(name).alerts == [], name
    assert job.read("fixed")["time/train/step"].values[10] < 0.25


@pytest.mark.parametrize(("later_s", "kind"), [(0.003, "compute_bound"), (1.5, "pause_bound")])
def test_a_first_pass_that_compiles_is_no_cause(clock, make_run, tmp_path, later_s, kind):
    with make_run() as run:
        for epoch in range(4):
            for _ in run.steps(range(10)):
                clock.sleep(0.02)
            for _ in run.steps(range(1), split="val"):
                clock.sleep(later_s if epoch else 1.5)
    assert manifest(tmp_path)["diagnosis"]["verdict"]["kind"] == kind
