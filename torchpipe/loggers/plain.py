"""Adapters that turn a function, a SummaryWriter or a ``logging.Logger`` into a Logger."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from torchpipe.loggers.base import Logger
from torchpipe.loggers.local import TensorBoard
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.reprs import short_repr
from torchpipe.utils.text import printable


class FunctionLogger(Logger):
    """Call ``fn(name, value, step)`` for each number."""

    def __init__(self, fn: Callable[[str, float, int], Any]) -> None:
        self.fn = fn

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self.fn(name, value, step)


class LoggingLogger(Logger):
    """One INFO line for each number and text. The record also carries ``metric``, ``value``, ``step`` and ``epoch``."""

    def __init__(self, logger: "logging.Logger | logging.LoggerAdapter[Any]") -> None:
        self.logger = logger

    def hparams(self, values: Mapping[str, Any]) -> None:
        self.logger.info("hparams: %s", printable(", ".join(f"{name}={value!r}" for name, value in values.items())))

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self._line("%.6g", name, value, step, epoch)

    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        self._line("%r", name, value, step, epoch)

    def _line(self, form: str, name: str, value: Any, step: int, epoch: int) -> None:
        fields = {"metric": name, "value": value, "step": step, "epoch": epoch}
        self.logger.info(f"epoch %d, step %d: %s={form}", epoch, step, printable(name), value, extra=fields)


def as_logger(value: Any) -> Logger:
    """Turn an item of ``Loop(loggers=...)`` into a Logger."""
    if isinstance(value, type):
        raise PipelineError(
            f"loggers= needs an instance, and {value.__name__} is a class. Write {value.__name__}(...)."
        )
    if isinstance(value, Logger):
        return value
    if isinstance(value, (logging.Logger, logging.LoggerAdapter)):
        return LoggingLogger(value)
    if hasattr(value, "add_scalar"):
        return TensorBoard(value)
    if callable(value) and _takes_three_arguments(value):
        return FunctionLogger(value)
    raise PipelineError(
        "loggers= takes a list of tp.loggers.Logger instances, SummaryWriters, logging.Loggers and functions "
        f"fn(name, value, step), and {short_repr(value)} is none of these."
    )


def _takes_three_arguments(fn: Any) -> bool:
    try:
        inspect.signature(fn).bind("name", 0.0, 0)
    except ValueError:
        return True  # some built-in functions have no signature
    except TypeError:
        return False
    return True
