"""DTensor scalars on four real ranks, against `full_tensor()`."""

import pytest
import torch

from tests.jobs import forker, jobs  # noqa: F401

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="in 2.5, the reference fails")

PROGRAM = """
import warnings
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

class NoCollective(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in str(op):
            collectives.append(str(op))
        return op(*args, **(kwargs or {}))

init()
collectives, grid = [], init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
def placed(local, *placements, mesh=grid):
    return DTensor.from_local(torch.tensor(local), mesh, placements, run_check=False)

vector = placed([rank + 1.0, -2.0 * rank], Shard(0), Shard(0))
copied = placed([rank % 2 + 3.0, 1.0], Replicate(), Shard(0))
values = {
    "replicated": placed(5.0, Replicate(), Replicate()),
    "sum": vector.sum(), "mean": vector.mean(), "max": vector.max(), "min": vector.min(),
    "norm": torch.linalg.vector_norm(vector), "norm1": torch.linalg.vector_norm(vector, 1),
    "copied_sum": copied.sum(), "copied_norm": torch.linalg.vector_norm(copied),
    "mixed": placed(rank + 1.0, Partial("avg"), Partial("sum")),
}
loads = placed([rank + 1.0, 2.0], Partial("sum"), Partial("sum"))
in_group = placed(rank + 1.0, Partial("sum"), mesh=grid["tp"])
cubic = torch.linalg.vector_norm(vector, 3)
with NoCollective():
    whole = {name: value.full_tensor().item() for name, value in values.items()}
assert collectives
collectives.clear()

with evbus.Run("run", sinks=[]) as run, NoCollective():
    loop = run.steps(range(2))
    for _ in loop:
        run.log({**values, "plain": 1.0}, n=rank + 1)
        run.log({"load": evbus.Vector(loads), "own": evbus.Vector(torch.tensor([rank]))}, n=rank)
        run.log({"in_group": in_group}, n=placed(2.0, Replicate(), Replicate()))
        run.count({"tokens": values["sum"]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.log({"cubic": cubic})
        run.log({"peak": values["sum"]}, reduce="max")
        with evbus.Run(None, sinks=[], ranks="local") as alone:
            alone.log({"alone": values["sum"], "fine": values["replicated"]})
        evbus.AverageMeter().update(values["replicated"])
        evbus.AverageMeter().update(values["norm"])
    result = loop.result()
meter = evbus.AverageMeter("Acc@1")
meter.update(torch.tensor(float(rank)), rank)
meter.all_reduce()
assert (meter.sum, meter.count, meter.val) == (14, 6, rank)
mark(f"rank{rank}", [whole, result, collectives, [str(each.message) for each in caught]])
"""


def test_dtensors_merge_to_their_whole_values_with_no_collective(jobs):  # noqa: F811
    job = jobs.start(PROGRAM, ranks=4).succeeds()
    history = job.read()
    for rank in range(4):
        whole, result, collectives, warned = job.marked(f"rank{rank}")
        assert collectives == []
        expected = {**whole, "plain": 1, "in_group": (3 + 7) / 2, "tokens": 4 * whole["sum"]}
        expected |= {"load/0": 10, "load/1": 8, "own/0": 14 / 6}
        assert result == pytest.approx({**expected, "tokens": 2 * expected["tokens"]})
        assert [message.split("'")[1] for message in warned[:-1]] == ["cubic", "peak", "alone"]
        assert "an AverageMeter gets only this rank's part" in warned[-1]
        assert all("full_tensor()" in message for message in warned)
    for name, value in expected.items():
        assert list(history[f"train/{name}"].values) == pytest.approx([value, value]), name
