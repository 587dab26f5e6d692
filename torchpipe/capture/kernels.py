"""Some of torch's own kernels under names of ours, so that Inductor calls them and generates nothing in their place."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.capture import torch_internals

_WINDOW = "int[2] kernel, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil=False"
_FILTER = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups"
_library = torch.library.Library("torchpipe", "FRAGMENT")


def _define(name: str, signature: str, kernel: Callable[..., Any], shapes: Callable[..., Any], *tags: Any) -> Any:
    _library.define(name + signature, tags=list(tags or [torch.Tag.flexible_layout]))
    _library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"torchpipe::{name}", shapes, lib=_library)
    return getattr(torch.ops.torchpipe, name).default


def _max_pool(x: Tensor, *settings: Any) -> Any:
    return torch.ops.aten.max_pool2d_with_indices.default(x.contiguous(memory_format=torch.channels_last), *settings)


def _blank(gradient: Tensor, shape: list[int], *_: Any) -> Tensor:
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last)


def _max_unpool(gradient: Tensor, shape: list[int], *settings: Any) -> Any:
    # The kernel reads only the shape of the pool's input, so that need not be kept.
    result = _blank(gradient, shape)
    return torch.ops.aten.max_pool2d_with_indices_backward.grad_input(gradient, result, *settings, grad_input=result)


def _convolution(x: Tensor, *rest: Any) -> Any:
    return torch.ops.aten.convolution.default(x.contiguous(), *rest).contiguous()


def _convolution_backward(gradient: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    """Only the gradients that are asked for."""
    gradients = torch.ops.aten.convolution_backward.default(gradient.contiguous(), x.contiguous(), *rest)
    return [each.contiguous() for each in itertools.compress(gradients, rest[-1])]


def _checked(index: Tensor, length: int, wraps: bool) -> Tensor:
    for end in map(int, index.aminmax() if index.numel() else ()):
        if not -length * wraps <= end < length:
            raise IndexError(
                f"Index {end} is out of bounds for an axis of length {length}. Check labels and token ids."
            )
    return index.clone(memory_format=torch.contiguous_format)


checked = _define(
    "checked",
    "(Tensor index, int length, bool wraps) -> Tensor",
    _checked,
    lambda index, *_: index.new_empty(index.shape),
)
linear = _define(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: torch_internals.onednn_linear(x, weight, bias, "none", [], ""),
    lambda x, weight, bias: x.new_empty(len(x), len(weight)),
    torch.Tag.needs_exact_strides,
)
convolution = _define(
    "convolution", f"(Tensor x, Tensor weight, Tensor? bias, {_FILTER}) -> Tensor", _convolution, _convolution
)
convolution_backward = _define(
    "convolution_backward",
    f"(Tensor gradient, Tensor x, Tensor weight, int[]? bias, {_FILTER}, bool[3] wanted) -> Tensor[]",
    _convolution_backward,
    _convolution_backward,
)
max_pool = _define("max_pool", f"(Tensor x, {_WINDOW}) -> (Tensor, Tensor)", _max_pool, _max_pool)
max_unpool = _define(
    "max_unpool",
    "(Tensor gradient, int[] shape, int[2] kernel, int[2] stride, int[2] padding, int[2] dilation, bool ceil, "
    "Tensor indices) -> Tensor",
    _max_unpool,
    _blank,
)
bernoulli = _define(
    "bernoulli",
    "(Tensor like, int[] strides, float p, Tensor[] after) -> Tensor",
    lambda like, strides, p, _: like.new_empty_strided(like.shape, strides).bernoulli_(p),
    lambda like, strides, p, _: like.new_empty_strided(like.shape, strides),
    torch.Tag.flexible_layout,
    torch.Tag.nondeterministic_seeded,
)
