"""Seeded random programs, each run by evbus and by a model that is only dicts and lists."""

import random
import warnings

import pytest
from tensorboard_readers import accumulator, server

import evbus
from evbus.sinks import TensorBoard

SEEDS = range(60)
REDUCERS = {
    "mean": lambda pairs: sum(v * n for v, n in pairs) / sum(n for _, n in pairs),
    "sum": lambda pairs: sum(v for v, _ in pairs),
    "min": lambda pairs: min(v for v, _ in pairs),
    "max": lambda pairs: max(v for v, _ in pairs),
    "last": lambda pairs: pairs[-1][0],
}


class Model:
    """What `read` must show. A group is the values that become one point for each name."""

    def __init__(self):
        self.groups = []  # (attempt, step, {name: (reduce, [(value, weight)])})

    def open(self, attempt, step):
        self.groups.append((attempt, step, values := {}))
        return values

    def hide(self, first_step, *, before):
        """Training has gone over these steps again, since the group numbered `before`."""
        self.groups[:before] = [g for g in self.groups[:before] if g[1] < first_step]

    def points(self):
        found = {}
        for _, step, values in self.groups:
            for name, (reduce, pairs) in values.items():
                found.setdefault(name, {})[step] = REDUCERS[reduce](pairs)
        return {name: sorted(points.items()) for name, points in found.items()}


class Killed(TensorBoard):
    """Hears nothing after so many calls, as if the process had died with the record ahead."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def write(self, rows):
        self.calls -= 1
        if self.calls >= 0:
            super().write(rows)

    def note(self, note):
        if self.calls > 0:
            super().note(note)

    def close(self):
        pass


class Program:
    """Training is driven by `steps`, by `batch` or by `log(step=)`: one style to a program."""

    def __init__(self, seed, directory):
        self.random, self.directory, self.model = random.Random(seed), directory, Model()
        self.style = self.random.choice([self.loop, self.loop, self.batches, self.by_step])
        self.attempt = self.step = self.end = 0
        self.late = None, None

    def execute(self):
        for left in reversed(range(self.random.randint(1, 5))):
            is_killed = left and self.random.random() < 0.4
            board = Killed(self.random.randint(0, 4)) if is_killed else TensorBoard()
            self.attempt += 1
            self.step, self.late = 0, (None, None)
            with evbus.Run(self.directory, sinks=[board]) as self.run:
                later = [self.resume, self.resume, self.resume, self.restart, self.evaluate]
                self.random.choice(later if self.end else [self.restart])()
        return self.model.points()

    def restart(self):
        self.model.hide(0, before=len(self.model.groups))
        self.train()

    def resume(self):
        self.go_to(self.random.randint(1, self.end))
        self.train()

    def evaluate(self):
        self.step = self.random.randint(1, self.end)
        self.run.load_state_dict({"step": self.step})
        self.validate()
        self.look_back()

    def go_to(self, step):
        self.model.hide(step + 1, before=len(self.model.groups))
        self.step, self.late = step, (None, None)
        if self.random.random() < 0.5:
            self.run.step = step
        else:
            self.run.load_state_dict({"step": step})

    def train(self):
        for _ in range(self.random.randint(1, 3)):
            self.style()
            if self.random.random() < 0.5:
                self.validate()
            if self.step > 1 and self.random.random() < 0.25:
                self.go_to(self.random.randint(1, self.step - 1))
                self.style()
        self.end = self.step

    def loop(self):
        accumulate = self.random.randint(1, 3)
        sizes = [self.random.randint(1, 8) for _ in range(self.random.randint(1, 14))]
        for index, size in enumerate(self.run.steps(sizes, accumulate=accumulate, size=int)):
            if index % accumulate == 0:
                group = self.next_step()
            self.body(group, size)
            if self.random.random() < 0.04:
                break

    def batches(self):
        for _ in range(self.random.randint(1, 8)):
            with self.run.batch(size=(size := self.random.randint(1, 8))):
                self.body(self.next_step(), size)

    def by_step(self):
        for _ in range(self.random.randint(1, 8)):
            self.body(self.next_step(), 1, step=self.step)

    def next_step(self):
        self.step += 1
        return self.model.open(self.attempt, self.step)

    def body(self, group, size, step=None):
        self.log(group, "train/loss", "mean", size, step)
        for _ in range(self.random.randint(0, 2)):
            reduce = self.random.choice(list(REDUCERS))
            self.log(group, f"train/{reduce}", reduce, size, step)
        if self.random.random() < 0.05:
            self.validate()
        if self.random.random() < 0.15:
            self.look_back()
        assert self.run.step == self.step

    def validate(self):
        split = self.random.choice(["val", "test"])
        group = self.model.open(self.attempt, self.step)
        sizes = [self.random.randint(1, 8) for _ in range(self.random.randint(1, 3))]
        for size in self.run.steps(sizes, split=split, size=int):
            self.log(group, f"{split}/loss", "mean", size, None)

    def look_back(self):
        """Values for one past step make one point, until another past step is named."""
        if self.step > 1:
            step = self.random.randint(1, self.step - 1)
            if step != self.late[0]:
                self.late = step, self.model.open(self.attempt, step)
            self.log(self.late[1], self.random.choice(["eval/bleu", "train/loss"]), "last", 1, step)

    def log(self, group, name, reduce, size, step):
        value, n = self.random.randint(-99, 99), self.random.choice([None, None, 2, 5])
        self.run.log({name: value}, step, n=n, reduce=reduce)
        group.setdefault(name, (reduce, []))[1].append((value, n or size))
        if self.random.random() < 0.06:
            assert self.run.flush()


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    root = tmp_path_factory.mktemp("programs")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*a second .* pass at step")
        return root, {seed: Program(seed, root / str(seed)).execute() for seed in SEEDS}


def assert_same(found, expected, tolerance, seed):
    logged = {name: s for name, s in found.items() if s and not name.startswith(("time/", "rate/"))}
    assert sorted(logged) == sorted(expected), seed
    for name, points in expected.items():
        steps, values = zip(*logged[name], strict=True)
        assert list(steps) == [step for step, _ in points], (seed, name)
        assert values == pytest.approx([v for _, v in points], abs=tolerance), (seed, name)


@pytest.mark.parametrize("seed", SEEDS)
def test_read_agrees_with_the_model(programs, seed):
    root, expected = programs
    history = evbus.read(root / str(seed))
    found = {name: list(zip(s.steps, s.values, strict=True)) for name, s in history.items()}
    assert_same(found, expected[seed], 1e-9, seed)


@pytest.mark.parametrize("reader", ["accumulator", "python", "rust"])
def test_tensorboard_agrees_with_the_model(programs, reader):
    root, expected = programs
    if reader == "accumulator":
        runs = {f"{seed}/tensorboard": accumulator(root / f"{seed}/tensorboard") for seed in SEEDS}
    else:
        runs = server(root, rust=reader == "rust")
    for seed in SEEDS:
        assert_same(runs[f"{seed}/tensorboard"], expected[seed], 1e-4, seed)
