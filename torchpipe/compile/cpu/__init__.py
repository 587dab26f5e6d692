"""The CPU plug-in: faster implementations of some operators, recurrent layers, and bounds checks.

``plugin`` is the only name that the rest of torchpipe uses.
An implementation is chosen by shapes and never by timing, so every run on one machine computes the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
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
        check_index: Returns an index tensor, or raises if it is not from 0 to below a size. None if an assertion
            inside a kernel is safe.
    """

    substitutes: dict[Any, Any]
    make_decompositions: Callable[[], dict[Any, Any]]
    graph_pass: Callable[[Graph], None] | None
    check_index: Callable[[Tensor, int], Tensor] | None


def plugin() -> Plugin:
    """The plug-in, for the current number of threads. Dynamo guards on that number."""
    if torch.get_num_threads() == 1:
        return Plugin(recurrent.SUBSTITUTES, _make_decompositions, None, None)
    return Plugin(recurrent.SUBSTITUTES, _make_decompositions, index_checks.insert_index_checks, _check_index)


def _check_index(index: Tensor, size: int) -> Tensor:
    checked: Tensor = index_checks.check_index(index, size, False)
    return checked


def _make_decompositions() -> dict[Any, Any]:
    table = convolutions.Convolutions().decompositions() | dropout.decompositions() | attention.decompositions()
    return table | matmul.DECOMPOSITIONS | norms.DECOMPOSITIONS | pooling.DECOMPOSITIONS | tanh.DECOMPOSITIONS
