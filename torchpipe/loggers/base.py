"""The Logger base class, the wrapper that keeps a failing logger from ending a run, and flattening hyperparameters."""

import argparse
import dataclasses
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from torchpipe.core.metrics_buffer import Record
from torchpipe.loggers import media
from torchpipe.utils.errors import PipelineError, warn
from torchpipe.utils.redaction import redact_mapping, redact_value, redacting_errors, remember_global_secrets
from torchpipe.utils.reprs import short_repr

Status = Literal["finished", "stopped", "interrupted", "diverged", "failed"]


class Logger:
    """The base class of loggers. Override the methods for the kinds of value that yours can show; others are dropped.

    Only rank 0's loggers are called. ``step`` is the number of training batches finished when the value was logged.
    """

    def identify(self, run_id: str) -> None:
        """Called before ``open`` with the run id, which stays the same when the run resumes, even in a new process."""

    def open(self, step: int) -> None:
        """Called when a run starts or resumes at ``step``. An exception here ends the run before it trains."""

    def hparams(self, values: Mapping[str, Any]) -> None:
        """Take ``Loop(hparams=...)``, flattened to numbers, booleans and strings, with secrets redacted."""

    def scalar(self, name: str, value: float, step: int, epoch: int) -> None:
        """Take a number."""

    def text(self, name: str, value: str, step: int, epoch: int) -> None:
        """Take a string."""

    def histogram(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        """Take a flat tensor of finite floats, on the CPU."""

    def image(self, name: str, value: Tensor, step: int, epoch: int) -> None:
        """Take a uint8 RGB image, channels first, on the CPU. Batches arrive as a grid, and figures drawn."""

    def audio(self, name: str, value: tuple[Tensor, int], step: int, epoch: int) -> None:
        """Take mono samples between -1 and 1, and their sample rate."""

    def file(self, path: Path) -> None:
        """Take a file that describes the run, such as the run folder's ``pipeline.txt``."""

    def flush(self) -> None:
        """Write out what is buffered."""

    def ended(self, status: Status, reason: str) -> None:
        """Called before ``close``. ``status`` is finished, stopped, interrupted, diverged or failed, as a string."""

    def close(self) -> None:
        """Called when ``run()`` returns. If ``run()`` is called again, so is ``open``."""


class GuardedLogger:
    """Wraps a logger. A failure to open is an error. After that, the first failure of each method is only a warning."""

    def __init__(self, logger: Logger) -> None:
        self.logger = logger
        self._warned: set[str] = set()

    def open(self, run_id: str, step: int) -> None:
        try:
            with redacting_errors():
                self.logger.identify(run_id)
                self.logger.open(step)
        except Exception as error:
            raise PipelineError(
                f"The logger {type(self.logger).__name__} could not be opened, so nothing was trained: {error!r}.",
                "Repair it, or take it out of loggers=.",
            ) from error

    def call(self, method: str, *args: Any) -> None:
        try:
            getattr(self.logger, method)(*args)
        except Exception as error:
            self._warn_once(method, error)

    def record(self, record: Record) -> None:
        """Convert a logged value, and pass it to the logger's method for its kind."""
        name, value, kind, step, epoch = record
        method = "image" if kind == "figure" else kind
        # Preparing a value may copy it from the device, which is a waste for a logger that would drop it.
        if method is None or getattr(type(self.logger), method) is getattr(Logger, method):
            return
        try:
            prepared = media.PREPARE[kind](value)
            if prepared is not None:
                getattr(self.logger, method)(name, prepared, step, epoch)
        except Exception as error:
            self._warn_once(f"{method}({name!r})", error)

    def _warn_once(self, what: str, error: Exception) -> None:
        method = what.partition("(")[0]
        if method not in self._warned:
            self._warned.add(method)
            warn(f"The logger {type(self.logger).__name__} failed in {what}, and the run continues: {error!r}")


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_dump"):  # pydantic's, which leaves out excluded fields and keeps secrets hidden
        return dict(value.model_dump())
    return value if isinstance(value, Mapping) else None


def flat_hparams(values: Any) -> dict[str, Any]:
    """Nested hyperparameters as ``outer/inner`` names with numbers, booleans and strings. Secrets are redacted."""
    if flat := _flattened(values, ""):
        remember_global_secrets()
    return redact_mapping(flat)


def _flattened(values: Any, prefix: str) -> dict[str, Any]:
    if (settings := _as_mapping(values)) is None:
        raise PipelineError(
            "hparams= takes a mapping, a dataclass, a pydantic model or an argparse.Namespace, "
            f"not {short_repr(values)}."
        )
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if _as_mapping(value) is not None:
            flat |= _flattened(value, f"{prefix}{key}/")
        else:
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            name = f"{prefix}{key}"
            flat[name] = value if type(value) in (bool, int, float) else str(redact_value(name, value))
    return flat
