"""One seed for every global generator."""

import random

import numpy as np
import torch

from torchpipe.utils.errors import whole_number


def seed(value: int, *, deterministic: bool = False) -> None:
    """Seed the global generators of Python, NumPy and torch, on every device.

    ``deterministic=True`` also makes torch choose repeatable kernels, and raise where it has none, for the rest of
    the process.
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
