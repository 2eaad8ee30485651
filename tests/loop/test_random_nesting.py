"""However loops, spans and breaks nest, each second counts once: as data, the model's, or not."""

import random
from collections import Counter

import pytest

DATA, MODEL, BREAK = "data", "model", "break"


class Program:
    """It knows what each of its sleeps is: a break's stay a break's, and a loader's are data."""

    def __init__(self, run, clock, seed):
        self.run, self.clock, self.random = run, clock, random.Random(seed)
        self.seconds = Counter()

    def sleep(self, kind):
        seconds = self.random.randint(1, 9)
        self.clock.sleep(seconds)
        self.seconds[kind] += seconds

    def loader(self, kind, depth):
        for _ in range(self.random.randint(1, 2)):
            self.block(kind, depth)
            yield
        self.block(kind, depth)

    def block(self, kind, depth):
        self.sleep(kind)
        waiting, run = BREAK if kind == BREAK else DATA, self.run
        for _ in range(self.random.randint(0, 2) if depth else 0):
            match self.random.choice(["span", "data", "pause", "pass", "batch", "loop", "loop"]):
                case "span":
                    with run.span("work"):
                        self.block(kind, depth - 1)
                case "data":
                    with run.span("data"):
                        self.block(waiting, depth - 1)
                case "pause":
                    with run.paused("save"):
                        self.block(BREAK, depth - 1)
                case "pass":
                    for _ in run.steps(self.loader(BREAK, depth - 1), split=f"val{depth}"):
                        self.block(BREAK, depth - 1)
                case "batch":
                    with run.batch():
                        self.block(kind, depth - 1)
                case "loop":
                    for _ in run.steps(self.loader(waiting, depth - 1)):
                        self.block(kind, depth - 1)
            self.sleep(kind)


@pytest.mark.filterwarnings("ignore:.*a second .* pass at step")
@pytest.mark.parametrize("seed", range(60))
def test_a_steps_data_and_model_times_are_exact(clock, make_run, points, seed):
    program = Program(run := make_run(), clock, seed)
    for _ in run.steps(range(1)):
        program.block(MODEL, 3)
    found = points(run)
    for kind in DATA, MODEL:
        assert found[f"time/train/{kind}"] == {1: program.seconds[kind]}
