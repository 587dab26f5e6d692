"""Marks of the global generators."""

import numpy as np
import torch

from torchpipe.utils import rng_state


def test_a_mark_follows_each_draw_of_numpy_also_the_spare_normal_number():
    for draw in [np.random.rand, np.random.randn, np.random.randn, np.random.randn, lambda: np.random.rand(312)] * 2:
        rewind = rng_state.mark(torch.device("cpu"))
        expected = np.random.randn(3).tolist()
        rewind()
        assert np.random.randn(3).tolist() == expected
        rewind()
        draw()
