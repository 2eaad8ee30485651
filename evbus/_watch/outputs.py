"""The outputs of the watched modules: measured at a watched step, and checked at every other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Final

import torch
from torch import Tensor

from evbus._core.warn import warn
from evbus._device import backends
from evbus._loop import autograd, compiling
from evbus._loop.in_graph import in_graph
from evbus._loop.state import RunState
from evbus._values import scalars
from evbus._watch import modules
from evbus._watch.findings import Findings, Measurement, Output

_MOST_HELD: Final = 2_000  # outputs, before they are published
_SHARED_CODE: Final = (
    "torch.compile may give a watched module the code of an unwatched one of its class; set "
    "torch._dynamo.config.skip_nnmodule_hook_guards = False before either runs"
)


def _hook_in_graph(hook: OutputHook, module: object, inputs: object, output: Any) -> None:
    tensor = _first_float_tensor(output)
    if tensor is not None:
        in_graph(hook.token, "take", (tensor, torch.is_grad_enabled()), {})


class OutputHook:
    """The hook on one module."""

    def __init__(self, name: str, take: Callable[[str, Tensor, bool], None]) -> None:
        self.take = functools.partial(take, name)
        self.token = compiling.token_for(self)

    @compiling.traced_as(_hook_in_graph)
    def hook(self, module: object, inputs: object, output: Any) -> None:
        if (tensor := _first_float_tensor(output)) is not None and not torch._C._is_tracing():
            self.take(tensor, torch.is_grad_enabled())


class Outputs:
    """Reduces each output at once, as a later layer may overwrite it or checkpointing free it."""

    def __init__(self, state: RunState, findings: Findings) -> None:
        self._has_warned = False
        self._seen: dict[str, int] = {}  # each module's last step with an output
        self._checked = self._checked_before = -1  # the last two watched steps
        self._unreadable: str | None = None  # the first module whose output could not be read
        self._state, self._findings = state, findings
        self._number = self._step = 0
        self._outputs: list[Output] = []
        self._tensors: list[Tensor] = []

    def add(self, name: str, tensor: Any, number: int, is_watched: bool) -> None:
        if not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            self._seen[name] = number
        # Activation checkpointing runs a module again in the backward pass. Its selective form
        # needs the same operations both times, so there they are run and their results dropped.
        is_repeat = autograd.is_in_backward()
        if is_repeat and not torch._C._len_torch_dispatch_stack():
            return
        given, tensor = tensor, _readable(tensor)
        if tensor is None:
            if given.layout is not torch.strided or given.is_nested or _is_partial(given):
                self._unreadable = self._unreadable or name
            return
        found = [tensor.amin(), tensor.amax()]  # a sum can overflow, and `aminmax` may copy
        if is_watched:
            dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
            found.append(torch.linalg.vector_norm(tensor, dtype=dtype))
        if not is_repeat:
            if number != self._number or len(self._outputs) >= _MOST_HELD:
                self.publish()
            self._number, self._step = number, self._state.step
            self._outputs.append(Output(name, tensor.numel() if is_watched else 0))
            self._tensors += found

    def warn_of_gaps(self, names: Iterable[str], number: int) -> None:
        """Warn once of missing outputs. Call it at a watched step, after the forward pass."""
        if number != self._checked:
            self._checked_before, self._checked = self._checked, number
        if not self._has_warned and (said := self._gap(names)):
            self._has_warned = True
            warn(said)

    def _gap(self, names: Iterable[str]) -> str | None:
        if self._unreadable is not None:
            return (
                f"watch cannot read the output of {self._unreadable!r}, which is sparse, nested or "
                "a partial sum, and blames a later module for its NaNs; take it out of activations="
            )
        if not self._seen:
            return (
                "watch has seen no output of the modules in activations=; call watch before "
                "a compiled model first runs, and name modules that give floats and are called "
                f"outside torch.func. {_SHARED_CODE}"
            )
        quiet = [name for name in names if self._seen.get(name, -1) < self._checked_before]
        if quiet and compiling.has_compiled():  # else it is just idle, as an expert may be
            return f"watch has seen no output of {quiet[0]!r} for a while. {_SHARED_CODE}"
        return None

    def publish(self) -> None:
        if self._outputs:
            outputs, tensors, self._outputs, self._tensors = self._outputs, self._tensors, [], []
            to_points = functools.partial(self._findings.of_outputs, self._number, outputs)
            measurement = Measurement(self._state, self._step, to_points)
            for tensor in tensors:
                measurement.add(tensor)
            measurement.publish()


def _first_float_tensor(output: Any) -> Tensor | None:
    for tensor in modules.tensors_in(output):
        if tensor.is_floating_point():
            return tensor
    return None


def _is_partial(tensor: Any) -> bool:
    return scalars.is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements)


def _readable(tensor: Any) -> Tensor | None:
    """None for what has no numbers of its own, as while a model is exported or under `vmap`."""
    if type(tensor) is not Tensor and scalars.is_dtensor(tensor):
        if _is_partial(tensor):
            return None
        tensor = tensor.to_local()
    tensor = tensor.detach()
    if type(tensor) is not Tensor:
        if hasattr(tensor, "trigger_wait"):  # a row-parallel layer's all-reduce is under way
            tensor = tensor.trigger_wait()
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = tensor.as_subclass(Tensor)
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    if not (is_dense and tensor.numel()) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if backends.is_capturing(tensor.device):
        return None
    return tensor.float() if tensor.element_size() == 1 else tensor  # type: ignore[no-any-return]
