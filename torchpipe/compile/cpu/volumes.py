"""3-d convolutions in the channels-last layout, as custom operators. Inductor would make its own contiguous again."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, define_op

_SETTINGS = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"


def _channels_last(*tensors: Tensor) -> list[Tensor]:
    return [each.contiguous(memory_format=torch.channels_last_3d) for each in tensors]


def _forward(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return _channels_last(aten.convolution.default(x, weight, *settings))[0]


def _backward(grad: Tensor, x: Tensor, weight: Tensor, mask: list[bool], *settings: Any) -> list[Tensor]:
    gradients = aten.convolution_backward.default(grad, x, weight, weight.shape[:1], *settings, mask)
    return [each if each.ndim == 1 else _channels_last(each)[0] for each, needed in zip(gradients, mask) if needed]


def _define(name: str, tensors: str, result: str, kernel: Any) -> Any:
    return define_op(name, f"({tensors}, {_SETTINGS}) -> {result}", kernel, kernel, torch.Tag.needs_exact_strides)


_FORWARD = _define("conv3d", "Tensor x, Tensor weight, Tensor? bias", "Tensor", _forward)
_BACKWARD = _define("conv3d_backward", "Tensor grad, Tensor x, Tensor weight, bool[] mask", "Tensor[]", _backward)


def convolution(x: Tensor, weight: Tensor, *settings: Any) -> Any:
    return _FORWARD(*_channels_last(x, weight), *settings)


def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, mask: list[bool], *settings: Any) -> Any:
    gradients = iter(_BACKWARD(*_channels_last(grad, x, weight), mask, *settings))
    return tuple(next(gradients) if needed else None for needed in mask)
