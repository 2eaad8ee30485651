"""A sweep of twelve small trainings, of which one diverges and one crashes.

    python examples/sweep.py
    evbus ls runs/sweep --sort val/loss
    evbus report runs/sweep

Halfway through the last training, the script runs the second of these commands itself.
"""

import math
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import evbus

USUAL = {"lr": 0.1, "width": 32, "batch_size": 64, "weight_decay": 0.001, "epochs": 12}
TRIALS = {
    **{f"lr{lr}-w{w}": {"lr": lr, "width": w} for lr in (0.003, 0.03, 0.3) for w in (8, 16, 64)},
    "lr5000": {"lr": 5000.0},  # far too high, so the loss turns NaN
    "batch73": {"batch_size": 73},  # leaves a last batch of one sample, which BatchNorm refuses
    "usual": {},
}


def sweep(folder: Path, halfway: Callable[[], object]) -> None:
    """Train each of the trials. `halfway` is called while the last one is still running."""
    torch.set_num_threads(1)
    for name, changes in TRIALS.items():
        with suppress(ValueError):  # the run has recorded its crash, and the sweep goes on
            train(folder / name, USUAL | changes, halfway if name == "usual" else None)


def train(directory: Path, config: dict, halfway: Callable[[], object] | None) -> None:
    torch.manual_seed(0)
    (x, y), (val_x, val_y) = spirals(512), spirals(512)
    size, width = config["batch_size"], config["width"]
    batches = list(zip(x.split(size), y.split(size), strict=True))
    model = nn.Sequential(
        *(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)),
    )
    optimizer = torch.optim.SGD(
        model.parameters(), config["lr"], momentum=0.9, weight_decay=config["weight_decay"]
    )

    steps = config["epochs"] * len(batches)
    with evbus.Run(directory, config=config, total_steps=steps, sinks=[]) as run:
        for epoch in range(1, config["epochs"] + 1):
            model.train()
            for points, labels in run.steps(batches):
                loss = nn.functional.cross_entropy(model(points), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log({"loss": loss})

            model.eval()
            with torch.no_grad():
                for points, labels in run.steps([(val_x, val_y)], split="val"):
                    logits = model(points)
                    loss = nn.functional.cross_entropy(logits, labels)
                    run.log({"loss": loss, "acc": (logits.argmax(1) == labels).float().mean()})

            if halfway and epoch == config["epochs"] // 2:
                with run.paused("looking"):
                    run.flush()
                    halfway()


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy points on three spiral arms, and the arm that each is on."""
    arms, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 5 * radius + arms * 2 * math.pi / 3 + 0.35 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arms


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sweep")
    ls = [sys.executable, "-m", "evbus", "ls", folder, "--sort", "val/loss"]
    sweep(folder, halfway=lambda: subprocess.run(ls, check=False))
