"""``tensor.data = value`` in a trace. A compiled graph can write to its inputs, but cannot give them other memory."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph

from torchpipe.compile import torch_private


def defer_assignments(nodes: Graph, inputs: Sequence[Any]) -> list[int]:
    """Have the trace return each assigned value after its own outputs. Gives the inputs that they are for.

    An assignment to a tensor that has a gradient stays as it is, and the trace is refused later.
    """
    numbers = {node: number for number, node in enumerate(nodes.find_nodes(op="placeholder"))}
    order = {node: position for position, node in enumerate(nodes.nodes)}
    assigned = {}
    for node in nodes.find_nodes(op="call_function", target=torch_private.assign_data or "none"):
        tensor: Any = node.args[0]
        if tensor not in numbers or inputs[numbers[tensor]].requires_grad:
            continue
        with nodes.inserting_before(node):
            value = nodes.call_method("detach", (node.args[1],))
        order[value] = order[node]
        for user in list(tensor.users):
            if order[user] > order[node]:
                user.replace_input_with(tensor, value)
        node.replace_all_uses_with(value)
        nodes.erase_node(node)
        numbers[value] = numbers[tensor]
        assigned[numbers[tensor]] = value
    output: Any = nodes.find_nodes(op="output")[0]
    output.args = ((*output.args[0], *assigned.values()),)
    return list(assigned)


def assign(numbers: list[int], inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """Make the assignments that were deferred, and return the trace's own outputs."""
    for number, value in zip(numbers, outputs[-len(numbers) :]):
        inputs[number].data = value
    return outputs[: -len(numbers)]
