"""The run directory, as other programs read it."""

import json
import math
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import evbus
from tests.tensorboard_readers import accumulator, server


def strict_lines(directory):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    lines = (directory / "metrics.jsonl").read_bytes().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def test_special_values_are_strict_json_and_come_back_apart(run, tmp_path):
    for value in (1.0, math.nan, math.inf, -math.inf, None):
        run.log({"x": value, "other": 0})
    run.close()
    lines = strict_lines(tmp_path)
    assert [line.get("x") for line in lines] == [1.0, "NaN", "Infinity", "-Infinity", None]
    assert list(lines[0]) == ["_step", "_time", "_attempt", "x", "other"]
    assert type(lines[0]["_step"]) is int
    series = evbus.read(tmp_path)["x"]
    assert (series.steps, str(series.values)) == ([0, 1, 2, 3], "[1.0, nan, inf, -inf]")


names = st.text(min_size=1, max_size=200).filter(lambda name: name[0] not in "/_")
names |= st.sampled_from(["%b", "100%", 'a"b\\', "null", "n" * 600, "a,b"])
rows = st.lists(st.dictionaries(names, st.floats(), min_size=1, max_size=5), max_size=8)


@given(rows, st.integers(0, 2**53 - 10))
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
def test_any_names_values_and_steps_come_back_from_both_formats(rows, first):
    expected = {}
    with tempfile.TemporaryDirectory() as directory:
        with evbus.Run(directory, sinks=[evbus.sinks.TensorBoard()]) as run:
            for step, values in enumerate(rows, first):
                run.log(values, step)
                for name, value in values.items():
                    expected.setdefault(name, []).append((step, value))
        assert len(strict_lines(Path(directory))) == len(rows)
        ours, theirs = evbus.read(directory), accumulator(Path(directory, "tensorboard"))
    assert set(ours) == set(theirs) == set(expected)
    for name, pairs in expected.items():
        steps, values = zip(*pairs, strict=True)
        assert ours[name].steps == [step for step, _ in theirs[name]] == list(steps)
        np.testing.assert_array_equal(ours[name].values, values)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal([v for _, v in theirs[name]], np.float32(values))


def test_real_training_gives_the_same_numbers_inline_on_disk_and_in_tensorboard(tmp_path):
    torch.manual_seed(0)
    model, criterion = torch.nn.Linear(8, 1), torch.nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    data = torch.utils.data.TensorDataset(x := torch.randn(210, 8), x.sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(data, 20)
    inline = {"train/loss": [], "val/loss": []}
    with evbus.Run(tmp_path, total_steps=3 * len(loader)) as run:
        for _ in range(3):
            for x, y in run.steps(loader):
                loss = criterion(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log({"loss": loss})
                inline["train/loss"].append((run.step, loss.item()))
            total = 0.0
            for x, y in run.steps(loader, split="val"):
                run.log({"loss": (loss := criterion(model(x), y))})
                total += loss.item() * len(x)
            inline["val/loss"].append((run.step, total / len(data)))

    lines, logdir = strict_lines(tmp_path), tmp_path / "tensorboard"
    on_disk = {n: [(line["_step"], line[n]) for line in lines if n in line] for n in inline}
    readers = [(on_disk, 1e-12), (accumulator(logdir), 1e-7)]
    readers += [(server(logdir, rust=r, expect_tags=inline)["."], 1e-7) for r in (True, False)]
    for series, tolerance in readers:
        for name, expected in inline.items():
            np.testing.assert_allclose(series[name], expected, rtol=tolerance)


def test_the_config_is_in_run_json_and_in_tensorboard(make_run, tmp_path):
    config = {"lr": 0.1, "model": {"depth": 2, "bias": True}, "sizes": [1, 2], "seed": None}
    with make_run(sinks=[evbus.sinks.TensorBoard()], config=config) as run:
        run.update_config({"hf_token": "secret"})
        run.log({"a": 1})
        run.flush()
        assert evbus.read(tmp_path).status == "running"
    history = evbus.read(tmp_path)
    assert (history.status, history.config) == ("finished", {**config, "hf_token": "[redacted]"})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    (content,) = events.PluginTagToContent("hparams").values()
    shown = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (shown["lr"].number_value, shown["model.bias"].bool_value) == (0.1, True)
    assert (shown["sizes"].string_value, shown["hf_token"].string_value) == ("[1,2]", "[redacted]")


def test_to_pandas_aligns_the_names_by_step(run, tmp_path):
    run.log({"a": 1, "b": 2}, 5)
    run.log({"a": 3}, 2)
    run.close()
    frame = evbus.read(tmp_path).to_pandas()
    assert frame.fillna(-1).to_dict("index") == {2: {"a": 3, "b": -1}, 5: {"a": 1, "b": 2}}


def test_an_unknown_series_suggests_the_right_name(run, tmp_path):
    run.log({"loss": 1}, split="train")
    run.close()
    with pytest.raises(KeyError, match="did you mean 'train/loss'"):
        evbus.read(tmp_path)["loss"]


def test_alerts_are_kept(run, tmp_path):
    alert = evbus.Alert(kind="mine", text="look", step=3)
    run.publish(alert)
    run.close()
    assert evbus.read(tmp_path).alerts == [alert]


def test_a_tensorboard_that_cannot_be_imported_costs_one_alert(tmp_path):
    (tmp_path / "tensorboard.py").write_text("raise RuntimeError('gencode 6.33 runtime 6.32')")
    (tmp_path / "train.py").write_text(
        "import evbus\n"
        "with evbus.Run('run') as run:\n"
        "    for step in range(1, 4):\n"
        "        run.log({'loss': step}, step)\n"
        "        run.print('a note')\n"
        "        run.flush()\n"
    )
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    history = evbus.read(tmp_path / "run")
    assert (done.returncode, history.status, history["loss"].values) == (0, "finished", [1, 2, 3])
    (alert,) = history.alerts
    assert "pip install -U tensorboard" in alert.text
    assert "gencode 6.33" in alert.text
    assert done.stderr.count("evbus [") == 1


def test_tensorboard_comes_back_if_the_config_changes_after_a_removal(tmp_path):
    run = evbus.Run(tmp_path, config={"lr": 1}, sinks=[evbus.sinks.TensorBoard()])
    for step in run.steps(range(1, 7)):
        run.log({"loss": 1.0})
        if step == 3:
            run.flush()
            shutil.rmtree(tmp_path)
            run.update_config({"lr": 2})
    run.close()
    assert run.stats()["dropped"] == 0
    assert len(accumulator(tmp_path / "tensorboard")["train/loss"]) == 6


def test_a_restart_forgets_that_an_earlier_training_was_thinned(tmp_path):
    def train(sink, state=None):
        with evbus.Run(tmp_path, sinks=[sink]) as run:
            if state:
                run.load_state_dict(state)
            for _ in run.steps(range(50)):
                run.log({"loss": 1.0})
            return run.state_dict()

    train(evbus.sinks.Throttled(evbus.sinks.TensorBoard(), every_steps=10))
    state = train(evbus.sinks.TensorBoard())
    shutil.rmtree(tmp_path / "tensorboard")
    train(evbus.sinks.TensorBoard(), state)
    assert len(accumulator(tmp_path / "tensorboard")["train/loss"]) == 100


def test_sinks_that_are_in_use_can_be_pickled_for_another_run(tmp_path):
    sinks = evbus.sinks.defaults()
    with evbus.Run(tmp_path / "a", sinks=sinks) as run:
        run.log({"loss": 1.0})
        run.flush()
        copies = pickle.loads(pickle.dumps(sinks))
    with evbus.Run(tmp_path / "b", sinks=copies) as run:
        run.log({"other": 2.0})
    assert "other 2" in (tmp_path / "b" / "train.log").read_text()
    assert "other" in accumulator(tmp_path / "b" / "tensorboard")
