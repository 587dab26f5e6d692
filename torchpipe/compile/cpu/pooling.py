"""Pooling, in a form that is vectorised along the channels."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.cpu.operators import aten, define, is_plain, laid_out_as

_WINDOW = "int[2] kernel, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil=False"


def _max_pool(x: Tensor, *settings: Any) -> Any:
    return torch.ops.aten.max_pool2d_with_indices.default(x.contiguous(memory_format=torch.channels_last), *settings)


def _blank(gradient: Tensor, shape: list[int], *_: Any) -> Tensor:
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last)


def _max_unpool(gradient: Tensor, shape: list[int], *settings: Any) -> Any:
    # The kernel reads only the shape of the pool's input, so that need not be kept.
    result = _blank(gradient, shape)
    return torch.ops.aten.max_pool2d_with_indices_backward.grad_input(gradient, result, *settings, grad_input=result)


max_pool = define("max_pool", f"(Tensor x, {_WINDOW}) -> (Tensor, Tensor)", _max_pool, _max_pool)
max_unpool = define(
    "max_unpool",
    "(Tensor gradient, SymInt[] shape, int[2] kernel, int[2] stride, int[2] padding, int[2] dilation, bool ceil, "
    "Tensor indices) -> Tensor",
    _max_unpool,
    _blank,
)


def _pool_channels_last(x: Tensor, *settings: Any) -> Any:
    """torch's own max-pool is vectorised in this layout only, and what Inductor generates for its backward is not."""
    if x.ndim != 4 or not is_plain(x):
        return NotImplemented
    pooled, indices = max_pool(x, *settings)
    original, _ = torch_private.untraced(aten.max_pool2d_with_indices.default, x, *settings)
    return laid_out_as(original, pooled), indices


def _unpool_channels_last(gradient: Tensor, x: Tensor, *settings: Any) -> Any:
    if x.ndim != 4 or not is_plain(x):
        return NotImplemented
    return max_unpool(gradient.contiguous(memory_format=torch.channels_last), list(x.shape), *settings)


REWRITES = {
    aten.max_pool2d_with_indices.default: _pool_channels_last,
    aten.max_pool2d_with_indices_backward.default: _unpool_channels_last,
}
