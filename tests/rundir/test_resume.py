"""Each story is told once, and then put to `read` and to TensorBoard's three readers."""

import json
import math
import shutil
import time

import pytest
from tensorboard_readers import accumulator, server, serving

import evbus
from evbus.sinks import LogFile, TensorBoard

STORIES = {}


def story(function):
    """It writes a directory, and returns what must be shown: `{name: [(step, value), ...]}`."""
    STORIES[function.__name__] = function
    return function


def attempt(directory, **arguments):
    return evbus.Run(directory, sinks=[TensorBoard(), LogFile()], **arguments)


def loop(run, steps, value):
    for _ in run.steps(range(steps)):
        run.log({"loss": value})


def validate(run, value):
    for _ in run.steps(range(2), split="val"):
        run.log({"loss": value})


def by_step(run, first, last, value, every=1):
    for step in range(first, last + 1, every):
        run.log({"loss": value}, step)


def line(first, last, value, every=1):
    return [(step, value) for step in range(first, last + 1, every)]


@story
def load_state_dict(directory):
    with attempt(directory) as run:
        loop(run, 50, 1)
        state = json.dumps(run.state_dict())
        loop(run, 20, 1)
    with attempt(directory) as run:
        run.load_state_dict(json.loads(state))
        loop(run, 30, 2)
    return {"train/loss": line(1, 50, 1) + line(51, 80, 2)}


@story
def set_step_and_stop_short(directory):
    with attempt(directory) as run:
        loop(run, 70, 1)
    with attempt(directory) as run:
        run.step = 50
        loop(run, 5, 2)
    return {"train/loss": line(1, 50, 1) + line(51, 55, 2)}


@story
def just_train_on_three_times(directory):
    for value, (first, last) in enumerate([(1, 70), (51, 80), (61, 65), (41, 45)], 1):
        with attempt(directory) as run:
            by_step(run, first, last, value)
    return {"loss": line(1, 40, 1) + line(41, 45, 4)}


@story
def second_resume(directory):
    for value, (done, steps) in enumerate([(0, 70), (50, 30), (60, 10)], 1):
        with attempt(directory) as run:
            run.load_state_dict({"step": done})
            loop(run, steps, value)
    return {"train/loss": line(1, 50, 1) + line(51, 60, 2) + line(61, 70, 3)}


@story
def sparse_logs_are_cut_at_the_checkpoint(directory):
    with attempt(directory) as run:
        by_step(run, 5, 70, 1, every=5)
    with attempt(directory) as run:
        run.load_state_dict({"step": 50})
        by_step(run, 60, 80, 2, every=10)
    return {"loss": line(5, 50, 1, 5) + line(60, 80, 2, 10)}


@story
def bare_logs(directory):
    with attempt(directory) as run:
        for index in range(70):
            run.log({"loss": 1})
            if index == 49:
                state = run.state_dict()
    with attempt(directory) as run:
        run.load_state_dict(state)
        for _ in range(5):
            run.log({"loss": 2})
    return {"loss": line(0, 49, 1) + line(50, 54, 2)}


@story
def names_that_are_not_logged_again_are_cut_too(directory):
    with attempt(directory) as run:
        for step in range(1, 71):
            run.log({"loss": 1, "val/acc": 1 if step % 20 == 0 else None}, step)
        run.log({"test/acc": 1})
    with attempt(directory) as run:
        by_step(run, 51, 55, 2)
    return {"loss": line(1, 50, 1) + line(51, 55, 2), "val/acc": [(20, 1), (40, 1)]}


@story
def setup_and_a_baseline_before_the_resume(directory):
    for value, done in (1, 0), (2, 50):
        with attempt(directory) as run:
            run.log({"parameters": value})
            run.load_state_dict({"step": done})
            for _ in run.steps(range(2), split="val"):
                run.log({"acc": value})
            run.flush()
            loop(run, 70 if value == 1 else 5, value)
    return {
        "parameters": [(0, 2)],
        "val/acc": [(0, 1), (50, 2)],
        "train/loss": line(1, 50, 1) + line(51, 55, 2),
    }


@story
def validating_at_the_checkpoint_before_training_on(directory):
    for value, done, steps in (1, 0, 70), (2, 50, 10):
        with attempt(directory) as run:
            run.step = done
            if done:
                validate(run, 3)
                run.flush()
            for _ in run.steps(range(steps)):
                run.log({"loss": value})
                if run.step % 10 == 0:
                    validate(run, value)
    return {
        "train/loss": line(1, 50, 1) + line(51, 60, 2),
        "val/loss": [*line(10, 40, 1, 10), (50, 3), (60, 2)],
    }


@story
def event_files_that_were_deleted_are_made_again(directory):
    shown = second_resume(directory)
    shutil.rmtree(directory / "tensorboard")
    with attempt(directory):
        pass
    return shown


@story
def event_files_are_made_again_from_a_record_that_was_saved_again(directory):
    with attempt(directory) as run:
        for step in range(1, 4):
            run.log({"loss": 1, "other": math.inf if step == 2 else 0}, step)
    metrics = directory / "metrics.jsonl"
    bare = metrics.read_text().replace('"Infinity"', "Infinity")
    metrics.write_text(bare, "utf-8-sig", newline="\r\n")
    shutil.rmtree(directory / "tensorboard")
    with attempt(directory):
        pass
    return {"loss": line(1, 3, 1), "other": [(1, 0), (2, math.inf), (3, 0)]}


@story
def a_deleted_index_changes_nothing(directory):
    second_resume(directory)
    shutil.rmtree(directory / ".index")
    with attempt(directory) as run:
        run.step = 55
        loop(run, 2, 4)
    return {"train/loss": line(1, 50, 1) + line(51, 55, 2) + line(56, 57, 4)}


class NeverClosed(TensorBoard):
    def close(self):
        pass


@story
def a_kill_with_tensorboard_ahead_of_the_record(directory):
    with evbus.Run(directory, sinks=[NeverClosed()]) as run:
        by_step(run, 1, 70, 1)
    lines = (directory / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (directory / "metrics.jsonl").write_bytes(b"".join(lines[:60]))
    (directory / "summary.json").unlink()  # which only the close wrote
    with attempt(directory) as run:
        by_step(run, 71, 75, 2)
    return {
        "loss": [(row["_step"], 1) for row in map(json.loads, lines[:60]) if "loss" in row]
        + line(71, 75, 2)
    }


@story
def restart(directory):
    with attempt(directory) as run:
        run.log({"old": 1})
        loop(run, 70, 1)
    with attempt(directory) as run:
        run.log({"parameters": 2})
        run.flush()
        loop(run, 10, 2)
    return {"parameters": [(0, 2)], "train/loss": line(1, 10, 2)}


@story
def restarts_in_one_second_then_a_resume(directory):
    for value, first in enumerate([1, 1, 1, 6], 1):
        with attempt(directory) as run:
            by_step(run, first, 12 - value, value)
    return {"loss": line(1, 5, 3) + line(6, 8, 4)}


@story
def evaluation_only(directory):
    with attempt(directory) as run:
        loop(run, 70, 1)
        run.log({"val/acc": 1})
    for value in 2, 3:
        with attempt(directory) as run:
            run.log({"size": value})
            run.load_state_dict({"step": 30})
            for _ in run.steps(range(3), split="val"):
                run.log({"acc": value})
            for step in range(40, 60):
                run.log({"bleu": value}, step)
    return {
        "train/loss": line(1, 70, 1),
        "val/acc": [(30, 3), (70, 1)],
        "size": [(0, 3)],
        "bleu": line(40, 59, 3),
    }


@story
def an_attempt_that_only_loads(directory):
    with attempt(directory) as run:
        loop(run, 70, 1)
    with attempt(directory) as run:
        run.load_state_dict({"step": 20})
    with attempt(directory) as run:
        run.load_state_dict({"step": 60})
        loop(run, 2, 3)
    return {"train/loss": line(1, 60, 1) + line(61, 62, 3)}


@story
def rollback_inside_the_loop(directory):
    with attempt(directory) as run:
        for index in run.steps(range(75)):
            run.log({"loss": 1 if index < 70 else 2})
            if index == 69:
                run.load_state_dict({"step": 50})
    return {"train/loss": line(1, 50, 1) + line(51, 55, 2)}


@story
def rollback_keeps_what_came_after_it(directory):
    with attempt(directory) as run:
        by_step(run, 1, 70, 1)
        run.log({"late": 1}, 60)
        run.step = 50
        run.log({"rewinds": 1}, 51)
        run.flush()
        by_step(run, 52, 55, 2)
    return {"loss": line(1, 50, 1) + line(52, 55, 2), "rewinds": [(51, 1)]}


@story
def rollback_of_one_bare_log(directory):
    with attempt(directory) as run:
        run.log({"loss": 1})
        state = run.state_dict()
        run.log({"loss": 9})
        run.load_state_dict(state)
        run.log({"loss": 2})
    return {"loss": [(0, 1), (1, 2)]}


@story
def a_loop_after_many_bare_logs(directory):
    with attempt(directory) as run:
        for _ in range(30):
            run.log({"search": 1})
        for _ in range(4):
            loop(run, 10, 1)
            run.flush()
    return {"search": line(0, 29, 1), "train/loss": line(1, 40, 1)}


@story
def a_short_loop_after_bare_logs_rolls_back(directory):
    with attempt(directory) as run:
        for _ in range(5):
            run.log({"search": 1})
        loop(run, 3, 1)
        run.step = 1
        loop(run, 1, 2)
    return {"search": line(0, 1, 1), "train/loss": [(1, 1), (2, 2)]}


@story
def a_torn_event_file(directory):
    with attempt(directory) as run:
        loop(run, 70, 1)
    (events,) = (directory / "tensorboard").iterdir()
    events.write_bytes(events.read_bytes()[:-7])
    with attempt(directory) as run:
        run.step = 50
        loop(run, 5, 2)
    return {"train/loss": line(1, 50, 1) + line(51, 55, 2)}


def logged(series):
    return {name: s for name, s in series.items() if s and not name.startswith(("time/", "rate/"))}


def read(directory, attempt=None):
    history = evbus.read(directory, attempt)
    return logged({name: list(zip(s.steps, s.values, strict=True)) for name, s in history.items()})


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    root = tmp_path_factory.mktemp("stories")
    return root, {name: tell(root / name) for name, tell in STORIES.items()}


@pytest.fixture(scope="module", params=["read", "accumulator", "python", "rust"])
def shown(request, told):
    root = told[0]
    if request.param == "read":
        return {name: read(root / name) for name in STORIES}
    if request.param == "accumulator":
        return {name: logged(accumulator(root / name / "tensorboard")) for name in STORIES}
    runs = server(root, rust=request.param == "rust")
    return {name: logged(runs[f"{name}/tensorboard"]) for name in STORIES}


@pytest.mark.parametrize("name", STORIES)
def test_one_clean_curve(told, shown, name):
    assert shown[name] == told[1][name]


def test_each_attempt_can_be_read_alone(told):
    directory = told[0] / "second_resume"
    assert [read(directory, number)["train/loss"] for number in (1, 2, 3)] == [
        line(1, 70, 1),
        line(51, 80, 2),
        line(61, 70, 3),
    ]
    assert read(told[0] / "restart", 1) == {"old": [(0, 1)], "train/loss": line(1, 70, 1)}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("restart", "this attempt is shown alone"),
        ("load_state_dict", "Resuming at step 51"),
        ("rollback_inside_the_loop", "Going back to step 51"),
        ("evaluation_only", None),
        ("a_loop_after_many_bare_logs", None),
    ],
)
def test_what_is_hidden_is_said(told, name, words):
    log = (told[0] / name / "train.log").read_text()
    assert log.count(words) == 1 if words else "hidden" not in log and "alone" not in log


@pytest.mark.parametrize("done", [0, 50], ids=["restart", "resume"])
@pytest.mark.parametrize("last_name", ["train/loss", "test/acc"])
def test_nothing_is_erased_from_disk(tmp_path, done, last_name):
    with attempt(tmp_path) as run:
        loop(run, 70, 1)
        run.log({last_name: 1})
    for value in 2, 3:
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        before = [path.read_bytes() for path in files if path.suffix != ".json"]
        with attempt(tmp_path) as run:
            run.step = done
            loop(run, 10, value)
        after = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        assert all(any(new.startswith(old) for new in after) for old in before)


def test_a_resume_adds_to_the_config_and_a_restart_replaces_it(tmp_path):
    shown = []
    for done, config in (0, {"a": 1, "b": 1}), (3, {"b": 2}), (0, {"c": 3}):
        with attempt(tmp_path, config=config) as run:
            run.step = done
            loop(run, 5, 1)
        shown.append(evbus.read(tmp_path).config)
    assert shown == [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"c": 3}]
    assert evbus.read(tmp_path, attempt=2).config == {"b": 2}


@pytest.mark.parametrize("rust", [False, True], ids=["python", "rust"])
def test_tensorboard_has_the_hyperparameters_that_read_has(tmp_path, rust):
    told = {
        "resumed": [(0, {"a": 1, "b": 1}), (3, {"b": 2})],
        "restarted": [(0, {"a": 1}), (0, {"c": 3})],
    }
    for name, attempts in told.items():
        for done, config in attempts:
            with attempt(tmp_path / name, config=config) as run:
                run.step = done
                loop(run, 5, 1)
    with serving(tmp_path, rust=rust) as get:
        columns = [{"hparam": name} for name in "abc"]
        request = {"allowedStatuses": ["STATUS_UNKNOWN"], "colParams": columns, "sliceSize": 9}
        groups = get("data/plugin/hparams/session_groups", request=json.dumps(request))
    shown = {group["name"]: group["hparams"] for group in groups["sessionGroups"]}
    assert shown == {f"{name}/tensorboard": evbus.read(tmp_path / name).config for name in told}


def test_what_a_wrapper_kept_from_tensorboard_does_not_come_from_the_record(tmp_path):
    for board in TensorBoard, NeverClosed:
        for first in 1, 101:
            thinned = evbus.sinks.Throttled(board(), every_steps=50)
            with evbus.Run(tmp_path / board.__name__, sinks=[thinned]) as run:
                by_step(run, first, first + 99, 1)
    shown = accumulator(tmp_path / "NeverClosed" / "tensorboard")["loss"]
    assert shown == accumulator(tmp_path / "TensorBoard" / "tensorboard")["loss"]
    assert 0 < len(shown) < 20


def test_a_resume_reads_only_the_end_of_its_files(tmp_path):
    """The start of each is spoiled, which a reader would trip over."""
    with attempt(tmp_path) as run:
        by_step(run, 1, 20_000, 1)
    files = [tmp_path / "metrics.jsonl", *(tmp_path / "tensorboard").iterdir()]
    starts = [path.read_bytes()[:5000] for path in files]

    def begin_with(parts):
        for path, part in zip(files, parts, strict=True):
            with path.open("r+b") as file:
                file.write(part)

    begin_with([b"?" * 5000] * 2)
    with attempt(tmp_path) as run:
        by_step(run, 19_991, 19_995, 2)
    begin_with(starts)
    expected = line(1, 19_990, 1) + line(19_991, 19_995, 2)
    assert accumulator(tmp_path / "tensorboard")["loss"] == expected


def test_alerts_are_cut_with_the_points(tmp_path):
    with attempt(tmp_path) as run:
        loop(run, 70, 1)
        for step in 40, 60:
            run.publish(evbus.Alert(kind="spike", text="loss", step=step))
    with attempt(tmp_path) as run:
        run.step = 50
        loop(run, 1, 2)
    assert [alert.step for alert in evbus.read(tmp_path).alerts] == [40]
    assert [alert.step for alert in evbus.read(tmp_path, attempt=1).alerts] == [40, 60]


def test_rates_and_the_eta_ignore_the_earlier_attempt(tmp_path, clock):
    for done, steps, step_s in (0, 120, 5.0), (100, 40, 0.5):
        with attempt(tmp_path, total_steps=1000, window=10) as run:
            run.load_state_dict({"step": done})
            for _ in run.steps(range(steps)):
                clock.sleep(step_s)
                run.count({"tokens": 1000})
        clock.sleep(3600)
    history = evbus.read(tmp_path)
    assert history["rate/train/tokens"].values == [200] * 100 + [2000] * 40
    eta = history["time/eta"]
    new = {step: left for step, left in zip(eta.steps, eta.values, strict=True) if step > 100}
    assert 101 not in new
    assert new[140] == 430
    assert new == {step: (1000 - step) * 0.5 for step in new}


def test_a_long_step_is_safe_from_a_kill_until_it_ends(tmp_path):
    live, copy = tmp_path / "live", tmp_path / "copy"
    with attempt(live) as run:
        for value in run.steps([1, 3], accumulate=2):
            run.log({"loss": value})
            deadline = time.monotonic() + 30
            while value == 1 and not (live / "unfinished-1.jsonl").exists():
                assert time.monotonic() < deadline
                time.sleep(0.02)
            if value == 1:
                shutil.copytree(live, copy, ignore=shutil.ignore_patterns(".*.tmp"))
                assert read(live) == {}
    assert read(live) == {"train/loss": [(1, 2)]}
    assert not list(live.glob("unfinished*"))

    with attempt(copy):  # which is how a kill would have left the directory
        pass
    assert evbus.read(copy, attempt=1).status == "killed"
    assert read(copy) == {"train/loss": [(1, 1)]}
    with attempt(copy) as run:
        loop(run, 1, 7)
    assert read(copy) == {"train/loss": [(1, 7)]}


def test_each_training_of_one_open_run_can_be_read(tmp_path):
    with attempt(tmp_path) as run:
        for fold, steps in enumerate([30, 10, 20], 1):
            run.step = 0
            loop(run, steps, fold)
    said = (tmp_path / "train.log").read_text()
    assert "evbus.read(directory, attempt=1, before_rollback=2) reads them" in said
    folds = [evbus.read(tmp_path, before_rollback=k)["train/loss"].values for k in (1, 2, None)]
    assert folds == [[1] * 30, [2] * 10, [3] * 20]
    with pytest.raises(ValueError, match="no before_rollback=3; pass 1 to 2"):
        evbus.read(tmp_path, before_rollback=3)


DAMAGE = {
    "missing": None,
    "empty": lambda found: b"",
    "torn": lambda found: json.dumps(found)[:-40].encode(),
    "older": lambda found: found | {"attempts": found["attempts"][:1]},
    "training": lambda found: found | {"training": 5},
    "curves": lambda found: found | {"training": {"curves": [1], "first_step": 1}},
    "config": lambda found: found | {"config": []},
    "environment": lambda found: found | {"environment": None},
    "replaces_from": lambda found: found | {"attempts": [{"replaces_from": "x"}] * 2},
    "rollbacks": lambda found: found | {"attempts": [{"rollbacks": [{"step": 1}]}] * 2},
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_manifest_is_refused_by_name_and_nothing_is_written(tmp_path, damage):
    for value in 1, 2:
        with evbus.Run(tmp_path, sinks=[]) as run:
            loop(run, 20, value)
    path = tmp_path / "run.json"
    whole, lines = path.read_bytes(), (tmp_path / "metrics.jsonl").read_bytes()
    path.unlink()
    if damage:
        content = damage(json.loads(whole))
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=r"run\.json .*backup, or train in another directory"):
        evbus.Run(tmp_path, sinks=[])
    assert (tmp_path / "metrics.jsonl").read_bytes() == lines

    path.write_bytes(whole)
    with evbus.Run(tmp_path, sinks=[]) as run:
        loop(run, 5, 3)
    assert read(tmp_path) == {"train/loss": line(1, 5, 3)}


def test_damaged_values_cost_the_rebuilt_event_files_no_others(tmp_path):
    with attempt(tmp_path) as run:
        by_step(run, 1, 1, 1)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        for step, other in (math.inf, 0), (2, None):
            entry = {"_step": step, "_time": time.time(), "_attempt": 1, "loss": 1, "other": other}
            print(json.dumps(entry), file=file)
    shutil.rmtree(tmp_path / "tensorboard")
    with attempt(tmp_path):
        pass
    assert accumulator(tmp_path / "tensorboard") == {"loss": [(1, 1), (2, 1)]}


def test_a_name_that_is_logged_by_epoch_does_not_place_the_resume(tmp_path):
    for epochs in range(3), range(3, 6):
        with evbus.Run(tmp_path, sinks=[]) as run:
            for epoch in epochs:
                run.log({"lr": 0.1}, epoch)
                run.log({"loss": 1.0}, 100 * (epoch + 1))
    assert evbus.read(tmp_path)["loss"].steps == [100, 200, 300, 400, 500, 600]


def test_a_script_that_logs_a_result_by_its_name_alone_hides_no_training(tmp_path):
    with evbus.Run(tmp_path, sinks=[]) as run:
        for epoch in range(1, 6):
            run.log({"train_loss": 1.0, "val_acc": 0.5}, epoch)
    with evbus.Run(tmp_path, sinks=[]) as run:
        run.log({"val_acc": 0.9})
    assert evbus.read(tmp_path)["train_loss"].steps == [1, 2, 3, 4, 5]


def test_a_resume_in_the_first_of_two_stages_hides_the_second(tmp_path):
    for steps in range(1, 251), range(51, 81):
        with evbus.Run(tmp_path, sinks=[]) as run:
            for step in steps:
                run.log({"pretrain/loss" if step <= 100 else "finetune/loss": 1.0}, step)
    assert {name: each.steps for name, each in evbus.read(tmp_path).items()} == {
        "pretrain/loss": [*range(1, 81)]
    }
