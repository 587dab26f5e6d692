"""Reaching for what a release of torch may not have."""

import contextlib
import importlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def find(module: str, *names: str) -> Any:
    """An attribute of one of torch's modules, or None if this release has no such thing."""
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for name in names:
        found = getattr(found, name, None)
    return found


def known(config: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the settings that this release has."""
    names = config.get_config_copy()
    return {name: value for name, value in settings.items() if name in names}


def unknown(part: str) -> str:
    """Why capture is off in a release that lacks this part."""
    return f"torch {torch.__version__} has no {part}, without which a change could go unseen. Update torchpipe"


def replaced(owner: Any, name: str, value: Any) -> contextlib.AbstractContextManager[Any]:
    """Set an attribute for the length of a block, if its owner was found."""
    return contextlib.nullcontext() if owner is None else mock.patch.object(owner, name, value, create=True)


def version(tensor: Tensor) -> object:
    """Something that differs once the tensor has been written to."""
    return getattr(tensor, "_version", object())
