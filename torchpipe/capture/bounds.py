"""Checking indices before generated kernels use them.

Those kernels check them too, but an exception among their threads would end the process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from torchpipe.capture import kernels

aten = torch.ops.aten
_ALONG_ONE_AXIS = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_ALONG_EACH_AXIS = (aten.index, aten.index_put)


def check_indices(graph: Graph) -> None:
    """Pass each index in a graph of basic operators through ``kernels.checked``."""
    for node in list(graph.nodes):
        for index, axis, wraps in _indices(node):
            value, shape = index.meta["val"], _shape(node.args[0])
            if value.is_cpu and value.dtype in (torch.int32, torch.int64) and shape and isinstance(shape[axis], int):
                with graph.inserting_before(node):
                    checked = graph.call_function(kernels.checked, (index, shape[axis], wraps))
                with value.fake_mode:
                    checked.meta["val"] = kernels.checked(value, shape[axis], wraps)
                node.replace_input_with(index, checked)


def _shape(node: Any) -> Any:
    return node.meta["val"].shape


def _indices(node: Node) -> Iterator[tuple[Node, int, bool]]:
    """Each index that a node uses, the axis of its first argument, and whether it may be negative."""
    family = getattr(node.target, "overloadpacket", None)
    arguments: Any = node.args
    if family is aten.embedding:
        yield arguments[1], 0, False
    elif family in _ALONG_ONE_AXIS:
        yield arguments[2], arguments[1], False
    elif family in _ALONG_EACH_AXIS:
        given = [(index, axis, True) for axis, index in enumerate(arguments[1]) if index is not None]
        # A mask may span several axes, and sends the operator to torch's own kernel anyway.
        if all(index.meta["val"].dtype not in (torch.bool, torch.uint8) for index, _, _ in given):
            yield from given
