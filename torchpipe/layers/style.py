"""The default activation and batch norm options of the blocks."""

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
    """The options of :func:`defaults`."""

    activation: Callable[..., Any] | None = nn.ReLU
    activation_args: Mapping[str, Any] | None = None
    norm: bool = True
    frozen: bool = False
    momentum: float | None = 0.1

    def with_options(self, options: Mapping[str, Any]) -> "Style":
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"There is no option {min(unknown)!r}. The options are {', '.join(OPTIONS)}.")
        if not isinstance(options.get("norm", True), bool):
            raise TypeError(f"norm turns batch norm on or off. Write True or False, not {options['norm']!r}.")
        # A new activation does not inherit the previous activation's arguments.
        reset: dict[str, Any] = {"activation_args": None} if "activation" in options else {}
        return dataclasses.replace(self, **{**reset, **options})

    def new_activation(self) -> nn.Module:
        if self.activation is None:
            return nn.Identity()
        if isinstance(self.activation, nn.Module):
            if self.activation_args:
                raise TypeError("activation_args needs the activation's class: write nn.ELU, not nn.ELU().")
            return copy.deepcopy(self.activation)  # blocks must not share a parameter, such as a PReLU's slope
        try:
            made: nn.Module = self.activation(**(self.activation_args or {}))
        except TypeError as error:
            error.add_note("activation is a module, such as nn.GELU(), or its class, which gets activation_args.")
            raise
        return made

    def new_norm(self, kind: type[nn.Module], features: int, **factory_kwargs: Any) -> nn.Module:
        if not self.norm:
            return nn.Identity()
        norm = kind(features, momentum=self.momentum, **factory_kwargs)
        if self.frozen:
            freeze(norm)
        return norm


OPTIONS = tuple(field.name for field in dataclasses.fields(Style))
_current = ContextVar("torchpipe.layers.defaults", default=Style())  # noqa: B039 (a Style is immutable)


def current() -> Style:
    return _current.get()


@contextlib.contextmanager
def defaults(**options: Any) -> Iterator[None]:
    """Set default options for every block built inside the ``with``. It can be nested, and affects only this thread.

    Each block takes the same options as arguments, which override these defaults.

    Keyword Args:
        activation: A module class, a module (each block gets a copy), or None. The default is ``nn.ReLU``.
        activation_args: Keyword arguments for that class. Setting ``activation`` resets them.
        norm: Whether batch norm follows the layer. The default is True.
        frozen: Freeze the batch norm's statistics, scale and shift, until :func:`torchpipe.models.unfreeze`.
        momentum: The batch norm's momentum. The default is 0.1.
    """
    token = _current.set(current().with_options(options))
    try:
        yield
    finally:
        _current.reset(token)
