"""The two callable segments of an update: computing the gradients, and applying them.

An ordinary batch reaches their nodes in chain order, among the side branches. A closure and a short last accumulation
have no batch passing through the chain, and call the segments.
"""

import functools
from typing import Any

import torch

from torchpipe.core.node import Node, Role, annotate
from torchpipe.core.protocols import Call
from torchpipe.core.update import Loss, Update, UpdateNode


class GradsSegment:
    """ZeroGrad, the nodes from each Step to its Backward, and Backward. Side branches are not part of it."""

    def __init__(self, update: Update) -> None:
        self._update = update
        self._inputs: dict[Node[Any], Any] = {}

    def record_inputs(self) -> None:
        """Keep each batch's inputs, so that the segment can be called on them. Call it before the plan is bound."""
        backwards = self._update.backwards
        for node in {*(backward.path.nodes[0] for backward in backwards), *backwards}:
            node.wrappers.append(lambda call, node=node: functools.partial(self._record, node, call))  # type: ignore[misc]

    def _record(self, node: Node[Any], call: Call, data: Any) -> Any:
        if not self._update.scope.in_closure:
            self._inputs[node] = data
        return call(data)

    def latest(self) -> list[Loss]:
        """The losses that the chain has backpropagated for this batch."""
        values = {backward: self._inputs[backward] for backward in self._update.backwards}
        return [Loss(value, backward.item_count(value)) for backward, value in values.items()]

    def forget_inputs(self) -> None:
        self._inputs.clear()

    def __call__(self) -> list[Loss]:
        """Compute this batch's gradients again, with the present weights. Nothing is logged or accumulated."""
        update, losses = self._update, []
        outputs: dict[Node[Any], Any] = {}
        with update.scope.closure(), torch.enable_grad():
            for zero_grad in update.zero_grads:
                zero_grad.act_without_input()
            for backward in update.backwards:
                value = self._inputs[backward.path.nodes[0]]
                for node in backward.path.nodes:
                    if node not in outputs:  # several Backwards may share a Step
                        update.scope.node = node
                        outputs[node] = node.call(value)
                    value = outputs[node]
                backward.backpropagate(value)
                losses.append(Loss(value, backward.item_count(value)))
        return losses


class ApplySegment:
    """The nodes of an update that come after its last Backward."""

    def __init__(self, update: Update) -> None:
        self._update = update
        later = [node for node in update.nodes if node.number > update.last_backward]
        self._nodes = [node for node in later if not node.is_read_only or node.condition is update.condition]

    def __call__(self) -> None:
        self._run(self._nodes)

    def before(self, optimize: UpdateNode[Any]) -> None:
        """Run only the nodes that change the gradients before this Optimize, such as ClipGrad."""
        earlier = [node for node in self._nodes if node.number < optimize.number]
        self._run([node for node in earlier if node.role is Role.PRE_STEP and not node.is_read_only])

    def _run(self, nodes: list[UpdateNode[Any]]) -> None:
        for node in nodes:
            self._update.scope.node = node
            try:
                node.act_without_input()
            except Exception as error:
                annotate(error, node)
                raise
