"""A loop's batches, as they come: from an iterable, or one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Final

from evbus._core import checks
from evbus._loop import mistakes, owner
from evbus._loop.loop import Loop, Scope, current, scope_for_loop
from evbus._loop.spans import count_wait, open_pause
from evbus._loop.state import RunState
from evbus._values.sizes import Sizer

_UNKNOWN: Final = math.nan  # as a batch's size
_END: Final = object()


class Iteration:
    """One run through the source of `steps()`. It is given a `length` only if that is exact."""

    def __init__(
        self,
        state: RunState,
        split: str,
        accumulate: int,
        stride: int,
        size: int | Callable[[Any], int] | None,
        length: int | None,
        total: int | None,
    ) -> None:
        self._state = state
        self._split = split
        self._accumulate = accumulate
        self._stride = stride
        self._size = size
        self._fixed_size = float(size) if isinstance(size, int) else _UNKNOWN
        self._length = -1 if length is None else length
        self._total = total
        self._sizer: Sizer | None = None
        self._position = self._left_in_step = 0
        # It runs within a step of the same thread or task, whose data time includes its waits.
        self._is_inner = False
        self._asked_at = 0.0  # for the next item, in the loop's `model_time`
        self._items: Iterator[Any] = iter(())
        self._ahead: list[Any] | None = None  # the next item, or none, once `is_boundary` looked

    def over(self, source: Any, on_start: Callable[[Iteration], None]) -> Iterator[Any]:
        if self._size is None:
            self._sizer = Sizer(source)
        loop = self._open()
        self.loop = loop
        on_start(self)
        try:
            self._ask(loop)
            for item in source if self._accumulate == 1 else self._with_lookahead(source):
                self._begin(loop, item)
                yield item
                if loop.is_closed:  # the loop around this pass moved on, and it is taken up again
                    loop = self._open()
                else:
                    loop.end(not self._left_in_step)
                    if loop.parent.is_closed and not loop.is_timed:
                        loop.find_new_parent()
                self._ask(loop)
            self._end_wait(loop)
        finally:
            self._items = iter(())  # a loader's workers live as long as its iterator
            loop.close(True)

    def is_boundary(self) -> bool:
        if self._left_in_step and self._length < self._position and self._ahead is None:
            began = self.loop.model_time()
            self._ahead = self._fetch()
            count_wait(self.loop, self.loop.model_time() - began)
            if not self._ahead:
                self._left_in_step = 0
        return not self._left_in_step

    def _ask(self, loop: Loop) -> None:
        loop.fetch()
        if self._is_inner:
            self._asked_at = loop.model_time()

    def _end_wait(self, loop: Loop) -> None:
        if self._is_inner:
            loop.end_pass()  # one that the loader ran is a break, and no wait
            count_wait(loop, loop.model_time() - self._asked_at)

    def _begin(self, loop: Loop, item: Any) -> None:
        self._end_wait(loop)
        self._position += 1
        left = self._left_in_step or self._accumulate
        self._left_in_step = 0 if self._position == self._length else left - 1
        self.loop = loop  # only now, as a pass that is taken up again may have no batch left
        if self._sizer is not None:
            loop.begin(loop.size_of(item, self._sizer))
        elif callable(self._size):
            size = checks.optional_whole("size(item)", self._size(item), least=0)
            loop.begin(_UNKNOWN if size is None else size)
        else:
            loop.begin(self._fixed_size)

    def _open(self) -> Loop:
        total = self._total
        if total is not None and self._split == "train":
            total = -(-total // self._accumulate) * self._stride
        pause = open_pause(self._state) if self._state.has_trained else None
        scope = scope_for_loop(self._state, self._split)
        loop = Loop(scope, self._split, total, True, self._stride)
        if pause is not None and not loop.info.is_pass:
            loop.may_evaluate, loop.pause = True, pause
        self._is_inner = not loop.is_timed and loop.timeline.trainer == owner.of_this_call()
        loop.weights_matter |= self._accumulate > 1
        return loop

    def _with_lookahead(self, source: Any) -> Iterator[Any]:
        """Some loaders start again at a second `iter()`, or at a `next()` after their end."""
        self._items = iter(source)
        while fetched := self._fetch() if self._ahead is None else self._ahead:
            self._ahead = None
            yield fetched.pop()

    def _fetch(self) -> list[Any]:
        item = next(self._items, _END)
        return [] if item is _END else [item]


def loop_for_batch(state: RunState, split: str, stride: int) -> Loop:
    """The loop that consecutive batches of `split` share."""
    scope = scope_for_loop(state, split)
    if split != "train":
        loop = scope.open_pass
        is_same = loop is not None and not loop.is_entered and loop.info.split == split
        if loop and is_same and (scope.in_pass is not None or loop.info.step == state.step):
            return loop
    elif scope.parent is None:
        if scope.training is None:
            scope.training = Loop(scope, split, None, False, stride)
        scope.training.info.stride = stride
        scope.end_pass()
        return scope.training
    loop = Loop(scope, split, None, False)
    if loop.info.is_pass:
        mistakes.note_batch_pass(state, loop)
    return loop


def end_batch(loop: Loop, original: object = None) -> None:
    if loop.in_batch:
        loop.end(True, original)
    loop.leave()
    if not loop.is_timed:
        loop.close()


def start_by_hand(state: RunState, step: int, split: str, original: object) -> None:
    """A published `StepStart`. The batch's size comes with its end, after the values it weighs."""
    loop = _open_batch(current(state), split)
    if loop is not None:
        end_batch(loop)
    loop = _begin_at(state, step, split, original)
    loop.awaits_weight, loop.announced = True, step


def end_by_hand(state: RunState, step: int, split: str, size: float, original: object) -> None:
    loop = _open_batch(current(state), split)
    if loop is None:
        loop = _begin_at(state, step, split, None)
        loop.forget_wait()
        if loop.announced == step:
            mistakes.miss_start(state)
    loop.size = float(size)
    end_batch(loop, original)


def _open_batch(scope: Scope, split: str) -> Loop | None:
    is_open = scope.awaits_weight and scope.prefix.split == split
    return scope if is_open else None  # type: ignore[return-value]


def _begin_at(state: RunState, step: int, split: str, original: object) -> Loop:
    loop = loop_for_batch(state, split, 1)
    if loop.info.drives:
        state.begin_next_at(step)
    loop.begin(_UNKNOWN, original)
    return loop
