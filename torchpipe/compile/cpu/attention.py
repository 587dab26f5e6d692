"""Attention over few tokens, as matrix products. Flash attention goes head by head, at a fixed cost for each."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile import torch_private
from torchpipe.compile.cpu import products, tiles
from torchpipe.compile.cpu.operators import is_plain, laid_out_as
from torchpipe.compile.torch_private import usual

# Queries times keys, up to which this is faster through the BLAS, and through our own product.
MOST_SCORES, MOST_TILED_SCORES = 2**9, 2**14


def _is_short(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    if not is_plain(query, key) or dropout or not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return False
    scores = usual(query.shape[2] * key.shape[2])
    return scores <= MOST_SCORES or (scores <= MOST_TILED_SCORES and products.suits_tiles(query, key.mT))


def _times(left: Tensor, right: Tensor) -> Any:
    """``@`` would first copy the heads into one axis with the batch."""
    return tiles.multiply(left, right, None) if products.suits_tiles(left, right) else left @ right


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> tuple[Tensor, float]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _times(query, key.mT) * scale
    if causal:
        rows, columns = (torch.arange(length, dtype=torch.int32, device=key.device) for length in scores.shape[2:])
        scores = scores.masked_fill(columns > rows[:, None], -torch.inf)
    return scores if mask is None else scores + mask, scale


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
    if not _is_short(query, key, value, dropout):
        return NotImplemented
    scores, _ = _scores(query, key, causal, attn_mask, scale)
    # A query that may see no key gives zeros, as it does in flash attention.
    top = scores.amax(-1, keepdim=True)
    is_blind = top == -torch.inf
    top = top.masked_fill(is_blind, 0)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(is_blind, 1)
    output, _ = torch_private.untraced(torch_private.cpu_attention, query, key, value)
    return laid_out_as(output, _times(weights, value) / total), (top + total.log()).squeeze(-1)


def _short_attention_backward(
    gradient: Tensor,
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
    shares = (scores - logsumexp[..., None]).exp()
    of_scores = shares * (_times(gradient, value.mT) - (gradient * output).sum(-1, keepdim=True)) * scale
    return _times(of_scores, key), _times(of_scores.mT, query), _times(shares.mT, gradient)


REWRITES = {
    torch_private.cpu_attention: _short_attention,
    torch_private.cpu_attention_backward: _short_attention_backward,
}
