"""A small model for `run.watch`, and its norms by hand."""

import math

import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.drop = nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.linear(self.norm(x)).relu()) / x.square().sum()


class Net(nn.Module):
    def __init__(self, depth=3, call=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(5, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(8, 5)
        self.call = call

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def batches(count):
    return torch.randint(5, (count, 6), generator=torch.Generator().manual_seed(1)).unbind()


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens).float(), tokens.flip(0))


def train(run, model, optimizer, steps=4, before_backward=lambda: None):
    for tokens in run.steps(batches(steps)):
        loss = loss_of(model, tokens)
        before_backward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log({"loss": loss})


def by_hand(model):
    norms = {}
    for kind, read in {"weight": lambda p: p, "grad": lambda p: p.grad}.items():
        tensors = {name: read(p) for name, p in model.named_parameters() if read(p) is not None}
        each = {name: t.detach().to_dense().double().norm().item() for name, t in tensors.items()}
        norms |= {f"layers/{kind}_norm/{name}": norm for name, norm in each.items()}
        norms[f"train/{kind}_norm_total"] = math.hypot(*each.values())
    return norms


def at(found, step, kinds=("_norm/", "_norm_total")):
    names = [name for name in found if any(kind in name for kind in kinds)]
    return {name: found[name][step] for name in names if step in found[name]}


def close_to(expected):
    return pytest.approx(expected, rel=1e-5)
