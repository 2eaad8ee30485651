import copy
import enum
import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch

from evbus import AverageMeter

ALIVE = weakref.WeakValueDictionary()


class Remote(torch.Tensor):
    """A tensor on a pretended device, which allows no read and no copy from the host."""

    may_read = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="meta")
        self.inner = inner
        ALIVE[id(self)] = self
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        def unwrap(x):
            if isinstance(x, (list, tuple)):
                return [unwrap(item) for item in x]
            assert type(x) is not torch.Tensor or not x.ndim, "a copy from the host"
            return x.inner if isinstance(x, cls) else x

        kwargs = dict(kwargs or {})
        to_host = kwargs.pop("device", None) == torch.device("cpu")
        result = op(*unwrap(args), **kwargs)
        if to_host or not isinstance(result, torch.Tensor):
            assert cls.may_read, f"{op} waits for the device"
            return result
        return cls(result)


@pytest.fixture
def read(monkeypatch):
    def attributes(meter):
        with monkeypatch.context() as patch:
            patch.setattr(Remote, "may_read", True)
            return meter.val, meter.avg, meter.sum, meter.count, meter.nonfinite

    return attributes


@pytest.fixture(params=["cpu", "remote"])
def place(request):
    return Remote if request.param == "remote" else lambda tensor: tensor


@pytest.mark.parametrize(
    "how", [float, bool, torch.Tensor.item, torch.Tensor.cpu, torch.Tensor.tolist]
)
def test_the_pretended_device_notices_a_read(how):
    with pytest.raises((AssertionError, RuntimeError), match=r"waits for|subclasses"):
        how(Remote(torch.tensor(1.0)))


def test_numbers_read_as_they_do_in_the_original(read):
    meter = AverageMeter()
    assert str(meter) == "0.0000 (avg: 0.0000)"
    meter.update(7, n=0)
    assert read(meter) == (7, 0, 0, 0, 0)
    for val, n in [(0.5, 100), (np.float32(0.5), np.int64(100)), (np.array([1.0]), 10)]:
        meter.update(val, n)
    assert read(meter) == (1, 110 / 210, 110, 210, 0)
    assert type(meter.count) is int
    assert str(pickle.loads(pickle.dumps(meter))) == f"{meter}" == "1.0000 (avg: 0.5238)"
    meter.reset()
    assert read(meter) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize("window", [None, 50])
def test_update_snapshots_values_and_weights_without_a_read(place, read, window):
    meter, val, n = AverageMeter(window), torch.zeros(1), torch.tensor(0)
    steps = range(1, 301)
    for step in steps:
        val.fill_(step), n.fill_(step % 7)
        meter.update(step if step % 5 == 1 else place(val), place(n) if step % 3 else step % 7)
        if step == 100:
            assert read(meter)[0] == 100
    val.zero_(), n.zero_()
    kept = steps[-(window or 300) :]
    total, count = sum(step * (step % 7) for step in kept), sum(step % 7 for step in kept)
    assert read(meter) == read(meter) == (300, total / count, total, count, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_exact(place, read, dtype):
    meter, val = AverageMeter(), place(torch.tensor(1.0078125, dtype=dtype))
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(300):
            meter.update(val, n=1001)
    assert read(meter) == (1.0078125, 1.0078125, 1.0078125 * 300_300, 300_300, 0)


@pytest.mark.parametrize("window", [None, 10])
def test_memory_is_bounded(window):
    meter, val = AverageMeter(window), Remote(torch.tensor(1.0))
    before = len(ALIVE)
    for _ in range(500):
        meter.update(val)
    assert 0 < len(ALIVE) - before <= 3 * (window or 128)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_no_graph_is_kept(kind):
    meter, leaf = AverageMeter(), torch.ones(3, requires_grad=True)
    meter.update(leaf.sum().as_subclass(kind), leaf.mean().as_subclass(kind))
    leaf = weakref.ref(leaf)
    gc.collect(1)
    assert leaf() is None
    assert meter.avg == 3


def test_a_copy_has_a_window_of_its_own():
    meter = AverageMeter(window=3)
    meter.update(1)
    earlier = copy.copy(meter)
    meter.update(3)
    assert (earlier.avg, meter.avg) == (1, 2)


def test_a_meter_outlives_inference_mode():
    meter = AverageMeter()
    for mode in (True, False):
        with torch.inference_mode(mode):
            for _ in range(130):
                meter.update(torch.tensor(2.0).as_subclass(Subclass))
    assert meter.sum == 520


@pytest.mark.parametrize("window", [None, 4])
def test_a_nan_is_counted_and_spoils_nothing(place, read, window):
    meter = AverageMeter(window)
    meter.update(place(torch.tensor(math.nan)))
    assert np.isnan(read(meter)[:2]).all()
    for val, n in [(1.0, 1), (math.nan, 0), (3.0, 1)]:
        meter.update(place(torch.tensor(val)), n)
    assert read(meter) == (3, 2, 4, 2, 1)
    assert str(meter) == "3.0000 (avg: 2.0000, 1 non-finite)"
    meter.update(5)
    assert read(meter) == (5, 3, 9, 3, 0 if window else 1)


def test_bad_input_is_named_and_changes_nothing(place, read):
    meter = AverageMeter()
    with pytest.raises(TypeError, match=r"val=.*shape \(2,\).*mean"):
        meter.update(place(torch.ones(2)))
    with pytest.raises(TypeError, match="val='1'"):
        meter.update("1")
    with pytest.raises(ValueError, match="n=-1"):
        meter.update(1, -1)
    with pytest.raises(ValueError, match="window=0"):
        AverageMeter(0)
    assert read(meter) == (0, 0, 0, 0, 0)


def test_a_name_and_a_format_print_as_in_the_imagenet_example():
    summary = enum.Enum("Summary", ["NONE", "AVERAGE", "SUM", "COUNT"])
    expected = {
        AverageMeter("Loss", ":.4e"): ("Loss 2.0000e+00 (1.7500e+00)", "Loss 1.750"),
        AverageMeter("Time", ":6.3f", summary.NONE): ("Time  2.000 ( 1.750)", ""),
        AverageMeter("Acc@1", summary_type=summary.SUM): (
            "Acc@1 2.000000 (1.750000)",
            "Acc@1 7.000",
        ),
        AverageMeter(name="{a}", fmt=".1f", window=1): ("{a} 2.0 (2.0)", "{a} 2.000"),
        AverageMeter(1): ("2.0000 (avg: 2.0000)", "2.000"),
    }
    for meter, texts in expected.items():
        meter.update(1.0)
        meter.update(torch.tensor([2.0]), 3)
        assert (str(meter), meter.summary()) == texts


@pytest.mark.parametrize(
    ("arguments", "said"), [(("Loss", "%.2f"), "fmt='%.2f'"), (("Loss", ":f", "max"), "'average'")]
)
def test_a_bad_format_or_summary_raises_at_once(arguments, said):
    with pytest.raises(ValueError, match=said):
        AverageMeter(*arguments)
