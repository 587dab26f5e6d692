"""Support ``tensor.data = value`` in a trace. A compiled graph can write to an input, but cannot replace its memory."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph

from torchpipe.compile import torch_private


def defer_assignments(graph: Graph, inputs: Sequence[Any]) -> list[int]:
    """Edit the graph to return each assigned value after its outputs. Return the indices of the inputs assigned to.

    An assignment to a tensor that requires a gradient stays in the graph, and later makes the Step fall back to eager.
    """
    indices = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    order = {node: position for position, node in enumerate(graph.nodes)}
    assigned = {}
    for node in graph.find_nodes(op="call_function", target=torch_private.data_assignment_op() or "none"):
        tensor: Any = node.args[0]
        if tensor not in indices or inputs[indices[tensor]].requires_grad:
            continue
        with graph.inserting_before(node):
            value = graph.call_method("detach", (node.args[1],))
        order[value] = order[node]
        for user in list(tensor.users):
            if order[user] > order[node]:
                user.replace_input_with(tensor, value)
        node.replace_all_uses_with(value)
        graph.erase_node(node)
        indices[value] = indices[tensor]
        assigned[indices[tensor]] = value
    output: Any = graph.find_nodes(op="output")[0]
    output.args = ((*output.args[0], *assigned.values()),)
    return list(assigned)


def assign(indices: list[int], inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """Make the deferred assignments, and return the outputs without the assigned values."""
    for index, value in zip(indices, outputs[-len(indices) :]):
        inputs[index].data = value
    return outputs[: -len(indices)]
