"""What `run.steps` and `run.batch` return."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from evbus._bus.compact import LoopInfo
from evbus._core import checks
from evbus._core.warn import warn
from evbus._loop import mistakes
from evbus._loop.batches import Iteration, end_batch, loop_for_batch
from evbus._loop.compiling import not_traced
from evbus._loop.loop import Loop, Scope, current
from evbus._loop.state import RunState
from evbus._loop.wrapping import wrap
from evbus._values.loaders import has_exact_length, length

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Results = Callable[[LoopInfo, bool, float], dict[str, float]]  # the loop, local, timeout_s


class Steps(Generic[T]):
    """Each iteration over it is a new pass."""

    def __init__(
        self,
        source: Iterable[T],
        state: Callable[[], RunState],
        results: Results,
        *,
        split: str,
        accumulate: int,
        size: int | Callable[[T], int] | None,
        total: int | None,
        stride: int,
    ) -> None:
        """`state` and `results` are methods of the run, so that this can be copied and pickled."""
        if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise TypeError(
                f"steps() takes an iterable, not {source!r}; pass a data loader, or range(n)"
            )
        self._source = source
        self._state, self._results = state, results
        self._split = checks.label("split", split, "val")
        self._accumulate = checks.whole("accumulate", accumulate, least=1)
        self._stride = checks.whole("stride", stride, least=1)
        self._total = checks.optional_whole("total", total, least=0)
        self._size = size if callable(size) else checks.optional_whole("size", size, least=0)
        self._latest: Iteration | None = None

    @not_traced
    def __iter__(self) -> Iterator[T]:
        count = length(self._source)
        total = count if self._total is None else self._total
        if self._accumulate == 1 or not has_exact_length(self._source):
            count = None  # only `is_boundary` needs it
        iteration = Iteration(
            self._state(), self._split, self._accumulate, self._stride, self._size, count, total
        )
        return iteration.over(self._source, self._remember)

    def _remember(self, iteration: Iteration) -> None:
        self._latest = iteration

    @property
    def is_boundary(self) -> bool:
        """True on the last batch of a step.

        Unless the source's length is certain, asking in mid-step fetches the next item early.
        """
        return self._latest is None or self._latest.is_boundary()

    def result(self, *, local: bool = False, timeout_s: float | None = 600) -> dict[str, float]:
        """The latest pass's values, reduced over the whole pass, without the split's prefix."""
        if self._latest is None:
            raise RuntimeError(
                "result() was called before the loop; keep the object that steps() returns, "
                "iterate over it, and then call its result()"
            )
        timeout_s = checks.seconds("timeout_s", timeout_s)
        loop = self._latest.loop
        result = self._results(loop.info, local, timeout_s)
        if loop.has_weighed_in_doubt:
            mistakes.doubt_sizes(loop.state, loop.info.split, loop.size_doubt)
        if loop.names_other_steps and not result:
            warn(
                "result() is empty, since it leaves out values that were logged for another step "
                "than the loop's own; log them without step="
            )
        return result

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no pass under way."""
        return {**vars(self), "_latest": None}


class SizedSteps(Steps[T]):
    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]


class Batch:
    """One step, as a context manager or a decorator."""

    __slots__ = ("_loops", "_size", "_split", "_state", "_stride")

    def __init__(
        self, state: Callable[[], RunState], split: str, size: int | None, stride: int
    ) -> None:
        self._state = state
        self._split = checks.label("split", split, "val")
        self._size = checks.optional_whole("size", size, least=0)
        self._stride = checks.whole("stride", stride, least=1)
        self._loops: list[Loop] = []

    def __enter__(self) -> None:
        loop = loop_for_batch(self._state(), self._split, self._stride)
        loop.look_at_gradients()
        loop.begin(math.nan if self._size is None else self._size)
        self._loops.append(loop)

    def __exit__(self, *exception: object) -> None:
        loop = self._loops[0] if len(self._loops) == 1 else self._own_loop()
        self._loops.remove(loop)
        end_batch(loop)

    def _own_loop(self) -> Loop:
        """Of several, as when threads or tasks share this object."""
        scope: Scope | None = current(self._state())
        while scope is not None and scope not in self._loops:
            scope = scope.parent
        return scope if isinstance(scope, Loop) else self._loops[-1]

    def __call__(self, function: F) -> F:
        arguments = self._state, self._split, self._size, self._stride
        return wrap(function, lambda: Batch(*arguments), is_once=True)
