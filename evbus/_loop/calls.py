"""The methods of `Run` that a training loop calls.

They stay Python functions, in front of the compiled `Recorder`, so that `torch.compile` can tell
what to do with them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Final, TypeVar

from evbus._bus.bus import Bus
from evbus._bus.compact import LoopInfo
from evbus._core import checks
from evbus._core.events import Event, Message
from evbus._loop.compiling import is_traced, traced_as_empty_context, traced_as_nothing
from evbus._loop.in_graph import in_graph
from evbus._loop.loop import current
from evbus._loop.recorder import Recorder
from evbus._loop.spans import Pause, Span
from evbus._loop.state import RunState
from evbus._loop.steps import Batch, SizedSteps, Steps
from evbus._values.loaders import length

T = TypeVar("T")

_MAX_SPANS: Final = 1_000


class Calls:
    _bus: Bus
    _state: RunState
    _recorder: Recorder
    _spans: dict[str, Span]  # by name
    _number: int  # by which compiled code knows the run

    def log(
        self,
        values: Mapping[str, Any],
        step: int | None = None,
        *,
        n: Any = None,
        reduce: str = "mean",
        across: str | None = None,
        split: str | None = None,
    ) -> None:
        """Publish values: numbers, or tensors and arrays of one element, in a dict that may nest.

        `n` is their weight, by default the batch size. `reduce` (`mean`, `sum`, `min`, `max` or
        `last`) combines a name's values within a step or a window, and `across` between ranks.
        """
        if is_traced():
            options = {"n": n, "reduce": reduce, "across": across, "split": split}
            in_graph(self._number, "_own_log", (values, step), options)
        else:
            self._recorder.log(values, step, n, reduce, across, split)

    def count(self, values: Mapping[str, Any], *, across: str = "sum") -> None:
        """Publish amounts, such as tokens. They are summed, and in a loop also give a rate."""
        if is_traced():
            in_graph(self._number, "_own_count", (values,), {"across": across})
        else:
            self._recorder.count(values, across)

    _own_log, _own_count = log, count  # for a graph, in which a subclass's have run already

    @traced_as_empty_context
    def span(self, name: str) -> AbstractContextManager[None]:
        """Time a block. Spans nest, and repeats in one step add up."""
        try:
            return self._spans[name]
        except (KeyError, TypeError):  # it is new, or no name at all
            pass
        span = Span(self._state, checks.label("name", name, "forward"))
        if len(self._spans) < _MAX_SPANS:
            self._spans[name] = span
        return span

    @traced_as_empty_context
    def paused(self, name: str) -> AbstractContextManager[None]:
        """A span, such as a checkpoint, that is left out of step time and rates."""
        return Pause(self._state, checks.label("name", name, "checkpoint"))

    def steps(
        self,
        iterable: Iterable[T],
        *,
        split: str = "train",
        accumulate: int = 1,
        size: int | Callable[[T], int] | None = None,
        total: int | None = None,
        stride: int = 1,
    ) -> Steps[T]:
        """Yield the items, timing each as a batch. Every `accumulate` training batches are a step.

        `size` is the batch size, by default what the item and the loader show. `total` is the
        number of items, for the ETA of a source with no length. Each step adds `stride` to `step`.
        """
        kind = Steps if length(iterable) is None else SizedSteps
        return kind(
            iterable,
            self._get_state,
            self._result,
            split=split,
            accumulate=accumulate,
            size=size,
            total=total,
            stride=stride,
        )

    @traced_as_empty_context
    def batch(self, *, split: str = "train", size: int | None = None, stride: int = 1) -> Batch:
        """One step, as a context manager or a decorator, for loops with no iterable."""
        return Batch(self._get_state, split, size, stride)

    @traced_as_nothing
    def print(self, message: object) -> None:
        """A line for the console and `train.log`."""
        self._recorder.publish(Message(text=str(message)))

    @traced_as_nothing
    def publish(self, event: Event) -> None:
        """Publish an event. `StepStart`, `BatchEnd`, `Metric` and `Span` are recorded."""
        self._recorder.publish(event)

    @property
    def step(self) -> int:
        """0 at first, then k from the start of step k. Setting it says that many are done."""
        return self._state.step

    @step.setter
    def step(self, done: int) -> None:
        done, state = checks.whole("step", done, least=0), self._state
        scope = current(state)
        if done != state.step:
            scope.timeline.progress_at = state.clock()
            if scope.parent is None:
                scope.end_pass()
        state.set_step(done)

    def _get_state(self) -> RunState:
        return self._state

    def _result(self, loop: LoopInfo, local: bool, timeout_s: float) -> dict[str, float]:
        raise NotImplementedError
