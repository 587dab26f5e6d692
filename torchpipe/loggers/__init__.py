"""Where logged values go. Pass any of these, or your own :class:`Logger`, as ``Loop(loggers=...)``."""

from torchpipe.loggers.base import Logger
from torchpipe.loggers.table import CSV
from torchpipe.loggers.tensorboard import TensorBoard

__all__ = ["CSV", "Logger", "TensorBoard"]
