"""What a checkpoint needs of an Epoch."""

from typing import Any

from torchpipe.core.node import Node, Op
from torchpipe.core.plan import Plan
from torchpipe.core.update import Update
from torchpipe.data.cursor import Cursor


class PassNode(Node[Op]):
    """A place that takes the batches of a cursor through a plan of its own."""

    plan: Plan
    cursor: Cursor

    def start_over_from(self, state: dict[str, Any]) -> None:
        """Load a state whose position does not fit the data."""
        raise NotImplementedError

    def drop_pass(self) -> None:
        """Forget all that was gathered in the pass in progress, but not the position in the data."""
        raise NotImplementedError


def drop_window(update: Update) -> None:
    """Forget the micro-batches of an open window, and their gradients."""
    update.end_pass(step=False)
    for parameter in update.parameters():
        parameter.grad = None
