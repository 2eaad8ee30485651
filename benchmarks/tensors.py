"""What tensors cost the host: in `log`, and in `watch`.

**Ten scalars.** Blocks of calls take turns with blocks of the bare torch calls that they need. A
figure is the median of the training thread's time per call, and a ratio is taken within each turn.
With no GPU, CPU tensors that claim to be on one take the device's path. That shows evbus's own
work, and nothing about a driver.

**Watching.** Each contender trains its own copy of a transformer on one token, so that its cost is
not lost in the noise of a long step. They take turns of ten steps, of which the last is watched. A
figure is the median difference from the copy that is not watched, with all threads counted. The
share of a run holds that against ten steps on a real batch.

Exits with 1 if a target is missed, or if a point is missing or wrong.
"""

import argparse
import copy
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from rich.text import Text
from torch import nn

import evbus
from benchmarks import display, readback, values
from benchmarks.contenders import WandB
from benchmarks.loops import in_turn
from benchmarks.results import Estimate
from benchmarks.targets import Target

_CALLS = 100  # in a block
_EVERY = 10
_LAYERS, _WORDS = 12, 1_000


@dataclass(frozen=True)
class Sizes:
    blocks: int
    turns: int
    width: int
    batch: tuple[int, int]  # sequences and tokens


FULL = Sizes(blocks=60, turns=50, width=256, batch=(8, 128))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tensors", description=__doc__)
    display.add_directory(parser, "50 MB")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    with (
        TemporaryDirectory(prefix="evbus-tensors-", dir=args.directory) as scratch,
        Path(scratch, "console.txt").open("w") as console,
        redirect_stdout(console),
        redirect_stderr(console),
    ):
        turns_us = time_calls(Path(scratch, "calls"), FULL)
        step_ms, added_ms = time_watching(Path(scratch), FULL)

    calls = display.table("Ten scalars: the call, µs", "")
    for title in turns_us[0]:
        calls.add_row(title, f"{median(us[title] for us in turns_us):.2f}")
    watching = display.table(f"Watching, with a {step_ms:.0f} ms step", "a watched step", "the run")
    shares = {title: 100 * turn / (_EVERY * step_ms) for title, (_, turn) in added_ms.items()}
    for title, (watched, _) in added_ms.items():
        watching.add_row(title, f"{watched:.2f} ms", f"{shares[title]:.2f}%")
    device = median(us["log, on the device"] / us["stack and two copies"] for us in turns_us)
    cpu = median(
        (us["log, CPU tensors"] - us[".item() on each"]) / us["log, floats"] for us in turns_us
    )
    watch = added_ms["watch"][0] / added_ms["bare foreach calls"][0]
    targets = [
        Target("device scalars, over the bare calls", _exactly(device), "at most", 2),
        Target("CPU tensors less their reading, over floats", _exactly(cpu), "at most", 2),
        Target("a watched step, over the bare calls", _exactly(watch), "at most", 1.5),
        Target("watch's share of the run", _exactly(shares["watch"]), "under", 1, "%"),
    ]
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    heading = Text(f"{display.machine()}. {where}; the watched model is on the CPU.\n")
    display.show([heading, calls, watching, display.targets_table(targets)])
    return 0 if all(target.verdict == "met" for target in targets) else 1


def _exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


def time_calls(directory: Path, sizes: Sizes) -> list[dict[str, float]]:
    on_cpu = {name: torch.tensor(value) for name, value in values.pool()[0].items()}
    floats = {name: value.item() for name, value in on_cpu.items()}
    has_gpu = torch.cuda.is_available()
    with evbus.Run(directory) as run:
        on_device = {name: value.cuda() if has_gpu else value for name, value in on_cpu.items()}
        slot = torch.empty(len(floats), pin_memory=has_gpu)

        def bare_copies() -> None:
            stacked = torch.stack([*on_device.values()])
            slot.copy_(stacked, True)
            slot.copy_(stacked, True)

        calls: dict[str, Callable[[], object]] = {
            "log, floats": lambda: run.log(floats),
            "log, CPU tensors": lambda: run.log(on_cpu),
            ".item() on each": lambda: [value.item() for value in on_cpu.values()],
            "log, on the device": lambda: run.log(on_device),
            "stack and two copies": bare_copies,
        }
        took = [dict.fromkeys(calls, 0.0) for _ in range(sizes.blocks)]
        for block in range(sizes.blocks):
            for title in in_turn([*calls], block):
                with _as_on_a_device() if "device" in title else nullcontext():
                    call, began = calls[title], time.thread_time()
                    for _ in range(_CALLS):
                        call()
                    took[block][title] = (time.thread_time() - began) / _CALLS * 1e6
                run.flush()
    history = evbus.read(directory)
    if any(history[name].values != [floats[name]] * 3 * _CALLS * sizes.blocks for name in floats):
        raise readback.ReadBackError("a logged tensor is missing or wrong")
    return took


@contextmanager
def _as_on_a_device() -> Iterator[None]:
    """With no GPU, every tensor claims to be on one meanwhile."""
    if torch.cuda.is_available():
        yield
        return
    empty = torch.empty
    with (
        mock.patch.object(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k)),
        mock.patch.multiple(torch.cuda, current_device=int, is_current_stream_capturing=bool),
        mock.patch.multiple(
            torch.Tensor, device=torch.device("cuda:0"), is_cpu=torch.Tensor.is_cuda
        ),
    ):
        yield


class _Training:
    def __init__(self, model: nn.Module, run: evbus.Run) -> None:
        self.model, self.run = model, run
        self.parameters: list[Any] = [*model.parameters()]
        self.optimizer = torch.optim.SGD(self.parameters, lr=1e-6)
        self.look: Callable[[], object] = lambda: None  # at a watched step

    def turn(self, tokens: torch.Tensor, steps: int = _EVERY) -> tuple[float, float]:
        """The CPU ms of the last step with the background's, and of all."""
        began, others = time.process_time(), time.process_time() - time.thread_time()
        for _ in self.run.steps([tokens] * steps):
            last = time.thread_time()
            self.optimizer.zero_grad(set_to_none=False)  # new memory would be most of the noise
            self.model(tokens).square().mean().backward()
            if self.run.step % _EVERY == 0:
                self.look()
            self.optimizer.step()
        self.run.flush()
        now = time.process_time()
        return 1e3 * (now - others - last), 1e3 * (now - began)

    def tensors(self) -> tuple[list[Any], list[Any]]:
        return self.parameters, [each.grad for each in self.parameters]

    @torch.no_grad()
    def bare_norms(self) -> None:
        for tensors in self.tensors():
            torch.stack(torch._foreach_norm(tensors))

    @torch.no_grad()
    def log_items(self) -> None:
        for family, tensors in zip(("weight", "grad"), self.tensors(), strict=True):
            self.run.log({f"{family}/{at}": each.norm().item() for at, each in enumerate(tensors)})


def time_watching(scratch: Path, sizes: Sizes) -> tuple[float, dict[str, tuple[float, float]]]:
    """A real step's ms, and what each contender adds to a watched step and to a turn."""
    torch.manual_seed(0)
    layer = partial(nn.TransformerEncoderLayer, sizes.width, 4, 4 * sizes.width, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(_WORDS, sizes.width),
        *(layer() for _ in range(_LAYERS)),
        nn.LayerNorm(sizes.width),
        nn.Linear(sizes.width, _WORDS),
    )
    titles = ["plain", "bare foreach calls", "watch", ".item() per tensor"]
    titles += ["wandb.watch"] * WandB.is_installed()
    with ExitStack() as stack:
        trainings = {
            title: _Training(copy.deepcopy(model), stack.enter_context(evbus.Run(scratch / title)))
            for title in titles
        }
        plain, bare, watched, by_hand, *peers = trainings.values()
        bare.look, by_hand.look = bare.bare_norms, by_hand.log_items
        watched.run.watch(watched.model, watched.optimizer, every=_EVERY)
        for peer in peers:
            wandb = WandB(scratch / "wandb")
            stack.callback(wandb.close)
            peer.look = wandb.watch(peer.model, _EVERY)
        took: dict[str, list[tuple[float, float]]] = {title: [] for title in titles}
        for turn in range(1 + sizes.turns):
            for title in in_turn(titles, turn):
                took[title].append(trainings[title].turn(torch.ones(1, 1, dtype=torch.long)))
        batch = torch.randint(_WORDS, sizes.batch)
        step_ms = median(plain.turn(batch, 1)[1] for _ in range(5))

    history = evbus.read(scratch / "watch")
    for name, parameter in watched.model.named_parameters():
        found = history[f"layers/grad_norm/{name}"].values
        assert parameter.grad is not None
        wanted = parameter.grad.double().norm().item()
        if len(found) != 1 + sizes.turns or not math.isclose(found[-1], wanted, rel_tol=1e-4):
            raise readback.ReadBackError(f"the gradient norm of {name} is missing or wrong")

    def added(title: str, part: int) -> float:
        pairs = zip(took[title][1:], took["plain"][1:], strict=True)
        return median(own[part] - base[part] for own, base in pairs)

    return step_ms, {title: (added(title, 0), added(title, 1)) for title in titles[1:]}


if __name__ == "__main__":
    sys.exit(main())
