"""Max pooling in the channels-last layout.

torch's own kernel is vectorised only in this layout, and the backward pass that Inductor generates is not vectorised.
"""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, define_op, in_layout_of, is_cpu_float32
from torchpipe.compile.torch_private.inductor import untraced

_SETTINGS = "int[2] kernel, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil=False"


def _max_pool(x: Tensor, *settings: Any) -> Any:
    return aten.max_pool2d_with_indices.default(x.contiguous(memory_format=torch.channels_last), *settings)


def _empty_input_gradient(gradient: Tensor, shape: list[int], *_: Any) -> Tensor:
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last)


def _max_pool_backward(gradient: Tensor, shape: list[int], *settings: Any) -> Any:
    # The kernel reads only the shape of the forward input, so the input need not be saved.
    result = _empty_input_gradient(gradient, shape)
    return aten.max_pool2d_with_indices_backward.grad_input(gradient, result, *settings, grad_input=result)


max_pool = define_op("max_pool", f"(Tensor x, {_SETTINGS}) -> (Tensor, Tensor)", _max_pool, _max_pool)
max_pool_backward = define_op(
    "max_pool_backward",
    "(Tensor gradient, SymInt[] shape, int[2] kernel, int[2] stride, int[2] padding, int[2] dilation, bool ceil, "
    "Tensor indices) -> Tensor",
    _max_pool_backward,
    _empty_input_gradient,
)


def _forward(x: Tensor, *settings: Any) -> Any:
    if x.ndim != 4 or not is_cpu_float32(x):
        return NotImplemented
    pooled, indices = max_pool(x, *settings)
    original, _ = untraced(aten.max_pool2d_with_indices.default, x, *settings)
    return in_layout_of(original, pooled), indices


def _backward(gradient: Tensor, x: Tensor, *settings: Any) -> Any:
    if x.ndim != 4 or not is_cpu_float32(x):
        return NotImplemented
    return max_pool_backward(gradient.contiguous(memory_format=torch.channels_last), list(x.shape), *settings)


DECOMPOSITIONS = {
    aten.max_pool2d_with_indices.default: _forward,
    aten.max_pool2d_with_indices_backward.default: _backward,
}
