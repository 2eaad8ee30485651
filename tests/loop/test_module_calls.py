"""`evbus.log`, `count`, `span` and `timed`, for code that is handed no run."""

import asyncio
import contextlib
import inspect
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import evbus


@pytest.fixture
def run(clock, make_run):
    return make_run()


def library_code():
    with evbus.span("work"):
        evbus.log({"x": 1})
        evbus.count({"tokens": 2})
    return evbus.timed(abs)(-7)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def names(run):
    run.flush()
    return set(run.meters)


def test_with_no_run_they_do_nothing(make_run, points):
    assert library_code() == 7
    assert points(make_run()) == {}


def test_after_the_run_they_do_nothing(run, points):
    run.close()
    assert library_code() == 7
    assert points(run) == {}


def test_with_no_run_a_span_lets_exceptions_through():
    with pytest.raises(KeyError), evbus.span("work"):
        raise KeyError


def test_with_no_run_a_span_can_go_on_an_exit_stack():
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(evbus.span("work")) is None


def test_a_timed_function_that_is_pickled_by_value_finds_a_later_run(make_run):
    """As Ray and submitit send a script's functions to their workers."""
    work = cloudpickle.loads(cloudpickle.dumps(evbus.timed("work")(lambda: None)))
    run = make_run()
    work()
    assert names(run) == {"span/work"}


def test_they_land_in_the_open_loop(run):
    for _ in run.steps(range(1), split="val"):
        library_code()
    assert names(run) >= {"val/x", "val/tokens", "span/val/work", "span/val/abs"}


def test_log_takes_the_arguments_of_the_method(run, points):
    for value, n in [(1, 3), (5, 1)]:
        evbus.log({"mean": value}, 4, n=n, split="val")
        evbus.log({"max": value}, step=4, reduce="max", across="sum")
    assert points(run) == {"val/mean": {4: 2}, "max": {4: 5}}


def test_they_go_to_the_innermost_run(run, make_run):
    with make_run(None) as inner:
        evbus.log({"inner": 1})
    evbus.log({"outer": 1})
    assert (names(inner), names(run)) == ({"inner"}, {"outer"})


def test_another_thread_reaches_the_only_run(run):
    in_another_thread(library_code)
    assert names(run) == {"x", "tokens", "span/work", "span/abs"}


def test_each_thread_reaches_its_own_run_and_a_third_reaches_none(run, make_run):
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(make_run, None).result()
        pool.submit(evbus.log, {"theirs": 1}).result()
        evbus.log({"mine": 1})
        in_another_thread(library_code)
    assert (names(run), names(theirs)) == ({"mine"}, {"theirs"})


@pytest.mark.parametrize(
    ("timed", "name"),
    [(evbus.timed, "work"), (evbus.timed(), "work"), (evbus.timed("named"), "named")],
    ids=["bare", "called", "named"],
)
def test_timed_is_a_span_in_a_run_that_opens_later(clock, make_run, points, timed, name):
    @timed
    def work(seconds, *, result):
        """Works."""
        clock.sleep(seconds)
        return result

    run = make_run()
    assert (work(1, result="a"), work(2, result="b")) == ("a", "b")
    assert (work.__name__, work.__doc__) == ("work", "Works.")
    assert list(inspect.signature(work).parameters) == ["seconds", "result"]
    assert points(run) == {f"span/{name}": {0: 3}}


def test_timed_methods(run, clock, points):
    class Model:
        @evbus.timed
        def forward(self):
            clock.sleep(1)
            return self

        @evbus.timed
        @classmethod
        def load(cls):
            clock.sleep(2)
            return cls

        @evbus.timed
        @staticmethod
        def norm(x):
            clock.sleep(3)
            return x

    model = Model()
    assert (model.forward(), model.load(), model.norm(5)) == (model, Model, 5)
    assert points(run) == {"span/forward": {0: 1}, "span/load": {0: 2}, "span/norm": {0: 3}}


def test_recursion_is_timed_once(run, clock, points):
    @evbus.timed
    def descend(depth):
        clock.sleep(1)
        if not depth:
            raise KeyError
        descend(depth - 1)

    for _ in range(2):
        with pytest.raises(KeyError):
            descend(2)
    assert points(run) == {"span/descend": {0: 6}}


def test_a_coroutine_is_timed_until_it_returns(run, clock, points):
    @evbus.timed
    async def fetch():
        await asyncio.sleep(0)
        clock.sleep(2)
        return "done"

    assert inspect.iscoroutinefunction(fetch)
    assert asyncio.run(fetch()) == "done"
    assert points(run) == {"span/fetch": {0: 2}}


def test_overlapping_coroutines_add_up(run, clock, points):
    @evbus.timed
    async def fetch():
        await asyncio.sleep(0)
        clock.sleep(1)

    async def both():
        await asyncio.gather(fetch(), fetch())

    asyncio.run(both())
    assert points(run) == {"span/fetch": {0: 1 + 2}}


def test_a_timed_coroutine_runs_with_no_run():
    assert asyncio.run(evbus.timed(asyncio.sleep)(0, "done")) == "done"


def test_batch_decorates_a_coroutine(run, clock, points):
    @run.batch()
    async def train_step():
        await asyncio.sleep(0)
        clock.sleep(2)
        evbus.log({"x": 1})

    asyncio.run(train_step())
    found = points(run)
    assert (found["train/x"], found["time/train/model"]) == ({1: 1}, {1: 2})


def test_a_subscriber_that_is_at_work_during_the_close_still_finds_the_run(run, points):
    @run.on(evbus.Message)
    def evaluate(_):  # the bus sleeps until the close wakes it
        evbus.log({"val/fid": 7}, step=4)

    run.print("saved")
    assert points(run) == {"val/fid": {4: 7}}


def test_a_subscriber_that_opens_a_run_of_its_own_logs_there(run, points, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")

    @run.on(evbus.Message)
    def evaluate(_):
        with evbus.Run(other, sinks=[]):
            evbus.log({"score": 5}, step=1)

    run.print("saved")
    assert points(run) == {}
    assert evbus.read(other)["score"].values == [5]
