"""Attention over short sequences as matrix multiplications. Flash attention has a fixed cost for each head."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.matmul import matmul_op, prefers_our_kernel
from torchpipe.compile.cpu.op_helpers import in_layout_of, is_cpu_float32
from torchpipe.compile.torch_private import private_op
from torchpipe.compile.torch_private.dynamic_shapes import size_hint
from torchpipe.compile.torch_private.inductor import untraced

_FLASH_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# The largest queries x keys at which this beats flash attention: with BLAS, and with our matmul kernel.
MAX_SCORES, MAX_SCORES_OURS = 2**9, 2**14


def _is_short(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    if not is_cpu_float32(query, key) or dropout or not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return False
    scores = size_hint(query.shape[2] * key.shape[2])
    return scores <= MAX_SCORES or (scores <= MAX_SCORES_OURS and prefers_our_kernel(query, key.mT))


def _matmul(left: Tensor, right: Tensor) -> Any:
    """Call our kernel directly: ``@`` would first copy its operands to merge the batch and head axes."""
    return matmul_op(left, right, None) if prefers_our_kernel(left, right) else left @ right


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> tuple[Tensor, float]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _matmul(query, key.mT) * scale
    if causal:
        rows, columns = (torch.arange(length, dtype=torch.int32, device=key.device) for length in scores.shape[2:])
        scores = scores.masked_fill(columns > rows[:, None], -torch.inf)
    return scores if mask is None else scores + mask, scale


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if not _is_short(query, key, value, dropout):
        return NotImplemented
    scores, _ = _scores(query, key, causal, attn_mask, scale)
    # A query whose keys are all masked gives zeros, as in flash attention.
    maximum = scores.amax(-1, keepdim=True)
    is_masked = maximum == -torch.inf
    maximum = maximum.masked_fill(is_masked, 0)
    weights = (scores - maximum).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(is_masked, 1)
    output, _ = untraced(private_op(_FLASH_ATTENTION), query, key, value)
    return in_layout_of(output, _matmul(weights, value) / total), (maximum + total.log()).squeeze(-1)


def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    output, logsumexp, dropout, causal = rest
    if not _is_short(query, key, value, dropout):
        return NotImplemented
    scores, scale = _scores(query, key, causal, attn_mask, scale)
    weights = (scores - logsumexp[..., None]).exp()
    grad_scores = weights * (_matmul(grad_output, value.mT) - (grad_output * output).sum(-1, keepdim=True)) * scale
    return _matmul(grad_scores, key), _matmul(grad_scores.mT, query), _matmul(weights.mT, grad_output)


def decompositions() -> dict[Any, Any]:
    return {private_op(_FLASH_ATTENTION): _forward, private_op(f"{_FLASH_ATTENTION}_backward"): _backward}
