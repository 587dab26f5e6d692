"""Faster spellings of a few operators on the CPU, put in while a graph is lowered.

Each one goes by shapes alone and never by a timing, so every run on one machine computes the same bits. Each may
return NotImplemented, which leaves the operator as it is.
"""

import functools
import itertools
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchpipe.capture import kernels, torch_internals

aten = torch.ops.aten
LEAST_PRODUCT = 2**19  # multiplications; below this, oneDNN's set-up costs more than its kernel saves
MOST_TAPS = 32  # weights in one filter
MOST_SCORES = 2**9  # queries times keys; from twice this, flash attention is as fast


def _is_plain(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype is torch.float32 and tensor.numel() for tensor in tensors)


@functools.cache
def _blas_is_slow() -> bool:
    """On AMD's processors with AVX-512, MKL multiplies matrices at about half of oneDNN's speed."""
    description = Path("/proc/cpuinfo")
    processor = description.read_text() if description.exists() else platform.processor()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and "AuthenticAMD" in processor and torch.backends.mkl.is_available()


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    pays = _is_plain(left, right) and left.numel() * right.shape[1] >= LEAST_PRODUCT and _blas_is_slow()
    if not pays or torch_internals.onednn_linear is None or not torch.backends.mkldnn.enabled:
        return NotImplemented
    # oneDNN reads its second operand in either order and its first by rows only, so the smaller one is copied.
    if bias is None and not left.is_contiguous() and right.numel() + len(left) * right.shape[1] < left.numel():
        return kernels.linear(right.t().contiguous(), _dense(left), None).t().contiguous()
    return kernels.linear(left.contiguous(), _dense(right.t()), None if bias is None else bias.contiguous())


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return _product(left, right, bias) if beta == alpha == 1 and bias.shape == right.shape[1:] else NotImplemented


def _pair(value: Sequence[int] | int) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


def _pool_channels_last(x: Tensor, *settings: Any) -> Any:
    """torch's own max-pool is vectorised in this layout only, and what Inductor generates for its backward is not."""
    if x.ndim != 4 or not _is_plain(x):
        return NotImplemented
    pooled, indices = kernels.max_pool(x, *settings)
    original, _ = torch_internals.untraced(aten.max_pool2d_with_indices.default, x, *settings)
    return _laid_out_as(original, pooled), indices


def _unpool_channels_last(gradient: Tensor, x: Tensor, *settings: Any) -> Any:
    if x.ndim != 4 or not _is_plain(x):
        return NotImplemented
    return kernels.max_unpool(gradient.contiguous(memory_format=torch.channels_last), list(x.shape), *settings)


def _is_thin(x: Tensor, weight: Tensor, transposed: bool, groups: int) -> bool:
    """Whether a convolution has so few input channels that its patches take no more memory than its output."""
    ordinary = _is_plain(x, weight) and x.ndim == 4 and not transposed and groups == 1
    return ordinary and weight.shape[1:].numel() <= min(len(weight), MOST_TAPS)


def _patches(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Tensor:
    """A view of shape ``(batch, rows, columns, *one filter's shape)``."""
    (above, beside), steps, gaps = _pair(padding), _pair(stride), _pair(dilation)
    x = functional.pad(x, (beside, beside, above, above))
    for axis, length, step, gap in zip((2, 3), weight.shape[2:], steps, gaps):
        x = x.unfold(axis, (length - 1) * gap + 1, step)[..., ::gap]
    return x.permute(0, 2, 3, 1, 4, 5)


def _thin_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """As a matrix product, whose result is channels-last even where one input channel leaves that undecided."""
    stride, padding, dilation, transposed, _, groups = settings
    if not _is_thin(x, weight, transposed, groups):
        return NotImplemented
    patches = _patches(x, weight, stride, padding, dilation)
    factors = patches.reshape(-1, weight.shape[1:].numel()), weight.flatten(1).t()
    result = torch.mm(*factors) if bias is None else torch.addmm(bias, *factors)
    original = torch_internals.untraced(aten.convolution.default, x, weight, bias, *settings)
    return _laid_out_as(original, result.view(*patches.shape[:3], -1).permute(0, 3, 1, 2))


def _thin_convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, (for_input, for_weight, for_bias) = settings
    if for_input or not _is_thin(x, weight, transposed, groups):
        return NotImplemented
    rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    patches = _patches(x, weight, stride, padding, dilation)
    # Copied one shifted image at a time, which is vectorised.
    shifted = torch.stack([patches[..., c, i, j] for c, i, j in itertools.product(*map(range, weight.shape[1:]))])
    of_weight = torch.mm(shifted.flatten(1), rows).t().reshape(weight.shape)
    return None, of_weight if for_weight else None, rows.sum(0) if for_bias else None


def _is_heavy(x: Tensor, weight: Tensor) -> bool:
    """Whether channels-last does not pay: Inductor would turn large weights round at every step, for a small input."""
    return (
        _is_plain(x, weight) and weight.is_contiguous() and weight.shape[2:].numel() > 1 and weight.numel() > x.numel()
    )


def _convolution(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if not _is_heavy(x, weight):
        return _thin_convolution(x, weight, *rest)
    original = torch_internals.untraced(aten.convolution.default, x, weight, *rest)
    return _laid_out_as(original, kernels.convolution(x, weight, *rest))


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    if not _is_heavy(x, weight):
        return _thin_convolution_backward(gradient, x, weight, *rest)
    gradients = iter(kernels.convolution_backward(gradient, x, weight, *rest))
    return tuple(next(gradients) if wanted else None for wanted in rest[-1])


def _is_short(query: Tensor, key: Tensor, value: Tensor, dropout: float, mask: Tensor | None) -> bool:
    ordinary = _is_plain(query) and not dropout and mask is None and query.shape[:2] == key.shape[:2] == value.shape[:2]
    return ordinary and query.shape[2] * key.shape[2] <= MOST_SCORES


def _scores(query: Tensor, key: Tensor, causal: bool, scale: float | None) -> tuple[Tensor, float]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores, scale


def _short_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Flash attention works head by head, which on a few tokens is mostly overhead."""
    if not _is_short(query, key, value, dropout, attn_mask):
        return NotImplemented
    scores, _ = _scores(query, key, causal, scale)
    output, _ = torch_internals.untraced(torch_internals.cpu_attention, query, key, value)
    return _laid_out_as(output, scores.softmax(-1) @ value), scores.logsumexp(-1)


def _short_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *settings: Any,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    _, _, dropout, causal = settings
    if not _is_short(query, key, value, dropout, attn_mask):
        return NotImplemented
    scores, scale = _scores(query, key, causal, scale)
    shares, of_shares = scores.softmax(-1), gradient @ value.mT
    of_scores = shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True)) * scale
    return of_scores @ key, of_scores.mT @ query, shares.mT @ gradient


def _mask(drawn: list[Tensor], x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    """A dropout's mask, in its eager layout and after the one before it. Inductor would change both."""
    if not x.is_cpu or generator is not None:
        return NotImplemented
    drawn.append(kernels.bernoulli(x, list(x.stride()), p, drawn[-1:]))
    return x.copy_(drawn[-1])


def _laid_out_as(original: Tensor, result: Tensor) -> Tensor:
    """The layout of a forward result shows: ``view`` depends on it, and so does the order of a dropout's draws."""
    return result.new_empty_strided(original.shape, original.stride()).copy_(result)


def rewrites() -> dict[Any, Callable[..., Any]]:
    """The operators and their replacements, for one graph."""
    return {
        aten.mm.default: _product,
        aten.addmm.default: _product_with_bias,
        aten.max_pool2d_with_indices.default: _pool_channels_last,
        aten.max_pool2d_with_indices_backward.default: _unpool_channels_last,
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
        aten.bernoulli_.float: functools.partial(_mask, []),
        torch_internals.cpu_attention: _short_attention,
        torch_internals.cpu_attention_backward: _short_attention_backward,
    }
