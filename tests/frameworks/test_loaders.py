"""Other libraries' loaders, whose `len()` cannot be taken at its word, and their batches."""

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import evbus

pytestmark = pytest.mark.filterwarnings(r"ignore:::(lightning|torch|torchdata)\b.*")


def boundaries(run, loader):
    batches = run.steps(loader, accumulate=3)
    return [batches.is_boundary for _ in batches]


def test_a_loader_that_refuses_len_until_it_is_iterated(run):
    loader = CombinedLoader({name: DataLoader(range(8), batch_size=2) for name in "ab"})
    assert boundaries(run, loader) == [False, False, True, True]


def test_a_loader_that_resumes_in_an_epoch_ends_with_a_boundary(run):
    before, resumed = (StatefulDataLoader(range(10), batch_size=2) for _ in range(2))
    next(iter(before))
    resumed.load_state_dict(before.state_dict())
    assert boundaries(run, resumed) == [False, False, True, True]
    assert boundaries(run, resumed) == [False, False, True, False, True]


@pytest.mark.parametrize(("axes", "sizes"), [(0, [4, 2]), (1, [4, 2]), (2, [32, 16])])
def test_a_tensordict_counts_all_of_its_batch_axes(run, axes, sizes):
    ends = []
    run.on(evbus.BatchEnd)(ends.append)
    rollouts = [torch.zeros(envs, 8, 3) for envs in (4, 2)]
    for _ in run.steps([TensorDict({"seen": each}, each.shape[:axes]) for each in rollouts]):
        pass
    run.flush()
    assert [end.size for end in ends] == sizes


def test_a_loader_of_tensordicts_counts_its_own_samples(run):
    ends = []
    run.on(evbus.BatchEnd)(ends.append)
    episodes = [TensorDict({"seen": torch.zeros(8, 3)}, [8]) for _ in range(6)]
    for _ in run.steps(DataLoader(episodes, 4, collate_fn=torch.stack), split="val"):
        run.log({"loss": 1.0})
    run.flush()
    assert [end.size for end in ends] == [4, 2]
