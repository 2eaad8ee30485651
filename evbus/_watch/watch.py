"""The hooks on a model and its optimizers, and which steps they measure.

In this package, `step` is the run's step, at which points are recorded, and `number` is the step as
`watch` counts it, which decides when to measure. They are the same inside a loop over `steps` or
`batch`. In a program with no such loop, `number` counts the updates.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable
from typing import Any, Final, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from evbus._core import checks, text
from evbus._loop import autograd, compiling, mistakes
from evbus._loop.loop import current
from evbus._loop.spans import open_pause
from evbus._loop.state import RunState
from evbus._watch import modules
from evbus._watch.findings import Findings
from evbus._watch.outputs import OutputHook, Outputs
from evbus._watch.parameters import Parameters, Update
from evbus._watch.phases import Phase

F = TypeVar("F", bound=Callable[..., Any])

_STEPS_TO_TAKE_OVER: Final = 50  # in a row, as a GAN's optimizers may each take several


def _guarded(method: F) -> F:
    """Run the method only while watching. A failure ends the watching, and never the training."""

    @functools.wraps(method)
    def guarded(self: Watch, *arguments: Any) -> Any:
        if self._is_on and not self._state.dispatcher.is_stopped:
            began = self._state.clock()
            try:
                return method(self, *arguments)
            except Warning:  # the program has asked for warnings to be raised
                raise
            except Exception as error:
                self._is_on = False  # torch may be going through the hooks, so they stay
                self._state.lose(0, f"watch ends here: {text.located(error)}")
            finally:
                self._state.watch_s += self._state.clock() - began
        return None

    return cast(F, guarded)


class _Schedule:
    """Says which steps are measured: each multiple of `every`.

    If it is not asked about that step, as for an optimizer that skips it, the next one is due.
    """

    def __init__(self, every: int) -> None:
        self._every = every
        self._step: int | None = None
        self.repeats = 0  # how many times it has been asked about that step
        self._is_due = False

    def is_due(self, step: int) -> bool:
        if step != self._step:
            last = step - 1 if self._step is None else self._step
            self._step, self._is_due = step, step // self._every != last // self._every
            self.repeats = 0
        self.repeats += 1
        return self._is_due


class Watch:
    """What `run.watch` returns."""

    def __init__(
        self,
        state: RunState,
        own_spans: Container[str],
        model: Any,
        optimizer: Any,
        every: object,
        activations: Any,
        updates: object,
    ) -> None:
        self._model = _checked_model(model)
        self._optimizers = _checked_optimizers(optimizer)  # those that were passed to `watch`
        self._every = checks.whole("every", every, least=1)
        self._watched_modules = modules.matching(model, _checked_patterns(activations))
        # By name, the model that each is part of. A container's own `training` tells nothing.
        owners = {part: each for each in modules.entry_points(model) for part in each.modules()}
        self._owners = {name: owners[module] for name, module in self._watched_modules.items()}
        if not isinstance(updates, bool):
            raise TypeError(f"updates={updates!r} is not True or False; pass one of them")
        self._state = state
        is_trainable = any(each.requires_grad for each in model.parameters())
        findings = Findings(state, is_trainable=is_trainable)
        self._parameters = Parameters(state, model, findings, updates)
        self._outputs = Outputs(state, findings)
        if self._optimizers and not any(map(self._parameters.held_by, self._optimizers)):
            raise ValueError(
                "the optimizer has none of the model's parameters; pass the one that trains it, "
                "after the model is wrapped or sharded, or leave it out"
            )
        self._forward_span, self._backward_span, self._optimizer_span = (
            Phase(state, name, own_spans) for name in ("forward", "backward", "optimizer")
        )
        self._is_on = False
        self._has_seen_loop = False
        self._output_schedule = _Schedule(self._every)
        self._backward_schedule = _Schedule(self._every)
        self._optimizer_schedules: WeakKeyDictionary[Optimizer, _Schedule] = WeakKeyDictionary()
        self._update_count = 0
        self._counted_id: int | None = None  # of the optimizer whose steps count as updates
        self._totals_at = -1  # the first watched step since the last multiple of `every`
        self._stepped_at = -1  # the number at which an optimizer last stepped
        self._backward_pass = -1  # torch's id of the last one
        self._is_named = False  # whether the program had named a step by the last update
        # The optimizers that are in a step, by id. The value is None if nothing is left to measure.
        self._under_way: dict[int, Update | None] = {}
        # How many calls of `step` are open, by the optimizer's id. A subclass's may call its
        # parent's. One that raised is forgotten at the next forward pass.
        self._depths: dict[int, int] = {}
        self._handles: list[Any] = []

    def remove(self) -> None:
        """Stop watching, and leave the model and the optimizer as they were."""
        self._publish_outputs()
        self._is_on = False
        self._under_way.clear()
        while self._handles:
            self._handles.pop().remove()
        # The run and the program may keep this handle, which must not keep the model in memory.
        self._optimizers, self._watched_modules, self._owners = [], {}, {}
        with contextlib.suppress(AttributeError):  # it was removed before
            del self._model, self._parameters

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer that keeps the handle can still be copied. The copy watches nothing."""
        return _Removed, ()

    def _start(self) -> None:
        self._is_on = True
        compiling.shield(("evbus._watch.",))
        output_hooks, model_hooks = modules.Hooks(), modules.Hooks()
        self._handles += [output_hooks, model_hooks]
        for name, module in self._watched_modules.items():
            output_hooks.add(module._forward_hooks, OutputHook(name, self._take_output).hook)
        for module in modules.entry_points(self._model):
            if self._optimizers:
                model_hooks.add(module._forward_pre_hooks, self._before_forward)
            model_hooks.add(module._forward_hooks, self._after_forward)
        # These hooks are global, so they also run for an optimizer that a framework makes later.
        self._handles += [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def _step_number(self) -> int:
        self._has_seen_loop = self._has_seen_loop or current(self._state).parent is not None
        return self._state.step if self._has_seen_loop else self._update_count + 1

    def _warn_if_norms_lag(self) -> None:
        """Warn a program with no loop that names each step only after its update: its norms lag."""
        state, was_named = self._state, self._is_named
        self._is_named = state.bare_steps is None
        has_step = self._has_seen_loop or state.sets  # from a loop, or from setting `run.step`
        if self._is_named and not was_named and not has_step and self._update_count:
            mistakes.watch_without_loop(state)

    def _is_in_pass_or_pause(self) -> bool:
        return current(self._state).in_pass is not None or open_pause(self._state) is not None

    def _is_before_training(self) -> bool:
        """Whether this is a pass or a pause before training, such as a learning rate search.

        Once training has begun, updates count even there, as a pass may hold the rest of a step.
        """
        return not self._state.has_trained and self._is_in_pass_or_pause()

    # The model.

    @compiling.traced_as(compiling.ignore)
    @_guarded
    def _before_forward(self, module: object, inputs: object) -> None:
        if not autograd.is_in_backward():
            self._forward_span.begin()

    @compiling.traced_as(compiling.ignore)
    @_guarded
    def _after_forward(self, module: object, inputs: object, output: object) -> None:
        if autograd.is_in_backward():
            return
        self._forward_span.end()
        self._depths.clear()
        self._outputs.publish()
        if self._optimizers or self._counted_id is None:
            for tensor in modules.tensors_in(output, in_objects=True):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(self._in_backward)

    @_guarded
    def _take_output(self, name: str, tensor: Tensor, has_gradients: bool) -> None:
        if (has_gradients or self._owners[name].training) and not self._is_in_pass_or_pause():
            number, driver = self._step_number(), self._state.driver
            # A call without gradients counts, as reentrant checkpointing makes such calls. But it
            # does not once the loop has ended, when it is something like `update_bn`.
            is_over = number == self._stepped_at and driver and driver.last_loop
            if has_gradients or not is_over:
                self._outputs.add(name, tensor, number, self._output_schedule.is_due(number))

    @_guarded
    def _publish_outputs(self) -> None:
        self._outputs.publish()

    # The backward pass.

    @compiling.traced_as(compiling.ignore)
    @_guarded
    def _in_backward(self, gradients: object) -> None:
        if (this := torch._C._current_graph_task_id()) != self._backward_pass:
            self._backward_pass = this
            if self._optimizers:
                self._backward_span.begin()
            # The first callback only queues the second, which thus runs after the callbacks in
            # which DDP and FSDP finish their work.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(functools.partial(queue, self._end_backward))

    @_guarded
    def _end_backward(self) -> None:
        self._backward_span.end()
        # With no optimizer in sight, the program may update the weights itself, so measure here.
        if not self._optimizers and self._counted_id is None and not self._is_before_training():
            number = self._step_number()
            self._warn_if_norms_lag()
            if self._backward_schedule.is_due(number) and (found := self._parameters.find_all()):
                self._parameters.begin(number, found, None)
            self._update_count += 1

    # The optimizers.

    @compiling.not_traced
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depths[id(optimizer)] = self._depths.get(id(optimizer), 0) + 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._under_way.pop(id(optimizer), None)
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        @compiling.not_traced
        def then_measure(*arguments: Any, **keywords: Any) -> Any:
            """The closure makes the gradients, as in Lightning, so they are measured after it."""
            if id(optimizer) in self._under_way and self._is_timed(optimizer):
                self._optimizer_span.end()
            depths = self._depths.copy()  # the closure's forward pass clears them
            loss = closure(*arguments, **keywords)
            self._depths = depths
            self._begin_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], then_measure, *args[2:]), kwargs
        return args, {**kwargs, "closure": then_measure}

    @_guarded
    def _begin_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._under_way:  # else L-BFGS is trying other weights
            self._under_way[id(optimizer)] = self._measure(optimizer)
        if self._is_timed(optimizer):
            self._optimizer_span.begin()

    def _is_timed(self, optimizer: Optimizer) -> bool:
        """Whether its step gets the `optimizer` span.

        One that was given to `watch` does. So does a later optimizer of the model, unless it steps
        within another's step.
        """
        if optimizer in self._optimizers:
            return True
        is_alone = len(self._under_way) == 1
        return bool(self._optimizers and is_alone and self._parameters.held_by(optimizer))

    def _measure(self, optimizer: Optimizer) -> Update | None:
        self._outputs.publish()
        if self._is_before_training():
            return None
        schedule = self._optimizer_schedules.setdefault(optimizer, _Schedule(self._every))
        self._choose_counted(optimizer, schedule)
        number = self._stepped_at = self._step_number()
        if not (schedule.is_due(number) and (own := self._parameters.held_by(optimizer))):
            return None
        if self._watched_modules and open_pause(self._state) is None:
            self._outputs.warn_of_gaps(self._watched_modules, number)
        # An optimizer that missed the watched step is measured later, without the others. Its
        # norms alone would make wrong totals.
        if number // self._every != self._totals_at // self._every:
            self._totals_at = number
        return self._parameters.begin(number, own, optimizer, has_totals=number == self._totals_at)

    def _choose_counted(self, optimizer: Optimizer, schedule: _Schedule) -> None:
        """Count the first optimizer to step the model, until another has clearly replaced it."""
        is_first = self._counted_id is None
        is_successor = schedule.repeats == _STEPS_TO_TAKE_OVER
        if (is_first or is_successor) and self._parameters.held_by(optimizer):
            self._counted_id = id(optimizer)
            # If `_end_backward` has been counting, it has counted this update already.
            if is_first and not self._optimizers and self._update_count:
                self._update_count -= 1

    @compiling.not_traced
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if (depth := self._depths.pop(id(optimizer), 1)) > 1:
            self._depths[id(optimizer)] = depth - 1
        else:
            self._end_update(optimizer)

    @_guarded
    def _end_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._under_way:  # it began before the watching did
            return
        if self._is_timed(optimizer):
            self._optimizer_span.end()
        if (update := self._under_way.pop(id(optimizer))) is not None:
            self._parameters.end(update)
        if id(optimizer) == self._counted_id:
            self._warn_if_norms_lag()
            self._update_count += 1


class _Removed:
    def remove(self) -> None:
        """There is nothing to stop."""


def _checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"watch() cannot take a {type(model).__name__}; pass a torch.nn.Module, "
            "or an nn.ModuleDict of several"
        )
    is_flat = any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules())
    if is_flat or any(hasattr(each, "ds_id") for each in model.parameters()):
        raise TypeError(
            "watch() cannot tell the layers in the flat shards of FSDP1 or ZeRO-3; "
            "shard the model with fully_shard"
        )
    return model


def _checked_optimizers(given: Any) -> list[Optimizer]:
    found = []
    for each in given if isinstance(given, (list, tuple)) else [] if given is None else [given]:
        # Accelerate and Lightning wrap it, and only the one inside calls the hooks.
        while isinstance(each, Optimizer) and getattr(each, "optimizer", each) is not each:
            each = each.optimizer  # type: ignore[attr-defined]
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer is a {type(each).__name__}; pass a torch.optim.Optimizer, or a list"
            )
        found.append(each)
    return found


def _checked_patterns(given: Any) -> list[str]:
    patterns = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in patterns):
        raise TypeError(
            f"activations={given!r} names no modules; pass patterns such as ['blocks.*', 'head']"
        )
    return patterns
