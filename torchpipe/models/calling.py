"""Calling a model on inputs whose form is not known in advance."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.ops.steps import field_of
from torchpipe.utils.modules import deep_copy, unwrap


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is positional arguments, a mapping keyword arguments less its ``labels``, and the rest one argument."""
    if isinstance(inputs, Mapping):
        return (), {key: value for key, value in inputs.items() if key != "labels"}
    return (tuple(inputs) if isinstance(inputs, tuple) else (inputs,)), {}


def logits_of(output: Any) -> Any:
    """The ``logits`` of an output that has them, as a Hugging Face model's does, and else the output."""
    return field_of(output, "logits", output)


def copy_to(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy without wrappers on ``device``. It takes no memory where the original lives."""
    module = unwrap(module)
    copies: dict[int, Any] = {}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            if parameter.device != device and id(parameter) not in copies:
                copies[id(parameter)] = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().to(device, copy=True)
    twin = deep_copy(module, copies).to(device)
    for layer in list(twin.modules()):
        for name, child in list(layer._modules.items()):
            if child is not None and unwrap(child) is not child:
                layer.add_module(name, unwrap(child))
    return twin
