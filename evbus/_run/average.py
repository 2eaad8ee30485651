"""`AverageMeter`: a weighted mean whose `update` never waits for a device."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Final

from evbus._core import checks
from evbus._device import backends
from evbus._loop import compiling
from evbus._loop.in_graph import in_graph
from evbus._values import scalars

_FOLD_EVERY: Final = 128  # so that an update launches one copy, and a share of a few kernels
_SUMMARIES: Final = {"AVERAGE": "avg", "SUM": "sum", "COUNT": "count", "NONE": None}

_Pair = tuple[Any, Any]  # a value and its weight: each a float, or a tensor that is not read yet
_Totals = tuple[float, float, float]  # the weighted sum, the weight, and the non-finite updates


class AverageMeter:
    """The weighted mean of the last `window` updates, or of all since `reset`.

    `update` copies a tensor on its device. Reading an attribute waits for that device.
    NaN and infinity show in `val` and `nonfinite`, and are left out of `sum`, `count` and `avg`.

    `AverageMeter("Loss", ":.4e")` prints as the meter of PyTorch's ImageNet example does, and
    `AverageMeter(50)` is short for `window=50`.
    """

    name: str | None = None  # also for a meter that was pickled before it had these
    fmt = ":.4f"
    _summary = "AVERAGE"
    _is_labelled = False  # unless it is, `name` and `fmt` may be a subclass's, with any meaning

    def __init__(
        self,
        name: str | int | None = None,
        fmt: str | None = None,
        summary_type: object = "average",
        *,
        window: int | None = None,
    ) -> None:
        if isinstance(name, str):
            self.name, self.fmt = name, ":f"
        elif name is not None:
            if window is not None:
                raise TypeError(f"name={name!r} is not a name; pass a string such as 'Loss'")
            window = name
        if fmt is not None:
            self.fmt = _checked_format(fmt)
        self._is_labelled = isinstance(name, str) or fmt is not None
        self._summary = str(getattr(summary_type, "name", summary_type)).upper()
        if self._summary not in _SUMMARIES:
            choices = ", ".join(repr(each.lower()) for each in _SUMMARIES)
            raise ValueError(f"summary_type={summary_type!r} is not a choice; use one of {choices}")
        self._window = checks.optional_whole("window", window, least=1)
        self._token = compiling.token_for(self)
        compiling.shield()
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """Even a shallow copy must not share what `update` changes in place."""
        state = {**vars(self), "_token": None}
        return state | {
            key: copy.copy(state[key]) for key in state.keys() & {"_pairs", "_on_device"}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _token=compiling.token_for(self))

    def reset(self) -> None:
        self._val: Any = 0.0
        self._pairs: deque[_Pair] = deque(maxlen=self._window)  # with no window, the unread ones
        self._totals: _Totals = 0.0, 0.0, 0.0
        self._on_device: dict[object, Any] = {}

    def update(self, val: Any, n: Any = 1) -> None:
        """Each is a number, or a tensor or array of one element."""
        if compiling.is_traced() and not (self._token is None or compiling.needs_graph_break()):
            in_graph(self._token, "update", (val, n), {})
        else:
            self._add(val, n)

    @compiling.not_traced
    def _add(self, val: Any, n: Any) -> None:
        val, n = _snapshot("val", val, scalars.scalar), _snapshot("n", n, scalars.weight)
        if val is None or n is None:
            compiling.warn_once(
                "an AverageMeter records nothing inside a CUDA graph; update it after each replay"
            )
            return
        self._val = val
        if self._window is None and type(val) is type(n) is float:
            self._totals = _added(self._totals, [(val, n)])
            return
        self._pairs.append((val, n))
        if self._window is None and len(self._pairs) >= _FOLD_EVERY:
            with backends.unseen():
                self._fold()

    @property
    def val(self) -> float:
        val = self._val = float(self._val)
        return val

    @property
    def sum(self) -> float:
        return self._read()[0]

    @property
    def count(self) -> float:
        """An int, unless the weights have fractions."""
        count = self._read()[1]
        return int(count) if count.is_integer() else count

    @property
    def avg(self) -> float:
        """0 while it is empty, and NaN while it has only non-finite values."""
        total, count, nonfinite = self._read()
        if count:
            return total / count
        return math.nan if nonfinite else 0.0

    @property
    def nonfinite(self) -> int:
        return int(self._read()[2])

    def summary(self) -> str:
        """The name and the figure that `summary_type` chose."""
        figure = _SUMMARIES[self._summary]
        return f"{self.name or ''} {getattr(self, figure):.3f}".lstrip() if figure else ""

    def all_reduce(self) -> None:
        """Add up the totals of all ranks, which must all call it. With no job it does nothing."""
        if self._window is not None:
            raise ValueError("a meter with a window has no totals to add up; leave out window=")
        job = sys.modules.get("torch.distributed")
        if job and job.is_available() and job.is_initialized():
            by_rank: list[Any] = [None] * job.get_world_size()
            job.all_gather_object(by_rank, self._read())
            total, count, nonfinite = map(math.fsum, zip(*by_rank, strict=True))
            self._totals = total, count, nonfinite

    def __str__(self) -> str:
        left_out = f", {count} non-finite" if (count := self.nonfinite) else ""
        shown = self if self._is_labelled else AverageMeter
        val, avg = (f"{{{shown.fmt}}}".format(number) for number in (self.val, self.avg))
        if shown.name is None:
            return f"{val} (avg: {avg}{left_out})"
        return f"{shown.name} {val} ({avg}{left_out})"

    def _read(self) -> _Totals:
        if self._window is not None:
            pairs = [(float(val), float(n)) for val, n in self._pairs]
            self._pairs = deque(pairs, self._window)
            return _added((0.0, 0.0, 0.0), pairs)
        self._fold()
        for device, tensor in list(self._on_device.items()):
            total, count, nonfinite = map(float, tensor.cpu())
            old = self._totals
            self._totals = old[0] + total, old[1] + count, old[2] + nonfinite
            del self._on_device[device]
        return self._totals

    def _fold(self) -> None:
        by_device: dict[object, list[_Pair]] = {}
        for val, n in self._pairs:
            by_device.setdefault(_tensor_of(val, n).device, []).append((val, n))
        self._pairs.clear()
        for device, pairs in by_device.items():
            # Not in place, which a tensor made under `inference_mode` refuses outside it.
            self._on_device[device] = self._on_device.get(device, 0) + _device_totals(pairs)


def _checked_format(fmt: object) -> str:
    """With its colon, which may be left out."""
    if isinstance(fmt, str):
        with contextlib.suppress(ValueError):
            format(0.0, fmt.removeprefix(":"))
            return f":{fmt.removeprefix(':')}"
    raise ValueError(f"fmt={fmt!r} is not a format for a float; pass one such as ':.4e'")


def _snapshot(argument: str, value: Any, read: Callable[[Any], float]) -> Any:
    """None for a tensor that has no value yet, as a graph is being captured."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if scalars.is_dtensor(value):  # copying one can run a collective
            if scalars.is_split(value):
                compiling.warn_once(
                    "an AverageMeter gets only this rank's part of a DTensor that is split between "
                    "ranks; pass its .full_tensor(), on every rank, or its .to_local()"
                )
            value = value.to_local()
        is_plain = value.is_cpu and type(value) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain and value.numel() == 1 and not value.is_complex():
            if backends.is_capturing(value.device):
                return None
            widest = torch.float32 if value.device.type == "mps" else torch.float64
            return value.detach().reshape(()).to(widest, copy=True)
    try:
        return read(value)
    except scalars.NotScalar:
        raise TypeError(
            f"{argument}={scalars.brief(value)} is not one real number; "
            "pass a number or a tensor of one element, such as loss.mean()"
        ) from None


def _added(totals: _Totals, pairs: Iterable[tuple[float, float]]) -> _Totals:
    total, count, nonfinite = totals
    for val, n in pairs:
        if math.isfinite(val) and 0 <= n < math.inf:
            total, count = total + val * n, count + n
        elif n:  # the NaN of an empty batch is no fault
            nonfinite += 1
    return total, count, nonfinite


def _device_totals(pairs: list[_Pair]) -> Any:
    """`_added`, as a tensor of three."""
    torch, like = sys.modules["torch"], _tensor_of(*pairs[0])
    # A fill is queued like any kernel, while a copy from the host would wait.
    fill = functools.cache(lambda number: like.new_full((), number))
    val, n = (
        torch.stack([fill(x) if type(x) is float else x.to(like) for x in column])
        for column in zip(*pairs, strict=True)
    )
    left_out = ~(val.isfinite() & n.isfinite()) | (n < 0)
    nonfinite = (left_out & (n != 0)).to(like.dtype)
    return torch.cat([torch.stack([val * n, n]).masked_fill(left_out, 0), nonfinite[None]]).sum(1)


def _tensor_of(val: Any, n: Any) -> Any:
    return n if type(val) is float else val
