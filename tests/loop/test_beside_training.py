"""Evaluations and checkpoints that run in another task or thread while training goes on."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

import evbus


@pytest.fixture
def run(clock, make_run):
    return make_run()


class Background:
    """Takes a generator one `yield` further at each `go()`, in a copy of the present context."""

    def __init__(self, kind, generator):
        self.kind, self.generator = kind, generator
        if kind == "thread":  # as with asyncio.to_thread
            self.pool, self.context = ThreadPoolExecutor(1), contextvars.copy_context()
        else:
            self.turns = asyncio.Queue()
            self.task = asyncio.create_task(self.take_turns())

    async def take_turns(self):
        while await self.turns.get():
            next(self.generator, None)
            self.turns.task_done()

    async def go(self):
        if self.kind == "thread":
            self.pool.submit(self.context.run, next, self.generator, None).result()
        else:
            self.turns.put_nowait(True)
            await self.turns.join()


def train(run, clock, kind, work, *, steps, loop="steps"):
    """Steps of a second each. The work begins in the first, and gets a turn in each."""

    def batches():
        if loop == "steps":
            yield from run.steps(range(steps))
        for _ in range(steps * (loop == "batch")):
            with run.batch():
                yield

    async def main():
        background = None
        for _ in batches():
            background = background or Background(kind, work)
            await background.go()
            clock.sleep(1)
            run.log({"loss": 1})
        for _ in range(4):
            await background.go()

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["task", "thread"])
@pytest.mark.parametrize("loop", ["steps", "batch"])
@pytest.mark.parametrize("steps", [2, 6])  # training ends first, or the pass does
def test_a_pass_that_began_inside_a_step_goes_on_beside_training(
    run, clock, points, kind, loop, steps
):
    val = run.steps([10, 20, 60], split="val")

    def evaluate():
        for loss in val:
            yield
            run.log({"loss": loss})

    train(run, clock, kind, evaluate(), steps=steps, loop=loop)
    assert val.result() == {"loss": 30}
    found, ones = points(run), dict.fromkeys(range(1, steps + 1), 1)
    assert (found["val/loss"], found["train/loss"]) == ({1: 30}, ones)
    assert found["time/train/step"] == ones


@pytest.mark.parametrize("kind", ["task", "thread"])
def test_a_pause_that_training_does_not_wait_for_is_only_a_span(run, clock, points, kind):
    def save():
        with run.paused("checkpoint"):
            yield
            yield

    train(run, clock, kind, save(), steps=4)
    found = points(run)
    assert found["time/train/step"] == {1: 1, 2: 1, 3: 1, 4: 1}
    assert found["span/train/checkpoint"] == {3: 2}


@pytest.mark.parametrize("kind", ["task", "thread"])
def test_a_pass_and_a_pause_that_the_step_waits_for_are_left_out(run, clock, points, kind):
    def work():
        for _ in run.steps(range(2), split="val"):
            clock.sleep(10)
        with run.paused("checkpoint"):
            clock.sleep(100)
        yield

    train(run, clock, kind, work(), steps=2)
    assert points(run)["time/train/step"] == {1: 1, 2: 1}


def test_passes_that_name_past_steps_in_turn_keep_all_their_values(run, points):
    def evaluate(step):
        for loss in run.steps([9, 1, 1, 1], split=f"of_{step}"):
            run.log({"val/loss": loss * step}, step)
            yield

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        evaluations = [(one, evaluate(1)), (other, evaluate(2))]
        for step in run.steps(range(1, 10)):
            for pool, evaluation in evaluations if step > 2 else []:
                pool.submit(next, evaluation, None).result()
            run.log({"late": step}, step - 1)
    found = points(run)
    assert found["val/loss"] == {1: 3, 2: 6}
    assert found["train/late"] == {step - 1: step for step in range(1, 10)}


def test_media_of_a_background_pass_leaves_the_programs_past_step_open(run, points):
    def evaluate():
        for _ in run.steps([1], split="val"):
            run.log({"sample": evbus.Text("a")}, step=5)

    with ThreadPoolExecutor(1) as pool:
        for step in run.steps(range(1, 9)):
            if step == 8:
                run.log({"late": 1}, step=3)
                pool.submit(evaluate).result()
                run.log({"late": 3}, step=3)
    assert points(run)["train/late"] == {3: 2}


def test_a_pass_that_a_finished_task_has_left_ends_with_the_step(run, clock, points):
    val = iter(run.steps(range(100), split="val"))

    async def evaluate():
        next(val)
        clock.sleep(10)
        run.log({"loss": run.step})

    for _ in run.steps(range(2)):
        clock.sleep(1)
        asyncio.run(evaluate())
    found = points(run)
    assert (found["val/loss"], found["time/train/step"]) == ({1: 1, 2: 2}, {1: 1, 2: 1})
