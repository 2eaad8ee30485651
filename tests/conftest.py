import os

import pytest

import evbus
from evbus._core import clock as clock_module
from evbus._subscribers.system import sampler as system
from tests.comet_mock import NO_CALLING_HOME

TRACKERS = ("COMET_", "DATABRICKS_", "MLFLOW_", "WANDB_", "_MLFLOW_")
# For child processes too. No test may find a developer's own tracker account.
for variable in [name for name in os.environ if name.startswith(TRACKERS)]:
    del os.environ[variable]
os.environ.update(
    NO_CALLING_HOME,
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_AGENT_HINT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    # The system monitor asks a cloud's metadata service about the machine.
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_STATS="true",
)
# torch's store looks up each client's name, and stands still for a name server. So ask none.
os.environ["RES_OPTIONS"] = "attempts:0"
# It samples by real time, so its rows would come and go with the load on the machine.
system._IS_ON = False


class FakeClock:
    """Time passes only when a test says so."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """The clock of every run that is made after this."""
    fake = FakeClock()
    monkeypatch.setattr(clock_module, "source", lambda: fake)
    return fake


@pytest.fixture
def make_run(tmp_path):
    """Runs in `tmp_path`, with no sinks unless given, that are closed after the test."""
    runs = []

    def make(directory=tmp_path, **arguments):
        runs.append(evbus.Run(directory, **{"sinks": [], **arguments}))
        return runs[-1]

    yield make
    for run in runs:
        run.close()


@pytest.fixture
def run(make_run):
    return make_run()


@pytest.fixture
def points(tmp_path):
    """Closes a run in `tmp_path`, and gives `{name: {step: value}}` as `evbus.read` has it."""

    def read(run):
        run.close()
        history = evbus.read(tmp_path)
        return {name: dict(zip(s.steps, s.values, strict=True)) for name, s in history.items()}

    return read


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs code in a real kernel, and returns what appeared under that cell before it ended."""
    from jupyter_client import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(code, status="ok"):
        messages = []
        reply = client.execute_interactive(
            code, output_hook=messages.append, stop_on_error=False, timeout=60
        )
        assert reply["content"]["status"] == status, reply["content"]
        return "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")

    try:
        client.wait_for_ready(timeout=60)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
