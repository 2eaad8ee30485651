"""The adapters' public names. A release may add to them, and never change or remove."""

import importlib
import os
import pkgutil
import warnings

import pytest

import evbus
import evbus.integrations
from tests.surface import API_PAGE, public, signature

# Catalyst imports every tracker that is installed.
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
)

# Each one's constructor, and what it adds to its framework's base class.
USUAL = "(run, **arguments)"
ADAPTERS = {
    "accelerate": {"EvbusTracker": (USUAL, {"name", "requires_logging_directory", "tracker"})},
    "catalyst": {"EvbusCallback": (USUAL, {"run"})},
    "deepspeed": {"EvbusMonitor": (USUAL, {"run", "write_events", "close", "enabled"})},
    "lightning": {
        "EvbusCallback": (USUAL, {"run"}),
        "EvbusLogger": (USUAL, {"run", "experiment"}),
    },
    "mmengine": {"EvbusHook": ("(run=None, **arguments)", {"run"})},
    "transformers": {"EvbusCallback": (USUAL, {"run"})},
}


def test_the_modules():
    found = {module.name for module in pkgutil.iter_modules(evbus.integrations.__path__)}
    assert {name for name in found if not name.startswith("_")} == set(ADAPTERS)


@pytest.mark.parametrize("framework", ADAPTERS)
def test_names_signatures_and_members(framework):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = importlib.import_module(f"evbus.integrations.{framework}")
    assert sorted(module.__all__) == sorted(ADAPTERS[framework])
    for name, (arguments, added) in ADAPTERS[framework].items():
        adapter = getattr(module, name)
        assert adapter.__module__ == module.__name__  # which pickles hold
        assert signature(adapter.__init__) == arguments
        assert f"`{framework}.{name}{arguments}`" in API_PAGE
        bases = [
            base for base in adapter.__mro__ if base.__name__[0] != "_" and base is not adapter
        ]
        inherited = {member for base in bases for member in public(base)}
        if framework == "catalyst":
            inherited.add("order")  # which its base sets on the instance
        with evbus.Run(None, sinks=[]) as run:
            assert public(adapter(run)) - inherited == added
