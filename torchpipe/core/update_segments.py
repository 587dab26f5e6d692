"""The two callable segments of an update: computing the gradients, and applying them.

An ordinary batch reaches their nodes in chain order, among the side branches. A closure, a short last accumulation and
the search for the cause of a NaN have no batch passing through the chain, and call the segments.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torchpipe.core.journal import MicroBatch
from torchpipe.core.node import Node, Role, annotate
from torchpipe.core.update import Update, UpdateNode


class GradsSegment:
    """ZeroGrad, the nodes from each Step to its Backward, and Backward. Side branches are not part of it."""

    def __init__(self, update: Update) -> None:
        self._update = update

    def __call__(self, micro_batch: MicroBatch | None = None) -> list[Any]:
        """Compute this batch's gradients again, with the present weights. Or add those of an earlier micro-batch."""
        update, losses = self._update, []
        if micro_batch is None:
            micro_batch = update.journal.micro_batches[-1]
            for zero_grad in update.zero_grads:
                zero_grad.act_without_input()
        elif micro_batch.weighting is not None:
            micro_batch.rng()
            update.items, update.counted_fraction, update.is_sum = micro_batch.weighting
        with update.scope.closure(), torch.enable_grad():
            for backward, value in zip(update.backwards, self.losses(micro_batch.inputs)):
                backward.backpropagate(value)
                losses.append(value)
        return losses

    def losses(self, inputs: dict[Node[Any], Any]) -> Iterator[Any]:
        """Run the nodes from each Step to its Backward, and yield what that Backward would get."""
        outputs: dict[Node[Any], Any] = {}
        for backward in self._update.backwards:
            value = inputs[backward.path.nodes[0]]
            for node in backward.path.nodes:
                if node not in outputs:  # several Backwards may share a Step
                    self._update.scope.node = node
                    outputs[node] = node.call(value)
                value = outputs[node]
            yield value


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
