"""A model's modules and parameters under their plain names, and hooks that copies leave behind."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final

from torch import Tensor, nn

_WRAPPED: Final = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_CONTAINERS: Final = (nn.ModuleDict, nn.ModuleList)  # which are never called

_keys = itertools.count(-1, -1)  # of our hooks, as torch's own keys count up from 0


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A wrapper, such as DDP or `torch.compile`, comes before what it wraps and has its name."""
    seen: set[int] = set()
    stack = [("", model)]
    while stack:
        name, module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = [*module.named_children()]
            for key, child in reversed(children):
                is_wrapped = key in _WRAPPED or (key == "module" and len(children) == 1)
                stack.append((name if is_wrapped else f"{name}.{key}".removeprefix("."), child))


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """A tied parameter has its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, module in named_modules(model):
        for key, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), (f"{name}.{key}".removeprefix("."), parameter))
    return dict(found.values())


def matching(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """The modules that the patterns of `activations=` name.

    A pattern takes no module inside one that it has taken, so `blocks.*` is just the blocks.
    """
    modules: dict[str, nn.Module] = {}
    for name, module in named_modules(model):
        if name and not isinstance(module, _CONTAINERS):
            modules.setdefault(name, module)
    chosen: dict[str, nn.Module] = {}
    for pattern in patterns:
        taken: list[str] = []
        for name in modules:
            if fnmatchcase(name, pattern) and not (taken and name.startswith(f"{taken[-1]}.")):
                taken.append(name)
        if not taken:
            some = ", ".join(map(repr, itertools.islice(modules, 6))) or "none"
            raise ValueError(
                f"activations={pattern!r} matches no module that can be called; "
                f"pass a name or a pattern such as 'blocks.*'. The first names are: {some}"
            )
        chosen.update((name, modules[name]) for name in taken)
    return chosen


def entry_points(model: nn.Module) -> list[nn.Module]:
    """What the program calls: the model, or the members of a container of models."""
    if not isinstance(model, _CONTAINERS) or type(model).forward is not nn.Module.forward:
        return [model]
    return [module for child in model.children() for module in entry_points(child)]


def tensors_in(output: Any, depth: int = 2, *, in_objects: bool = False) -> list[Tensor]:
    """`in_objects` also looks into a dataclass, a distribution or the like."""
    if isinstance(output, Tensor):
        return [output]
    if in_objects and not isinstance(output, (Mapping, tuple, list)):
        output = getattr(output, "__dict__", None)
    if not (depth and isinstance(output, (Mapping, tuple, list))):
        return []
    items = output.values() if isinstance(output, Mapping) else output
    return [each for item in items for each in tensors_in(item, depth - 1, in_objects=in_objects)]


class Hooks:
    """Forward hooks that are in no pickle and no copy of the model."""

    def __init__(self) -> None:
        self._key = next(_keys)  # one for all modules, so that blocks can share compiled code
        self._tables: list[Any] = []

    def add(self, table: Any, hook: Callable[..., Any]) -> None:
        """`table` is a module's `_forward_hooks` or `_forward_pre_hooks`."""
        table[self._key] = hook
        # Both `copy` and `pickle` look for this on the object, and not only on its class.
        table.__reduce_ex__ = lambda _: (OrderedDict, (), None, None, iter(_of_program(table)))
        self._tables.append(table)

    def remove(self) -> None:
        while self._tables:
            table = self._tables.pop()
            table.pop(self._key, None)
            if len(_of_program(table)) == len(table):
                vars(table).pop("__reduce_ex__", None)


def _of_program(table: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """The hooks in the table that are not evbus's."""
    return [(key, hook) for key, hook in table.items() if not (type(key) is int and key < 0)]
