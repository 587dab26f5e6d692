"""Look up and patch private names of torch. A path is written ``"module:attribute"``.

Nothing is looked up on import. A missing name turns off the feature that needs it, with a warning that names it.
"""

import contextlib
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from torchpipe.utils.errors import warn

# Earlier releases may lack these names, and then also lack the behaviour that torchpipe uses them to change.
_ADDED_IN = {
    "trace_autograd_ops": "2.11",
    "SideEffectsProxyDict": "2.13",
    "_check_requires_grad_intermediate_outputs": "2.13",
    "shallow_copy_data_": "2.14",
}


class MissingTorchName(Exception):
    """The installed torch lacks a private name."""

    def __init__(self, path: str) -> None:
        super().__init__(f"torch {torch.__version__} has no {path.replace(':', '.')}. Update torchpipe")


def find(path: str) -> Any:
    """Return the object at ``path``, or None if it is missing."""
    try:
        return _resolved(path)
    except (ImportError, AttributeError):
        return None


def _resolved(path: str) -> Any:
    """A Step in stretches looks up dozens of names for each batch, and ``resolve_name`` alone is slow."""
    module, _, name = path.partition(":")
    if name and module in sys.modules:
        return operator.attrgetter(name)(sys.modules[module])
    return pkgutil.resolve_name(path)


def require(path: str) -> Any:
    """Return the object at ``path``, or raise MissingTorchName. Return None only if torch is older than the name."""
    found = find(path)
    if found is None and not any(path.endswith(name) and torch.__version__ < new for name, new in _ADDED_IN.items()):
        raise MissingTorchName(path)
    return found


@functools.cache
def optional(path: str, consequence: str) -> Any:
    """Like ``require``, for a name that compiling can do without: if it is missing, warn once and return None."""
    try:
        return require(path)
    except MissingTorchName as error:
        warn(f"Despite compile=True, {consequence}: {error}.")
        return None


def checked_settings(config: str, settings: dict[str, Any]) -> dict[str, Any]:
    """``require`` each setting in the module ``config``, and leave out the settings that are newer than torch."""
    return {name: value for name, value in settings.items() if require(f"{config}:{name}") is not None}


def patched(path: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Within a block, redirect a method to ``wrapper(original, self, ...)`` in the whole process. See ``require``."""
    original, (owner, _, name) = require(path), path.rpartition(".")
    if original is None:
        return contextlib.nullcontext()
    return mock.patch.object(require(owner), name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
