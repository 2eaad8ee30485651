"""An ordinary PyTorch training script, instrumented with evbus. Every rank runs the same code."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import evbus
from evbus._cli.demo.launch import Place

Loader = DataLoader[tuple[Tensor, ...]]

_DIGITS = Path(__file__).with_name("digits.csv.gz")  # see CREDIT.md
_HELD_OUT = 357


@dataclasses.dataclass(frozen=True)
class Config:
    epochs: int
    batch_size: int = 32  # over all ranks
    peak_lr: float = 3e-3
    weight_decay: float = 0.05
    channels: int = 32
    seed: int = 0


def train(directory: Path, config: Config, place: Place) -> Mapping[str, float]:
    """Train a digit classifier, record the run in `directory`, and return its last validation."""
    torch.manual_seed(config.seed + place.rank)  # DDP gives all ranks the weights of rank 0
    torch.set_num_threads(1)  # on a model this small, more threads mostly wait for each other
    train_loader, val_loader, sampler = loaders(config, place)
    total_steps = config.epochs * len(train_loader)
    model = network(config.channels).to(place.device)
    trained = DistributedDataParallel(model) if place.world > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, config.peak_lr, total_steps)

    with evbus.Run(directory, total_steps=total_steps, config=config) as run:
        if place.rank == 0:
            run.print(f"Training on {place}.")
        run.watch(model, optimizer)  # each layer's norms, and the time of each part of a step
        for epoch in range(config.epochs):
            sampler.set_epoch(epoch)
            model.train()
            for batch in run.steps(train_loader):
                images, labels = (part.to(place.device, non_blocking=True) for part in batch)
                logits = trained(images)
                loss = cross_entropy(logits, labels)
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                optimizer.zero_grad()
                # Tensors go in as they are, with no .item() and no all_reduce.
                lr = schedule.get_last_lr()[0]
                run.log({"loss": loss, "accuracy": accuracy(logits, labels), "lr": lr})
                schedule.step()

            model.eval()
            if place.world > 1:  # each rank's batch statistics have drifted in the last step
                for buffer in model.buffers():
                    distributed.broadcast(buffer, src=0)
            val = run.steps(val_loader, split="val")
            with torch.no_grad():
                for batch in val:
                    images, labels = (part.to(place.device, non_blocking=True) for part in batch)
                    logits = model(images)  # without DDP, so the ranks may differ in batches
                    loss = cross_entropy(logits, labels)
                    # The pass becomes one point, weighted by batch size over all ranks.
                    run.log({"loss": loss, "accuracy": accuracy(logits, labels)})
        return val.result()


def loaders(config: Config, place: Place) -> tuple[Loader, Loader, DistributedSampler[int]]:
    """This rank's share of the 8 by 8 images, scaled to [0, 1]: for training, and held out."""
    table = torch.from_numpy(np.loadtxt(_DIGITS, delimiter=",", dtype=np.int64))
    images, labels = table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1]
    train_set = TensorDataset(images[:-_HELD_OUT], labels[:-_HELD_OUT])
    val_set = TensorDataset(images[-_HELD_OUT:], labels[-_HELD_OUT:])
    sampler = DistributedSampler[int](train_set, place.world, place.rank, seed=config.seed)
    # A DistributedSampler would repeat images to make the shares equal, and so tilt the figures.
    val_share = range(place.rank, _HELD_OUT, place.world)
    size, pin = max(config.batch_size // place.world, 1), place.device.type == "cuda"
    return (
        DataLoader(train_set, size, sampler=sampler, pin_memory=pin),
        DataLoader(val_set, size, sampler=val_share, pin_memory=pin),
        sampler,
    )


def network(channels: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(1, channels),
        block(channels, channels),
        nn.MaxPool2d(2),
        block(channels, 2 * channels),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(2 * channels * 4 * 4, 10),
    )


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(dim=1) == labels).float().mean()
