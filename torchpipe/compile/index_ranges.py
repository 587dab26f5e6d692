"""Keep the range checks that torch's eager kernels make, and that its decompositions leave out.

Decomposed, ``one_hot`` gives zeros for a wrong class, and ``index_select`` counts a negative index from the end.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from torchpipe.compile import cpu, torch_private

_ALONG_AN_AXIS = ("index_select", "index_add", "index_add_", "index_copy", "index_copy_")
_NAMES = {getattr(torch, name): name for name in _ALONG_AN_AXIS if hasattr(torch, name)}


def insert_range_checks(module: GraphModule) -> None:
    """Edit a trace and its subgraphs, so that those functions check their indices."""
    for part in module.modules():
        # Under vmap, torch's own `one_hot` checks nothing either, and an assertion cannot run.
        if not isinstance(part, GraphModule) or any("vmap" in str(node.target) for node in part.graph.nodes):
            continue
        for node in part.graph.nodes:
            name = node.target if node.op == "call_method" else _NAMES.get(node.target)
            if node.target is functional.one_hot:
                node.target = checked_one_hot
            elif name in _ALONG_AN_AXIS and "out" not in node.kwargs:
                node.op, node.target, node.args = "call_function", checked_along_axis, (name, *node.args)
        part.recompile()


def checked_one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    return functional.one_hot(input if num_classes < 0 else _in_range(input, num_classes), num_classes)


def checked_along_axis(name: str, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(input, name)(dim, _in_range(index, input.size(dim) if input.ndim else 1), *args, **kwargs)


def _in_range(index: Tensor, size: int) -> Tensor:
    if index.is_cpu and (check := cpu.plugin().check_index) is not None:
        return check(index, size)
    torch_private.assert_on_device(
        ((index >= 0) & (index < size)).all(), "An index is out of bounds. Check labels and token ids."
    )
    return index
