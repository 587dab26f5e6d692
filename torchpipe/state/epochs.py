"""What a checkpoint needs of an Epoch."""

from typing import Any, TypeGuard

from torchpipe.core.node import Node, Op, Role
from torchpipe.core.plan import Plan


class PassNode(Node[Op]):
    """A place that takes the batches of a cursor through a plan of its own."""

    role = Role.EPOCH
    plan: Plan
    cursor: Any

    def start_over_from(self, state: dict[str, Any]) -> None:
        """Load a state whose position does not fit the data."""
        raise NotImplementedError

    def drop_pass(self) -> None:
        """Forget all that was gathered in the pass in progress, but not the position in the data."""
        raise NotImplementedError


def is_pass(node: Node[Any]) -> TypeGuard[PassNode[Any]]:
    return node.role is Role.EPOCH
