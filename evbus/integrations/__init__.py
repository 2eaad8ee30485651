"""Adapters for training frameworks. Each module imports its own framework, and no other."""

from evbus.integrations._driver import Driver

__all__ = ["Driver"]  # and no adapter, so that `import *` loads no framework
