"""Check that indices are in bounds before generated kernels use them.

The kernels check indices too, but an exception in one of their threads would abort the process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchpipe.compile.cpu.op_helpers import aten, define_op
from torchpipe.compile.torch_private.inductor import fake_value, insert_call


def _check_index(index: Tensor, size: int, allows_negative: bool) -> Tensor:
    for end in map(int, index.aminmax() if index.numel() else ()):
        if not -size * allows_negative <= end < size:
            raise IndexError(f"Index {end} is out of bounds for an axis of length {size}. Check labels and token ids.")
    return index.clone(memory_format=torch.contiguous_format)


_SCHEMA = "(Tensor index, SymInt size, bool allows_negative) -> Tensor"
check_index = define_op("check_index", _SCHEMA, _check_index, lambda index, *_: index.new_empty(index.shape))


def insert_index_checks(graph: Graph) -> None:
    """Pass each index tensor in a graph of ATen operators through ``check_index``."""
    for node in list(graph.nodes):
        for index, axis, allows_negative in _indices(node):
            indexed: Any = node.args[0]
            value, shape = fake_value(index), fake_value(indexed).shape
            if not value.is_cpu or value.dtype not in (torch.int32, torch.int64) or not shape:
                continue
            with graph.inserting_before(node):
                size = shape[axis]
                if not isinstance(size, int):
                    size = insert_call(graph, aten.sym_size.int, indexed, axis)
                node.replace_input_with(index, insert_call(graph, check_index, index, size, allows_negative))


def _indices(node: Node) -> Iterator[tuple[Node, int, bool]]:
    """Each index tensor of a node, the axis of the first argument that it indexes, and whether it may be negative."""
    op = getattr(node.target, "overloadpacket", None)
    args: Any = node.args
    if op is aten.embedding:
        yield args[1], 0, False
    elif op in (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce):
        yield args[2], args[1], False
    elif op in (aten.index, aten.index_put):
        indices = [(index, axis, True) for axis, index in enumerate(args[1]) if index is not None]
        # A mask may span several axes. With a mask, Inductor uses torch's own kernel anyway.
        if all(fake_value(index).dtype not in (torch.bool, torch.uint8) for index, _, _ in indices):
            yield from indices
