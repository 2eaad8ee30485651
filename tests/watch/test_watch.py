"""`run.watch`, against norms that are computed by hand."""

import contextlib
import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import evbus
from evbus._cli import main
from tests.jobs import jobs, training_forker  # noqa: F401
from tests.watched import Net, at, batches, by_hand, close_to, loss_of, train


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason="the test uses a newer torch")


def alerts_of(run, tmp_path):
    run.close()
    return [alert.text for alert in evbus.read(tmp_path).alerts]


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_norms_are_of_the_accumulated_and_clipped_gradients(run, points, is_given, dtype):
    model, expected = Net().to(dtype), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer if is_given else None, every=2)
    loop = run.steps(batches(10), accumulate=2)
    for tokens in loop:
        loss_of(model, tokens).backward()
        if loop.is_boundary:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            expected[run.step] = by_hand(model)
            optimizer.step()
            optimizer.zero_grad()
    assert loop.result() == {}
    found = points(run)
    assert [*found["train/grad_norm_total"]] == [2, 4]
    assert [at(found, step) for step in (2, 4)] == [close_to(expected[step]) for step in (2, 4)]
    spans = {name: len(found[name]) for name in found if name.startswith("span/")}
    assert spans == {f"span/train/{n}": 5 for n in ("forward", "backward", "optimizer") if is_given}


def test_frozen_tied_sparse_and_unused_parameters_with_two_optimizers(run, points):
    model = Net()
    model.embed.sparse = True
    model.blocks[0].requires_grad_(False)
    model.blocks[2].linear.weight = model.blocks[1].linear.weight
    model.unused = nn.Linear(2, 2)
    model.head.double().register_forward_pre_hook(lambda _, x: x[0].double())
    dense = [p for p in model.parameters() if p is not model.embed.weight and p.requires_grad]
    optimizers = [torch.optim.SparseAdam([model.embed.weight]), torch.optim.SGD(dense, 0.1)]
    run.watch(model, optimizers, every=1, updates=True)
    for tokens in run.steps(batches(1)):
        loss_of(model, tokens).backward()
        expected, before = by_hand(model), copy.deepcopy(dict(model.named_parameters()))
        for optimizer in optimizers:
            optimizer.step()
    found = points(run)
    assert at(found, 1) == close_to(expected)
    assert at(found, 1, ["update"]) == close_to(
        {
            f"layers/update_ratio/{name}": ((p - before[name]).norm() / before[name].norm()).item()
            for name, p in model.named_parameters()
            if p.grad is not None and before[name].any()
        }
    )


def test_a_total_never_leaves_out_an_optimizer_that_stepped(run, points):
    """As in a WGAN, whose generator trains at every fifth step, from the first."""
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("critic", "generator")})
    critic, generator = (torch.optim.SGD(each.parameters(), 0.0) for each in model.values())
    run.watch(model, [critic, generator], every=4)
    model.critic.weight.grad, model.generator.weight.grad = torch.tensor([[[3.0]], [[4.0]]])
    for index in run.steps(range(17)):
        critic.step()
        if index % 5 == 0:
            generator.step()
    found = points(run)
    assert found["layers/grad_norm/generator.weight"] == {6: 4, 11: 4, 16: 4}
    assert found["train/grad_norm_total"] == {4: 3, 8: 3, 12: 3, 16: 5}


def test_a_nan_in_an_optimizer_that_is_measured_late_is_reported(run, tmp_path):
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "ab"})
    first, second = (torch.optim.SGD(each.parameters(), 0.0) for each in model.values())
    run.watch(model, [first, second], every=4)
    for index in run.steps(range(6)):
        model.a.weight.grad = torch.ones(1, 1)
        model.b.weight.grad = torch.full((1, 1), math.nan if index else 1.0)
        first.step()
        if index % 5 == 0:
            second.step()
    [said] = alerts_of(run, tmp_path)
    assert said.endswith("at step 6; it began in the gradients of b.weight")


@needs_torch("2.6")
@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled_and_a_skipped_step_is_no_alarm(
    run, points, tmp_path, fused, is_given
):
    model, expected = Net(), {}
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-14)
    run.watch(model, optimizer if is_given else None, every=1, activations="head")
    for tokens in run.steps(batches(3)):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, tokens)
        scaler.scale(loss).backward()
        scale = scaler.get_scale()
        expected[run.step] = {n: x / scale if "grad" in n else x for n, x in by_hand(model).items()}
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    found = points(run)
    assert not math.isfinite(expected[1]["train/grad_norm_total"])
    assert at(found, 1, ["grad_norm"]) == {}
    assert [at(found, step) for step in (2, 3)] == [close_to(expected[step]) for step in (2, 3)]
    assert alerts_of(run, tmp_path) == []


def keep_sums(block, x):
    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts(
            [torch.ops.aten.sum.default]
        )

    return checkpoint(lambda x: block(x) / x.sum(), x, use_reentrant=False, context_fn=contexts)


CALLS = {
    "plain": lambda block, x: block(x),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True),
    "selective": keep_sums,
}


@pytest.mark.parametrize("call", CALLS)
def test_activations_cover_the_step_and_training_is_the_same_to_the_bit(run, points, call):
    if call == "selective" and torch.__version__ < "2.6":
        pytest.skip("this torch has no selective checkpointing")

    def trained(prepare):
        model = Net(call=CALLS[call])
        optimizer = torch.optim.AdamW(model.parameters())
        prepare(model, optimizer)
        loop = run.steps(batches(8), accumulate=2)
        for tokens in loop:
            loss_of(model, tokens).backward()
            if loop.is_boundary:
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    model.eval()(tokens * 0)
                model.train()
        return [*model.parameters(), torch.get_rng_state()]

    def note(module, inputs, output):
        if module.training and torch._C._current_graph_task_id() == -1:
            outputs.setdefault(run.step + 4, []).append(output.detach().tolist())

    outputs = {}
    plain = trained(lambda model, _: model.blocks[1].register_forward_hook(note))
    watched = trained(lambda *both: run.watch(*both, every=2, activations="blocks.*", updates=True))
    assert all(map(torch.equal, plain, watched))
    found = points(run)
    assert {n.split("/")[2] for n in found if "activ" in n} == {f"blocks.{i}" for i in range(3)}
    whole = {step: torch.tensor(outputs[step]) for step in (6, 8)}
    rms = {step: each.square().mean().sqrt().item() for step, each in whole.items()}
    assert found["layers/activation_rms/blocks.1"] == close_to(rms)
    peaks = {step: each.abs().max().item() for step, each in whole.items()}
    assert found["layers/activation_max/blocks.1"] == peaks


def test_sampling_in_a_pause_is_no_part_of_the_step(clock, make_run, points):
    run, model = make_run(), nn.Sequential(nn.Identity(), nn.Linear(4, 1))
    model[0].register_forward_hook(lambda *_: clock.sleep(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=1, activations="0")
    for x in run.steps(torch.ones(2, 3, 4).unbind()):
        model(x).sum().backward()
        optimizer.step()
        with run.paused("sample"), torch.no_grad():
            model(100 * x)
    found = points(run)
    assert found["layers/activation_max/0"] == found["span/train/forward"] == {1: 1, 2: 1}


def test_work_before_and_after_the_steps_is_not_watched(run, points):
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    model, x = nn.Sequential(nn.Identity(), nn.Linear(4, 1)), torch.ones(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=1, activations="0")
    for _ in run.steps([x], split="lr_search"):
        step(100 * x)
    with run.paused("lr_search"):
        step(100 * x)
    for _ in run.steps([x]):
        step(x)
    with torch.no_grad():  # as `update_bn` does
        model(100 * x)
    found = points(run)
    assert found["layers/activation_max/0"] == {1: 1}
    assert found["layers/grad_norm/1.weight"] == {1: 6}


def test_an_output_that_cannot_be_read_gets_one_warning_and_an_empty_one_none(run, points):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.idle, self.sparse = nn.Linear(4, 1), nn.Identity(), nn.Identity()

        def forward(self, x):
            self.idle(x[:0]), self.sparse(x.to_sparse())
            return self.linear(x)

    def steps():
        for x in run.steps(torch.ones(3, 2, 4).unbind()):
            model(x).sum().backward()
            optimizer.step()

    model = Odd()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=1, activations="*")
    with pytest.warns(RuntimeWarning, match="cannot read the output of 'sparse'") as caught:
        steps()
    assert len(caught) == 1
    assert [name for name in points(run) if "rms" in name] == ["layers/activation_rms/linear"]


@pytest.mark.parametrize("step", [3, 5])
def test_the_alert_names_the_module_where_a_nan_began_at_any_step(run, tmp_path, step):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.blocks[1].linear.register_forward_hook(
        lambda _, __, output: output * math.nan if run.step == step else None
    )
    run.watch(model, optimizer, every=5, activations=["blocks.*", "head"])
    train(run, model, optimizer, 10)
    first, *later = alerts_of(run, tmp_path)
    assert first.startswith(f"train/loss became NaN at step {step}")
    assert first.endswith("; it began in the output of blocks.1")
    assert later
    assert all(f"at step {step}, it began in the output of blocks.1" in each for each in later)


@pytest.mark.parametrize(
    ("step", "ending"),
    [
        (
            2,
            "of 0, unless the last update broke the weights, as watch(every=1) would show",
        ),
        (4, "were already not finite; watch with every=1 to see where it begins"),
        (5, "it began in the gradients of 1.bias, 1.weight, 0.bias and 1 more"),
    ],
)
def test_a_nan_from_the_backward_pass_is_not_blamed_on_the_first_layer(run, tmp_path, step, ending):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=5, activations=["0", "1"])
    for _ in run.steps(range(6)):
        output = model(torch.ones(2)).sum()
        loss = (output * 0).sqrt() if run.step == step else output
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log({"loss": loss})
    assert alerts_of(run, tmp_path)[0].endswith(ending)


def test_large_finite_outputs_are_not_where_a_nan_began(run, tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 1))
    nn.init.ones_(model[1].weight)
    run.watch(model, every=5, activations=["0", "1"])
    for _ in run.steps(range(1)):
        run.log({"loss": model(torch.full((8,), 3e38)).sum()})
    assert alerts_of(run, tmp_path)[0].endswith("it began in the output of 1")


def test_show_gives_the_origins_step_if_the_loss_was_logged_later(run, tmp_path, capsys):
    model = nn.Sequential(nn.Identity())
    run.watch(model, activations=["0"])
    for _ in run.steps(range(4)):
        loss = model(torch.tensor(math.nan if run.step > 1 else 1.0))
        if run.step == 4:
            run.log({"loss": loss})
    run.close()
    assert main(["show", str(tmp_path)]) == 0
    assert "At step 2, it began in the output of 0." in " ".join(capsys.readouterr().out.split())


def test_show_leads_with_the_layer_where_the_run_diverged(run, tmp_path, capsys):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.blocks[1].linear.register_forward_hook(lambda _, __, output: output * math.nan)
    run.watch(model, optimizer, activations=["blocks.*"])
    train(run, model, optimizer, 10)
    run.close()
    assert main(["show", str(tmp_path)]) == 0
    lead = " ".join(capsys.readouterr().out.split()[:40])
    assert "did not recover. It began in the output of blocks.1." in lead


@pytest.mark.parametrize(
    ("every", "said"),
    [
        (3, "at step 3; it began in the gradients of blocks.1.linear.weight"),
        (4, "blocks.1.linear.weight were already not finite; watch with every=1"),
    ],
)
def test_else_it_names_the_parameters(run, tmp_path, every, said):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.blocks[1].linear.weight.register_hook(lambda g: g * math.inf if run.step == 3 else g)
    run.watch(model, optimizer, every=every)
    train(run, model, optimizer, 4)
    assert said in alerts_of(run, tmp_path)[0]


def test_a_layers_spike_is_no_alert(run, tmp_path):
    for step in range(200):
        value = 100 if step == 150 else 1 + step % 3 / 10
        run.log({"layers/grad_norm/head": value, "grad_norm": value})
    assert alerts_of(run, tmp_path) == ["grad_norm jumped from 1.2 to 100 at step 150"]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op.__name__.split(".")[0])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("depth", [1, 20])
def test_it_launches_a_few_operations_and_none_on_other_steps(run, depth):
    model, seen = Net(depth), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=2, updates=True)
    for tokens in run.steps(batches(2)):
        loss_of(model, tokens).backward()
        with Operations() as operations:
            optimizer.step()
        seen.append([op for op in operations.seen if op != "add_" and "record_func" not in op])
    norms = ["_foreach_norm", "stack"]
    assert seen == [[], [*norms, *norms, "_foreach_mul", "_foreach_sub_", *norms]]


def test_spans_are_timed_unless_the_program_has_its_own(clock, make_run, points):
    run, model = make_run(), Net()
    model.head.register_forward_hook(lambda *_: clock.sleep(1))
    model.embed.weight.register_hook(lambda _: clock.sleep(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: clock.sleep(4))
    run.watch(model, optimizer)
    for tokens in run.steps(batches(3)):
        with pytest.raises(IndexError):
            model(tokens + 99)
        loss = loss_of(model, tokens)
        clock.sleep(8)
        loss.backward()
        with run.span("optimizer"):
            optimizer.step()
            clock.sleep(16)
    found = points(run)
    for name, seconds in {"forward": 1, "backward": 2, "optimizer": 20}.items():
        assert found[f"span/train/{name}"] == dict.fromkeys((1, 2, 3), seconds)


def test_a_later_optimizer_of_the_model_is_timed_and_another_models_is_not(clock, make_run, points):
    class Slow(torch.optim.SGD):
        def step(self):
            clock.sleep(self.defaults["lr"])

    run, model = make_run(), Net()
    first, later = Slow(model.head.parameters(), 1), Slow(model.parameters(), 2)
    other = Slow(Net().parameters(), 4)
    run.watch(model, first)
    for optimizer in run.steps([first, later], size=1):
        optimizer.step()
        other.step()
    assert points(run)["span/train/optimizer"] == {1: 1, 2: 2}


def test_an_optimizer_that_steps_another_is_timed_as_a_whole(clock, make_run, points):
    class Outer(torch.optim.SGD):
        def step(self):
            clock.sleep(1)
            inner.step()
            clock.sleep(2)

    run, model = make_run(), Net()
    outer, inner = Outer(model.parameters(), 0.1), torch.optim.Adam(model.parameters())
    run.watch(model, outer)
    for _ in run.steps(range(2), size=1):
        outer.step()
    assert points(run)["span/train/optimizer"] == {1: 3, 2: 3}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_gradients_that_a_closure_makes_are_seen(clock, make_run, points, kind):
    run, model, expected = make_run(), Net(), []
    optimizer = kind(model.parameters(), 0.1)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, tokens)).backward()
        expected.append(by_hand(model))
        clock.sleep(1)
        return loss

    run.watch(model, optimizer, every=1)
    for tokens in run.steps(batches(1)):  # noqa: B007
        assert optimizer.step(closure=closure) > 0
    found = points(run)
    assert at(found, 1) == close_to(expected[0])
    assert found["span/train/optimizer"] == {1: 0}


def test_a_program_may_update_the_weights_itself(run, points):
    model = Net()
    run.watch(model, every=2)
    for tokens in run.steps(batches(2)):
        model.zero_grad()
        loss_of(model, tokens).backward()
        expected = by_hand(model)
        for parameter in model.parameters():
            parameter.data -= parameter.grad
    assert at(points(run), 2) == close_to(expected)


@pytest.mark.parametrize("is_given", [True, False])
def test_with_no_loop_every_counts_the_optimizers_steps(run, points, is_given):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer if is_given else None, every=3)
    for tokens in batches(7):
        (loss := loss_of(model, tokens)).backward()
        optimizer.step()
        run.log({"loss": loss})
    assert [*points(run)["train/grad_norm_total"]] == [2, 5]  # these count from 0


@pytest.mark.parametrize("is_given", [True, False])
def test_with_no_loop_watching_goes_on_under_a_new_optimizer(run, points, is_given):
    model = Net()
    optimizer, later = (torch.optim.SGD(model.parameters(), rate) for rate in (0.1, 0.01))
    run.watch(model, optimizer if is_given else None, every=3)
    for index, tokens in enumerate(batches(63)):
        (loss := loss_of(model, tokens)).backward()
        (optimizer if index < 4 else later).step()
        run.log({"loss": loss})
    assert [*points(run)["train/grad_norm_total"]] == [2, 55, 58, 61]


def test_with_no_loop_an_optimizer_that_steps_more_often_does_not_count(run, points):
    model = Net()
    once, often = (torch.optim.SGD(model.parameters(), 0.01) for _ in range(2))
    run.watch(model, [once, often], every=10)
    for tokens in batches(25):
        for optimizer in [once, *[often] * 5]:
            model.zero_grad()
            (loss := loss_of(model, tokens)).backward()
            optimizer.step()
        run.log({"loss": loss})
    assert [*points(run)["train/grad_norm_total"]] == [8, 9, 18, 19]  # one for each optimizer


@pytest.mark.parametrize("is_given", [True, False])
def test_steps_that_are_named_only_after_their_update_get_one_warning(run, is_given):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer if is_given else None, every=2)

    def train_and_log():
        for step, tokens in enumerate(batches(6), 1):
            (loss := loss_of(model, tokens)).backward()
            optimizer.step()
            run.log({"loss": loss}, step)

    with pytest.warns(RuntimeWarning, match=r"no loop .* run\.steps") as warned:
        train_and_log()
    assert len(warned) == 1


@pytest.mark.parametrize("way", ["set", "logged first", "logged after backward"])
def test_a_step_that_is_named_before_its_update_has_its_norms(run, points, way):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=2)
    for step, tokens in enumerate(batches(6), 1):
        if way == "set":
            run.step = step
        elif way == "logged first":
            run.log({"lr": 0.1}, step)
        (loss := loss_of(model, tokens)).backward()
        run.log({"loss": loss}, step)
        optimizer.step()
    assert [*points(run)["train/grad_norm_total"]] == [2, 4, 6]


@pytest.mark.filterwarnings("ignore:Lazy modules are a new feature")
def test_lazy_layers_are_watched_once_they_have_run(run, points):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(nn.ModuleDict({"used": model, "unused": nn.LazyLinear(1)}), optimizer, every=1)
    for x in run.steps([torch.ones(2, 3)]):
        model(x).sum().backward()
        weights = torch.cat([each.detach().flatten() for each in model.parameters()])
        optimizer.step()
    assert points(run)["train/weight_norm_total"] == {1: pytest.approx(weights.norm().item())}


def test_the_backward_pass_through_a_distribution_is_timed(run, points):
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Categorical(logits=super().forward(x)), None

    model = Policy(3, 2)
    run.watch(model, torch.optim.SGD(model.parameters(), 0.1))
    for x in run.steps([torch.ones(2, 3)]):
        model(x)[0].entropy().sum().backward()
    assert [*points(run)["span/train/backward"]] == [1]


@pytest.mark.parametrize("has_closure", [False, True])
def test_an_update_includes_what_a_subclass_does_round_its_parents_step(run, points, has_closure):
    class Halving(torch.optim.SGD):
        breaks = False

        def step(self, closure=None):
            if closure:
                closure()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            super().step()
            if self.breaks:
                raise MemoryError
            self.param_groups[0]["params"][0].data /= 2

    model = nn.Linear(3, 1, bias=False)
    torch.optim.SGD(model.parameters(), 0)  # torch now calls the hooks round the parent's step too
    optimizer = Halving(model.parameters(), 0.0)
    run.watch(model, optimizer, every=1, updates=True)
    for x in run.steps([torch.ones(2, 3)] * 3):
        model(x).sum().backward()
        optimizer.breaks = run.step == 2
        with contextlib.suppress(MemoryError):
            optimizer.step((lambda x=x: model(x)) if has_closure else None)
    found = points(run)
    assert found["layers/update_ratio/weight"] == pytest.approx({1: 0.5, 3: 0.5})
    assert found["layers/grad_norm/weight"] == pytest.approx({1: 1, 3: 1})


def test_updates_that_miss_the_multiples_are_still_watched(run, points):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=4, activations="head")
    for index, tokens in enumerate(run.steps(batches(10))):
        loss_of(model, tokens).backward()
        if index % 2 == 0:
            optimizer.step()
    assert [*points(run)["train/grad_norm_total"]] == [5, 9]


def test_copies_have_no_hooks_and_removing_leaves_none(run, points):
    def hooks_of(model):
        return [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]

    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    model[1].register_forward_hook(own_hook)
    optimizer, saved = torch.optim.SGD(model.parameters(), 0.1), io.BytesIO()
    handle = run.watch(model, optimizer, every=1, activations="*")
    train(run, model, optimizer, 1)
    torch.save((model, optimizer), saved)
    assert b"evbus" not in saved.getvalue()
    for copied in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert hooks_of(copied) == [0, 0, 1]
        train(run, copied, torch.optim.SGD(copied.parameters(), 0.1), 1)
    copy.deepcopy(handle).remove()
    train(run, model, optimizer, 1)
    handle.remove()
    handle.remove()
    assert hooks_of(model) == [0, 0, 1]
    train(run, model, optimizer, 1)
    run.watch(model, optimizer)
    found = points(run)
    assert hooks_of(model) == [0, 0, 1]
    assert [*found["layers/activation_max/0"]] == [*found["train/grad_norm_total"]] == [1, 4]


def own_hook(module, inputs, output):
    pass


def test_several_models_are_watched_as_one_container(run, points):
    models = nn.ModuleDict({"g": Net(1), "d": Net(1)})
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models.values()]
    run.watch(models["g"])
    with pytest.warns(RuntimeWarning, match="replaces the one that was watched"):
        run.watch(models, optimizers, every=1)
    for tokens in run.steps(batches(1)):
        sum(loss_of(each, tokens) for each in models.values()).backward()
        expected = by_hand(models)
        for optimizer in optimizers:
            optimizer.step()
    found = points(run)
    assert at(found, 1) == close_to(expected)
    assert "span/train/backward" in found


def test_a_failure_ends_the_watching_and_not_the_training(run, tmp_path, monkeypatch):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(torch, "_foreach_norm", lambda _: 1 / 0)
    run.watch(model, optimizer, every=1)
    train(run, model, optimizer)
    [said] = alerts_of(run, tmp_path)
    assert "watch ends here: ZeroDivisionError" in said


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"model": "net"}, TypeError, "cannot take a str"),
        ({"optimizer": 10}, TypeError, "optimizer is a int"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)], 0.1)}, ValueError, "none of the model's"),
        ({"every": 0}, ValueError, "every=0"),
        ({"activations": True}, TypeError, "activations=True"),
        ({"activations": ["head", "layers.*"]}, ValueError, r"'layers\.\*'.*'embed', 'blocks.0'"),
        ({"updates": "yes"}, TypeError, "updates='yes'"),
    ],
)
def test_a_bad_argument_raises_and_leaves_no_hook(run, arguments, error, said):
    model = Net()
    with pytest.raises(error, match=said):
        run.watch(**{"model": model, **arguments})
    assert not any(module._forward_hooks for module in model.modules())


ON_RANKS = """
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

class Collectives(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        assert "c10d" not in str(op) and "_local_scalar" not in str(op), op
        return op(*args, **(kwargs or {}))

def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "to_local") else tensor).detach().clone()

def shard(model):
    mesh = init_device_mesh("cpu", (world,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh, ignored_params={model[1].weight})

init()
for name, wrap in {"ddp": nn.parallel.DistributedDataParallel, "fsdp": shard}.items():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.LayerNorm(7), nn.Linear(7, 1))
    wrapped, expected = wrap(model), {}
    model[1].weight.register_hook(torch.ones_like)  # FSDP does not average this one
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with evbus.Run(name, sinks=[]) as run:
        run.watch(wrapped, optimizer, every=2, updates=True, activations="0")
        for x in run.steps(torch.randn(2, 2, 3, 4)[rank].unbind()):
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            before = {key: (whole(p), whole(p.grad)) for key, p in model.named_parameters()}
            with Collectives():
                optimizer.step()
        # On Python 3.14, Gloo can hang a script that ends right after a collective.
        after = {key: whole(p) for key, p in model.named_parameters()}
    for key, (weight, grad) in before.items():
        expected[f"layers/weight_norm/{key}"] = weight.norm().item()
        expected[f"layers/grad_norm/{key}"] = grad.norm().item()
        expected[f"layers/update_ratio/{key}"] = float((after[key] - weight).norm() / weight.norm())
    for index, kind in enumerate(["weight", "grad"]):
        flat = torch.cat([each[index].flatten() for each in before.values()])
        expected[f"train/{kind}_norm_total"] = flat.norm().item()
    mark(f"{name}{rank}", expected)
"""


@needs_torch("2.10")
def test_ddp_and_fsdp2_give_the_whole_norms_with_no_collective(jobs):  # noqa: F811
    job = jobs.start(ON_RANKS, ranks=2).succeeds()
    for name in ("ddp", "fsdp"):
        found = {n: dict(zip(s.steps, s.values, strict=True)) for n, s in job.read(name).items()}
        assert at(found, 2, ["_norm", "update"]) == close_to(job.marked(f"{name}0"))
        assert [*found["layers/activation_rms/0"]] == [2]
        assert [*found["span/train/backward"]] == [1, 2]


TENSOR_PARALLEL = """
import copy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

init()
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 1)), torch.randn(3, 4)
whole = copy.deepcopy(model)
plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (world,)), plan)
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
with evbus.Run("run", sinks=[]) as run:
    run.watch(model, optimizer, every=1, activations="*")
    for _ in run.steps([x], size=0 if rank else len(x)):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss})
loss = whole(x).square().mean()
loss.backward()
expected = {f"layers/activation_max/{i}": whole[: i + 1](x).abs().max().item() for i in range(3)}
norm = torch.cat([p.grad.flatten() for p in whole.parameters()]).norm().item()
mark(f"expected{rank}", expected | {"train/loss": loss.item(), "train/grad_norm_total": norm})
"""


@needs_torch("2.6")
def test_tensor_parallel_ranks_give_one_models_numbers(jobs):  # noqa: F811
    job = jobs.start(TENSOR_PARALLEL, ranks=2).succeeds()
    found = {name: series.values[0] for name, series in job.read("run").items()}
    expected = job.marked("expected0")
    assert {name: found[name] for name in expected} == close_to(expected)
    assert found["rate/train/samples"] * found["time/train/step"] == close_to(3)


STAGES = """
from torch import nn

init()
for name, layer, scale in [("named", rank, 1), ("unnamed", 0, 1 + rank), ("replicas", 0, 1)]:
    model = nn.ModuleDict({str(layer): nn.Linear(2, 1, bias=False)})
    nn.init.constant_(model[str(layer)].weight, scale)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with evbus.Run(name, sinks=[]) as run:
        run.watch(model, optimizer, every=1)
        for x in run.steps(torch.full((3, 1, 2), 1.0 + rank).unbind()):
            model[str(layer)](x).sum().backward()
            optimizer.step()
"""


def test_ranks_that_watch_different_weights_get_one_alert(jobs):  # noqa: F811
    job = jobs.start(STAGES, ranks=2).succeeds()
    for name in "named", "unnamed":
        (alert,) = job.read(name).alerts
        assert (alert.kind, alert.step) == ("rank_apart", 1)
        assert alert.text.startswith("ranks 0 and 1 watch different weights")
    assert not job.read("replicas").alerts


def test_the_time_of_measuring_counts_as_evbus_own(clock, make_run, monkeypatch):
    run, model, stack = make_run(), Net(), torch.stack
    monkeypatch.setattr(torch, "stack", lambda tensors: clock.sleep(100) or stack(tensors))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=2)
    for tokens in run.steps(batches(4)):
        loss_of(model, tokens).backward()
        optimizer.step()
    assert run.stats()["overhead_s"] == pytest.approx(400, abs=5)  # weights and gradients, twice


def test_a_containers_model_in_eval_mode_and_a_dry_run_are_left_out(run, points):
    model = nn.Sequential(nn.Identity(), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    run.watch(nn.ModuleDict({"g": model}), optimizer, every=1, activations=["g.0"])
    model(torch.full((1,), 50.0))
    for _ in run.steps(range(2)):
        model.train()(torch.ones(1)).backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(torch.full((1,), 100.0))
    found = points(run)["layers/activation_rms/g.0"]
    assert [found[1], found[2]] == [1, 1]


def test_a_masks_infinity_is_not_where_a_later_nan_began(run, tmp_path):
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.tensor([True, False]), -math.inf)

    model = nn.Sequential(Mask(), nn.Softmax(-1), nn.Linear(2, 1))
    run.watch(model, activations=["*"])
    for _ in run.steps(range(8)):
        if run.step == 5:
            model[2].bias.data.fill_(math.nan)
        run.log({"loss": model(torch.ones(2))})
    [said] = alerts_of(run, tmp_path)
    assert said.endswith("at step 5; it began in the output of 2")


def test_a_removed_watch_does_not_keep_its_model(run):
    model = nn.Sequential(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watch = run.watch(model, optimizer, every=1, activations=["0"], updates=True)
    for _ in run.steps(range(2)):
        model(torch.ones(1)).backward()
        optimizer.step()
    watch.remove()
    watch.remove()
    run.flush()
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None
