"""The lines of `metrics.jsonl`, which are put together from pieces, as other readers see them."""

import json
import math
import random
import struct
import time

import orjson
import pytest

import evbus

NAMES = ["loss", "a,b", 'say "x":', "back\\slash", "100%b", "null", "]", "é/損失", "x" * 900]
EDGES = [0.0, -0.0, 5e-324, -1.7976931348623157e308, 1e16, 1e-7, 3.0]
SPELLED = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def refuse(word):
    raise AssertionError(f"{word} is not strict JSON")


def any_finite(chance):
    (number,) = struct.unpack("d", chance.randbytes(8))
    return number if math.isfinite(number) and chance.random() < 0.7 else chance.choice(EDGES)


@pytest.mark.parametrize("nonfinite", [0, 0.02])
@pytest.mark.parametrize("seed", range(3))
def test_each_number_stands_behind_its_name_to_the_last_bit(tmp_path, seed, nonfinite):
    chance, logged, step, names = random.Random(seed), [], 0, NAMES
    began = time.time()
    with evbus.Run(tmp_path, sinks=[]) as run:
        for _ in range(300):
            step += chance.choice([1, 1, 1000, 2**45 + 1])
            if chance.random() < 0.3:
                names = chance.sample(NAMES, chance.randint(1, len(NAMES)))
            values = {name: any_finite(chance) for name in names}
            if chance.random() < nonfinite:
                values[chance.choice(names)] = chance.choice([*SPELLED.values()])
            run.log(values, step)
            logged.append((step, [(name, value.hex()) for name, value in values.items()]))
            if chance.random() < 0.05:
                assert run.flush()

    written = []
    for line in (tmp_path / "metrics.jsonl").read_bytes().splitlines():
        row = json.loads(line, parse_constant=refuse)
        assert orjson.dumps(row) == line
        assert [*row][:3] == ["_step", "_time", "_attempt"]
        assert began - 1 < row["_time"] == round(row["_time"], 6) < time.time() + 1
        values = [(name, SPELLED.get(row[name], row[name]).hex()) for name in row if name in NAMES]
        if values:
            written.append((row["_step"], values))
    assert written == logged


def test_a_name_that_evbus_measures_too_is_in_its_line_once(clock, make_run, tmp_path):
    with make_run() as run:
        for _ in run.steps(range(1)):
            clock.sleep(2)
            run.log({"/time/train/step": 5.0, "loss": 3.0})
    line = (tmp_path / "metrics.jsonl").read_bytes().splitlines()[0]
    assert line.count(b'"time/train/step"') == 1
    assert [json.loads(line)[name] for name in ("time/train/step", "train/loss")] == [2, 3]


@pytest.mark.parametrize("width", [1, 7, 1024, 3000])
def test_a_large_batch_has_each_row_once_and_in_order(make_run, tmp_path, width):
    rows = [{f"m{i}": step + i / 8 for i in range(width)} for step in range(9000 // width)]
    rows[len(rows) // 2]["m0"] = math.inf
    with make_run(sinks=[]) as run:
        for step, row in enumerate(rows):
            run.log(row, step)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "m0" in line]
    assert [line["_step"] for line in lines] == list(range(len(rows)))
    assert [{name: float(line[name]) for name in rows[0]} for line in lines] == rows
