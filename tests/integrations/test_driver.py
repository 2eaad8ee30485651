"""`Driver`, called as a framework's hooks would call it."""

import ast
import math
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

import evbus
import evbus.integrations
from evbus.integrations import Driver
from evbus.testing import CaptureSink
from tests.attempts import statuses
from tests.children import programs


@pytest.fixture
def make_driver(tmp_path):
    drivers = []

    def make(directory=tmp_path, **arguments):
        drivers.append(Driver(directory, **{"sinks": [], **arguments}))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.close()


def train(driver, steps):
    for step in steps:
        driver.begin("train", size=1, step=step)
        driver.run.log({"loss": step})
        driver.end("train")


def test_hooks_record_what_a_loop_would(tmp_path, clock, make_run, make_driver):
    def loader():
        for size in (4, 4, 2):
            clock.sleep(1)
            yield np.ones((size, 3))

    def body(run, batch):
        clock.sleep(2)
        run.log({"loss": len(batch)})

    def recorded(name):
        history = evbus.read(tmp_path / name)
        return {key: (list(each.steps), list(each.values)) for key, each in history.items()}

    with make_run(tmp_path / "loop") as run:
        for split in ["train", "val"] * 2:
            for batch in run.steps(loader(), split=split):
                body(run, batch)
    driver = make_driver(tmp_path / "hooks")
    for split in ["train", "val"] * 2:
        driver.start(split)
        for batch in loader():
            assert driver.begin(split, batch) == len(batch)
            body(driver.run, batch)
            driver.end(split)
        driver.stop(split)
    driver.close()

    assert recorded("hooks") == recorded("loop")
    assert recorded("hooks")["val/loss"] == ([3, 6], [3.6, 3.6])
    assert recorded("hooks")["time/train/data"] == ([1, 2, 3, 4, 5, 6], [1] * 6)


def test_accumulated_batches_are_one_step_and_a_size_may_come_last(clock, make_run, points):
    driver = Driver(run := make_run())
    for index in range(4):
        driver.begin("train")
        clock.sleep(1)
        run.log({"loss": index})
        driver.end("train", ends_step=index % 2 == 1, size=8)
    driver.close()

    got = points(run)
    assert got["train/loss"] == {1: 0.5, 2: 2.5}
    assert got["time/train/model"] == {1: 2, 2: 2}
    assert got["rate/train/samples"] == {1: 8, 2: 8}


def test_the_framework_owns_the_step_and_may_skip_hooks(run, points):
    driver = Driver(run)
    driver.end("train")
    driver.stop("val")
    for step in (11, 12, 20):
        driver.begin("train", step=step)
        run.log({"loss": step})
    driver.close()

    assert points(run)["train/loss"] == {11: 11, 12: 12, 20: 20}


def test_calls_between_batches_are_outside_the_loop_until_it_is_entered(run, points):
    driver = Driver(run)
    train(driver, [1])
    run.log({"outside": 1})
    driver.begin("val", size=2)
    driver.end("val")
    driver.enter("val")
    run.log({"accuracy": 0.5})
    driver.close()

    got = points(run)
    assert (got["outside"], got["val/accuracy"]) == ({1: 1}, {1: 0.5})


def test_a_second_pass_at_one_step_warns_unless_it_is_meant(run, points):
    def validate(loss, **options):
        driver.start("val", 1, **options)
        driver.begin("val")
        run.log({"loss": loss})
        driver.stop("val")

    train(driver := Driver(run), [1])
    validate(1)
    with pytest.warns(RuntimeWarning, match="a second 'val' pass at step 1"):
        validate(2)
    validate(3, replaces=True)
    driver.close()

    assert points(run)["val/loss"] == {1: 3}


def test_a_break_that_is_told_afterwards_is_not_training(clock, make_run, points):
    driver = Driver(run := make_run())
    driver.start("train")
    began = driver.clock()
    for name, is_pause in [("eval", False), ("checkpoint", True), ("eval", False)]:
        clock.sleep(1)
        train(driver, [run.step + 1])
        mark = driver.clock()
        clock.sleep(50)
        driver.leave_out(name, driver.clock() - mark, is_pause=is_pause)
    assert driver.clock() - began == 3
    driver.close()

    got = points(run)
    assert got["time/train/step"] == {1: 1, 2: 1, 3: 1}
    assert got["span/checkpoint"] == {2: 50}


@pytest.mark.parametrize(("own_total", "total"), [(None, 10), (20, 20)])
def test_the_eta_follows_the_framework_unless_the_run_has_a_total(
    clock, make_run, points, own_total, total
):
    driver = Driver(run := make_run(total_steps=own_total))
    driver.expect(10)
    driver.start("train")
    for step in range(1, 6):
        clock.sleep(2)
        train(driver, [step])
    driver.close()

    assert points(run)["time/eta"][5] == pytest.approx(2 * (total - 5))


def test_a_directory_opens_at_first_use_and_closes_with_its_last_driver(tmp_path, make_driver):
    folder, sink = tmp_path / "run", CaptureSink()
    first, second = make_driver(folder, sinks=[sink]), make_driver(folder / ".." / "run")
    assert first.directory == second.directory == str(folder.resolve())
    assert not folder.exists()
    assert first.run is second.run
    first.close()
    train(second, [1])
    assert not sink.closed
    second.close()
    assert sink.closed
    train(second, [2])
    second.close()

    assert statuses(folder) == ["finished", "finished"]
    assert list(evbus.read(folder)["train/loss"].steps) == [1, 2]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ({"error": ValueError("broke")}, "failed"),
        ({"error": KeyboardInterrupt()}, "interrupted"),
        ({"error": SystemExit(0), "status": "interrupted"}, "interrupted"),
    ],
)
def test_one_drivers_bad_end_closes_a_shared_run(tmp_path, make_driver, ending, status):
    first, second = make_driver(), make_driver()
    assert first.run is second.run
    first.close(**ending)
    assert statuses(tmp_path) == [status]
    second.close()
    assert statuses(tmp_path) == [status]


def test_a_given_run_stays_open(tmp_path, run, points):
    train(driver := Driver(run), [1])
    driver.close(ValueError())
    run.log({"after": 1})

    assert driver.run is run
    assert driver.directory == str(tmp_path.resolve())
    assert points(run)["after"] == {1: 1}
    assert statuses(tmp_path) == ["finished"]


def test_a_pickled_driver_opens_the_directory_anew(tmp_path, make_driver):
    train(driver := make_driver(), [1])
    copy = pickle.loads(pickle.dumps(driver))
    driver.close()
    train(copy, [2])
    copy.close()

    assert list(evbus.read(tmp_path)["train/loss"].steps) == [1, 2]


def test_a_guarded_training_has_failed_once_another_begins(tmp_path, make_driver):
    first, second = make_driver(), make_driver()
    first.guard()
    assert (first.is_guarded, second.is_guarded) == (True, False)
    second.guard()
    assert (first.is_guarded, second.is_guarded) == (False, True)
    second.close()

    assert not second.is_guarded
    assert statuses(tmp_path) == ["failed", "finished"]


def test_a_guarded_training_has_failed_if_the_program_exits(tmp_path):
    opening = "from evbus.integrations import Driver\ndriver = Driver('run')\ndriver.guard()\n"
    endings = {"failed": "", "interrupted": "raise KeyboardInterrupt", "finished": "driver.close()"}
    with programs(tmp_path) as launch:
        started = {status: launch(opening + code, status) for status, code in endings.items()}
        for status, program in started.items():
            program.wait()
            assert program.read().status == status, program.err


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda driver: Driver(None), "neither an evbus.Run nor a directory"),
        (lambda driver: Driver(driver.run, sinks=[]), "sinks= has no effect"),
        (lambda driver: driver.start(None), "split=None"),
        (lambda driver: driver.start("train", math.inf), "total=inf"),
        (lambda driver: driver.begin(""), "split=''"),
        (lambda driver: driver.begin("train", size=-1), "size=-1"),
        (lambda driver: driver.begin("train", step=0), "step=0"),
        (lambda driver: driver.end("train", size=math.nan), "size=nan"),
        (lambda driver: driver.leave_out("eval", math.nan), "seconds=nan"),
        (lambda driver: driver.close(status="done"), "status='done'"),
    ],
)
def test_bad_input_raises_in_the_call_and_spoils_nothing(run, points, call, complaint):
    train(driver := Driver(run), [1])
    with pytest.raises((TypeError, ValueError), match=complaint):
        call(driver)
    train(driver, [2])
    driver.close()

    assert points(run)["train/loss"] == {1: 1, 2: 2}


def test_the_built_in_adapters_import_no_internals_and_inspect_no_frames():
    paths = set(Path(evbus.integrations.__file__).parent.glob("*.py"))
    for path in (path for path in paths if path.name != "_driver.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [each.name for n in nodes if isinstance(n, ast.Import) for each in n.names]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        assert [name for name in modules if name.startswith(("evbus._", "inspect"))] == [], path
        assert not attributes & {"_getframe", "f_back", "tb_frame"}, path


def test_a_pass_after_training_replaces_no_result_that_came_without_a_pass(make_run, points):
    driver = Driver(run := make_run())
    train(driver, [1, 2])
    driver.log({"loss": 5}, split="val")
    driver.close()
    driver.evaluate_at(2)
    driver.begin("val")
    run.log({"loss": 9})
    driver.close()
    got = points(run)
    assert (got["val/loss"], got["val/later/loss"]) == ({2: 5}, {2: 9})


def test_a_run_that_another_thread_is_closing_is_not_taken_up(tmp_path, make_driver):
    is_closing, has_logged = threading.Event(), threading.Event()

    class SlowToClose(CaptureSink):
        def close(self):
            is_closing.set()
            has_logged.wait(0.3)  # in vain, as the second driver waits for this close

    first, second = make_driver(sinks=[SlowToClose()]), make_driver()
    first.run.log({"loss": 1.0}, 1)
    closer = threading.Thread(target=first.close)
    closer.start()
    assert is_closing.wait(10)
    second.run.log({"val/acc": 0.5}, 1)
    has_logged.set()
    second.close()
    closer.join()
    assert evbus.read(tmp_path)["val/acc"].values == [0.5]
