import pytest


def pytest_collection_modifyitems(items):
    """evbus's warnings point at the framework's line, which a file's own filter would ignore."""
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("error:evbus"), append=False)
