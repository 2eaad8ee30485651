"""A DTensor's scalar with no collective: this rank's part, and how the ranks' parts merge."""

from __future__ import annotations

import math
import sys
from typing import Any, Final, NamedTuple

from evbus._values.scalars import NotScalar

_FIX: Final = "log its .full_tensor(), on every rank"


class Part(NamedTuple):
    tensor: Any
    scale: float = 1.0
    across: str | None = None  # None if the tensor is the whole value


def local_part(dtensor: Any, reduce: str, across: str, *, merges_all_ranks: bool) -> Part:
    """Merged by its own rule, it gives what `full_tensor()` on every rank would by `across`."""
    # In this order: from torch 2.14, even detaching a partial norm reduces it over the ranks.
    mesh, local = dtensor.device_mesh, dtensor.to_local().detach()
    if mesh.get_coordinate() is None:
        raise NotScalar("this rank is outside the DTensor's mesh; log it on the mesh's ranks only")
    split = [
        (_operation(placement), mesh.size(dimension))
        for dimension, placement in enumerate(dtensor.placements)
        if mesh.size(dimension) > 1 and not placement.is_replicate()
    ]
    if not split:
        return Part(local)
    if not merges_all_ranks:
        raise NotScalar(
            f"this rank has only part of the DTensor, and the run does not merge all ranks; {_FIX}"
        )

    operations = {operation for operation, _ in split}
    world = sys.modules["torch"].distributed.get_world_size()
    is_shared = mesh.size() == world  # else each group of ranks has a value of its own
    copies = world / math.prod(size for _, size in split)  # of each part
    total = world if across == "sum" else 1  # any other rule leaves equal values as they are
    if operations <= {"sum", "avg"} and reduce in ("mean", "sum", "last"):
        summed = math.prod(size for operation, size in split if operation == "sum")
        if is_shared:  # a sum, so that the ranks' weights cannot tilt it
            return Part(local, total * summed / world, "sum")
        if across in ("mean", "sum"):
            return Part(local, summed, across)
    for extreme in ("min", "max"):
        commutes = operations == {extreme} and reduce in ("mean", "last", extreme)
        if commutes and (is_shared or across == extreme):
            return Part(local, total, extreme)
    if operations == {"norm"} and reduce in ("mean", "last") and is_shared:
        return Part(local, total / math.sqrt(copies), "norm")
    raise NotScalar(
        f"the parts of a DTensor placed as {dtensor.placements} cannot be merged with "
        f"reduce={reduce!r} and across={across!r}; {_FIX}"
    )


def _operation(placement: Any) -> str:
    if hasattr(placement, "norm_type"):  # whose `reduce_op` says "sum" whatever the norm
        by_order = {1: "sum", 2: "norm", math.inf: "max", -math.inf: "min"}
        return by_order.get(placement.norm_type, "other")
    return str(placement.reduce_op) if type(placement).__name__ == "Partial" else "other"
