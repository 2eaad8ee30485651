"""The experiment trackers, each writing to the local disk."""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import readback
from benchmarks.contenders import offline
from benchmarks.contenders.base import Contender, as_floats
from benchmarks.contenders.helpers import Helpers
from benchmarks.readback import Output
from benchmarks.values import Values


class CometDirect(Contender):
    """`log_metrics` on an offline experiment, with all of Comet's own logging turned off."""

    name = "comet"
    title = "Comet direct"
    rough_cost_us = 500
    can_flush = False
    requires = ("comet_ml",)

    def __init__(self, directory: Path) -> None:
        offline.keep("COMET")
        comet: Any = import_module("comet_ml")

        super().__init__(directory)
        config = comet.ExperimentConfig(
            offline_directory=str(directory),
            display_summary_level=0,
            auto_output_logging=False,
            auto_log_co2=False,
            log_code=False,
            log_env_details=False,
            log_git_metadata=False,
            log_git_patch=False,
            parse_args=False,
        )
        self._experiment = comet.start(mode="create", online=False, experiment_config=config)

    def log(self, values: Values, step: int, /) -> None:
        self._experiment.log_metrics(as_floats(values), step=step)

    def flush(self) -> None:
        self._experiment.flush()

    def close(self) -> None:
        self._experiment.end()

    def outputs(self) -> list[Output]:
        return [readback.comet(self.directory, throttled=False)]


class WandB(Contender):
    """One `log` a step on an offline run, with no console capture, git, code or system metrics.

    Its service process does the writing, and is counted. Nothing can wait for it but `finish`.
    """

    name = "wandb"
    title = "W&B"
    rough_cost_us = 1200
    can_flush = False
    requires = ("wandb",)

    def __init__(self, directory: Path) -> None:
        home = str(directory)
        offline.keep("WANDB", WANDB_CACHE_DIR=home, WANDB_CONFIG_DIR=home, WANDB_DATA_DIR=home)
        import wandb

        super().__init__(directory)
        directory.mkdir(parents=True, exist_ok=True)
        settings = wandb.Settings(
            console="off", disable_git=True, save_code=False, silent=True, x_save_requirements=False
        )
        self._run = wandb.init(dir=directory, mode="offline", settings=settings)
        self._helpers = Helpers()

    def log(self, values: Values, step: int, /) -> None:
        self._run.log(as_floats(values), step=step)

    def watch(self, model: Any, every: int) -> Callable[[], None]:
        """Histograms of weights and gradients. Gives the call that sends those of a step."""
        self._run.watch(model, log="all", log_freq=every)
        return lambda: self._run.log({})

    def flush(self) -> None:
        pass

    def close(self) -> None:
        import wandb

        self._run.finish()
        wandb.teardown()  # The service may hold the end of the file until it exits.
        self._helpers.stop()

    def outputs(self) -> list[Output]:
        return [readback.wandb(self.directory)]

    def helpers_cpu_s(self) -> float:
        return self._helpers.cpu_s()


class MLflowAsync(Contender):
    """The client's `log_batch` with `synchronous=False`, on its default store, SQLite.

    It buffers for a second, so that many steps share a transaction, and has one worker instead of
    ten, since SQLite takes one writer at a time.
    """

    name = "mlflow"
    title = "MLflow async"
    rough_cost_us = 2500
    requires = ("mlflow", "alembic", "sqlalchemy")

    def __init__(self, directory: Path) -> None:
        offline.keep(
            "MLFLOW",
            MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS="1",
            MLFLOW_ASYNC_LOGGING_THREADPOOL_SIZE="1",
            MLFLOW_TRACKING_URI=f"sqlite:///{directory / 'mlflow.db'}",
        )
        import mlflow

        super().__init__(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self._mlflow, self._client = mlflow, mlflow.MlflowClient()
        experiment = self._client.create_experiment("benchmark", str(directory / "artifacts"))
        self._run_id = self._client.create_run(experiment).info.run_id

    def log(self, values: Values, step: int, /) -> None:
        metric, now_ms = self._mlflow.entities.Metric, time.time_ns() // 1_000_000
        metrics = [metric(name, value, now_ms, step) for name, value in as_floats(values).items()]
        self._client.log_batch(self._run_id, metrics, synchronous=False)

    def flush(self) -> None:
        self._mlflow.flush_async_logging()

    def close(self) -> None:
        # `flush` would start its threads anew, and they would run on beside the next logger.
        self._mlflow.tracking.fluent._shut_down_async_logging()
        self._client.set_terminated(self._run_id)

    def outputs(self) -> list[Output]:
        return [readback.mlflow(self.directory / "mlflow.db")]


class Trackio(Contender):
    """One `log` a step to a local project, with no dashboard and no CPU or GPU metrics."""

    name = "trackio"
    title = "Trackio"
    rough_cost_us = 100
    requires = ("trackio",)

    def __init__(self, directory: Path) -> None:
        offline.keep("TRACKIO", TRACKIO_DIR=str(directory), TRACKIO_HANDLE_SIGTERM="0")
        trackio = import_module("trackio")
        # It reads the variable once, on import, and a process opens two loggers in turn.
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "trackio" and "TRACKIO_DIR" in vars(module):
                vars(module)["TRACKIO_DIR"] = directory

        super().__init__(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self._finish = trackio.finish
        self._run = trackio.init("benchmark", embed=False, auto_log_cpu=False, auto_log_gpu=False)

    def log(self, values: Values, step: int, /) -> None:
        self._run.log(as_floats(values), step)

    def flush(self) -> None:
        # It has no public flush. This is what its thread does twice a second.
        with self._run._client_lock:
            self._run._flush_queues_inline()

    def close(self) -> None:
        self._finish()

    def outputs(self) -> list[Output]:
        return [readback.trackio(self.directory / "benchmark.db")]
