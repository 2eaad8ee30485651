"""Planted faults raise the right alert, and healthy runs raise none."""

import math
import runpy
import threading
import time
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import evbus
from evbus._bus import dispatcher
from evbus._core import clock as clock_module
from evbus._device import snapshots
from evbus.sinks import Console, LogFile
from tests.children import until
from tests.fake_device import Gpu
from tests.jobs import forker, jobs  # noqa: F401

NAN = math.nan


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(dispatcher, "_TICK_S", 0.02)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def heard(run):
    alerts = []
    run.on(evbus.Alert)(alerts.append)
    return alerts


def brief(alerts):
    return [(alert.kind, alert.step) for alert in alerts]


def settle(run):
    """Each flush has the stall alert look."""
    for _ in range(3):
        assert run.flush(20)


def train(run, seed=0, epochs=4, meddle=lambda x: x):
    """A classifier, with a short last batch, warm-up, a schedule, validation and checkpoints."""
    torch.manual_seed(seed)
    x = torch.randn(1100, 12)
    y = (x @ torch.randn(12, 4)).argmax(1)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * (1 + seed % 3), momentum=0.8)
    for _ in range(epochs):
        for batch in run.steps(torch.randperm(962).split(24)):
            lr = optimizer.defaults["lr"] * min(run.step / 20, 1)
            optimizer.param_groups[0]["lr"] = lr = lr * (1 + math.cos(run.step % 90 / 30)) / 2
            with run.span("forward"):
                logits = model(meddle(x[batch]))
                loss = nn.functional.cross_entropy(logits, y[batch])
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            run.log({"loss": loss, "grad_norm": norm, "lr": lr})
            run.count({"tokens": 100 * len(batch)})
        for batch in run.steps(torch.arange(962, 1100).split(69), split="val"):
            run.log({"loss": nn.functional.cross_entropy(model(x[batch]), y[batch])})
        with run.paused("checkpoint"):
            model.state_dict()


def test_twenty_healthy_runs_raise_no_alert(make_run, monkeypatch):
    # Real step times, less what other processes take of the machine.
    monkeypatch.setattr(clock_module, "source", lambda: time.process_time)
    for seed in range(20):
        with make_run(None) as run:
            alerts = heard(run)
            train(run, seed, epochs=3)
        assert (seed, run.step, alerts) == (seed, 123, [])


def test_a_nan_at_step_41_is_said_once_and_everywhere(make_run, tmp_path, clock, capsys):
    with make_run(sinks=[Console(), LogFile()]) as run:
        alerts = heard(run)
        train(run, epochs=2, meddle=lambda x: x * NAN if run.step == 41 else x)
        until(lambda: alerts)  # with no flush
    words = "train/loss became NaN at step 41; also not finite: "
    assert {*brief(alerts)} == {("nonfinite", 41)}
    assert alerts[0].text.startswith(words)
    assert len(alerts) <= 2
    assert evbus.read(tmp_path).alerts == alerts
    line = f"evbus [nonfinite] {alerts[0].text}\n"
    assert line in capsys.readouterr().err
    assert line in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize("later", [NAN, math.inf])
@pytest.mark.parametrize(("first", "word"), [(NAN, "NaN"), (math.inf, "infinity")])
def test_a_bad_value_in_an_epochs_last_step_is_not_blamed_on_the_validation(
    make_run, monkeypatch, first, word, later
):
    monkeypatch.setattr(dispatcher, "_TICK_S", 0.2)
    alerts = heard(run := make_run())
    for split, loss in [("train", first), ("val", later)]:
        for _ in run.steps(range(1), split=split):
            run.log({"loss": loss})
    until(lambda: alerts)  # with no flush
    assert alerts[0].text.startswith(f"train/loss became {word} at step 1")


def test_each_stretch_counts_up_to_the_last_value_but_no_empty_batch(run, tmp_path):
    alerts = heard(run)
    for value, n in [(1, 1), (NAN, 0), (NAN, 1), (NAN, 1), (1, 0), (NAN, 1), (1, 1)]:
        run.log({"x": value, "system/fan": NAN}, n=n)
        run.flush()
    run.log({"x": -math.inf})
    run.close()
    assert [a.text for a in alerts] == ["x became NaN at step 2", "x became -infinity at step 7"]
    assert evbus.read(tmp_path).alerts == alerts


def test_the_limit_counts_what_it_holds_and_keeps_room_for_news(clock, run):
    alerts = heard(run)
    for i in run.steps(range(100)):
        run.log({"auc": NAN if i % 2 else 0.5})
    run.log({f"g{i}": NAN for i in range(300)} | {"loss": NAN}, 101)
    settle(run)
    assert [alert.step for alert in alerts] == [2, 4, 6, 101]
    assert alerts[-1].text.endswith("also not finite: g0, g1, g2 and 297 more names")
    clock.sleep(31)
    until(lambda: len(alerts) == 5)
    assert alerts[-1].text.startswith("held back 47 more alerts of this kind; the latest: train/au")
    for step in range(102, 106):
        run.log({f"new{step}": NAN}, step)
    run.close()
    assert alerts[-2].step == 102
    assert "held back 3 more alerts" in alerts[-1].text


def test_a_bad_batch_is_a_spike(clock, run):
    alerts = heard(run)
    train(run, epochs=3, meddle=lambda x: -x * 30 if run.step == 100 else x)
    run.close()
    assert {*brief(alerts)} == {("spike", 100)}
    assert any(alert.text.startswith("train/loss jumped from ") for alert in alerts)


@pytest.mark.parametrize("flush_every", [1, 1000])
def test_spikes_are_found_however_the_values_arrive(clock, run, flush_every):
    alerts = heard(run)
    noise = np.random.default_rng(0).normal(0, 0.03, 201)
    planted = {70: 0.3, 71: 0.9, 72: 2.5, 73: 7, 74: 3, 120: -2, 200: 40}
    for i in run.steps(range(1, 201)):
        value = 2.5 + 8 / i + noise[i] + planted.get(i, 0)
        run.log(dict.fromkeys(["loss", "lr", "step_time", "system/x", "val/loss"], value))
        run.log(dict.fromkeys(["/val_loss", "/Loss/test", "dice", "ep_rew_mean"], value))
        run.log({"kl_weight": 0.01 if i < 60 else 1.0})
        run.log({"small_loss": 1 + noise[i] + 40 * (i == 150)}, n=1 if i == 150 else 32)
        run.count({"things": value})
        if i % flush_every == 0 and (65 < i < 75 or 115 < i < 125 or i in (149, 150)):
            run.flush()
    run.close()
    assert {alert.text.split()[0] for alert in alerts} == {"train/loss"}
    assert [alert.step for alert in alerts] == [71, 200]


def test_heavy_tails_are_seldom_spikes(clock, run):
    alerts, random = heard(run), np.random.default_rng(0)
    values = np.hstack([random.lognormal(0, 1, (3000, 10)), random.pareto(3, (3000, 10)) + 1])
    names = [f"norm{i}" for i in range(20)]
    for row in run.steps(values.tolist()):
        run.log(dict(zip(names, row, strict=True)))
    run.close()
    assert len(alerts) <= 2  # of 60,000 values


def test_a_slowdown_half_way_is_said_once(clock, run):
    alerts = heard(run)

    def work(x):
        clock.sleep(30 if run.step == 1 else 0.06 if run.step > 84 else 0.02)
        return x

    train(run, meddle=work)
    run.close()
    assert brief(alerts) == [("slowdown", 85)]
    assert alerts[0].text == (
        "steps have been 3.0 times slower since step 85: 60 ms, up from 20 ms; "
        "waiting for data is 0% of that"
    )


@pytest.mark.parametrize("grows", ["samples", "tokens"])
@pytest.mark.parametrize(("slower", "alerts"), [(4, 0), (12, 1)])
def test_steps_that_do_more_work_are_no_slowdown(clock, run, grows, slower, alerts):
    found = heard(run)
    for step in range(200):
        work = 4 if step >= 80 else 1
        with run.batch(size=8 * work if grows == "samples" else 8):
            clock.sleep(0.02 * (slower if work > 1 else 1))
            run.count({"tokens": 100 * work if grows == "tokens" else 100})
    run.close()
    assert len(found) == alerts


def test_a_count_that_rises_with_the_fault_hides_no_slowdown(clock, run):
    alerts = heard(run)
    for step in run.steps(range(200)):
        clock.sleep(0.06 if step >= 80 else 0.02)
        run.count({"retries": 6 if step >= 80 else 1})
    run.close()
    assert brief(alerts) == [("slowdown", 81)]


def test_noise_at_the_start_does_not_hide_a_much_later_spike(run):
    alerts = heard(run)
    for step in range(1, 10_001):
        run.log({"loss": {12: 12, 9_000: 4}.get(step, 2 + step % 2 / 100)}, step)
    run.close()
    assert brief(alerts) == [("spike", 9_000)]


def test_a_slowdown_says_how_much_of_it_is_the_loaders(clock, run):
    alerts = heard(run)
    for _ in run.steps(clock.sleep(0.06 * (index >= 80)) for index in range(160)):
        clock.sleep(0.02)
    run.close()
    [alert] = alerts
    assert alert.text.endswith("80 ms, up from 20 ms; waiting for data is 75% of that")


@pytest.mark.parametrize(
    ("name", "is_loss"),
    [("duration_loss", True), ("eps_loss", True), ("loss_scale", False), ("time/loss", False)],
)
def test_any_word_may_say_which_loss_it_is(run, name, is_loss):
    alerts = heard(run)
    for step in range(1, 201):
        run.log({name: 50 if step == 150 else 2 + step % 2 / 10}, step)
    run.close()
    assert brief(alerts) == [("spike", 150)] * is_loss


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (lambda i: 0.18 if i > 300 else 0.1, [("slowdown", 301)]),
        (lambda i: 1.0 if i >= 304 and i % 4 == 0 else 0.1, [("slowdown", 304)]),
        (lambda i: 0.13 if i > 300 else 0.1, []),
        (lambda i: 1.0 if 300 < i < 320 else 0.1, []),
        (lambda i: 0.01 if 300 < i < 400 else 0.001, []),
        (lambda i: 5.0 if i % 50 == 0 else 0.01, []),
    ],
)
def test_only_a_sustained_rise_is_a_slowdown(clock, run, seconds, expected):
    alerts = heard(run)
    for i in run.steps(range(1, 900)):
        clock.sleep(seconds(i))
        if i > 400:
            with run.paused("checkpoint"):
                clock.sleep(3)
    run.close()
    assert brief(alerts) == expected


def test_a_hang_inside_a_span_is_one_stall_with_its_stack(make_run, tmp_path, clock):
    run = make_run(sinks=[LogFile()])
    alerts = heard(run)

    def hang_here(x):
        if run.step in (7, 9):
            before = len(alerts)
            clock.sleep(599)
            settle(run)
            assert len(alerts) == before
            clock.sleep(2)
            until(lambda: len(alerts) > before)
            clock.sleep(5000)
            settle(run)
        return x

    train(run, epochs=1, meddle=hang_here)
    clock.sleep(5000)  # open and idle
    settle(run)
    run.close()
    assert brief(alerts) == [("stall", 7), ("stall", 9)]
    words = "no progress for 10m 01s at step 7, in span 'forward', in a 'train' batch"
    assert alerts[0].text == words
    log = (tmp_path / "train.log").read_text()
    assert words in log
    assert log.count(", in hang_here") == 2


def test_where_a_stall_can_be(make_run, clock):
    def wait(run):
        settle(run)
        clock.sleep(700)
        settle(run)
        yield

    def places(program, **arguments):
        with make_run(None, **arguments) as run:
            alerts = heard(run)
            program(run)
        return [alert.text.partition(", ")[2] for alert in alerts]

    def loader(run):
        [*run.steps(wait(run))]

    def pause(run):
        with run.span("save"), run.paused("upload"):
            [*wait(run)]

    def by_hand(run):
        run.log({"x": 1}, 5)
        [*wait(run)]

    def on_a_thread(run):
        thread = threading.Thread(target=lambda: [[*wait(run)] for _ in run.steps(range(1))])
        thread.start()
        thread.join()

    def long_and_busy(run):
        with run.span("epoch"):
            for split in ("train", "val"):
                for _ in run.steps(range(3), split=split):
                    clock.sleep(400)
                    settle(run)
                settle(run)

    assert places(loader) == ["waiting for a 'train' batch"]
    assert places(loader, stall_after_s=None) == []
    assert places(pause) == ["in span 'save' > pause 'upload'"]
    assert places(by_hand, total_steps=6) == ["between steps"]
    assert places(by_hand, total_steps=5) == places(by_hand) == places(long_and_busy) == []
    assert places(on_a_thread) == ["in a 'train' batch"]


def test_a_stall_gets_past_a_device_that_holds_up_the_queue(make_run, clock, monkeypatch):
    monkeypatch.setattr(snapshots, "_pools", {})
    monkeypatch.setattr(snapshots, "_in_flight", deque())
    gpu, run = Gpu(monkeypatch), make_run()
    alerts = heard(run)
    for i in run.steps(range(1, 4)):
        run.log({"loss": gpu.tensor(1.0)})
        if i == 3:
            until(lambda: run._state.dispatcher.waits_for_device)
            clock.sleep(601)
            until(lambda: alerts)
    gpu.run()
    assert brief(alerts) == [("stall", 3)]
    assert "the device has not finished" in alerts[0].text


def test_many_ranks_make_a_few_lines_and_any_rank_gives_its_stack(jobs):  # noqa: F811
    source = """
        import threading
        init()
        stall_after_s = 0.3 if rank == 2 else None
        with evbus.Run("run", sinks=[evbus.sinks.LogFile()], stall_after_s=stall_after_s) as run:
            stalled = threading.Event()
            run.on(evbus.Alert)(lambda alert: "'stuck'" in alert.text and stalled.set())
            for i in run.steps(range(1, 5)):
                run.log({f"x{i}/{k}": float("nan") for k in range(100)})
                if rank == 2 and i == 4:
                    with run.span("stuck"):
                        stalled.wait(60)
    """
    job = jobs.start(source, ranks=3).succeeds()
    said = [alert.text for alert in job.read().alerts if alert.kind == "nonfinite"]
    assert len(said) == 4 + 5 + 1
    assert sum("held back 3 more" in text for text in said) == 1
    assert any(text.startswith("rank 0: train/x1/0 became NaN at step 1") for text in said)
    assert "evbus [stall] rank 2: no progress" in job.log()
    assert "rank 2: Stack of the training thread at step 4" in job.log()
    assert "stalled.wait(60)" in job.log()


def test_the_example_stops(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "stop_on_alert.py"))
    stopped = example["train"](str(tmp_path), steps=100_000)
    history = evbus.read(tmp_path)
    first = next(alert for alert in history.alerts if alert.kind == "nonfinite")
    assert first.step <= stopped < 100_000
    assert history.status == "failed"


@pytest.mark.parametrize(
    ("kind", "loss", "seconds"), [("nonfinite", NAN, 1), ("spike", 1e3, 1), ("slowdown", 1, 9)]
)
def test_a_rollback_hides_an_alert_however_late_the_bus_finds_it(
    make_run, tmp_path, monkeypatch, clock, kind, loss, seconds
):
    def train_badly_from(first, steps):
        for _ in run.steps(range(steps)):
            clock.sleep(seconds if run.step >= first else 1)
            run.log({"loss": loss if run.step >= first else 1 + run.step % 2 / 100})

    monkeypatch.setattr(dispatcher, "_TICK_S", 3600)
    with make_run() as run:
        clock.sleep(-1e6)  # so all of this is long past when the bus wakes
        train_badly_from(101, 160)
        run.load_state_dict({"step": 50})
        train_badly_from(201, 210)
    assert brief(evbus.read(tmp_path).alerts) == [(kind, 201)]
    assert brief(evbus.read(tmp_path, before_rollback=1).alerts) == [(kind, 101)]


def test_a_rollback_hides_the_count_of_the_alerts_that_were_held_back(make_run, tmp_path):
    with make_run() as run:
        for index in run.steps(range(40)):
            run.log({"loss": NAN if index % 2 else 1})
        run.load_state_dict({"step": 1})
        for _ in run.steps(range(50)):
            run.log({"loss": 1})
    assert evbus.read(tmp_path).alerts == []
    assert "held back" in evbus.read(tmp_path, before_rollback=1).alerts[-1].text


def test_the_loss_after_empty_batches_is_no_spike(run):
    alerts = heard(run)
    for step in range(1, 201):
        is_empty = 100 < step <= 110
        loss = 0.0 if is_empty else 20 if step == 150 else 2 + step % 2 / 100
        run.log({"loss": loss}, step, n=0 if is_empty else 8)
    run.close()
    assert brief(alerts) == [("spike", 150)]
