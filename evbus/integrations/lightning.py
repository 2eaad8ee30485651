"""Lightning: a callback and a logger, for `lightning.pytorch` and for `pytorch_lightning`."""

from evbus.integrations._lightning_callback import _CallbackHooks
from evbus.integrations._lightning_logger import _LoggerMethods

__all__ = ["EvbusCallback", "EvbusLogger"]

# Pickles and LightningCLI's config files store a class's module, so the two are defined here.


class EvbusCallback(_CallbackHooks):
    """Records times, the loss and `self.log` at every step, and never waits for the device."""


class EvbusLogger(_LoggerMethods):
    """Records the hyperparameters, and what Lightning sends every `log_every_n_steps`."""
