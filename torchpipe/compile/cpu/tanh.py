"""A decomposition of ``tanh``, for which Inductor generates a slow loop."""

from typing import Any

import torch
from torch import Tensor

from torchpipe.compile.cpu.op_helpers import aten, is_cpu_float32


def _tanh(x: Tensor) -> Any:
    """Use ``exp``, which is much cheaper. Near zero that formula loses precision, so a Taylor series is used."""
    if not is_cpu_float32(x):
        return NotImplemented
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return torch.where(square < 0.09, series, 1 - 2 / ((x + x).exp() + 1))


DECOMPOSITIONS = {aten.tanh.default: _tanh}
