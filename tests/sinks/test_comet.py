"""The Comet sink on the real SDK, which only child processes import.

The SDK spends its time waiting, so the programs run side by side. Each wait is for something to
happen, and the time limits are only there to end a test that hangs.
"""

import json
import re
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import evbus
from evbus.sinks import Comet, Note, Row, RunInfo
from evbus.sinks._trackers import base, outbox
from tests import children
from tests.children import programs, until
from tests.comet_mock import METRICS, Archive, Backend
from tests.own_sinks import FORMS

KEY = "s3cretApiKey0123456789abc"
SCENARIOS = {}
PATIENCE_S = 900

PRELUDE = """
import functools
from evbus._bus import worker
from evbus.sinks import Comet

worker._HANG_S = worker._LAST_MEDIA_S = 3600
start = functools.partial(start, close_timeout_s=3600)

def until_stopped():
    while not os.path.exists("stop"):
        time.sleep(0.05)

def online(**arguments):
    return Comet("tests", online=True, api_key=os.environ["KEY"], **arguments)

def until_told(run):
    while not os.path.exists("stop"):
        for _ in run.steps(range(1)):
            run.log({"loss": run.step})
        time.sleep(0.02)
"""


def scenario(function):
    """It runs its programs beside the others', and its test is whether it raised."""
    SCENARIOS[function.__name__] = function
    return function


class Stage:
    def __init__(self, launch, name):
        self._launch, self._name = launch, name
        self.backend = Backend()

    def start(self, source):
        where = {"COMET_URL_OVERRIDE": self.backend.url, "no_proxy": "127.0.0.1", "KEY": KEY}
        head = f"os.environ.update({where!r})\n{PRELUDE}"
        self.program = self._launch(head + textwrap.dedent(source), self._name)
        return self.program

    def said(self, text):
        until(lambda: text in self.program.err or self.program.process.poll() is not None)
        assert text in self.program.err

    def stop(self):
        (self.program.folder / "stop").touch()
        self.program.succeeds()

    def sdk_process(self):
        children = psutil.Process(self.program.process.pid).children()
        (found,) = [child for child in children if "serve()" in " ".join(child.cmdline())]
        return found

    def alerts(self):
        """Without those that a busy machine can cause."""
        return sorted(set(re.findall(r"evbus \[(\w*)", self.program.err)) - {"slowdown"})

    def archive(self, folder="run/comet"):
        (path,) = (self.program.folder / folder).glob("*.zip")
        return Archive(path)

    def check_secrecy(self):
        for path in filter(Path.is_file, (self.program.folder / "run").rglob("*")):
            contents = Archive(path).files.values() if path.suffix == ".zip" else []
            assert not any(KEY.encode() in c for c in [path.read_bytes(), *contents]), path


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, request):
    def play(name):
        stage = Stage(launch, name)
        try:
            SCENARIOS[name](stage)
            stage.check_secrecy()
        finally:
            stage.backend.stop()

    chosen = {
        getattr(item, "callspec", None) and item.callspec.id for item in request.session.items
    }
    with (
        pytest.MonkeyPatch.context() as patch,
        programs(tmp_path_factory.mktemp("comet")) as launch,
        ThreadPoolExecutor(8) as pool,
    ):
        patch.setattr(children, "PATIENCE_S", PATIENCE_S)
        yield {name: pool.submit(play, name) for name in SCENARIOS if name in chosen}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def every_step(count):
    return [(step, step) for step in range(1, count + 1)]


@scenario
def a_5xx_loses_nothing_and_a_refused_batch_is_reported(stage):
    stage.backend.faults[METRICS] = 503
    stage.start("""
        os.environ["COMET_HTTP_SESSION_RETRY_BACKOFF_FACTOR"] = "0"  # or its retries take 12 s
        with start("run", online()) as run:
            train(run, 10)
            until_stopped()
            train(run, 1)
    """)
    stage.said("Comet cannot be reached")
    stage.backend.faults.clear()
    stage.said("sink Comet works again")
    until(lambda: sorted(stage.backend.points("train/loss")) == every_step(10))
    stage.backend.faults[METRICS] = 400
    stage.stop()
    stage.said("Comet's SDK says")


@scenario
def a_stream_arrives_while_training_through_an_outage(stage):
    backend = stage.backend
    stage.start("""
        with start("run", online(every_steps=5)) as run:
            until_told(run)
    """)
    until(lambda: len(backend.bodies(METRICS)) >= 2)
    backend.faults["/"] = "drop"
    stage.said("Comet cannot be reached")
    backend.faults.clear()
    before = len(backend.bodies(METRICS))
    until(lambda: len(backend.bodies(METRICS)) > before)
    stage.said("sink Comet works again")
    stage.stop()
    _, steps = stage.program.recorded()
    sent = sorted({step for step, _ in backend.points("train/loss")})
    assert (sent[0], sent[-1]) == (1, steps)
    assert max(b - a for a, b in pairwise(sent)) <= 5
    assert len(sent) < steps / 3


@scenario
def a_429_is_reported_and_loses_nothing(stage):
    stage.backend.faults[METRICS] = 429
    stage.start("""
        with start("run", online()) as run:
            train(run, 10)
            until_stopped()
    """)
    stage.said("Comet is rate-limiting")
    stage.backend.faults.clear()
    until(lambda: stage.backend.points("train/loss"))
    stage.stop()
    assert sorted(stage.backend.points("train/loss")) == every_step(10)


@scenario
def an_archive_has_everything_and_the_host_is_left_alone(stage):
    stage.start("""
        import psutil, random
        import numpy as np

        def host():
            finders = [f for f in sys.meta_path if "comet" in type(f).__module__]
            writes = sys.stdout, sys.stdout.write, sys.stderr.write
            return sys.excepthook, dict(os.environ), random.getstate(), finders, writes

        key, long = os.environ["KEY"], "x" * 200 + "{}" + "y" * 90
        sink = Comet("tests", online=False, name="first", api_key=key, every_steps=100)
        assert "comet_ml" not in sys.modules
        before = host()
        config = {"optimizer": {"lr": 0.5}, "api_key": os.environ["KEY"], "sink": sink}
        with start("run", sink, config=config) as run:
            for _ in run.steps(range(1037)):
                loss = {450: 90.0, 777: float("nan")}.get(run.step, 1 + run.step % 7 / 100)
                run.log({"loss": loss, long.format("a"): 1, long.format("b"): 2})
            run.update_config({"later": "yes"})
            run.log({
                "picture": evbus.Image(np.eye(4), caption="an eye"),
                "sound": evbus.Audio(np.zeros(80), 8000),
                "weights": evbus.Histogram([0, 1e-30, 1, 2, 1e30, float("nan")]),
                "sample": type("Own", (evbus.Text,), {})("héllo"),
            })
            assert run.flush()
            assert host() == before, [i for i, x in enumerate(host()) if x != before[i]]
        assert host() == before
        assert "comet_ml" not in sys.modules and not psutil.Process().children()
    """).succeeds()
    assert stage.alerts() == ["nonfinite", "spike"]
    archive = stage.archive()
    loss = dict(archive.points("train/loss"))
    assert len(loss) < 30
    assert {1, 1037} <= set(loss)
    assert (loss[450], loss[777]) == (90, "NaN")
    metrics = archive.payloads("metric_msg")
    assert len({m["metric"]["metricName"] for m in metrics if "xx" in str(m)}) == 2
    assert archive.parameters().items() >= {"optimizer.lr": 0.5, "later": "yes"}.items()
    assert archive.others().items() >= {"evbus/status": "finished", "Name": "first"}.items()
    assert archive.experiment["project_name"] == "tests"
    uploads = {u["upload_type"]: u for u in archive.payloads("file_upload")}
    files = {kind: archive.files[u["file_path"].split("/")[-1]] for kind, u in uploads.items()}
    assert set(files) == {"visualization", "audio", "histogram3d", "text-sample"}
    assert {upload["additional_params"]["step"] for upload in uploads.values()} == {1037}
    assert files["visualization"].startswith(b"\x89PNG")
    assert uploads["visualization"]["metadata"] == {"caption": "an eye"}
    assert files["audio"].startswith(b"RIFF")
    assert files["text-sample"].decode() == "héllo"
    assert sum(count for _, count in json.loads(files["histogram3d"])["index_values"]) == 5


@scenario
def a_resume_rejoins_and_a_restart_does_not(stage, sink="online()"):
    stage.start(f"""
        import shutil
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.own_sinks import Wrapper, subclass

        for first, lr in ((0, 1), (5, 2), (0, 3)):
            with start("run", {sink}, config={{"lr": lr}}) as run:
                run.step = first
                train(run, 5)
            shutil.copy("run/comet.json", f"{{lr}}.json")
    """).succeeds()
    memories = sorted(stage.program.folder.glob("*.json"))
    first, resumed, restarted = (json.loads(path.read_text())["id"] for path in memories)
    assert first == resumed != restarted
    assert stage.backend.points("train/loss", first) == every_step(10)
    assert stage.backend.points("train/loss", restarted) == every_step(5)
    rates = {
        (body["experimentKey"], value["parameterValue"])
        for body in stage.backend.bodies("experiment/parameter")
        for value in body["values"]
        if value["parameterName"] == "lr"
    }
    assert rates == {(first, 1), (first, 2), (restarted, 3)}


@scenario
def a_wrapped_subclass_rejoins_as_comet_does(stage):
    sink = 'Wrapper(subclass(Comet)("tests", online=True, api_key=os.environ["KEY"]))'
    a_resume_rejoins_and_a_restart_does_not(stage, sink)
    assert stage.backend.statuses() == ["finished"] * 3


@scenario
def a_crash_without_close_sends_the_last_points_even_while_the_sdk_starts(stage):
    program = stage.start("""
        run = train(start("run", online(every_steps=100)))
        raise RuntimeError("out of luck")
    """)
    assert program.wait() == 1
    assert not stage.alerts()
    assert [step for step, _ in stage.backend.points("train/loss")][-1] == 37
    assert stage.backend.statuses() == ["failed"]
    assert [body["hasCrashed"] for body in stage.backend.bodies("update-status")] == [True]


@scenario
def exit_handlers_can_still_log(stage):
    stage.start("""
        import atexit
        run = train(start("run", online()), 10)
        assert run.flush()
        atexit.register(run.log, {"late": 7, "sample": evbus.Text("goodbye")})
    """).succeeds()
    assert stage.backend.points("train/loss") == every_step(10)
    assert stage.backend.points("late") == [(10, 7)]
    assert stage.backend.statuses() == ["finished"]
    assert b"goodbye" in stage.backend.bodies("upload")[0]


@scenario
def the_programs_own_experiment_is_not_ended(stage):
    program = stage.start("""
        import comet_ml
        config = comet_ml.ExperimentConfig(
            offline_directory="own", log_code=False, log_git_metadata=False, log_git_patch=False
        )
        experiment = comet_ml.start(online=False, experiment_config=config)
        experiment.set_step(500)
        with start("run", Comet(experiment=experiment), Comet(online=False)) as run:
            train(run, 10)
        assert experiment.alive and not experiment.ended
        assert comet_ml.get_running_experiment() is experiment
        experiment.log_metric("mine", 1)
        run = start("other", Comet(experiment=experiment, every_steps=100))
        for _ in run.steps(range(37)):
            run.log({"more": 2})
        raise KeyError("with the run open")
    """)
    assert program.wait() == 1
    assert "KeyError: 'with the run open'" in program.err
    archive = stage.archive("own")
    assert archive.points("train/loss") == stage.archive().points("train/loss") == every_step(10)
    assert archive.points("mine") == [(500, 1)]
    assert archive.points("train/more")[-1] == (37, 2)
    assert archive.others()["evbus/status"] == "failed"


@scenario
def a_hung_server_does_not_hold_the_exit(stage):
    """Left to itself, the SDK waits for hours."""
    stage.backend.faults["upload"] = "hang"
    program = stage.start("""
        run = train(start("run", online(), close_timeout_s=2))
        run.log({"sample": evbus.Text("stuck")})
        run.flush()
        ready()
        until_stopped()
    """)
    until(lambda: stage.backend.refused)
    program.until_ready()
    sdk = stage.sdk_process()
    stage.backend.faults["/"] = "hang"
    stage.stop()
    assert "sink Comet did not finish in time" in program.err
    assert program.recorded() == ("finished", 37)
    until(lambda: has_ended(sdk))


@scenario
def a_killed_program_leaves_no_sdk_even_beside_a_loader_worker(stage):
    program = stage.start("""
        run = start("run", online())
        assert run.flush()
        if not os.fork():
            idle()
        ready()
        idle()
    """).until_ready()
    sdk = stage.sdk_process()
    program.send(signal.SIGKILL)
    until(lambda: has_ended(sdk))


@scenario
def an_sdk_that_dies_rejoins_and_one_that_is_signalled_stays(stage):
    stage.backend.faults[METRICS] = 429  # so that the first SDK dies holding the points
    program = stage.start("""
        run = train(start("run", online(mode="create")), 10)
        ready()
        idle()
    """)
    until(lambda: stage.backend.refused)
    first = stage.sdk_process()
    first.kill()
    stage.backend.faults.clear()
    stage.said("sink Comet works again")
    until(lambda: (10, 10) in stage.backend.points("train/loss"))
    second = stage.sdk_process()
    assert second != first
    second.terminate()  # as a scheduler does, to every process of the job
    assert program.send(signal.SIGTERM).wait() == -signal.SIGTERM
    assert has_ended(second)
    (key,) = stage.backend.keys
    assert stage.backend.points("train/loss", key) == every_step(10)
    assert len(stage.backend.bodies("logger/get/run")) == 1
    assert stage.backend.statuses() == ["interrupted"]


@scenario
def an_archive_is_whole_though_its_sdk_died(stage):
    stage.start("""
        import psutil
        with start("run", Comet(online=False), config={"lr": 0.5}) as run:
            train(run, 10)
            assert run.flush()
            time.sleep(0.6)  # the gap between two bursts
            assert run.flush()
            psutil.Process().children()[0].kill()
            train(run, 10)
    """).succeeds()
    assert stage.archive().points("train/loss") == every_step(20)
    assert stage.archive().parameters() == {"lr": 0.5}


@scenario
def a_refused_start_is_reported_and_tried_again(stage):
    stage.backend.faults["add/run"] = 429
    stage.start("""
        with start("run", online()) as run:
            train(run, 10)
            while not run.flush():
                time.sleep(0.5)
        stats = run.stats()["sinks"]["Comet"]
        assert stats["errors"] and not stats["dropped"], stats

        ready()
        until_stopped()
        with start("run/rejected", online()) as run:
            train(run, 10)
    """)
    stage.said("Comet did not start the experiment")
    stage.backend.faults.clear()
    stage.program.until_ready()
    assert stage.backend.points("train/loss") == every_step(10)
    stage.backend.refused.clear()
    stage.backend.faults["add/run"] = 400, {"sdk_error_code": 90212, "msg": f"bad key {KEY}"}
    stage.stop()
    log = (stage.program.folder / "run/rejected/train.log").read_text()
    assert "Comet did not start the experiment" in log
    assert "API key" in log
    assert len(stage.backend.refused) == 1


@pytest.mark.timeout(2 * PATIENCE_S)
@pytest.mark.parametrize("name", SCENARIOS)
def test_with_the_real_sdk(name, outcomes):
    outcomes[name].result()


class Listener:
    """Stands in for an experiment, where the SDK would add only time."""

    def __init__(self, now):
        self.now, self.values, self.others, self.parameters = now, [], {}, {}

    def log_metrics(self, values, step):
        self.values += [(self.now(), name, step) for name in values]

    def log_parameters(self, parameters):
        self.parameters.update(parameters)

    def log_other(self, key, value):
        self.others[key] = value

    def busiest_minute(self):
        times = [moment for moment, _, _ in self.values]
        first = most = 0
        for last, moment in enumerate(times):
            while times[first] <= moment - 60:
                first += 1
            most = max(most, last - first + 1)
        return most


@pytest.fixture
def listener(clock, monkeypatch):
    fake = SimpleNamespace(monotonic=clock, sleep=clock.sleep, time=clock)
    monkeypatch.setattr(base, "time", fake)
    monkeypatch.setattr(outbox, "time", fake)
    monkeypatch.setattr(evbus._core.clock, "time", fake)
    return Listener(clock)


def rows(steps, names, seconds_each):
    values = {f"m{index}": 1.0 for index in range(names)}
    return [Row(step, step * seconds_each, values) for step in steps]


@pytest.mark.parametrize("arguments", [{}, {"every_steps": 1}])
def test_the_rate_limit_holds_whatever_the_arguments(listener, clock, arguments):
    sink = Comet(experiment=listener, **arguments)
    sink.open(RunInfo(None, {}))
    for second in range(100):
        sink.write(rows(range(40 * second + 1, 40 * second + 41), 50, 1 / 40))
        clock.sleep(1)
        sink.note(Note("tick", 40 * second + 40, ""))
    sink.close()
    assert 6_000 < listener.busiest_minute() <= 12_000
    assert len({name for _, name, step in listener.values if step == 4000}) == 50


def test_a_metric_stays_under_the_limit_for_a_known_total(listener, clock):
    sink = Comet(experiment=listener)
    sink.open(RunInfo(None, {}, total_steps=40_000))
    for first in range(1, 40_000, 1000):
        sink.write(rows(range(first, first + 1000), 1, 0.1))
        clock.sleep(100)
    sink.close()
    assert 5_000 < len(listener.values) <= 15_000


def test_a_replay_waits_for_the_limit_instead_of_thinning(listener, tmp_path):
    sink = Comet(experiment=listener)
    sink._replay()
    sink.open(RunInfo(tmp_path, {}))
    sink.write(rows(range(1, 601), 50, 0.1))
    sink.note(Note("end", 600, "", {"status": "interrupted", "error": None}))
    sink.close()
    assert len(listener.values) == 30_000
    assert listener.busiest_minute() <= 12_000
    assert listener.others == {"evbus/status": "interrupted"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", FORMS)
def test_a_wrapper_or_subclass_hears_of_the_config_a_rollback_and_the_end(make_run, form):
    def train():
        run.update_config({"lr": 0.1})
        for first, count in (0, 25), (21, 2):
            run.step = first
            for _ in run.steps(range(count)):
                run.log({"loss": 1.0})
        raise KeyError

    listener = Listener(time.time)
    sink = FORMS[form](Comet, experiment=listener, every_steps=10)
    with pytest.raises(KeyError), make_run(sinks=[sink]) as run:
        train()
    assert [step for _, name, step in listener.values if name == "train/loss"] == [
        1,
        10,
        20,
        22,
        23,
    ]
    assert (listener.parameters, listener.others) == ({"lr": 0.1}, {"evbus/status": "failed"})


def test_the_later_of_two_keys_with_one_flat_name_stands(make_run):
    listener = Listener(time.time)
    with make_run(config={"optimizer": {"lr": 0.1}}, sinks=[Comet(experiment=listener)]) as run:
        run.update_config({"optimizer.lr": 0.01})
        run.log({"loss": 1})
        run.flush()
        until(lambda: listener.parameters == {"optimizer.lr": 0.01})
        run.update_config({"note": "x"})
    assert listener.parameters == {"optimizer.lr": 0.01, "note": "x"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path


def test_a_missing_key_names_the_fix(home):
    with pytest.raises(ValueError, match=r"no API key; set COMET_API_KEY.*online=False"):
        Comet(online=True)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (".env", f"A=1\nCOMET_API_KEY='{KEY}'\n"),
        (".comet.config", f"[comet]\napi_key = {KEY}\n"),
        ("home/.comet.config", f"[comet]\napi_key={KEY}\n"),
    ],
)
def test_the_key_is_found_where_the_sdk_looks_and_is_in_no_repr(home, file, content):
    (home / file).write_text(content)
    sink = Comet(online=True)
    assert sink._client._settings.api_key == KEY
    assert KEY not in repr(sink) + repr(vars(sink)) + repr(vars(sink._client))


def test_a_frozen_program_is_not_run_again_as_if_it_were_python(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(RuntimeError, match="pass it as experiment"):
        Comet(online=False)


def test_a_missing_package_names_the_fix():
    source = "import sys, evbus.sinks; sys.path[:] = sys.path[:1]; evbus.sinks.Comet(online=False)"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "pip install 'evbus-ml[comet]'" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"mode": "resume"}, ValueError, "mode='resume'.*'get_or_create'"),
        ({"mode": "get"}, ValueError, "pass experiment_key"),
        ({"experiment_key": "short"}, ValueError, "'short'.*32 to 50"),
        ({"online": "no"}, TypeError, "online='no'"),
        ({"project": 3}, TypeError, "project is 3"),
        ({"api_key": KEY.encode()}, TypeError, "api_key is a bytes;"),
        ({"every_steps": 0}, ValueError, "every_steps=0"),
        ({"every_s": -1}, ValueError, "every_s=-1"),
        ({"experiment": "abc"}, TypeError, "as experiment_key"),
        ({"experiment": Listener(time.time), "name": "x"}, ValueError, "name has no effect"),
    ],
)
def test_bad_arguments(home, arguments, error, words):
    with pytest.raises(error, match=words):
        Comet(**arguments)


def test_an_sdk_that_is_too_old_is_named(tmp_path, monkeypatch):
    (info := tmp_path / "comet_ml-3.44.4.dist-info").mkdir()
    (info / "METADATA").write_text("Name: comet_ml\nVersion: 3.44.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"comet_ml 3\.44 is older than 3\.47.*pip install"):
        evbus.sinks.Comet(online=False)
