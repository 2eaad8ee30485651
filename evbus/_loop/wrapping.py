"""Using a context manager as a decorator, on any kind of function.

Calling a generator function, a coroutine function or a `@contextmanager` only makes an object, and
the body runs later. So the context has to follow the body into that object.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Final, TypeVar, cast

from evbus._core.warn import warn
from evbus._loop.compiling import traced_as_nothing

F = TypeVar("F", bound=Callable[..., Any])
Context = Callable[[], AbstractContextManager[object] | None]

_NOTHING: Final = contextlib.nullcontext()
_MANAGERS: Final = (contextlib._GeneratorContextManager, contextlib._AsyncGeneratorContextManager)
_RUN_LATER: Final = frozenset({GeneratorType, AsyncGeneratorType, CoroutineType, *_MANAGERS})
_LATER_METHODS: Final = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__await__")


def wrap(function: F, context: Context, *, is_once: bool = False) -> F:
    """Run the body inside a new `context()`, unless that is None.

    A generator gets one each time that it is resumed, so its consumer's time is left out.
    `is_once` says that a call must enter only one, as when each is a step.
    """
    if isinstance(function, (staticmethod, classmethod)):
        return cast(F, type(function)(wrap(function.__func__, context, is_once=is_once)))
    if not callable(function):
        raise TypeError(f"{function!r} is not a function, so it cannot be decorated")
    if isinstance(function, type) and any(hasattr(function, name) for name in _LATER_METHODS):
        warn(f"only the making of a {function.__name__} is timed; decorate its methods instead")

    # Not on the wrapper: a decorator around it would copy the mark, and then be skipped too.
    traced_as_nothing(context)

    # The wrapper is the same kind of function, as `torch.no_grad()` and others look at that.
    body = _body(function)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(body):
        wrapper = _coroutine_function(function, context)
    elif not (inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)):
        wrapper = _plain_function(function, context, is_once)
    elif is_once:
        raise TypeError(_use_a_block(function))
    elif inspect.isgeneratorfunction(body):
        wrapper = _generator_function(function, context)
    else:
        wrapper = _async_generator_function(function, context)
    return cast(F, functools.wraps(function)(wrapper))


def _body(function: Any) -> Any:
    """What runs when a partial or a callable object is called."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def _use_a_block(function: object) -> str:
    return (
        f"{function!r} gives a generator or the like, whose work happens after the call returns; "
        "use a `with` block inside it"
    )


def _plain_function(function: Any, context: Context, is_once: bool) -> Callable[..., Any]:
    """Under another decorator, only what a function returns shows that its body runs later."""
    code = getattr(inspect.unwrap(_body(function)), "__code__", None)
    later = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE
    is_disguised = code is not None and bool(code.co_flags & later)

    def called(*args: Any, **kwargs: Any) -> Any:
        if (manager := context()) is None:
            return function(*args, **kwargs)
        with manager:
            result = function(*args, **kwargs)
        if type(result) not in _RUN_LATER:
            return result
        if is_once and is_disguised:
            warn(_use_a_block(function))
        unshared = object()
        is_shared = sys.getrefcount(result) > sys.getrefcount(unshared)  # as by a cache
        is_in_use = _is_started(result) and not is_disguised  # else a decorator has primed it
        if is_once or is_shared or is_in_use or weakref.getweakrefcount(result):
            return result
        return _follow(result, context)

    return called


def _is_started(result: Any) -> bool:
    is_generator = isinstance(result, GeneratorType)
    return is_generator and inspect.getgeneratorstate(result) != inspect.GEN_CREATED


def _follow(result: Any, context: Context) -> Any:
    """Nothing else may hold `result`, as this changes it, or gives a wrapper that closes it."""
    if isinstance(result, _MANAGERS):
        manager: Any = result
        manager.gen = _follow(manager.gen, context)
        if hasattr(manager, "func"):  # for its use as a decorator, until it is entered
            manager.func = wrap(manager.func, context)
        return manager
    if isinstance(result, CoroutineType):
        return _coroutine_function(lambda: result, context)()
    if isinstance(result, AsyncGeneratorType):
        return _async_generator_function([result].pop, context)()
    if not isinstance(result, GeneratorType) or inspect.isawaitable(result):
        return result
    is_started = _is_started(result)
    followed = _generator_function([result].pop, context, is_started)()
    if is_started:  # for `send`
        next(followed)
    return followed


def _coroutine_function(
    function: Callable[..., Awaitable[Any]], context: Context
) -> Callable[..., Any]:
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if (manager := context()) is None:
            return await function(*args, **kwargs)
        with manager:
            return await function(*args, **kwargs)

    return awaited


# The next two are `yield from`, with a context around each resumption. An item passes through a
# list, so that no variable keeps a batch alive while the next one is loaded.


def _generator_function(
    function: Callable[..., Any], context: Context, is_started: bool = False
) -> Callable[..., Any]:
    def resumed(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, passing = generator.send, [(yield) if is_started else None]
        while True:
            try:
                with context() or _NOTHING:
                    passing.append(resume(passing.pop()))
            except StopIteration as stop:
                return stop.value
            try:
                resume, passing = generator.send, [(yield passing.pop())]
            except GeneratorExit:
                with context() or _NOTHING:
                    generator.close()
                raise
            except BaseException as error:
                resume, passing = generator.throw, [error]

    return resumed


def _async_generator_function(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    async def resumed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resume, passing = _first_send(generator), [None]
        while True:
            try:
                with context() or _NOTHING:
                    passing.append(await resume(passing.pop()))
            except StopAsyncIteration:
                return
            try:
                resume, passing = generator.asend, [(yield passing.pop())]
            except GeneratorExit:
                with context() or _NOTHING:
                    await generator.aclose()
                raise
            except BaseException as error:
                resume, passing = generator.athrow, [error]  # type: ignore[list-item]

    return resumed


def _first_send(generator: Any) -> Callable[[Any], Any]:
    """Hide it from the event loop, which at its end would close it and its wrapper at once."""

    def send(value: Any) -> Any:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        try:
            return generator.asend(value)
        finally:
            sys.set_asyncgen_hooks(*hooks)

    return send
