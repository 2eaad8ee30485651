"""The JSON of a benchmark: every sample, and all that the tables and the chart need besides."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime, timezone
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks import display
from benchmarks.contenders import Contender
from benchmarks.plan import Plan
from benchmarks.results import Results, Sample
from benchmarks.targets import targets
from benchmarks.workloads import OWN

_PACKAGES = {
    *("evbus-ml", "torch", "tensorboard", "protobuf", "numpy", "orjson", "anyio", "rich"),
    *("comet-ml", "tensorboardx", "wandb", "mlflow", "mlflow-skinny", "trackio", "lightning"),
    *("mmengine", "mmengine-lite", "traceml-ai"),
}


@dataclass
class Document:
    date: str
    machine: dict[str, Any]
    versions: dict[str, str]
    plan: Plan
    titles: dict[str, str]  # by contender
    not_installed: list[str]
    samples: list[Sample] = field(default_factory=list)
    ranks: dict[str, Any] | None = None

    @classmethod
    def begin(
        cls,
        plan: Plan,
        directory: Path,
        present: Sequence[type[Contender]],
        absent: Sequence[type[Contender]],
    ) -> "Document":
        installed = {d.name.lower().replace("_", "-"): d for d in distributions() if d.name}
        return cls(
            date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            machine={
                "processor": display.processor(),
                "cores": os.cpu_count(),
                "system": platform.platform(),
                "directory": str(directory),
            },
            versions={"python": platform.python_version()}
            | {"evbus": _evbus_version()}
            | {name: installed[name].version for name in sorted(_PACKAGES & installed.keys())},
            plan=plan,
            titles={contender.name: contender.title for contender in present},
            not_installed=[contender.title for contender in absent],
        )

    @classmethod
    def load(cls, path: Path) -> "Document":
        saved = json.loads(path.read_text("utf-8"))
        parts = {part.name: saved[part.name] for part in fields(cls)}
        parts["plan"] = Plan(**saved["plan"])
        parts["samples"] = [Sample(**sample) for sample in saved["samples"]]
        return cls(**parts)

    def save(self, path: Path) -> None:
        """The verdicts are for other programs: `load` works them out again."""
        verdicts = [
            asdict(target)
            | {"measured": measured and measured._asdict(), "verdict": target.verdict}
            for target in targets(self.results, self.plan)
            for measured in [target.measured]
        ]
        path.write_text(json.dumps(asdict(self) | {"targets": verdicts}, indent=1) + "\n", "utf-8")

    @property
    def results(self) -> Results:
        return Results(self.samples)

    @property
    def setting(self) -> str:
        return (
            f"{self.machine['processor']}, {self.machine['cores']} cores, "
            f"Python {self.versions['python']}, torch {self.versions['torch']}, "
            f"evbus {self.versions['evbus']}"
        )

    @property
    def failures(self) -> list[str]:
        return [f"{s.contender}, {s.workload}: {s.error}" for s in self.samples if s.error]

    @property
    def is_evbus_failed(self) -> bool:
        return any(sample.error and sample.contender in OWN for sample in self.samples)


def _evbus_version() -> str:
    """With whether it is compiled, on which every figure depends."""
    said = subprocess.check_output([sys.executable, "-m", "evbus", "--version"], text=True)
    return said.strip().removeprefix("evbus ")
