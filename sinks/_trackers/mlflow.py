"""The MLflow sink."""

from __future__ import annotations

import os
import sys
from typing import Any, Final

from evbus.sinks._trackers import child, sdks
from evbus.sinks._trackers.base import Tracker
from evbus.sinks._trackers.mlflow_client import MLflowClient

_DATABASES: Final = ("sqlite", "postgresql", "mysql", "mssql")


class MLflow(Tracker):
    """Sends scalars, the config, media and the final status to an MLflow server or store.

    What is left as None comes from MLflow's own environment variables.

    Args:
        experiment: The experiment's name. It is made if there is none.
        tracking_uri: A server's address, or a database such as `sqlite:///mlflow.db`.
        run_id: The MLflow run to log to. Without it, a resume rejoins its own.
        name: A new run's name. By default, that of the run's directory.
        run: One that the program has started. The sink does not end it.
        every_steps: Send a name at most once in this many steps.
        every_samples: The same, in samples.
        every_s: The same, in seconds.
    """

    _NAME = "mlflow"
    _PER_MINUTE = 12_000  # our choice, to spare a server that many runs share
    _ENDS_BEFORE_ATEXIT = False

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_id: str | None = None,
        name: str | None = None,
        run: Any = None,
        every_steps: int | None = None,
        every_samples: int | None = None,
        every_s: float | None = None,
    ) -> None:
        texts = {"experiment": experiment, "run_id": run_id, "name": name}
        sdks.check_texts({**texts, "tracking_uri": tracking_uri})
        sdks.require("mlflow", extra="mlflow")
        if run is None:
            child.check_python("run")
        else:
            run_id = getattr(getattr(run, "info", None), "run_id", None)
            sdks.check_given(run, isinstance(run_id, str), "mlflow.start_run()", texts)
        client = MLflowClient(
            uri=_checked_uri(tracking_uri),
            experiment=experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            experiment_id=os.environ.get("MLFLOW_EXPERIMENT_ID"),
            run_id=run_id or os.environ.get("MLFLOW_RUN_ID"),
            name=name,
            is_given=run is not None,
        )
        super().__init__(
            client,
            is_limited=False,
            resend_s=0,  # the server has answered for all that was sent
            # The place leaves out the address, which may hold a password. That is safe, as another
            # store will not know the run's id.
            place=None if client.run_id else (client.experiment or client.experiment_id,),
            every_steps=every_steps,
            every_samples=every_samples,
            every_s=every_s,
        )


def _checked_uri(uri: str | None) -> str | None:
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri and hasattr(sdk := sys.modules.get("mlflow"), "get_tracking_uri"):
        uri = sdk.get_tracking_uri()  # type: ignore[union-attr]
    is_database = not uri or uri.startswith(_DATABASES)
    if is_database and not (sdks.is_installed("sqlalchemy") and sdks.is_installed("alembic")):
        raise ImportError(
            "MLflow needs more packages for a database; run: pip install sqlalchemy alembic. "
            "For a server, set MLFLOW_TRACKING_URI"
        )
    return uri
