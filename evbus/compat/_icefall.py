"""icefall's small utilities. Each imports torch when it is called."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from evbus._core import checks
from evbus._values import scalars

if TYPE_CHECKING:
    import torch


def accuracy(
    output: torch.Tensor,
    target: torch.Tensor,
    topk: Iterable[int] = (1,),
    *,
    ignore_index: int = -100,
) -> list[torch.Tensor]:
    """For each k, the percentage of targets among the k highest scores. It never waits.

    Soft labels stand for their likeliest class. With no target to count, the result is NaN.
    """
    if not isinstance(topk, Iterable) or not (ks := list(topk)):
        raise TypeError(f"topk={topk!r} lists no k; pass a tuple such as (1, 5)")
    ks = [checks.whole("topk", k, least=1) for k in ks]
    if output.ndim != 2:
        raise ValueError(
            f"output has shape {tuple(output.shape)}; pass (batch, classes), "
            "as with output.flatten(0, -2) and target.flatten()"
        )
    batch, classes = output.shape
    if classes > 1 and target.shape == output.shape:
        target = target.float().argmax(1)
    if target.numel() != batch:
        raise ValueError(
            f"target has shape {tuple(target.shape)}; pass ({batch},) for class indices, "
            f"or ({batch}, {classes}) for soft labels"
        )
    target = target.reshape(batch, 1)
    # A narrow dtype would wrap the index around: -100 is class 156 in uint8.
    counted = target.long() != ignore_index
    hits = (output.detach().topk(min(max(ks), classes), dim=1).indices == target) & counted
    total = counted.sum()
    return [hits[:, :k].sum().float() * 100.0 / total for k in ks]


def reduce_tensor(tensor: Any, *, n: Any = None) -> torch.Tensor:
    """The mean over the default group's ranks, detached. With no group, this rank's value.

    With `n`, each rank's value has that weight. Floats keep their dtype, and all else gives
    float64. It is a collective: every rank must call it, and either all pass `n` or none.
    """
    import torch
    import torch.distributed as dist

    has_group = dist.is_available() and dist.is_initialized()
    if not isinstance(tensor, torch.Tensor):
        needs_cuda = has_group and dist.get_backend() == "nccl"
        try:
            tensor = torch.tensor(tensor, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError):
            raise TypeError(
                f"tensor={scalars.brief(tensor)} is not numeric; pass a tensor or a number"
            ) from None
        tensor = tensor.cuda() if needs_cuda else tensor
    if isinstance(n, torch.Tensor) and n.numel() == 1:
        n = n.detach()
    elif n is not None:
        n = scalars.weight(n)

    # One dtype on every rank, whatever each passed, and one in which a sum does not overflow.
    widest = torch.float32 if tensor.device.type == "mps" else torch.float64
    flat = tensor.detach().reshape(-1).to(torch.promote_types(tensor.dtype, widest), copy=True)
    if n is not None:
        weight = n.to(flat).reshape(1) if isinstance(n, torch.Tensor) else flat.new_full((1,), n)
        flat = torch.cat([(flat * weight).masked_fill(weight == 0, 0), weight])
    if has_group:
        dist.all_reduce(flat)
    ranks = dist.get_world_size() if has_group else 1
    mean: torch.Tensor = flat / ranks if n is None else flat[:-1] / flat[-1]
    keeps_dtype = tensor.is_floating_point() or tensor.is_complex()
    return mean.reshape(tensor.shape).to(tensor.dtype if keeps_dtype else widest)


def fix_random_seed(random_seed: int, rank: int = 0) -> None:
    """Seed `random`, NumPy and torch, on every device, with `random_seed + rank`."""
    import numpy as np
    import torch

    seed = checks.whole("random_seed", random_seed, least=0) + checks.whole("rank", rank, least=0)
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))  # it takes 32-bit words
    torch.manual_seed(seed)
