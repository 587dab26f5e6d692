"""Loggers made from what a user already has: a function, or a logger of Python's ``logging``."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torchpipe.core.text import printable
from torchpipe.loggers.base import Logger


class Function(Logger):
    """Call ``fn(name, value, step)`` for each number."""

    def __init__(self, fn: Callable[[str, float, int], Any]) -> None:
        self.fn = fn

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        self.fn(name, value, step)


class Logging(Logger):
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
