"""A Step whose module talks to other processes. It runs through plain ``torch.compile`` and ordinary autograd.

Its graphs are not compared with eager mode, and it has no fallback: either would run collectives on some ranks only.
"""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from torchpipe.compile import stretches, torch_private, traced_counts
from torchpipe.core.item_counts import is_scalar
from torchpipe.core.protocols import Call
from torchpipe.ops.steps import StepNode


def compiled(node: StepNode) -> Call:
    """The function that runs the Step."""

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        if any(is_scalar(each) and each.requires_grad for each in inputs):
            return graph.forward  # it goes on from a loss, and its autograd graph shows what that is a mean over
        scalars = traced_counts.add_counts(graph) if node.counts_items else []
        kernels = torch_private.compile_with_inductor(graph, inputs)
        return lambda *given: traced_counts.note_counts(node.scope, scalars, kernels(*given))

    # Traces are kept with a function's code, so each node has a copy of the function.
    original: Any = stretches.forward
    forward = torch.compile(FunctionType(original.__code__.replace(), original.__globals__), backend=backend)

    def run(data: Any) -> Any:
        # Without autograd, only an eager run shows what a loss is a mean over.
        return node.run_eagerly(data) if node.counts_items and not node.wants_graph else forward(node, data)

    return run
