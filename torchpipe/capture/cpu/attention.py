"""Attention over a few tokens, as matrix products."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.capture import torch_internals
from torchpipe.capture.cpu.operators import is_plain, laid_out_as
from torchpipe.capture.torch_internals import usual

MOST_SCORES = 2**9  # queries times keys; from twice this, flash attention is as fast


def _is_short(query: Tensor, key: Tensor, value: Tensor, dropout: float, mask: Tensor | None) -> bool:
    ordinary = is_plain(query) and not dropout and mask is None and query.shape[:2] == key.shape[:2] == value.shape[:2]
    return ordinary and usual(query.shape[2] * key.shape[2]) <= MOST_SCORES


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
    return laid_out_as(output, scores.softmax(-1) @ value), scores.logsumexp(-1)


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


REWRITES = {
    torch_internals.cpu_attention: _short_attention,
    torch_internals.cpu_attention_backward: _short_attention_backward,
}
