"""Calls inside `torch.compile`: no graph break, no recompile, and no change to the result."""

import copy
import math
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import evbus
from evbus._loop import compiling
from evbus.testing import CaptureSink
from tests.watched import Net, at, batches, by_hand, close_to, loss_of

CAN_RECORD = compiling._keeps_operators()
needs_2_6 = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="a documented limit of older torch"
)
records = pytest.mark.skipif(not CAN_RECORD, reason="this torch is too old to record in a graph")

traces_hooks = pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo refuses the hook")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(compiling, "_said", set())
    torch._dynamo.reset()


def test_spans_leave_one_graph_and_warn_once(run, points):
    @evbus.timed
    def double(x):
        return x * 2

    @run.batch(split="inner")
    def negate(x):
        return -x

    def model(x):
        with run.span("a"), run.paused("b"), run.batch(), evbus.span("c"):
            run.print("inside")
            return negate(double(x)) + 1

    counter = CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    with pytest.warns(RuntimeWarning, match="record nothing") as caught:
        compiled(torch.ones(2))
    for _ in run.steps(range(4)):
        with run.span("outside"):
            run.log({"out": compiled(torch.ones(2)).sum()})
    assert sum("record nothing" in str(each.message) for each in caught) == 1
    got = points(run)
    assert compiled(torch.ones(2)).tolist() == [-1, -1]  # with no run open any more
    assert counter.frame_count == 1
    assert got["train/out"] == {1: -2, 2: -2, 3: -2, 4: -2}
    assert [name for name in got if not name.startswith(("time/train", "train/out"))] == [
        "span/train/outside"
    ]


@needs_2_6
def test_events_can_be_made_in_a_whole_graph(run):
    def model(x):
        run.publish(evbus.StepStart(step=1, time=1.0))
        run.publish(evbus.Metric(values={"x": x}, time=1.0))
        run.publish(evbus.BatchEnd(step=1, time=1.0))
        return x + 1

    with pytest.warns(RuntimeWarning, match="record nothing"):
        assert torch.compile(model, backend="eager", fullgraph=True)(torch.ones(())) == 2


class Block(nn.Module):
    def __init__(self, run, meter):
        super().__init__()
        self.run, self.meter, self.scale = run, meter, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        y = x * self.scale
        evbus.log({"aux": y.mean(), "deep": {"half": 0.5, "none": None}}, n=x.shape[0])
        self.run.log({"load": evbus.Vector(y[:2], ["a", "b"])}, reduce="max")
        for _ in range(2):
            self.run.count({"twice": x.sum()})
        evbus.count({"tokens": x.numel()})
        self.meter.update(y.mean(), x.shape[0])
        return y.sin()


def reentrant(block, x):
    return checkpoint(block, x.requires_grad_(), use_reentrant=True)


WRAPPERS = {
    "plain": lambda block, compile: compile(block),
    "checkpoint inside": lambda block, compile: compile(
        lambda x: checkpoint(block, x, use_reentrant=False)
    ),
    "checkpoint outside": lambda block, compile: partial(
        checkpoint, compile(block), use_reentrant=False
    ),
    "reentrant": lambda block, compile: partial(reentrant, compile(block)),
}
# EVBUS_TEST_BACKEND=inductor takes minutes, and needs a C++ compiler.
BACKEND = os.environ.get("EVBUS_TEST_BACKEND", "aot_eager")


@records
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_log_and_count_record_once_for_each_forward_pass(run, points, wrapper):
    counter, meter = CompileCounterWithBackend(BACKEND), evbus.AverageMeter()
    block, sizes = Block(run, meter), [3, 5, 4, 4]
    compile_whole = torch.compile(backend=counter, fullgraph=True, dynamic=True)
    compiled = WRAPPERS[wrapper](block, compile_whole)
    for size in run.steps(sizes, accumulate=2):
        compiled(torch.full((size,), float(size))).sum().backward()
    got = points(run)
    assert (meter.count, meter.sum) == (16, 132)
    assert block.scale.grad.item() == pytest.approx(sum(n * n * math.cos(2 * n) for n in sizes))
    compiled(torch.ones(7))  # with no run open any more
    assert counter.frame_count == 1 + (wrapper == "reentrant")  # which first runs with no gradients
    assert {name: got[name] for name in got if name.startswith("train/")} == {
        "train/aux": {1: 8.5, 2: 8},
        "train/deep/half": {1: 0.5, 2: 0.5},
        "train/load/a": {1: 10, 2: 8},
        "train/load/b": {1: 10, 2: 8},
        "train/twice": {1: 68, 2: 64},
        "train/tokens": {1: 8, 2: 8},
    }


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("add", [evbus.count, partial(evbus.log, reduce="sum")])
def test_a_sum_that_eager_checkpointing_doubles_gets_one_warning(run, add, use_reentrant):
    def block(x):
        add({"tokens": 4})
        return x.sin().sin()

    def train():
        for _ in run.steps(range(3)):
            x = torch.ones(2, requires_grad=True)
            checkpoint(block, x, use_reentrant=use_reentrant).sum().backward()

    with pytest.warns(RuntimeWarning, match="'train/tokens' is added to again") as caught:
        train()
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # as Dynamo does
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=traces_hooks)])
def test_a_call_in_a_backward_pass_is_no_repeat(run, points, is_compiled):
    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            evbus.count({"way": {"forward": 1}})
            return x * 1

        @staticmethod
        def backward(_, gradient):
            evbus.count({"way": {"backward": gradient.sum()}})
            return gradient

    def step(x):
        y = Noted.apply(x)
        y.register_hook(lambda gradient: evbus.log({"hook": gradient.max()}))
        return (3 * y).sum()

    if is_compiled:
        step = torch.compile(step, backend=BACKEND, fullgraph=True)
    for _ in run.steps(range(2)):
        step(torch.ones(2, requires_grad=True)).backward()
    got = points(run)
    assert [got[f"train/{name}"] for name in ("way/forward", "way/backward", "hook")] == [
        {1: value, 2: value} for value in (1, 6, 3)
    ]


@records
def test_a_graph_break_among_the_arguments_loses_nothing(make_run):
    def step(x):
        run.log({"x": x.sum().item()}, split="own")
        run.count({"tokens": int(x.max().item())})
        run.log({"sum": x.sum(), "spread": evbus.Histogram(x), "seen": evbus.Image(x)})
        evbus.log({"heard": evbus.Audio(x, 8_000), "said": evbus.Text("hello")})
        return x + 1

    compiled = torch.compile(step, backend=BACKEND)
    with make_run(None, sinks=[sink := CaptureSink()]) as run:
        for x in run.steps(torch.arange(1.0, 3).view(2, 1, 1).unbind()):
            compiled(x)
    for name in ("own/x", "train/tokens", "train/sum"):
        assert sink.points(name) == {1: 1, 2: 2}
    assert [[*sink.media(name)] for name in ("train/spread", "train/seen")] == [[1, 2]] * 2
    assert [[*sink.media(name)] for name in ("train/heard", "train/said")] == [[1, 2]] * 2


@records
def test_a_subclass_changes_a_call_once(tmp_path):
    class Prefixed(evbus.Run):
        __hash__ = None

        def log(self, values):
            super().log({f"my_{name}": value for name, value in values.items()})

    def step(x):
        run.log({"x": x.sum()})
        return x + 1

    with Prefixed(tmp_path, sinks=[]) as run:
        torch.compile(step, backend=BACKEND, fullgraph=True)(torch.ones(2))
    assert list(evbus.read(tmp_path)) == ["my_x"]


@records
def test_new_runs_meters_steps_and_floats_are_not_compiled_again(make_run):
    def step(run, meter, x, number, rate):
        run.log({"x": x.sum(), "rate": rate}, number)
        meter.update(x.sum())
        return x + 1

    counter, runs = CompileCounterWithBackend(BACKEND), []
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for number in range(3, 7):
        meter, sink = copy.deepcopy(evbus.AverageMeter()), CaptureSink()
        with make_run(None, sinks=[sink]) as run:
            compiled(run, meter, torch.ones(2), number, 0.1 * number)
        runs.append(run)
        assert (sink.points("x"), sink.points("rate")) == ({number: 2}, {number: 0.1 * number})
        assert meter.sum == 2
    assert counter.frame_count == 1
    other, own = CaptureSink(), CaptureSink()
    with make_run(None, sinks=[other]), make_run(None, sinks=[own]) as run:
        compiled(runs[-1], meter, torch.ones(2), 2, 0.5)
        compiled(run, meter, torch.ones(2), 3, 0.5)
    assert (other.points("x"), own.points("x")) == ({}, {3: 2})


@records
def test_a_bad_value_is_rejected_as_it_is_outside(run, points):
    def step(x):
        run.log({"text": "a", "many": x, "set": {1}, "fine": x.sum()})
        return x + 1

    with pytest.warns(RuntimeWarning) as caught:
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(2))
    assert [str(each.message).split("'")[1] for each in caught] == ["text", "many", "set"]
    assert points(run) == {"fine": {0: 2}}


@pytest.mark.parametrize("where", ["an old torch", pytest.param("a CUDA graph", marks=records)])
def test_where_it_cannot_record_it_warns_once(run, points, monkeypatch, where):
    meter, counter = evbus.AverageMeter(), CompileCounter()

    @torch.compile(backend=counter, fullgraph=True)
    def step(x):
        run.log({"x": x.sum()})
        evbus.count({"tokens": 1})
        meter.update(x.sum())
        return x + 1

    def train():
        for _ in run.steps(range(3)):
            step(torch.ones(2))

    with monkeypatch.context() as patch:
        if where == "an old torch":
            patch.setattr(compiling, "_keeps_operators", lambda: False)
        else:
            step(torch.ones(2))
            meter.reset()
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.warns(RuntimeWarning, match="record nothing") as caught:
            train()
    assert len([each for each in caught if "evbus" in str(each.message)]) == 1
    assert (counter.frame_count, meter.count) == (1, 0)
    assert not [name for name in points(run) if name.startswith("train/")]


@needs_2_6
def test_a_meter_breaks_the_graph_where_that_is_the_only_way_to_count(monkeypatch):
    monkeypatch.setattr(compiling, "_keeps_operators", lambda: False)
    meter = evbus.AverageMeter()

    @torch.compile(backend="eager")
    def step(x):
        meter.update((x * 2).sum(), 3)
        return x + 1

    step(torch.ones(2)), step(torch.zeros(2))
    assert (meter.sum, meter.count) == (12, 6)


@records
def test_an_exported_model_has_nothing_of_evbus(run):
    exported = torch.export.export(Block(run, evbus.AverageMeter()), (torch.ones(2),), strict=True)
    assert "evbus" not in str([node.target for node in exported.graph.nodes])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, for a block's input
@needs_2_6
@pytest.mark.parametrize("how", ["first", "later", "blocks", "step"])
def test_a_compiled_model_is_watched_with_one_graph_and_trains_the_same(run, points, how):
    def trained(watch):
        torch._dynamo.reset()
        model, counter = Net(2), CompileCounterWithBackend(BACKEND)
        optimizer = torch.optim.AdamW(model.parameters())
        compile_whole, called = partial(torch.compile, backend=counter, fullgraph=True), model
        if how == "first":
            called = compile_whole(model)
        watch(called, optimizer)
        if how == "later":
            called = compile_whole(model)
        if how == "blocks":
            for block in model.blocks:
                block.compile(backend=counter, fullgraph=True)
        loss = compile_whole(loss_of) if how == "step" else loss_of
        for tokens in run.steps(batches(4)):
            loss(called, tokens).backward()
            expected = by_hand(model)
            optimizer.step()
            optimizer.zero_grad()
        assert counter.frame_count == 1
        return [*model.parameters()], expected

    plain, _ = trained(lambda *_: None)
    patterns = ["blocks.*", "*.linear"] if CAN_RECORD else []
    watched, expected = trained(partial(run.watch, every=2, activations=patterns))
    assert all(map(torch.equal, plain, watched))
    found = points(run)
    assert at(found, 8) == close_to(expected)
    measured = [[*found[name]] for name in found if "activation_rms" in name]
    assert measured == [[6, 8]] * 2 * len(patterns)
    assert ("span/train/backward" in found) == (how != "step")


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@records
def test_a_block_that_gets_an_unwatched_ones_code_gets_a_warning_whose_advice_works(run, points):
    def train():
        torch._dynamo.reset()
        model = Net(2)
        optimizer = torch.optim.AdamW(model.parameters())
        for block in model.blocks:
            block.compile(backend=BACKEND, fullgraph=True)
        watch = run.watch(model, optimizer, every=2, activations=["blocks.1.linear", "head"])
        for tokens in run.steps(batches(6)):
            loss_of(model, tokens).backward()
            optimizer.step()
        watch.remove()

    with pytest.warns(RuntimeWarning, match="no output of 'blocks.1.linear'.*hook_guards = False"):
        train()
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        train()
    assert [*points(run)["layers/activation_rms/blocks.1.linear"]] == [8, 10, 12]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_watched_model_can_be_traced(run):
    model, x = nn.Sequential(nn.Linear(2, 1)), torch.ones(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, activations=["0"])
    for _ in run.steps(range(10)):
        model(x).sum().backward()
        optimizer.step()
    assert torch.equal(torch.jit.trace(model.eval(), x)(x), model(x))


@needs_2_6
def test_activations_inside_torch_func_get_one_warning(run):
    model = nn.Sequential(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=1, activations=["0"])

    def loss(weights):
        return torch.func.functional_call(model, weights, torch.ones(2)).sum()

    def train():
        for _ in run.steps(range(3)):
            for name, gradient in torch.func.grad(loss)(dict(model.named_parameters())).items():
                model.get_parameter(name).grad = gradient.detach()
            optimizer.step()

    with pytest.warns(RuntimeWarning, match="outside torch.func") as caught:
        train()
    assert len(caught) == 1


@records
def test_a_value_that_is_being_exported_is_rejected_for_what_it_is(run):
    class Logging(nn.Module):
        def forward(self, x):
            evbus.log({"x": x.sum()})
            return x + 1

    with pytest.warns(RuntimeWarning, match="outside any vmap, trace or export"):
        torch.export.export(Logging(), (torch.ones(2),), strict=False)


@pytest.mark.filterwarnings("ignore:evbus.*record nothing")
def test_a_decorator_around_timed_is_still_traced(run):
    @torch.no_grad()
    @evbus.timed
    def forward(x):
        return x * 2

    compiled = torch.compile(lambda x: forward(x), backend="eager", fullgraph=True)
    assert not compiled(torch.ones(2, requires_grad=True)).requires_grad


@pytest.mark.filterwarnings("ignore:evbus.*record nothing")
def test_timed_works_on_either_side_of_compile(run, points):
    counter = CompileCounter()
    compile_whole = torch.compile(backend=counter, fullgraph=True)
    outside = evbus.timed("outside")(compile_whole(lambda x: x + 1))
    inside = compile_whole(evbus.timed("inside")(lambda x: x * 3))
    for _ in run.steps(range(3)):
        assert inside(outside(torch.ones(1))).item() == 6
    assert counter.frame_count == 2
    assert len(points(run)["span/train/outside"]) == 3


def test_calls_in_a_frame_that_fell_back_to_eager_record_and_are_not_compiled(run, points):
    def forward(x):
        return x * 2

    def epoch(x):
        for i in run.steps(range(12)):
            with run.span("forward"):
                y = forward(x)
            run.log({"y": y.sum() + i})
            evbus.count({"tokens": y.sum()})

    counter = CompileCounter()
    torch._dynamo.utils.counters.clear()
    torch.compile(torch.compiler.disable(epoch, recursive=False), backend=counter)(torch.ones(2))
    assert counter.frame_count == 1  # `forward`
    assert not torch._dynamo.utils.counters["graph_break"]
    got = points(run)
    assert got["train/y"] == {i + 1: 4 + i for i in range(12)}
    assert len(got["span/train/forward"]) == len(got["train/tokens"]) == 12


@pytest.mark.filterwarnings("ignore:evbus.*record nothing")
def test_a_whole_loop_inside_compile_still_counts_its_steps(run, points):
    def epoch(x):
        for _ in run.steps(range(12)):
            with run.span("forward"):
                x = x + 1
            run.log({"x": x.sum()})
        return x

    assert torch.compile(epoch, backend="eager")(torch.zeros(1)).item() == 12
    assert points(run)["train/x"] == {step: step for step in range(1, 13)}
