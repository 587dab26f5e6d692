"""Prepare a model and its inputs for a call outside a Step. Benchmarking and export use this."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.utils.modules import deep_copy, unwrap
from torchpipe.utils.torch_private import own_modules


def args_and_kwargs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Read a tuple as ``*args``, a mapping without its ``labels`` as ``**kwargs``, and anything else as one input."""
    if isinstance(inputs, Mapping):
        return (), {key: value for key, value in inputs.items() if key != "labels"}
    return (tuple(inputs) if isinstance(inputs, tuple) else (inputs,)), {}


def copy_to(module: nn.Module, device: torch.device) -> nn.Module:
    """Copy a module to ``device``, without its DataParallel, DDP and ``torch.compile`` wrappers.

    Parameters go straight to ``device``, so they are never duplicated on the original's device.
    """
    module = unwrap(module)
    copies: dict[int, Any] = {}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            if parameter.device != device and id(parameter) not in copies:
                copies[id(parameter)] = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().to(device, copy=True)
    copied = deep_copy(module, copies).to(device)
    for layer in list(copied.modules()):
        for name, child in list(own_modules(layer).items()):
            if child is not None and unwrap(child) is not child:
                layer.add_module(name, unwrap(child))
    return copied
