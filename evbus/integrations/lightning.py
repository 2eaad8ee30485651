"""Lightning: a callback and a logger, for `lightning.pytorch` and for `pytorch_lightning`."""

from evbus.integrations._lightning_callback import EvbusCallback
from evbus.integrations._lightning_logger import EvbusLogger

__all__ = ["EvbusCallback", "EvbusLogger"]

# Pickles and LightningCLI's config files store a class's module, so it must be the public one.
EvbusCallback.__module__ = EvbusLogger.__module__ = __name__
