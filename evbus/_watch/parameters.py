"""The norms of a model's weights, gradients and updates, in a few kernels and with no wait."""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor, nn

from evbus._core.warn import warn
from evbus._device import backends
from evbus._loop.state import RunState
from evbus._subscribers.update_ratios import UPDATE_NORM, WEIGHT_NORM
from evbus._values import scalars
from evbus._watch import modules
from evbus._watch.findings import GRAD_NORM, Findings, Measurement, NormLayout, Part

_PLAIN: Final = (Tensor, nn.Parameter)
_WIDE: Final = (torch.float32, torch.float64)

Named = list[tuple[Part, Tensor]]


@dataclass
class Update:
    """An optimizer's step that is under way, and whose size is wanted."""

    measurement: Measurement
    layout: NormLayout
    parts: dict[str, Part]  # by name, those that have gradients
    before: list[Tensor]  # copies of their weights


class Parameters:
    def __init__(
        self, state: RunState, model: nn.Module, findings: Findings, updates: bool
    ) -> None:
        self._state, self._model, self._findings, self._updates = state, model, findings, updates
        self._all: Named = []
        # By optimizer: the ids of its parameters, and those of them that are the model's.
        self._held: weakref.WeakKeyDictionary[Any, tuple[list[int], Named]]
        self._held = weakref.WeakKeyDictionary()
        self._weighed_at: int | None = None  # the last step at which all weights were measured
        self._warned: set[str] = set()

    def held_by(self, optimizer: Any) -> Named:
        """The model's parameters that this optimizer trains.

        The model is searched again only when the optimizer's parameters change, as in sharding.
        """
        ids = [id(each) for group in optimizer.param_groups for each in group["params"]]
        known = self._held.get(optimizer)
        if known is None or known[0] != ids:
            wanted = set(ids)
            known = ids, [entry for entry in self.find_all() if id(entry[1]) in wanted]
            self._held[optimizer] = known
        return known[1]

    def find_all(self) -> Named:
        """Search the model for its parameters again."""
        named = modules.named_parameters(self._model).items()
        self._all = [
            (Part(name, 0), each)
            for name, each in named
            if each.is_floating_point() or each.is_complex()
        ]
        return self._all

    @torch.no_grad()
    def begin(
        self, number: int, own: Named, optimizer: Any, *, has_totals: bool = True
    ) -> Update | None:
        """Measure the gradients of `own`. The step's first call also takes all other weights.

        If the size of the update is wanted too, this gives what `end` needs after the step.
        Otherwise it publishes at once.
        """
        if backends.is_capturing(own[0][1].device):
            self._state.lose(0, "watch measures nothing in a CUDA graph; step outside the graph")
            return None
        layout = NormLayout(may_be_scaled=optimizer is None, is_whole=has_totals)
        to_points = functools.partial(self._findings.of_norms, number, layout)
        measurement = Measurement(self._state, self._state.step, to_points)
        weights = self._local(own if self._weighed_at == number else self._all, layout)
        gradients = [(part, grad) for part, each in own if (grad := each.grad) is not None]
        self._weighed_at = number
        _add(measurement, layout, WEIGHT_NORM, weights)
        _add(measurement, layout, GRAD_NORM, self._local(gradients, layout))
        # A fused optimizer unscales the gradients itself, and skips the step if they overflowed.
        if isinstance(scale := getattr(optimizer, "grad_scale", None), Tensor):
            layout.scale = measurement.add(scale)
        if isinstance(overflowed := getattr(optimizer, "found_inf", None), Tensor):
            layout.overflowed = measurement.add(overflowed)
        if self._updates and optimizer is not None:
            names = {part.name for part, _ in gradients}
            if trained := [entry for entry in weights if entry[0].name in names]:
                parts = {part.name: part for part, _ in trained}
                before = torch._foreach_mul([each for _, each in trained], 1)
                return Update(measurement, layout, parts, [*before])
        measurement.publish()
        return None

    @torch.no_grad()
    def end(self, update: Update) -> None:
        # An optimizer may give a parameter new data, so the local tensors are taken again.
        trained = [entry for entry in self._all if entry[0].name in update.parts]
        now = self._local(trained, NormLayout())
        torch._foreach_sub_(update.before, [each for _, each in now])
        changes = [*zip(update.parts.values(), update.before, strict=True)]
        _add(update.measurement, update.layout, UPDATE_NORM, changes)
        update.measurement.publish()

    def _local(self, named: Named, layout: NormLayout) -> Named:
        """This rank's part of each tensor, dense and real."""
        found = []
        for entry in named:
            part, tensor = entry
            is_plain = type(tensor) in _PLAIN
            if not is_plain and nn.parameter.is_lazy(tensor):  # its layer has yet to run
                continue
            if not is_plain and scalars.is_dtensor(tensor):
                if (shard := self._shard(part, tensor, layout)) is None:
                    layout.is_whole = False
                    continue
                part, tensor = entry = shard
            if tensor.layout is not torch.strided:
                entry = part, tensor.to_dense()  # `coalesce` would wait for the device
            found.append((part, torch.view_as_real(entry[1])) if tensor.is_complex() else entry)
        return found

    def _shard(self, part: Part, dtensor: Any, layout: NormLayout) -> tuple[Part, Tensor] | None:
        placed = zip(dtensor.device_mesh.shape, dtensor.placements, strict=True)
        split = [(size, each) for size, each in placed if size > 1 and not each.is_replicate()]
        if not split:
            return part, dtensor.to_local()
        if not self._state.merges_all_ranks:
            self._warn("sharded parameters, as the run does not merge all ranks; use ranks='auto'")
        elif any(each.is_partial() for _, each in split):
            self._warn("gradients that are partial sums; redistribute them before the step")
        else:
            layout.world = torch.distributed.get_world_size()
            copies = layout.world / math.prod(size for size, _ in split)
            return Part(part.name, copies), dtensor.to_local()
        return None

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warn(f"watch leaves out the totals, and {what}")


def _add(measurement: Measurement, layout: NormLayout, family: str, named: Named) -> None:
    """Add the tensors' norms, with one `foreach` call and one `stack` for each device and dtype."""
    groups: dict[object, tuple[list[Part], list[Tensor]]] = defaultdict(lambda: ([], []))
    for part, tensor in named:
        parts, tensors = groups[tensor.device, tensor.dtype]
        parts.append(part)
        tensors.append(tensor)
    in_order = [part for parts, _ in groups.values() for part in parts]
    layout.families[family] = len(measurement.values), in_order
    for _, tensors in groups.values():
        measurement.add(torch.stack(_norms(tensors)))


def _norms(tensors: list[Tensor]) -> Any:
    """In float32 at least: bfloat16 has three digits, and float16 soon overflows."""
    if tensors[0].dtype in _WIDE:
        return torch._foreach_norm(tensors)
    if tensors[0].element_size() == 1:  # there is no arithmetic for float8
        return [torch.linalg.vector_norm(each.float()) for each in tensors]
    try:
        return torch._foreach_norm(tensors, 2, dtype=torch.float32)
    except TypeError:  # an older torch
        return [torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors]
