"""Randomness for transforms."""

import numpy as np
import torch


def rng() -> np.random.Generator:
    """A NumPy generator, seeded from torch's."""
    return np.random.default_rng(int(torch.randint(2**62, ())))
