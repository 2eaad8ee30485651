import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_warning_of_evbus():
    """evbus's warnings point at the framework's line, which a file's own filter would ignore."""
    warnings.filterwarnings("error", "evbus")
