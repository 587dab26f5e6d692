"""Operators of nearly every model, for which Inductor generates slow loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.capture.cpu.operators import aten, is_plain, size

LEAST_TABLE = 2**15  # elements; the rows of a smaller one stay in the cache
_MEAN = 1  # torch's number for this reduction


def _tanh(x: Tensor) -> Any:
    """Through the exponential, which is much cheaper. Near zero that would cancel, and the series is exact enough."""
    if not is_plain(x):
        return NotImplemented
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return torch.where(square < 0.09, series, 1 - 2 / ((x + x).exp() + 1))


def _sum_of_rows(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """A bias's gradient, as a product. Inductor would walk down the columns."""
    is_table = x.ndim == 2 and list(axes or ()) == [0] and x.stride(1) == 1 and dtype is None
    if not is_table or not is_plain(x) or size(x) < LEAST_TABLE:
        return NotImplemented
    total = x.new_ones(1, x.shape[0]) @ x
    return total if keepdim else total[0]


def _nll_backward(gradient: Tensor, scores: Tensor, labels: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """As a comparison, which joins the softmax's loop. Otherwise a tensor of zeros is written, and read twice."""
    reduction, ignored, total = rest
    if scores.ndim != 2 or weight is not None or not is_plain(scores):
        return NotImplemented
    shares = torch.where(labels != ignored, -(gradient / total if reduction == _MEAN else gradient), 0)
    classes = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    return torch.where(classes == labels.int()[:, None], shares[:, None], 0)


REWRITES = {aten.tanh.default: _tanh, aten.sum.dim_IntList: _sum_of_rows, aten.nll_loss_backward.default: _nll_backward}
