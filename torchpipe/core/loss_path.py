"""The path from a Step to a node that gets its loss, and what that loss is a mean over."""

import itertools
from typing import Any, TypeGuard

from torchpipe.core.item_counts import ItemCount
from torchpipe.core.node import Node, Op, Role, upstream, with_inside
from torchpipe.utils.devices import Device


class ModelNode(Node[Op]):
    """What the engine needs from the node of a Step.

    Attributes:
        wants_graph: Autograd is on in its forward.
        sums_loss: Its criterion has ``reduction="sum"``.
        counts_items: A node downstream asks for the item count of its loss.
        slices: The SlicedStep that runs it, under ``micro_batch``.
        summed_gradients: The SummedGradients that came with its latest output, if that was computed in slices.
    """

    role = Role.STEP
    criterion: Any
    gradient: bool | None
    device: Device | None
    precision: str | None
    wants_graph = sums_loss = counts_items = False
    slices: Any = None
    summed_gradients: Any = None

    def unseen_item_count(self) -> ItemCount | None:
        """The item count of a loss whose graph shows none. None if the batch's size stands for it."""
        raise NotImplementedError


def is_step(node: Node[Any]) -> TypeGuard[ModelNode[Any]]:
    return node.role is Role.STEP


class LossPath:
    """The nodes that make the input of ``target``, from the first Step on.

    Attributes:
        nodes: In running order. The first is a Step, or holds one in a branch. Empty if no Step is upstream.
        steps: The Steps among them, and in their branches.
        step: The Step, if there is exactly one and it is in no branch of these nodes.
        after_step: The nodes between ``step`` and the target.
        is_loss: The target's input was made from that Step's loss alone.
    """

    def __init__(self, target: Node[Any]) -> None:
        self.target = target
        nodes = reversed(list(upstream(target)))
        self.nodes = list(itertools.dropwhile(lambda node: not any(map(is_step, with_inside([node]))), nodes))
        self.steps = list(filter(is_step, with_inside(self.nodes)))
        self.step = self.steps[0] if self.nodes and self.steps == self.nodes[:1] else None
        self.after_step = [] if self.step is None else self.nodes[1:]
        selections = (node.traits.selects for node in self.after_step)
        # Select("loss", ...) only drops some of the other fields.
        first = next(itertools.dropwhile(lambda keys: len(keys) > 1 and keys[0] == "loss", selections), None)
        self.is_loss = first in (("loss",), (0,))

    def selections(self) -> tuple[Any, ...] | None:
        """The keys that lead from the Step's output to the target's input. None if a node does more than select."""
        keys: list[Any] = []
        narrowed: Node[Any] | None = None  # a Select of several keys, from whose result the next one picks
        for node in self.after_step:
            own = node.traits.selects
            if narrowed is not None:
                fields = dict(enumerate(narrowed.traits.selects)) | dict(
                    zip(narrowed.field_names, narrowed.traits.selects)
                )
                if len(own) != 1 or own[0] not in fields:
                    return None
                own = (fields[own[0]],)
            if not own:
                return None
            narrowed = node if len(own) > 1 else None
            keys += own if narrowed is None else ()
        return tuple(keys) if self.step is not None and narrowed is None else None
