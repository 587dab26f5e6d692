"""Whether a Step's loss goes straight to one Backward, so that its gradients can be computed along with it."""

from collections.abc import Sequence
from typing import Any

from torchpipe.core.node import Node, Role
from torchpipe.core.update import is_backward


class DirectLoss:
    """The way from a Step to the Backwards that it feeds.

    Attributes:
        backwards: Those Backwards.
        selects: The keys that lead from the Step's output to the loss. None unless one plain Backward always gets it.
        between: The nodes that run between the Step and that Backward.
    """

    def __init__(self, step: Node[Any], nodes: Sequence[Node[Any]]) -> None:
        self.backwards = [node for node in filter(is_backward, nodes) if step in node.path.steps]
        self.selects: tuple[Any, ...] | None = None
        self.between: Sequence[Node[Any]] = ()
        self._zero_grads = []
        if len(self.backwards) != 1:
            return
        (backward,) = self.backwards
        self.between = nodes[step.number + 1 : backward.number]
        is_plain = backward.op.gradient is None and not (backward.op.create_graph or backward.retains_graph)
        is_next = not any(node.role in (Role.STEP, Role.BACKWARD, Role.OPTIMIZE, Role.SCALER) for node in self.between)
        if is_plain and is_next and backward.condition is step.condition:
            self.selects = backward.path.selections()
        zero_grads = backward.updates[0].zero_grads
        self._zero_grads = [zero for zero in zero_grads if zero in self.between and zero.condition is step.condition]

    def clear_gradients(self) -> None:
        """Run the ZeroGrads before Backward now, or two sets of gradients would be held at once."""
        for zero in self._zero_grads:
            if not (zero.scope.in_closure or zero.scope.in_slices):
                zero.act_without_input()
