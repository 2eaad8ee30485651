"""`@evbus.timed` on functions whose body runs after the call has returned."""

import asyncio
import contextlib
import functools
import inspect
import weakref

import pytest
import torch

import evbus

timed = evbus.timed("work")


@pytest.fixture
def run(clock, make_run):
    return make_run()


@pytest.fixture
def seconds(run, points):
    return lambda: sum(points(run)["span/work"].values())


def plain(function):
    """A decorator that hides what kind of function it is on."""
    return functools.wraps(function)(lambda *args: function(*args))


def as_object(function):
    return type("Callable", (), {"__call__": staticmethod(function)})()


DISGUISES = {
    "bare": lambda function: function,
    "decorated": plain,
    "lambda": lambda function: lambda: function(),
    "partial": functools.partial,
    "object": as_object,
}
disguised = pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)


@disguised
def test_a_generator_is_timed_without_its_consumer(clock, seconds, disguise):
    def items():
        for item in (1, 2):
            clock.sleep(item)
            yield item
        clock.sleep(4)

    found = []
    for item in timed(disguise(items))():
        found.append(item)
        clock.sleep(100)
    assert (found, seconds()) == ([1, 2], 7)


@disguised
def test_a_coroutine(clock, seconds, disguise):
    async def fetch():
        await asyncio.sleep(0)
        clock.sleep(2)
        return "done"

    assert (asyncio.run(timed(disguise(fetch))()), seconds()) == ("done", 2)


@disguised
def test_an_async_generator(clock, seconds, disguise):
    async def items():
        for item in (1, 2):
            await asyncio.sleep(0)
            clock.sleep(item)
            yield item

    async def consume():
        return [(item, clock.sleep(100))[0] async for item in timed(disguise(items))()]

    assert (asyncio.run(consume()), seconds()) == ([1, 2], 3)


def test_a_returned_generator_expression(clock, seconds):
    items = timed(lambda: (clock.sleep(each) for each in (1, 2)))()
    assert (len(list(items)), seconds()) == (2, 3)


def test_a_timed_loader_counts_in_the_step_that_it_loads(run, clock, points):
    @timed
    def loader():
        for wait in (1, 2):
            clock.sleep(wait)
            yield

    for _ in run.steps(loader()):
        clock.sleep(10)
    found = points(run)
    assert found["span/train/work"] == found["time/train/data"] == {1: 1, 2: 2}


@pytest.mark.parametrize("is_outside", [True, False], ids=["outside", "inside"])
def test_a_context_manager_is_timed_without_the_block(clock, seconds, is_outside):
    def offloaded():
        clock.sleep(1)
        with contextlib.suppress(KeyError):
            yield "value"
        clock.sleep(2)

    manager = contextlib.contextmanager
    offloaded = timed(manager(offloaded)) if is_outside else manager(timed(offloaded))
    with offloaded() as value:
        clock.sleep(100)
        raise KeyError
    with pytest.raises(ValueError, match="mine"), offloaded():
        raise ValueError("mine")
    offloaded()(clock.sleep)(100)  # as a decorator
    assert (value, seconds()) == ("value", 3 + 1 + 3)


def test_an_async_context_manager(clock, seconds):
    @timed
    @contextlib.asynccontextmanager
    async def connected():
        clock.sleep(1)
        with contextlib.suppress(KeyError):
            yield "value"
        clock.sleep(2)

    async def use():
        async with connected() as value:
            clock.sleep(100)
            raise KeyError
        return value

    assert (asyncio.run(use()), seconds()) == ("value", 3)


def test_send_throw_close_and_return_reach_the_generator(clock, seconds):
    @timed
    def echo():
        try:
            yield (yield "first")
        except KeyError:
            return "caught"
        finally:
            clock.sleep(1)

    thrown, closed = echo(), echo()
    assert (next(thrown), thrown.send("sent"), next(closed)) == ("first", "sent", "first")
    with pytest.raises(StopIteration, match="caught"):
        thrown.throw(KeyError())
    closed.close()
    assert seconds() == 2


def test_a_primed_generator_takes_its_first_send(clock, seconds):
    def primed(function):
        return functools.wraps(function)(lambda: (next(made := function()), made)[1])

    @timed
    @primed
    def sleeper():
        while True:
            clock.sleep((yield))

    sleeper().send(3)
    assert seconds() == 3


def test_a_shared_generator_is_not_closed(run):
    shared = (item for item in range(3))
    get = timed(lambda: shared)
    assert [next(get()) for _ in range(3)] == [0, 1, 2]


def test_a_cached_generator_is_not_closed(run):
    @timed
    @functools.cache
    def items():
        yield from range(3)

    assert [next(items()) for _ in range(3)] == [0, 1, 2]


def test_a_generator_that_is_under_way_or_weakly_held_is_left_as_it_is(run):
    streams, cache = [(item for item in range(3)) for _ in range(2)], weakref.WeakSet()
    next(streams[1])
    cache.add(streams[0])
    wanted = [id(streams[1]), id(streams[0])]
    assert [id(timed(streams.pop)()) for _ in range(2)] == wanted


def test_a_shared_context_manager_is_left_as_it_is(run):
    shared = contextlib.contextmanager(lambda: (yield "value"))()
    get = timed(lambda: shared)
    for _ in range(2000):
        get()
    with shared as value:
        assert value == "value"


@disguised
def test_an_error_in_closing_reaches_the_caller(run, disguise):
    def items():
        try:
            yield
        finally:
            raise OSError("not saved")

    next(started := timed(disguise(items))())
    with pytest.raises(OSError, match="not saved"):
        started.close()


def test_an_unfinished_async_generator_is_closed_once_with_its_loop(run, caplog):
    ended = []

    @timed
    async def items():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            ended.append(True)

    async def start():
        await anext(unfinished := items())
        return unfinished

    asyncio.run(start())
    assert (ended, caplog.records) == ([True], [])


def test_no_item_is_kept_alive(run):
    @timed
    def batches():
        while True:
            yield torch.zeros(1)

    items = batches()
    first = weakref.ref(next(items))
    assert first() is None


def test_it_stays_a_generator_function_and_finds_a_run_that_opens_later(clock, make_run, points):
    @torch.no_grad()
    @timed
    def items():
        while True:
            clock.sleep(1)
            yield torch.is_grad_enabled()

    started = items()
    assert inspect.isgeneratorfunction(items)
    assert next(started) is False
    run = make_run()
    next(started)
    assert points(run) == {"span/work": {0: 1}}


def test_a_class_whose_work_comes_later_says_what_is_timed():
    with pytest.warns(RuntimeWarning, match="making of a ExitStack.*its methods"):
        timed(contextlib.ExitStack)


def test_a_batch_cannot_follow_a_hidden_generator(run):
    @run.batch()
    @contextlib.contextmanager
    def step():
        yield

    with pytest.warns(RuntimeWarning, match="`with` block inside"):
        step()
