"""Other libraries' loaders, whose `len()` cannot be taken at its word."""

import pytest
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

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
