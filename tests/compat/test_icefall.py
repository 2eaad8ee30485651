import random
import sys

import numpy as np
import pytest
import torch

from evbus.compat import accuracy, fix_random_seed, reduce_tensor
from tests.children import programs

SCORES = torch.tensor([[3.0, 2, 1], [3, 2, 1], [3, 2, 1], [1, 2, 3]])
TARGET = torch.tensor([0, 1, 2, 2])


@pytest.mark.parametrize(
    "target", [TARGET, TARGET[:, None], TARGET.byte(), torch.eye(3)[TARGET] * 0.7 + 0.1]
)
def test_accuracy_is_a_list_of_percentages(target):
    result = accuracy(SCORES.bfloat16().requires_grad_(), target, topk=(1, 2, 5))
    assert [each.tolist() for each in result] == [50, 75, 100]


def test_accuracy_leaves_out_ignored_targets():
    assert accuracy(SCORES, torch.tensor([0, -100, -100, 2]))[0] == 100
    assert accuracy(SCORES, TARGET, ignore_index=2)[0] == 50
    assert accuracy(torch.eye(200)[[156]], torch.tensor([156], dtype=torch.uint8))[0] == 100
    assert accuracy(SCORES[:0], TARGET[:0])[0].isnan()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"target has shape \(1,\)"):
        accuracy(SCORES, TARGET[:1])
    with pytest.raises(ValueError, match="flatten"):
        accuracy(SCORES[None], TARGET)
    with pytest.raises(ValueError, match="topk=0"):
        accuracy(SCORES, TARGET, (0,))
    with pytest.raises(TypeError, match="tensor='1'"):
        reduce_tensor("1")
    with pytest.raises(ValueError, match="random_seed=-1"):
        fix_random_seed(-1, 0)


def test_with_no_group_reduce_tensor_gives_a_detached_copy():
    original = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    reduced = reduce_tensor(original)
    assert not reduced.requires_grad
    assert reduced.add_(1).tolist() == [2, 3]
    assert original.tolist() == [1, 2]
    assert reduce_tensor(torch.tensor(2**24 + 1)).item() == 2**24 + 1
    assert reduce_tensor(0.1).item() == 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_reduce_tensor_over_two_gloo_ranks(tmp_path):
    source = """
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import torch, torch.distributed as dist
        from evbus.compat import reduce_tensor

        child = os.fork()  # so that torch is imported once
        rank = int(child == 0)
        dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)

        def check(values, expected, dtype, n=(None, None)):
            result = reduce_tensor(values[rank], n=n[rank])
            assert (result.tolist(), result.dtype) == (expected, dtype), result

        check(torch.tensor([1.0, 2.0], requires_grad=True), 1.5, torch.float32)
        check(torch.tensor([1, 2]), 1.5, torch.float64)
        check(torch.tensor([True, False]), 0.5, torch.float64)
        check([1, 2.0], 1.5, torch.float64)
        check(torch.tensor([60_000, 60_000]).half(), 60_000, torch.float16)
        check(torch.arange(8.0).reshape(2, 2, 2).mT, [[2, 4], [3, 5]], torch.float32)
        check([1.0, 3.0], 130 / 110, torch.float64, n=(100, torch.tensor(10)))
        check([1.0, float("nan")], 1.0, torch.float64, n=(3, 0))
        dist.barrier()
        dist.destroy_process_group()
        os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    with programs(tmp_path) as launch:
        launch(source, python=sys.executable).succeeds()


def test_fix_random_seed_gives_the_originals_streams():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    random.seed(45), np.random.seed(45), torch.manual_seed(45)
    expected = draw()
    fix_random_seed(42, 3)
    assert draw() == expected
    fix_random_seed(2**32 + 42, 3)
    assert draw()[1] != expected[1]
