"""Seed every global random number generator at once."""

import os
import random

import numpy as np
import torch

from torchpipe.utils.errors import whole_number


def seed(value: int, *, deterministic: bool = False) -> None:
    """Seed the global generators of Python, NumPy and torch, on every device.

    ``deterministic=True`` also turns on ``torch.use_deterministic_algorithms`` for the rest of the process, so an
    operation that has no deterministic kernel raises. An exact resume on a GPU needs that. New tensors are not filled
    with NaN, which torch would otherwise do at a cost.
    """
    value = whole_number("The seed", value, 0)
    if value >= 2**32:  # NumPy refuses these, and torch's CPU generator drops the high bits
        raise ValueError(f"The seed must be below 2**32, not {value}.")
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
    if deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if torch.__version__ < "2.10":  # cuBLAS would raise at the first product
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
