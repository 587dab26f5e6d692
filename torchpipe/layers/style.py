"""What follows each layer of a model: which activation, and what kind of batch norm."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from torchpipe.models.surgery import freeze


@dataclasses.dataclass(frozen=True)
class Style:
    activation: Callable[..., Any] | None = nn.ReLU
    activation_args: Mapping[str, Any] | None = None
    norm: bool = True
    frozen: bool = False
    momentum: float | None = 0.1

    def changed(self, options: Mapping[str, Any]) -> "Style":
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"There is no option {min(unknown)!r}. The options are {', '.join(OPTIONS)}.")
        if not isinstance(options.get("norm", True), bool):
            raise TypeError(f"norm turns batch norm on or off. Write True or False, not {options['norm']!r}.")
        # One activation's arguments mean nothing to another.
        reset: dict[str, Any] = {"activation_args": None} if "activation" in options else {}
        return dataclasses.replace(self, **{**reset, **options})

    def new_activation(self) -> nn.Module:
        if self.activation is None:
            return nn.Identity()
        if isinstance(self.activation, nn.Module):
            if self.activation_args:
                raise TypeError("activation_args needs the activation's class: write nn.ELU, not nn.ELU().")
            return copy.deepcopy(self.activation)  # a PReLU's slope belongs to one layer
        try:
            made: nn.Module = self.activation(**(self.activation_args or {}))
        except TypeError as error:
            error.add_note("activation is a module, such as nn.GELU(), or its class, which gets activation_args.")
            raise
        return made

    def new_norm(self, kind: type[nn.Module], features: int, **placement: Any) -> nn.Module:
        if not self.norm:
            return nn.Identity()
        norm = kind(features, momentum=self.momentum, **placement)
        if self.frozen:
            freeze(norm)
        return norm


OPTIONS = tuple(field.name for field in dataclasses.fields(Style))
_current = ContextVar("torchpipe.layers.defaults", default=Style())  # noqa: B039 (a Style is immutable)


def current() -> Style:
    return _current.get()


@contextlib.contextmanager
def defaults(**options: Any) -> Iterator[None]:
    """Set the style of every block that is built inside the ``with``. It nests, and holds for this thread only.

    Each block takes the same options, and its own win.

    Keyword Args:
        activation: A module class, a module (each block gets a copy), or None. The default is ``nn.ReLU``.
        activation_args: Keyword arguments for that class. Naming a new activation clears them.
        norm: Whether batch norm follows the layer. The default is True.
        frozen: Freeze the batch norm's statistics, scale and shift, until :func:`torchpipe.models.unfreeze`.
        momentum: The batch norm's momentum. The default is 0.1.
    """
    token = _current.set(current().changed(options))
    try:
        yield
    finally:
        _current.reset(token)
