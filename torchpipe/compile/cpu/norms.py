"""Decompositions of BatchNorm and GroupNorm that are vectorised along the channels and read memory in order.

Inductor's own code reads the whole batch once for each vector of channels.
The operators' arguments and results are NCHW. All other images here are NHWC.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, in_layout_of, is_cpu_float32, only_needed, to_nchw, to_nhwc
from torchpipe.compile.torch_private import suggested_format
from torchpipe.compile.torch_private.dynamic_shapes import size_hint
from torchpipe.compile.torch_private.inductor import materialized, untraced

MAX_CACHED = 2**13  # an image with this many elements fits in the L1 cache


def _channel_sums(x: Tensor, over_batch: bool) -> Tensor:
    """The sum of each channel, over the whole batch or per image."""
    if size_hint(x.shape[1] * x.shape[2] * x.shape[3]) > MAX_CACHED:
        return x.sum(2).sum((0, 1) if over_batch else 1)
    return x.sum((0, 1, 2) if over_batch else (1, 2))


def _scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def _empty_result(x: Tensor) -> Any:
    """A tensor with the strides of the eager result. Tracing would keep the input's strides, even if transposed."""
    return untraced(lambda: torch.empty_like(x, memory_format=suggested_format(x)))


def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    running_mean, running_variance, training, momentum, eps = rest
    if x.ndim != 4 or not training or not is_cpu_float32(x):
        return NotImplemented
    original = _empty_result(x)
    x, count = to_nhwc(x), x.numel() // x.shape[1]
    mean = _channel_sums(x, True) / count
    centred = x - mean
    squares = _channel_sums(centred * centred, True)
    scale = (squares / count + eps).rsqrt()
    if running_mean is not None:
        running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
        running_variance.copy_(running_variance * (1 - momentum) + squares / (count - 1) * momentum)
    result = centred * _scaled(scale, weight)
    return in_layout_of(original, to_nchw(result if bias is None else result + bias)), mean, scale


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    _, _, mean, scale, training, _, output_mask = rest
    if x.ndim != 4 or not training or not is_cpu_float32(x):
        return NotImplemented
    grad, x_hat, count = to_nhwc(grad), (to_nhwc(x) - mean) * scale, x.numel() // x.shape[1]
    grad_bias, grad_weight = _channel_sums(grad, True), _channel_sums(grad * x_hat, True)
    grad_x = (grad - grad_bias / count - x_hat * (grad_weight / count)) * _scaled(scale, weight)
    return only_needed(output_mask, to_nchw(grad_x), grad_weight, grad_bias)


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    """Sum over each channel's pixels first. Splitting the channels into groups first would prevent vectorisation."""
    _, channels, pixels, groups, eps = settings
    if x.ndim != 4 or not is_cpu_float32(x):
        return NotImplemented
    original = _empty_result(x)
    x = to_nhwc(x)
    mean = _group_means(_channel_sums(x, False), groups) / pixels
    centred = x - _per_channel(mean, channels)
    scale = (_group_means(_channel_sums(centred * centred, False), groups) / pixels + eps).rsqrt()
    result = centred * _scaled(_per_channel(scale, channels), weight)
    return in_layout_of(original, to_nchw(result if bias is None else result + bias)), mean, scale


def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *settings: Any) -> Any:
    _, channels, pixels, groups, output_mask = settings
    if x.ndim != 4 or not is_cpu_float32(x):
        return NotImplemented
    grad, scale = to_nhwc(grad), _per_channel(scale, channels)
    x_hat = (to_nhwc(x) - _per_channel(mean, channels)) * scale
    grad_bias, grad_weight = _channel_sums(grad, False), _channel_sums(grad * x_hat, False)
    shift = _per_channel(_group_means(_scaled(grad_bias, weight), groups) / pixels, channels)
    stretch = _per_channel(_group_means(_scaled(grad_weight, weight), groups) / pixels, channels)
    grad_x = to_nchw((_scaled(grad, weight) - shift - x_hat * stretch) * scale)
    return only_needed(output_mask, grad_x, grad_weight.sum(0), grad_bias.sum(0))


def _on_images(decomposition: Callable[..., Any], is_backward: bool = False) -> Callable[..., Any]:
    """Treat an NCL input as an image with one row, and a volume as its slices below each other."""
    count = 2 if is_backward else 1

    def wrapper(*args: Any) -> Any:
        x = args[count - 1]
        if x.ndim not in (3, 5):
            return decomposition(*args)
        images = (tensor[:, :, None] if x.ndim == 3 else tensor.flatten(2, 3) for tensor in args[:count])
        results = decomposition(*images, *args[count:])
        if results is NotImplemented or results[0] is None:
            return results
        tensor = results[0].squeeze(2) if x.ndim == 3 else results[0].unflatten(2, x.shape[2:4])
        return tensor if is_backward else in_layout_of(_empty_result(x), tensor), *results[1:]

    return wrapper


def _group_means(values: Tensor, groups: int) -> Tensor:
    return values.view(values.shape[0], groups, -1).mean(2)


def _per_channel(values: Tensor, channels: int) -> Tensor:
    """Repeat each group's value for its channels, in a shape that broadcasts with NHWC images."""
    spread = values[:, :, None].expand(-1, -1, channels // values.shape[1]).flatten(1)
    return materialized(spread)[:, None, None]


DECOMPOSITIONS = {
    aten.native_batch_norm.default: _on_images(_batch_norm),
    aten.native_batch_norm_backward.default: _on_images(_batch_norm_backward, is_backward=True),
    aten.native_group_norm.default: _on_images(_group_norm),
    aten.native_group_norm_backward.default: _on_images(_group_norm_backward, is_backward=True),
}
