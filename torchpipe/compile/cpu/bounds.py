"""Checking indices before generated kernels use them.

Those kernels check them too, but an exception among their threads would end the process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchpipe.compile.cpu.operators import aten, define

_ALONG_ONE_AXIS = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_ALONG_EACH_AXIS = (aten.index, aten.index_put)


def _checked(index: Tensor, length: int, wraps: bool) -> Tensor:
    for end in map(int, index.aminmax() if index.numel() else ()):
        if not -length * wraps <= end < length:
            raise IndexError(
                f"Index {end} is out of bounds for an axis of length {length}. Check labels and token ids."
            )
    return index.clone(memory_format=torch.contiguous_format)


checked = define(
    "checked",
    "(Tensor index, SymInt length, bool wraps) -> Tensor",
    _checked,
    lambda index, *_: index.new_empty(index.shape),
)


def check_indices(graph: Graph) -> None:
    """Pass each index in a graph of basic operators through ``checked``."""
    for node in list(graph.nodes):
        for index, axis, wraps in _indices(node):
            indexed: Any = node.args[0]
            value, shape = index.meta["val"], indexed.meta["val"].shape
            if not value.is_cpu or value.dtype not in (torch.int32, torch.int64) or not shape:
                continue
            with graph.inserting_before(node):
                length = shape[axis]
                if not isinstance(length, int):
                    length = graph.call_function(aten.sym_size.int, (indexed, axis))
                    length.meta["val"] = shape[axis]
                safe = graph.call_function(checked, (index, length, wraps))
            with value.fake_mode:
                safe.meta["val"] = checked(value, shape[axis], wraps)
            node.replace_input_with(index, safe)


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
