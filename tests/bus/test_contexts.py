"""The current loop and the open spans belong to a task or a thread, and follow it."""

import asyncio
import contextlib
import contextvars
import inspect
import random
import threading
from collections import Counter

import pytest
import torch


def test_two_tasks_keep_their_own_splits_and_results(run, points):
    async def evaluate(split, values):
        batches = run.steps(values, split=split)
        for value in batches:
            await asyncio.sleep(0)
            run.log({"loss": value})
            await asyncio.sleep(0)
        return batches.result()

    async def main():
        return await asyncio.gather(evaluate("val", [1, 2, 3]), evaluate("test", [10, 30]))

    assert asyncio.run(main()) == [{"loss": 2}, {"loss": 20}]
    found = points(run)
    assert (found["val/loss"], found["test/loss"]) == ({0: 2}, {0: 20})


def test_a_task_beside_the_training_loop_takes_none_of_its_values(run, points):
    async def train():
        for _ in run.steps(range(4)):
            await asyncio.sleep(0)
            run.log({"loss": run.step})

    async def validate():
        for _ in run.steps(range(3), split="val"):
            await asyncio.sleep(0)
            run.log({"loss": 9})

    async def main():
        await asyncio.gather(train(), validate())

    asyncio.run(main())
    found = points(run)
    assert found["train/loss"] == {1: 1, 2: 2, 3: 3, 4: 4}
    assert list(found["val/loss"].values()) == [9]


def test_spans_of_one_name_that_overlap_in_tasks_each_count(clock, run, points):
    async def fetch(may_begin, has_begun, may_end, has_ended):
        await may_begin.wait()
        with run.span("fetch"):
            clock.sleep(1)
            has_begun.set()
            await may_end.wait()
            clock.sleep(1)
        has_ended.set()

    async def main():
        a, b, c, d, e = (asyncio.Event() for _ in range(5))
        a.set()
        await asyncio.gather(fetch(a, b, c, d), fetch(b, c, d, e))

    for _ in run.steps(range(1)):
        asyncio.run(main())
    assert points(run)["span/train/fetch"] == {1: 3 + 3}


def test_a_span_inside_another_of_its_name_counts_once_even_in_a_task(clock, run, points):
    async def inner():
        with run.span("work"):
            clock.sleep(2)

    for _ in run.steps(range(1)):
        with run.span("work"):
            asyncio.run(inner())
    assert points(run)["span/train/work"] == {1: 2}


def test_a_task_made_before_a_span_is_not_inside_it(clock, run, points):
    async def fetch():
        with run.span("fetch"):
            clock.sleep(1)

    async def main():
        await fetch()
        task = asyncio.create_task(fetch())
        with run.span("fetch"):
            await task

    asyncio.run(main())
    assert points(run)["span/fetch"] == {0: 3}


@pytest.mark.parametrize("seed", range(40))
def test_a_span_counts_unless_its_context_is_inside_one_of_its_name(clock, run, points, seed):
    """A copy is inside the spans that were open when it was made, for as long as they last."""
    rng, expected, open_spans = random.Random(seed), Counter(), {}
    around = {0: []}  # by context, the numbers of the spans that it has been inside
    contexts = [contextvars.Context()]
    variables = [contextvars.ContextVar(str(n)) for n in range(seed + 1)]
    for variable in variables[::2]:  # with many, a context keeps them in nested nodes
        contexts[0].run(variable.set, None)

    def enter(number, place, name):
        counts = not any(n in open_spans and open_spans[n][1] == name for n in around[place])
        stack = contextlib.ExitStack()
        contexts[place].run(stack.enter_context, run.span(name))
        open_spans[number] = place, name, stack, clock(), counts
        around[place].append(number)

    def leave(number):
        place, name, stack, began, counts = open_spans.pop(number)
        contexts[place].run(stack.close)
        expected[f"span/{name}"] += (clock() - began) * counts

    for number in range(120):
        clock.sleep(1)
        place = rng.randrange(len(contexts))
        own = [n for n, span in open_spans.items() if span[0] == place]
        if rng.random() < 0.05:
            around[len(contexts)] = around[place][:]
            contexts.append(contexts[place].copy())
        elif rng.random() < 0.1:  # which gives the context a mapping of its own
            contexts[place].run(rng.choice(variables).set, number)
        elif own and rng.random() < 0.6:
            leave(own[-1])
        else:
            enter(number, place, rng.choice("ab"))
    clock.sleep(1)
    for number in reversed(list(open_spans)):
        leave(number)
    assert {name: steps[0] for name, steps in points(run).items()} == expected


def test_batches_of_one_split_that_overlap_in_tasks_get_a_warning(run):
    @run.batch(split="val")
    async def score(value):
        await asyncio.sleep(0)
        run.log({"acc": value})

    async def main():
        await asyncio.gather(*map(score, range(4)))

    with pytest.warns(RuntimeWarning, match="'val' batches in several threads or tasks") as caught:
        asyncio.run(main())
    assert len(caught) == 1


@pytest.mark.parametrize("rolls_back", [True, False], ids=["rollback", "named steps"])
def test_threads_whose_batches_replace_nothing_get_no_warning(run, points, rolls_back):
    @run.batch(split="val")
    def score(value):
        run.log({"acc": value}, None if rolls_back else value)

    for value in (1, 2):
        if rolls_back or value == 1:
            run.step = 0
            for _ in run.steps(range(3)):
                run.log({"loss": 1})
        thread = threading.Thread(target=score, args=(value,))
        thread.start()
        thread.join()
    assert points(run)["val/acc"] == ({3: 2} if rolls_back else {1: 1, 2: 2})


def test_a_thread_is_in_a_loop_only_if_it_was_given_the_context(run, points):
    for _ in run.steps(range(1), split="val"):
        given = contextvars.copy_context()
        for thread in (
            threading.Thread(target=given.run, args=(run.log, {"inside": 1})),
            threading.Thread(target=run.log, args=({"outside": 1},)),
        ):
            thread.start(), thread.join()
    assert {"val/inside", "outside"} <= set(points(run))


def test_two_runs_in_one_context_keep_their_own_loops(make_run):
    first, second = make_run(None), make_run(None)
    for _ in first.steps(range(2)):
        for _ in second.steps(range(1)):
            first.log({"a": first.step})
            second.log({"b": second.step})
    assert [first.flush(), second.flush()] == [True, True]
    assert (first.meters["train/a"].mean, second.meters["train/b"].mean) == (1.5, 1.5)


class Nested(torch.autograd.Function):
    """It nests until autograd goes on in a thread of its own, which on a GPU it does at once."""

    @staticmethod
    def forward(context, x, hook):
        context.hook = hook
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        if threading.current_thread() is threading.main_thread():
            with torch.enable_grad():
                x = torch.ones((), requires_grad=True)
                Nested.apply(x, context.hook).backward()
        else:
            context.hook()
        return gradient, None


@pytest.mark.parametrize(("split", "expected"), [("train", {1: 1, 2: 2}), ("val", {0: 1.5})])
def test_a_backward_hook_on_autograds_thread_logs_into_the_callers_loop(
    run, points, split, expected
):
    if split == "val" and "_stash_obj_in_tls" not in inspect.getsource(torch.autograd.graph):
        pytest.skip("this torch does not tell autograd's thread who called")
    threads = set()

    def hook():
        threads.add(threading.get_ident())
        run.log({"grad": value})

    for value in run.steps([1, 2], split=split):  # noqa: B007
        Nested.apply(torch.ones((), requires_grad=True), hook).backward()
    assert threading.get_ident() not in threads
    assert points(run)[f"{split}/grad"] == expected


def test_tasks_that_share_a_batch_object_each_end_their_own(run, points):
    batch = run.batch(split="val")

    async def score(name, turns):
        with batch:
            for _ in range(turns):
                await asyncio.sleep(0)
            run.log({name: 1})

    async def main():
        await asyncio.gather(score("first", 1), score("second", 3))

    with pytest.warns(RuntimeWarning, match="several threads or tasks"):
        asyncio.run(main())
    assert {"val/first", "val/second"} <= points(run).keys()
