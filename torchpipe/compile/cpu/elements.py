"""Functions of one number, for which Inductor generates slow loops."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.operators import aten, is_plain


def _tanh(x: Tensor) -> Any:
    """Through the exponential, which is much cheaper. Near zero that would cancel, and the series is exact enough."""
    if not is_plain(x):
        return NotImplemented
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return torch.where(square < 0.09, series, 1 - 2 / ((x + x).exp() + 1))


REWRITES = {aten.tanh.default: _tanh}
