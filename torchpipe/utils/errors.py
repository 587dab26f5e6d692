"""The library's errors and warnings, and common argument checks."""

import contextlib
import importlib
import operator
import os
import sys
import warnings
from types import FrameType
from typing import Any, TypeVar

from torchpipe.utils.redaction import redact

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class PipelineError(ValueError):
    """A chain, Epoch or Loop is set up wrongly. The message says how to fix it."""

    def __init__(self, problem: object = "", repair: object = "") -> None:
        self.problem = redact(str(problem))
        self.repair = redact(str(repair))
        super().__init__(f"{self.problem} {self.repair}" if repair else self.problem)


class CheckpointError(PipelineError):
    """A checkpoint or run folder that cannot be written, read or used. Nothing was changed."""


class WriteFailed(CheckpointError):
    """A checkpoint could not be written. The state in memory is unharmed."""


class NonFiniteError(FloatingPointError):
    """A gradient held a NaN or an infinity. It has reached no weight, buffer, optimizer state, average or file.

    Attributes:
        explanation: What :func:`torchpipe.explain` gives for that update. None outside an Epoch, and for an error that
            no single update has caused.

    The check comes just before the optimizer's step, so a PerUpdate may mend the gradients first. The Loop stays
    stopped, and a new process resumes from the checkpoint. It is also raised in place of writing weights or buffers
    that training has made non-finite.
    """

    explanation: Any = None
    journal: Any = None  # that of the update, until it is explained
    is_late = False  # later batches have run, and their steps were held back

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**vars(self), "journal": None}


class TorchpipeWarning(UserWarning):
    """The category of every warning that torchpipe gives."""


def warn(message: str) -> None:
    """Give a TorchpipeWarning that points at the user's line, with secrets redacted."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(redact(message), TorchpipeWarning, stacklevel=level)


def note_origin(error: BaseException, where: str, when: str) -> None:
    """Add a note that says where and when in a run the error was raised, unless the error already has such a note."""
    if origin_of(error) is None:
        where = redact(where)
        vars(error)["__origin__"] = f"{where}, {when}"
        error.add_note(f"torchpipe: in {where}, {when}")


def origin_of(error: BaseException) -> str | None:
    """The place and time that ``note_origin`` recorded, or None."""
    return vars(error).get("__origin__")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return ``value`` as an int, or raise if the argument ``name`` is not an integer of at least ``least``."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise PipelineError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def one_of(name: str, value: T, *choices: object) -> T:
    """Return ``value``, or raise if the argument ``name`` is not among ``choices``."""
    if value not in choices:
        raise PipelineError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional package, or raise an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or package).partition(".")[0] != package:
            raise
        distribution = {"PIL": "pillow", "sklearn": "scikit-learn"}.get(package, package)
        raise ModuleNotFoundError(
            f"{purpose} needs {distribution}. Run `pip install {distribution}`, "
            f'or `pip install ".[{extra}]"` in a clone of torchpipe.',
            name=package,
        ) from error
