"""A run that stays open over the cells of a real Jupyter kernel."""

import pytest

import evbus

FIRST_CELL = """
import asyncio, os, signal, threading, time
import evbus
from evbus._core import clock

now = 0.0
clock.source = lambda: lambda: now
run = evbus.Run({directory!r}, total_steps=100, window=1)

def work(loss):
    global now
    now += 1
    run.log({{"loss": loss}})

def idle():
    "A minute passes between this cell and the next."
    def wait(result):
        global now
        now += 60
        get_ipython().events.unregister("post_run_cell", wait)
    get_ipython().events.register("post_run_cell", wait)

def loop(loss, split="train", stop_in=None):
    batches = enumerate(run.steps(range(3), split=split))
    for index, _ in batches:
        work(loss)
        if index == 1 and stop_in == split:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        if index == 1 and stop_in == "val":
            loop(loss, "val", stop_in)

def batches(loss):
    for _ in range(3):
        with run.batch():
            work(loss)
"""


@pytest.fixture
def closed(cell, tmp_path):
    """Opens a run in the kernel. Calling it closes the run, and reads it."""
    cell(FIRST_CELL.format(directory=str(tmp_path / "run")))
    return lambda: (cell("run.close()"), evbus.read(tmp_path / "run"))[1]


def test_an_interrupt_ends_the_loops_that_its_traceback_holds(cell, closed):
    cell("loop(1, stop_in='train')", "error")
    cell("run.log({'score': 7}); loop(2)")
    cell("loop(3, stop_in='val')", "error")
    cell("loop(4)")
    found = closed()
    assert found["train/loss"].values == [1, 1, 2, 2, 2, 3, 3, 4, 4, 4]
    assert (found["score"].steps, found["val/loss"].steps) == ([2], [7])


def test_a_loop_that_a_global_holds_ends_when_a_later_cell_trains(cell, closed):
    for body in "work(1)", "work(2); await asyncio.sleep(0)":
        cell(f"kept = enumerate(run.steps(range(2)))\nfor _ in kept: {body}; idle(); break")
        cell("loop(3)")
    cell("for _ in kept: work(4)")
    found = closed()
    assert found["train/loss"].values == [1, 3, 3, 3, 2, 3, 3, 3, 4]
    assert set(found["time/train/step"].values) == {1}


def test_an_iterator_goes_on_from_cell_to_cell(cell, closed):
    cell("kept = iter(run.steps(range(4), accumulate=2)); next(kept); idle()")
    cell("work(1); next(kept)")
    cell("now += 0.5")
    cell("1 / 0", "error")
    cell("work(3); loop(7, 'val'); idle()")
    cell("")
    cell("for _ in kept: work(5); get_ipython().run_cell('pass'); loop(5)")
    cell("kept = iter(run.steps(range(3), split='val')); next(kept); work(2)")
    cell("for _ in kept: work(5)")
    found = closed()
    assert (found["train/loss"].values, found["val/loss"].values) == ([2, 5], [7, 4])
    assert found["time/train/step"].values == [2.5, 8]


def test_the_time_between_cells_is_in_no_step_and_no_eta(cell, closed):
    for train in "loop", "loop", "batches", "batches":
        cell(f"{train}(1); idle()")
    found = closed()
    assert found["time/train/step"].values == [1] * 12
    assert found["time/eta"].values == [100 - step for step in found["time/eta"].steps]
    assert found["time/eta"].steps[-1] == 12


@pytest.mark.parametrize("start", ["asyncio.create_task", "in_a_thread"])
def test_training_in_the_background_goes_on_from_cell_to_cell(cell, closed, start):
    cell(f"""
began, may_go_on, is_over = threading.Event(), threading.Event(), threading.Event()

def in_a_thread(coroutine):
    threading.Thread(target=asyncio.run, args=[coroutine]).start()

async def train():
    for _ in run.steps(range(2)):
        began.set()
        await asyncio.to_thread(may_go_on.wait)
        work(1)
    is_over.set()

task = {start}(train())
await asyncio.to_thread(began.wait)
idle()
""")
    cell("1 / 0", "error")
    cell("may_go_on.set(); await asyncio.to_thread(is_over.wait)")
    found = closed()
    assert (found["train/loss"].steps, found["time/train/step"].values) == ([1, 2], [61, 1])


def test_a_task_that_waits_for_data_between_cells_is_not_idle(cell, closed):
    cell("""
began, has_data = asyncio.Event(), asyncio.Event()

async def train():
    batches(1)
    began.set()
    await has_data.wait()
    batches(1)

task = asyncio.create_task(train())
await began.wait()
idle()
""")
    cell("has_data.set(); await task")
    assert closed()["time/train/step"].values == [1, 1, 1, 61, 1, 1]


@pytest.mark.parametrize("wait", ["", "; await asyncio.sleep(0)"])
def test_a_cell_that_is_run_again_is_told_of_each_mean(cell, closed, wait):
    cell(f"loop(1){wait}")
    for value in 1, 5:
        cell(f"run.log({{'acc': {value}}}); run.log({{'bleu': {value}}}, reduce='last')")
        cell(f"run.count({{'tokens': {value}}}); loop({value}, 'test')")
    found = closed()
    assert [found[name].values for name in ("acc", "bleu", "tokens")] == [[3], [5], [6]]
    [alert] = found.alerts
    assert alert.text.startswith("a second value at step 3 is averaged with the first, for acc;")


def test_a_pass_of_batch_calls_that_is_run_again_replaces_the_first(cell, closed):
    said = [cell(f"run.step = 0; loop(1); run.log({{'acc': {acc}}})") for acc in (1, 2)]
    said += [cell(f"with run.batch(split='val'): work({loss})") for loss in (1, 3)]
    assert "[mixed]" not in "".join(said)
    assert "a second 'val' pass at step 3 replaces" in said[3]
    assert closed()["val/loss"].values == [3]


def test_only_a_pass_that_its_cell_has_failed_in_is_cut_short(cell, closed):
    cell("loop(1)\nfor _ in run.steps(range(3), split='test'): work(1); break")
    cell("1 / 0", "error")
    cell("loop(1, 'val', stop_in='val')", "error")
    cell("1 / 0", "error")
    [alert] = closed().alerts
    assert alert.kind == "cut_short"
    assert alert.text.startswith("the 'val' pass at step 3 ended after 2 of 3 batches")


def test_a_stall_is_within_the_cell_that_trains(cell, closed):
    cell("batches(1)")
    cell("now += 1000; run.flush()")
    cell("batches(1); now += 1000; run.flush()")
    assert [(alert.kind, alert.step) for alert in closed().alerts] == [("stall", 6)]
