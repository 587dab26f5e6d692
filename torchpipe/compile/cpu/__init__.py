"""Faster spellings of a few operators on the CPU, put in while a graph is lowered.

Each one goes by shapes alone and never by a timing, so every run on one machine computes the same bits. Each may
return NotImplemented, which leaves the operator as it is.
"""

from collections.abc import Callable
from typing import Any

from torchpipe.compile.cpu import attention, convolutions, dropout, elements, norms, pooling, products


def rewrites() -> dict[Any, Callable[..., Any]]:
    """The operators and their replacements, for one graph."""
    table = convolutions.Convolutions().rewrites() | dropout.rewrites()
    for family in (attention, elements, norms, pooling, products):
        table.update(family.REWRITES)
    return table
