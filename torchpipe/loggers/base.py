"""The Logger base class, and flattening hyperparameters for it."""

import argparse
import dataclasses
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from torchpipe.utils.errors import PipelineError
from torchpipe.utils.redaction import redact_mapping, redact_value, remember_global_secrets
from torchpipe.utils.reprs import short_repr

Status = Literal["finished", "stopped", "interrupted", "diverged", "failed"]


class Logger:
    """The base class of loggers. Override the methods for the kinds of value that yours can show; others are dropped.

    Only rank 0's loggers are called. ``step`` is the number of training batches finished when the value was logged.

    Each ``run()`` calls ``identify``, ``open``, ``hparams`` and ``file``, then the methods for values, and last
    ``ended`` and ``close``. ``flush`` comes every 5 seconds and before each checkpoint. ``file`` gets a run folder's
    ``run.json``, ``pipeline.txt`` and ``parameters.csv``, and ``run.json`` again at the end. An exception after
    ``open`` warns once for each method.

    Nested hyperparameters are named ``outer/inner``. The records of a plain ``logging.Logger`` have the level INFO, and
    carry ``metric``, ``value``, ``step`` and ``epoch``.
    """

    def identify(self, run_id: str) -> None:
        """Called before ``open`` with the run id. It stays the same when the run resumes from a checkpoint."""

    def open(self, step: int) -> None:
        """Called when a run starts or resumes at ``step``. An exception here ends the run before it trains."""

    def _catch_up(self, run_folder: Path) -> None:
        """Called after ``open`` when a run resumes. The folder's ``metrics.csv`` has all that was logged before."""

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
        """Called before ``close``. ``status`` is finished, stopped, interrupted, diverged or failed, as a string.

        "stopped" means by an operator, and "interrupted" by a signal. "diverged" follows a NonFiniteError, StopOnNan or
        ``stop(reason, checkpoint=False)``, and "failed" any other exception. ``run.json`` has the same ``status``, or
        "running", which also remains after SIGKILL.
        """

    def close(self) -> None:
        """Called when ``run()`` returns. If ``run()`` is called again, so is ``open``."""


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, getattr(sys.modules.get("omegaconf"), "DictConfig", ())):
        # Its own items would raise at an unset "???", and leave the interpolations inside lists unresolved.
        return dict(sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True))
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
        if (inner := _as_mapping(value)) is not None:
            flat |= _flattened(inner, f"{prefix}{key}/")
        else:
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            name = f"{prefix}{key}"
            flat[name] = value if type(value) in (bool, int, float) else str(redact_value(name, value))
    return flat
