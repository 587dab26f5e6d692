"""BatchNorm and GroupNorm on images, in forms that are vectorised along the channels and read memory in order.

Inductor would go through the whole batch once for each vector of channels. Tensors here have their channels last,
unless they are torch's arguments or results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.cpu.operators import aten, channels_first, channels_last, is_plain, laid_out_as
from torchpipe.compile.torch_private import usual

MOST_CACHED = 2**13  # elements of one image, which then fits in the first cache


def _sums(x: Tensor, of_batch: bool) -> Tensor:
    """For each channel, of the whole batch or of each image."""
    if usual(x.shape[1] * x.shape[2] * x.shape[3]) > MOST_CACHED:
        return x.sum(2).sum((0, 1) if of_batch else 1)
    return x.sum((0, 1, 2) if of_batch else (1, 2))


def _scaled(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


def _blank_result(x: Tensor) -> Any:
    """Laid out as torch's kernels do it. The tracer would keep the input's order, even a transposed one."""
    return torch_private.untraced(lambda: torch.empty_like(x, memory_format=torch_private.suggested_format(x)))


def _batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    running_mean, running_variance, training, momentum, eps = rest
    if x.ndim != 4 or not training or not is_plain(x):
        return NotImplemented
    original = _blank_result(x)
    x, count = channels_last(x), x.numel() // x.shape[1]
    mean = _sums(x, True) / count
    centred = x - mean
    squares = _sums(centred * centred, True)
    scale = (squares / count + eps).rsqrt()
    if running_mean is not None:
        running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
        running_variance.copy_(running_variance * (1 - momentum) + squares / (count - 1) * momentum)
    result = centred * _scaled(scale, weight)
    return laid_out_as(original, channels_first(result if bias is None else result + bias)), mean, scale


def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    _, _, mean, scale, training, _, wanted = rest
    if x.ndim != 4 or not training or not is_plain(x):
        return NotImplemented
    gradient, normal, count = channels_last(gradient), (channels_last(x) - mean) * scale, x.numel() // x.shape[1]
    of_bias, of_weight = _sums(gradient, True), _sums(gradient * normal, True)
    of_x = (gradient - of_bias / count - normal * (of_weight / count)) * _scaled(scale, weight)
    return tuple(each if asked else None for each, asked in zip((channels_first(of_x), of_weight, of_bias), wanted))


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    """Sums run over each channel's pixels first. Splitting the channels into groups would break up the vectors."""
    _, channels, pixels, groups, eps = settings
    if x.ndim != 4 or not is_plain(x):
        return NotImplemented
    original = _blank_result(x)
    x = channels_last(x)
    mean = _group_means(_sums(x, False), groups) / pixels
    centred = x - _per_channel(mean, channels)
    scale = (_group_means(_sums(centred * centred, False), groups) / pixels + eps).rsqrt()
    result = centred * _scaled(_per_channel(scale, channels), weight)
    return laid_out_as(original, channels_first(result if bias is None else result + bias)), mean, scale


def _group_norm_backward(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *settings: Any) -> Any:
    _, channels, pixels, groups, wanted = settings
    if x.ndim != 4 or not is_plain(x):
        return NotImplemented
    gradient, scale = channels_last(gradient), _per_channel(scale, channels)
    normal = (channels_last(x) - _per_channel(mean, channels)) * scale
    of_bias, of_weight = _sums(gradient, False), _sums(gradient * normal, False)
    shift = _per_channel(_group_means(_scaled(of_bias, weight), groups) / pixels, channels)
    stretch = _per_channel(_group_means(_scaled(of_weight, weight), groups) / pixels, channels)
    of_x = channels_first((_scaled(gradient, weight) - shift - normal * stretch) * scale)
    return tuple(each if asked else None for each, asked in zip((of_x, of_weight.sum(0), of_bias.sum(0)), wanted))


def _also_on_signals(rewrite: Callable[..., Any], is_backward: bool = False) -> Callable[..., Any]:
    """A signal is an image of one row. Torch's result for it is contiguous, whatever the input's layout."""
    count = 2 if is_backward else 1

    def rewritten(*arguments: Any) -> Any:
        if arguments[0].ndim != 3:
            return rewrite(*arguments)
        results = rewrite(*(signal[:, :, None] for signal in arguments[:count]), *arguments[count:])
        if results is NotImplemented or results[0] is None:
            return results
        signal = results[0].squeeze(2)
        return signal if is_backward else signal.contiguous(), *results[1:]

    return rewritten


def _group_means(values: Tensor, groups: int) -> Tensor:
    return values.view(values.shape[0], groups, -1).mean(2)


def _per_channel(values: Tensor, channels: int) -> Tensor:
    """One value for each group, as a tensor that broadcasts with images."""
    spread = values[:, :, None].expand(-1, -1, channels // values.shape[1]).flatten(1)
    return torch_private.in_memory(spread)[:, None, None]


REWRITES = {
    aten.native_batch_norm.default: _also_on_signals(_batch_norm),
    aten.native_batch_norm_backward.default: _also_on_signals(_batch_norm_backward, is_backward=True),
    aten.native_group_norm.default: _also_on_signals(_group_norm),
    aten.native_group_norm_backward.default: _also_on_signals(_group_norm_backward, is_backward=True),
}
