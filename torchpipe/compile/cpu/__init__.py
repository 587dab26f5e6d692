"""The CPU plug-in: faster implementations of some operators, recurrent layers, and bounds checks.

``plugin`` is the only name that the rest of torchpipe uses.
An implementation is chosen by shapes and never by timing, so every run on one machine computes the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from torchpipe.compile.cpu import (
    attention,
    convolutions,
    dropout,
    index_checks,
    matmul,
    norms,
    pooling,
    recurrent,
    tanh,
)


class Plugin(NamedTuple):
    """What the plug-in adds to each stage of compiling.

    Attributes:
        substitutes: Maps torch functions to the functions that Dynamo traces in their place.
        make_decompositions: Returns a new table of ATen operators and their replacements, for lowering one graph.
            A replacement may return NotImplemented, which keeps the operator.
        graph_pass: Edits Inductor's graph before kernels are generated.
    """

    substitutes: dict[Any, Any]
    make_decompositions: Callable[[], dict[Any, Any]]
    graph_pass: Callable[[Graph], None] | None


def plugin() -> Plugin:
    """The plug-in, for the current number of threads. Dynamo guards on that number."""
    graph_pass = index_checks.insert_index_checks if torch.get_num_threads() > 1 else None
    return Plugin(recurrent.SUBSTITUTES, _make_decompositions, graph_pass)


def _make_decompositions() -> dict[Any, Any]:
    table = convolutions.Convolutions().decompositions() | dropout.decompositions() | attention.decompositions()
    return table | matmul.DECOMPOSITIONS | norms.DECOMPOSITIONS | pooling.DECOMPOSITIONS | tanh.DECOMPOSITIONS
