"""Real jobs on Gloo: what rank 0 writes, however the job was launched."""

import json
import re
import signal

import pytest

import evbus
from tests import tensorboard_readers
from tests.jobs import Jobs, forker, jobs  # noqa: F401

# ruff: noqa: F811

DDP = """
import copy
from torch.nn.functional import mse_loss

torch.manual_seed(0)
alone = torch.nn.Linear(4, 1).double()
data = torch.randn(30, 6, 4).double()
shard = [slice(0, 3), slice(3, 5), slice(5, 6)][rank]

def fit(run, model, shard, scale):
    results = []
    for epoch in data.chunk(2):
        steps = run.steps(epoch[:, shard])
        for x in steps:
            loss = mse_loss(model(x), x.sum(1, keepdim=True))
            (loss * len(x) * scale).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
            model.zero_grad()
            run.log({"loss": loss})
            run.log({"peak": x.max()}, reduce="max")
        val = run.steps(data[:4, shard], split="val")
        with torch.no_grad():
            for x in val:
                run.log({"loss": mse_loss(model(x), x.sum(1, keepdim=True))})
        results += [steps.result(), val.result()]
    run.print("over and out")
    return results

init()
with evbus.Run("run", window=10) as run:
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    mark(f"results{rank}", fit(run, model, shard, world))
if rank == 0:
    with evbus.Run("reference", ranks="local", sinks=[]) as run:
        mark("reference", fit(run, alone, slice(None), 1))
dist.destroy_process_group()
"""


def curves(job, directory="run", alerts=()):
    """`{name: {step: value}}`, of a run that ended well and has every rank in every row."""
    history = job.read(directory)
    assert (history.status, {a.kind for a in history.alerts}) == ("finished", {*alerts})
    assert not (job.folder / directory / "ranks").exists()
    assert not any("_ranks" in row for row in last_rows(job, directory).values())
    return {name: dict(zip(s.steps, s.values, strict=True)) for name, s in history.items()}


def last_rows(job, directory):
    """The line that counts, for each step and name."""
    lines = (job.folder / directory / "metrics.jsonl").read_text().splitlines()
    rows = map(json.loads, lines)
    return {(row["_step"], name): row for row in rows for name in row if name[0] != "_"}


def in_tensorboard(job, directory, name):
    return tensorboard_readers.accumulator(job.folder / directory / "tensorboard")[name]


def test_ddp_matches_one_process_that_has_the_whole_batch(jobs):
    job = jobs.start(DDP, ranks=3).succeeds()

    merged, reference = curves(job), curves(job, "reference")
    assert set(merged) == set(reference)
    assert list(merged["val/loss"]) == [15, 30]
    for name in ("train/loss", "train/peak", "val/loss"):
        assert merged[name] == pytest.approx(reference[name], rel=1e-12)
    for step, seconds in merged["time/train/step"].items():
        assert merged["rate/train/samples"][step] * seconds == pytest.approx(6)
    board = in_tensorboard(job, "run", "train/loss")
    assert [step for step, _ in board] == list(range(1, 31))
    assert dict(board) == pytest.approx(reference["train/loss"], rel=1e-6)

    results = [job.marked(f"results{rank}") for rank in range(3)]
    assert results[0] == results[1] == results[2]
    assert results[0] == [pytest.approx(each, rel=1e-12) for each in job.marked("reference")]

    assert [process.out + process.err for process in job.ranks[1:]] == ["", ""]
    assert len(list((job.folder / "run" / "tensorboard").iterdir())) == 1
    for said in (job.out, job.log()):
        assert (said.count("over and out"), said.count("Run finished")) == (1, 1)
        assert re.findall(r"\[train\] step (\d+)", said) == ["10", "20", "30"]
        shown = [float(loss) for loss in re.findall(r"\[val\] step \d+  loss (\S+)", said)]
        assert shown == pytest.approx(list(reference["val/loss"].values()), rel=1e-2)


# One job of four ranks runs each of these, with a run of its own, one after another.
SCENES = """
import random
from evbus.sinks import TensorBoard
from evbus.testing import CaptureSink

def scene(body=None, sinks=(), **arguments):
    if body is None:
        return lambda body: scene(body, sinks, **arguments)
    with start(body.__name__, TensorBoard(), *sinks, **arguments) as run:
        mark(f"{body.__name__}{rank}", body(run))

init()

@scene
def rules(run):
    steps = run.steps(range(2), size=rank + 1)
    for _ in steps:
        value = [3.0, 1.0, 8.0, 4.0][rank] * run.step
        for rule in ("mean", "sum", "min", "max", "first", "last"):
            run.log({rule: value}, across=rule)
        for rule in ("sum", "min", "max", "last"):
            run.log({f"reduced_{rule}": value}, reduce=rule)
        run.count({"tokens": 10 * (rank + 1)})
        run.count({"replicated": 7}, across="first")
    return steps.result()

@scene
def names(run):
    steps = run.steps(range(2))
    for _ in steps:
        run.log({"a": 1, "b": 100} if rank % 2 else {"b": 300, "a": 3})
        run.log({f"only{rank}": rank + 0.5, "nan": float("nan") if rank == 2 else 1})
        run.log({"shard": [1, 6, float("nan"), 9][rank]}, n=[3, 2, 0, 0][rank])
    return steps.result()

seen = CaptureSink()

@scene(sinks=[seen], ranks=[1, 3])
def chosen(run):
    steps = run.steps(range(2), size=4)
    for _ in steps:
        run.log({"loss": [-1, 2, -1, 3][rank], f"only{rank}": 1})
        run.count({"tokens": 100})
        with run.span(f"stage{rank}"):
            pass
    return steps.result()

rates = "rate/train/samples", "rate/train/tokens"
counted = {r.step: [r.values[name] * r.weights[name] for name in rates] for r in seen.rows}
mark(f"counted{rank}", counted)

@scene
def uneven(run):
    steps = run.steps(range([5, 8, 0, 14][rank]))
    for _ in steps:
        run.log({"loss": rank})
    return steps.result()

def validate_after_uneven_epochs(run, *, agrees):
    for epoch in (1, 2):
        train(run, 3 + rank // 2)
        if agrees:
            run.step = 4 * epoch
        for _ in run.steps(range(2), split="val"):
            run.log({"acc": rank})

@scene
def passes_apart(run):
    validate_after_uneven_epochs(run, agrees=False)

@scene
def passes_brought_together(run):
    validate_after_uneven_epochs(run, agrees=True)

@scene
def late_after_a_pass_of_its_own(run):
    if rank == 0:
        for _ in run.steps(range(2), split="val"):
            run.log({"acc": 9})
    train(run, 3)
    time.sleep(4.5 * (rank == 0))  # longer than a row waits
    for _ in run.steps(range(2), split="val"):
        run.log({"acc": rank})

@scene
def resumed_on_rank_0_only(run):
    if rank == 0:
        run.load_state_dict({"step": 500})
    train(run, 5)

@scene
def named_on_rank_0_only(run):
    for step in range(1, 16):
        with run.span("forward"):
            dist.barrier()
        if rank == 0:
            run.log({"loss": 1.0}, step)
        run.flush()  # in place of the second that an open row waits
        dist.barrier()

@scene
def named_on_rank_0_and_bare_on_all(run):
    for step in range(10, 130, 10):
        if rank == 0:
            run.log({"loss": 1.0}, step)
        dist.barrier()
        run.log({"accuracy": rank})
        run.flush()
        dist.barrier()

@scene
def logged_on_rank_0_and_at_the_end_on_all(run):
    for step in range(1, 6 * (rank == 0)):
        run.log({"loss": 1.0}, step)
        run.flush()
    dist.barrier()
    for part in range(6):
        run.log({f"memory{part}": rank}, 5, across="max")
        run.flush()
        dist.barrier()

@scene
def rolled_back_on_rank_2_only(run):
    train(run, 5)
    if rank == 2:
        run.step = 3
    train(run, 5)

@scene
def empty_shards(run):
    results = []
    for epoch in range(2):
        train(run, 3)
        val = run.steps(range([0, 3, 2, 0][rank]), split="val")
        for _ in val:
            run.log({"acc": [0, 1, 6, 0][rank] + epoch})
        results.append(val.result())
    return results

@scene
def validation_on_rank_0(run):
    results = []
    for epoch in range(2):
        train(run, 3)
        if rank == 0:
            val = run.steps(range(4), split="val")
            for item in val:
                run.log({"acc": item + epoch})
            results.append(val.result(local=True))
        dist.barrier()
    return results

@scene
def bare(run):
    for step in range(5):
        run.log({"loss": step + rank})

@scene
def late(run):
    for step in range(10, 60, 10):
        run.log({"loss": step + rank}, step)
    run.flush()
    dist.barrier()
    run.log({"score": rank}, 20)
    if rank == 2:
        run.log({"loss": 26}, 20)

@scene
def flushed(run):
    for _ in run.steps(range(6)):
        run.log({"loss": run.step + rank})
        assert run.flush()
        run.log({"loss": run.step + rank + 2})
        dist.barrier()

@scene
def rolled_back(run):
    for attempt, count in enumerate((20, 5)):
        for _ in run.steps(range(count)):
            run.log({"loss": 10 * attempt + rank})
        time.sleep(0.05 * rank)
        if not attempt:
            run.step = 10

for attempt, count in enumerate((20, 5)):
    @scene
    def resumed(run):
        if attempt:
            run.load_state_dict({"step": 10})
        for _ in run.steps(range(count)):
            run.log({"loss": 10 * attempt + rank})

@scene
def media(run):
    sink = CaptureSink()
    with evbus.Run(None, sinks=[sink]) as other:
        other.log({"note": evbus.Text(f"from {rank}"), "x": rank}, 1)
        other.flush()
    return [item.text for row in sink.rows for item in row.media.values()]

with start(f"local{rank}", ranks="local") as run:
    steps = run.steps(range(2))
    for _ in steps:
        run.log({"loss": rank})
    mark(f"local{rank}", steps.result())

runs = {name: start(name) for name in ("first", "second")[:: 1 if rank % 2 else -1]}
sinks = [CaptureSink(), CaptureSink()]
runs |= {index: evbus.Run(None, sinks=[sink]) for index, sink in enumerate(sinks)}
for offset, name in enumerate(["first", "second", 0, 1]):
    runs[name].log({"loss": 10 * offset + rank}, 1)
for name in ["first", "second", 0, 1]:
    runs[name].close()
mark(f"at_once{rank}", [[row.values["loss"] for row in sink.rows] for sink in sinks])

dist.destroy_process_group()
"""


LATE_TO_GO_BACK = """
def train(count):
    for _ in run.steps(range(count)):
        mark(f"began{rank}_{count}")
        dist.barrier()
        run.log({"loss": count})

init()
with evbus.Run("run", sinks=[]) as run:
    train(20)
    if rank == 1:
        wait_for("began0_3")
        for _ in run.steps(range(2), split="val"):
            run.log({"loss": 99})
    run.load_state_dict({"step": 10})
    train(3)
dist.destroy_process_group()
"""


def test_a_rollback_hides_what_a_slower_rank_logs_after_rank_0_has_gone_back(jobs):
    history = jobs.start(LATE_TO_GO_BACK, ranks=2).succeeds().read()
    assert history["train/loss"].values == [20] * 10 + [3] * 3
    assert "val/loss" not in history


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, forker):
    started = Jobs(tmp_path_factory.mktemp("scenes"), forker)
    try:
        return started.start(SCENES, ranks=4).succeeds()
    finally:
        started.bury()


def agreed(job, scene):
    """What the scene returned, which must be the same to the last bit on every rank."""
    answers = [job.marked(f"{scene}{rank}") for rank in range(4)]
    assert len({json.dumps(answer) for answer in answers}) == 1
    return answers[0]


def amounts(merged, name):
    """What a rate adds up to in each step."""
    times = merged["time/train/step"]
    return [round(rate * times[step], 6) for step, rate in merged[f"rate/train/{name}"].items()]


def test_every_rule_between_ranks(scenes):
    merged = curves(scenes, "rules")
    expected = {"mean": 4.5, "sum": 16, "min": 1, "max": 8, "first": 3, "last": 4}
    expected |= {f"reduced_{rule}": expected[rule] for rule in ("sum", "min", "max", "last")}
    for name, value in expected.items():
        assert merged[f"train/{name}"] == {1: value, 2: 2 * value}, name
    assert merged["train/tokens"] == {1: 100, 2: 100}
    assert merged["train/replicated"] == {1: 7, 2: 7}
    rates = [amounts(merged, name) for name in ("samples", "tokens", "replicated")]
    assert rates == [[10, 10], [100, 100], [7, 7]]

    over_the_loop = {name: 1.5 * value for name, value in expected.items()}
    over_the_loop |= {"reduced_sum": 48, "reduced_min": 1, "reduced_max": 16, "reduced_last": 8}
    assert agreed(scenes, "rules") == over_the_loop | {"tokens": 200, "replicated": 14}


def test_points_merge_by_name_and_by_weight(scenes):
    expected = {"a": 2, "b": 200, "shard": 3, "nan": float("nan")}
    expected |= {f"only{rank}": rank + 0.5 for rank in range(4)}
    merged = curves(scenes, "names", alerts=["nonfinite"])
    for step in (1, 2):
        row = {name: merged[f"train/{name}"][step] for name in expected}
        assert row == pytest.approx(expected, nan_ok=True, abs=0)
    assert agreed(scenes, "names") == pytest.approx(expected, nan_ok=True, abs=0)


def test_a_list_of_ranks_chooses_values_and_counts_but_not_times(scenes):
    merged = curves(scenes, "chosen")
    assert merged["train/loss"] == {1: 2.5, 2: 2.5}
    assert merged["train/tokens"] == {1: 200, 2: 200}
    assert scenes.marked("counted0") == dict.fromkeys("12", pytest.approx([8, 200]))
    assert {name for name in merged if "only" in name} == {"train/only1", "train/only3"}
    assert len([name for name in merged if "stage" in name]) == 4
    assert agreed(scenes, "chosen") == {"loss": 2.5, "only1": 1, "only3": 1, "tokens": 400}


def test_ranks_may_run_different_numbers_of_steps(scenes):
    loss = curves(scenes, "uneven")["train/loss"]
    assert loss == pytest.approx(dict(enumerate([4 / 3] * 5 + [2] * 3 + [3] * 6, start=1)))
    assert agreed(scenes, "uneven") == pytest.approx({"loss": 50 / 27})


def test_passes_at_different_steps_get_one_alert_whose_advice_works(scenes):
    (alert,) = scenes.read("passes_apart").alerts
    assert (alert.kind, alert.step) == ("rank_apart", 4)
    assert alert.text.startswith("rank 0 began the pass 'val' at step 3 and rank 2 at step 4, so ")
    assert curves(scenes, "passes_brought_together")["val/acc"] == {4: 1.5, 8: 1.5}


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        ("resumed_on_rank_0_only", "ranks 0 and 1 do not count the same steps"),
        ("rolled_back_on_rank_2_only", "rank 2 went back to an earlier step and rank 0 did not"),
    ],
)
def test_a_step_that_is_set_on_some_ranks_only_gets_one_alert(scenes, scene, cause):
    (alert,) = scenes.read(scene).alerts
    assert alert.kind == "rank_apart"
    assert alert.text.startswith(cause)


@pytest.mark.parametrize(
    ("scene", "effect"),
    [
        ("named_on_rank_0_only", "all its spans and values add up on step 0;"),
        ("named_on_rank_0_and_bare_on_all", "each of its log calls is a step of its own;"),
    ],
)
def test_a_rank_that_is_not_told_the_step_gets_one_alert(scenes, scene, effect):
    (alert,) = [alert for alert in scenes.read(scene).alerts if alert.kind == "rank_apart"]
    assert re.match(f"rank [123] is not told the step that rank 0 is at, so {effect}", alert.text)


def test_results_on_all_ranks_at_the_last_step_are_no_mistake(scenes):
    assert len(curves(scenes, "logged_on_rank_0_and_at_the_end_on_all")["loss"]) == 5


def test_a_rank_that_is_only_late_is_not_apart(scenes):
    assert curves(scenes, "late_after_a_pass_of_its_own")["val/acc"] == {0: 9, 3: 1.5}


def test_an_empty_shard_changes_nothing(scenes):
    assert curves(scenes, "empty_shards")["val/acc"] == {3: 3, 6: 4}
    assert agreed(scenes, "empty_shards") == [{"acc": 3}, {"acc": 4}]
    lines = re.findall(r"\[val\] step (\d)  acc (\d)", scenes.log("empty_shards"))
    assert lines == [("3", "3"), ("6", "4")]


def test_validation_on_rank_0_only(scenes):
    assert curves(scenes, "validation_on_rank_0")["val/acc"] == {3: 1.5, 6: 2.5}
    assert scenes.marked("validation_on_rank_00") == [{"acc": 1.5}, {"acc": 2.5}]
    assert scenes.log("validation_on_rank_0").count("[val]") == 2


@pytest.mark.parametrize(
    ("scene", "name", "expected"),
    [
        ("bare", "loss", {step: step + 1.5 for step in range(5)}),
        ("late", "loss", {10: 11.5, 20: 22.5, 30: 31.5, 40: 41.5, 50: 51.5}),
        ("late", "score", {20: 1.5}),
        ("flushed", "train/loss", {step: step + 2.5 for step in range(1, 7)}),
        ("rolled_back", "train/loss", dict(enumerate([1.5] * 10 + [11.5] * 5, start=1))),
        ("resumed", "train/loss", dict(enumerate([1.5] * 10 + [11.5] * 5, start=1))),
    ],
)
def test_one_clean_curve(scenes, scene, name, expected):
    assert curves(scenes, scene)[name] == expected
    assert in_tensorboard(scenes, scene, name) == list(expected.items())


def test_media_is_rank_0s(scenes):
    assert [scenes.marked(f"media{rank}") for rank in range(4)] == [["from 0"], [], [], []]


def test_a_local_run_stays_alone(scenes):
    for rank in range(4):
        assert curves(scenes, f"local{rank}")["train/loss"] == {1: rank, 2: rank}
        assert scenes.marked(f"local{rank}") == {"loss": rank}


def test_runs_that_are_open_at_once_stay_apart(scenes):
    assert [curves(scenes, name)["loss"] for name in ("first", "second")] == [{1: 1.5}, {1: 11.5}]
    assert scenes.marked("at_once0") == [[21.5], [31.5]]


def test_only_rank_0_speaks(scenes):
    assert [process.err for process in scenes.ranks[1:]] == [""] * 3
    planted = "evbus [nonfinite]", "evbus [rank_apart]", "evbus [no_step] rank 0: span/forward"
    assert all(line.startswith(planted) for line in scenes.err.splitlines())
    assert scenes.err.count("[rank_apart]") == 5
    assert [process.out.count("Run finished") for process in scenes.ranks[1:]] == [1] * 3  # local


# `join` makes the process group, as the launcher's users would.
LIFE = """
def live(rank, join, opens, closes):
    if opens == "before":
        run = start()
        run.log({"early": rank}, 0)
        assert rank or run.flush()
    join()
    if opens == "after":
        run = start()
        run.log({"early": rank}, 0)
    steps = run.steps(range(3), size=rank + 1)
    for _ in steps:
        run.log({"loss": 3 * rank + run.step})
        dist.barrier()
    if closes == "before":
        mark(f"result{rank}", steps.result())
        run.close()
    dist.destroy_process_group()
    if closes == "after":
        run.log({"last": rank}, 3)
        run.close()

def by_address(address, rank):
    return lambda: dist.init_process_group("gloo", address, rank=rank, world_size=2)

def by_variables(rank, **more):
    def join():
        port = os.environ["TEST_PORT"]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **more)
        dist.init_process_group("gloo", rank=rank, world_size=2)
    return join

def spawned(rank, method, *order):
    tcp, file = f"tcp://127.0.0.1:{os.environ['TEST_PORT']}", f"file://{os.getcwd()}/store"
    address = {"tcp": tcp, "file": file}.get(method)
    live(rank, by_address(address, rank) if address else by_variables(rank), *order)

def spawn(*arguments, how="fork"):
    torch.multiprocessing.start_processes(spawned, arguments, nprocs=2, start_method=how)

"""


def slurm(rank, port):
    return {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS": 2}


def lightning(rank, port):
    return {"LOCAL_RANK": rank, "WORLD_SIZE": 2} if rank else {}


def nothing(rank, port):
    return {}


LAUNCHERS = {
    "env": ("live(rank, init, *order)", {}),
    "agent": ("live(rank, init, *order)", {"agent": True}),
    "slurm": ("live(rank, by_variables(rank), *order)", {"variables": slurm}),
    "lightning": (
        "live(rank, by_variables(rank, LOCAL_RANK=str(rank), WORLD_SIZE='2'), *order)",
        {"variables": lightning},
    ),
    **{
        f"spawn-{method}": (f"spawn({method!r}, *order)", {"ranks": 1, "variables": nothing})
        for method in ("env", "tcp", "file")
    },
}


def check_life(job, closes):
    merged = curves(job.succeeds())
    assert merged["early"] == {0: 0.5}
    assert merged["train/loss"] == {1: 3, 2: 4, 3: 5}
    if closes == "before":
        assert job.marked("result0") == job.marked("result1") == {"loss": 4}
    else:
        assert merged["last"] == {3: 0.5}
    assert job.out.count("Run finished") == 1
    assert "evbus" not in job.err
    assert "c10d" not in job.err


@pytest.mark.parametrize("closes", ["before", "after"])
@pytest.mark.parametrize("opens", ["before", "after"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_run_opens_and_closes_on_either_side_of_the_group(jobs, launcher, opens, closes):
    line, arguments = LAUNCHERS[launcher]
    check_life(jobs.start(f"{LIFE}order = {opens, closes}\n{line}", **arguments), closes)


# The group comes and goes between two ticks, so the bus's thread never sees it.
BRIEF_GROUP = """
from evbus._bus import dispatcher

def live(rank, *_):
    run = start()
    for ticks in (1, 2):  # the second is on its way before the period changes
        while run._state.dispatcher.ticks < ticks:
            time.sleep(0.01)
        dispatcher._TICK_S = 3600
    by_address(f"file://{os.getcwd()}/store", rank)()
    run.log({"loss": rank}, 1)
    dist.barrier()  # or Gloo fails on a rank that is still connecting
    dist.destroy_process_group()
    run.close()

spawn("file")
"""


def test_a_log_call_notices_a_group_that_is_soon_gone(jobs):
    job = jobs.start(LIFE + BRIEF_GROUP, ranks=1, variables=nothing).succeeds()
    assert curves(job) == {"loss": {1: 0.5}}


def test_torchrun_on_one_node(jobs):
    check_life(jobs.torchrun(f"{LIFE}live(rank, init, 'after', 'before')", 2), "before")


def test_torchrun_on_two_nodes(jobs):
    check_life(jobs.torchrun(f"{LIFE}live(rank, init, 'before', 'after')", 1, nodes=2), "after")


def test_spawn_with_new_interpreters(jobs):
    source = f"{LIFE}if __name__ == '__main__': spawn('tcp', 'before', 'after', how='spawn')"
    check_life(jobs.start(source, ranks=1, variables=nothing), "after")


STAMPED = """
init()
for number in range(2):
    with start(f"run{number}-12-00-0{rank}") as run:
        run.log({"loss": 10 * number + rank}, 1)
"""

RANK_0_ONLY = """
init()
if rank == 0:
    with start() as run:
        steps = run.steps(range(3))
        for _ in steps:
            run.log({"loss": run.step})
        assert run.flush()
        mark("flushed", evbus.read("run")["train/loss"].values)
        mark("results", [steps.result(local=True), steps.result(timeout_s=0.2)])
dist.barrier()
with start("later") as run:
    run.log({"loss": rank}, 1)
"""

LATE_RANK_1 = """
import warnings

init()
if rank == 1:
    wait_for("results0")
with start() as run, warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    steps = run.steps(range(1))
    for _ in steps:
        run.log({"loss": rank + 1})
    mark(f"results{rank}", steps.result(timeout_s=30 if rank else 0.2))
    mark(f"warned{rank}", [str(each.message) for each in warned])
    dist.barrier()
"""

LATE_RANK_0 = """
while rank == 0 and not os.path.exists("run"):
    time.sleep(0.01)
with start() as run:
    run.log({"loss": rank}, 1)
    by_variables(rank)()
"""


@pytest.fixture(scope="module")
def waiting(tmp_path_factory, forker):
    """Jobs that sit out seconds of patience, and so do it side by side."""
    started = Jobs(tmp_path_factory.mktemp("waiting"), forker)
    yield {
        "stamped": started.start(STAMPED, name="stamped"),
        "rank 0 only": started.start(RANK_0_ONLY, name="only"),
        "late rank 1": started.start(LATE_RANK_1, name="later"),
        "late rank 0": started.start(LIFE + LATE_RANK_0, name="late", variables=slurm),
    }
    started.bury()


def test_directories_named_by_each_ranks_clock(waiting):
    job = waiting["stamped"].succeeds()
    made = sorted(path.name for path in job.folder.glob("run*"))
    assert made == ["run0-12-00-00", "run1-12-00-00"]
    assert [curves(job, name)["loss"] for name in made] == [{1: 0.5}, {1: 10.5}]


def test_a_run_opened_on_rank_0_only(waiting):
    job = waiting["rank 0 only"].succeeds()
    assert curves(job)["train/loss"] == {1: 1, 2: 2, 3: 3}
    assert job.marked("flushed") == [1, 2, 3]
    assert job.marked("results") == [{"loss": 2}] * 2
    assert curves(job, "later")["loss"] == {1: 0.5}
    assert job.err == ""


def test_a_rank_that_opens_the_run_after_rank_0_has_its_result_is_warned(waiting):
    job = waiting["late rank 1"].succeeds()
    assert job.marked("results0") == job.marked("results1") == {"loss": 1}
    (warning,) = job.marked("warned1")
    assert "rank 0's values alone" in warning


SWEEP = """
from evbus.testing import CaptureSink

def trial(index):
    sink = CaptureSink()
    with start(f"trial{index}", sink, config={"index": index}, window=2) as run:
        run.print(f"trial {index} begins")
        steps = run.steps(range(4))
        for _ in steps:
            run.log({"loss": index, "note": evbus.Text("seen")})
        val = run.steps(range(2), split="val")
        for _ in val:
            run.log({"acc": index})
        assert (steps.result(), val.result()) == ({"loss": index}, {"acc": index})
    mark(f"media{index}", [row.step for row in sink.rows if row.media])

"""


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("trial(rank)", {"variables": slurm}),
        (
            "torch.multiprocessing.start_processes(trial, nprocs=2, start_method='fork')",
            {"ranks": 1, "variables": nothing},
        ),
    ],
    ids=["slurm", "spawn"],
)
def test_the_processes_of_a_sweep_are_independent(jobs, line, arguments):
    job = jobs.start(SWEEP + line, **arguments).succeeds()
    for index in range(2):
        directory = f"trial{index}"
        merged, log = curves(job, directory), job.log(directory)
        assert merged["train/loss"] == dict.fromkeys(range(1, 5), index)
        assert merged["val/acc"] == {4: index}
        assert job.read(directory).config == {"index": index}
        assert job.marked(f"media{index}") == [1, 2, 3, 4]
        assert f"trial {index} begins" in log
        lines = sorted(re.findall(r"\[\w+\] step \d", log))
        assert lines == ["[train] step 2", "[train] step 4", "[val] step 4"]
        described = json.loads((job.folder / directory / "run.json").read_text())
        assert "train/loss" in described["training"]["curves"]  # so a second try replaces this one
    assert job.err == ""


def test_a_flush_within_a_step_leaves_its_progress_line_whole(jobs):
    source = """
        with start(window=5) as run:
            for step in run.steps(range(1, 11)):
                run.log({"loss": 1.0})
                run.flush()
                run.log({"loss": 3.0})
        """
    job = jobs.start(source, 1, variables=slurm).succeeds()
    assert re.findall(r"\] step (\d+) +loss (\S+)", job.log()) == [("5", "2"), ("10", "2")]


def test_a_rank_that_waits_for_the_group_leaves_the_directory_to_a_late_rank_0(waiting):
    job = waiting["late rank 0"].succeeds()
    loss = job.read()["loss"]
    assert (loss.steps, loss.values) == ([1], [0.5])


def test_a_rank_that_the_job_lacks_is_refused(jobs):
    job = jobs.start("start(ranks=[0, 2])")
    for process in job.ranks:
        assert process.wait() == 1
        assert "ranks=[0, 2] names a rank that this job lacks; pass ranks 0 to 1" in process.err


def test_a_flush_on_each_side_of_a_barrier_saves_all_ranks_points(jobs):
    job = jobs.start("""
        init()
        run = start()
        for _ in range(3):
            batches = run.steps(range(4))
            for _ in batches:
                run.log({"loss": rank})
            if run.step == 4:
                batches.result()  # by now the ranks have found each other
                time.sleep(0.1)  # and rank 0 reads the store at its usual, slow pace again
        run.flush()
        dist.barrier()
        run.flush()
        if rank == 0:
            mark("saved", evbus.read("run")["train/loss"].values)
        dist.barrier()
    """).succeeds()
    assert job.marked("saved") == [0.5] * 12


def test_a_job_that_is_killed_while_its_first_rows_wait_can_be_resumed(jobs):
    job = jobs.start("""
        init()
        run = start()
        dist.barrier()
        for step in range(20 * (rank == 0)):
            run.count({"tokens": 8})
            run.log({"loss": 1}, step)
        run.flush()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert [process.wait() for process in job.ranks] == [-signal.SIGKILL] * 2
    with evbus.Run(job.folder / "run", sinks=[]) as run:
        for step in range(10, 15):
            run.count({"tokens": 8})
            run.log({"loss": 2}, step)
    assert job.read()["loss"].values == [1] * 10 + [2] * 5
