"""The closure of ``optimizer.step``: the chain's own way from the Step to the gradients, run again."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchpipe.core.node import Node, StepNode
from torchpipe.core.process_group import Call
from torchpipe.core.stateful import StatefulNode
from torchpipe.core.update import Role, UpdateNode
from torchpipe.optim.gradients import BackwardNode
from torchpipe.utils.errors import PipelineError


class Closures:
    """Makes a closure for each batch.

    Args:
        optimize: The place of the Optimize.
        reuses_first: The closure's first call gives the loss at hand, whose gradients are there already.
    """

    def __init__(self, optimize: UpdateNode[Any], reuses_first: bool) -> None:
        self.optimize = optimize
        self.update = optimize.updates[0]
        self.reuses_first = reuses_first
        self.backwards = [member for member in self.update.members if isinstance(member, BackwardNode)]
        self.paths = [self._path(backward) for backward in self.backwards]
        self.inputs: dict[Node[Any], Any] = {}

    def _path(self, backward: BackwardNode) -> list[Node[Any]]:
        """The places that lead from the first Step to a Backward."""
        path = list(backward.upstream())[::-1]
        while path and not any(isinstance(inner, StepNode) for inner in (path[0], *path[0].inside())):
            del path[0]
        if not path:
            raise PipelineError(
                f"{self.optimize} needs a closure, and this chain has no Step to run again.", "Add one."
            )
        for node in (inner for outer in path for inner in (outer, *outer.inside())):
            if isinstance(node, StatefulNode) and not node.passes_input:
                raise PipelineError(
                    f"The closure of {self.optimize} would run {node} several times for one batch, and change its "
                    "state each time.",
                    "Move it after Optimize or into a branch of a tp.Split of its own.",
                )
        return path

    def start(self) -> None:
        for node in dict.fromkeys([*(path[0] for path in self.paths), *self.backwards]):
            node.call = functools.partial(self._remember_input, node, node.call)

    def _remember_input(self, node: Node[Any], call: Call, data: Any) -> Any:
        self.inputs[node] = data
        return call(data)

    def for_this_batch(self) -> Callable[[], Any]:
        inputs = self.inputs
        self.inputs = {}
        at_hand = [[inputs.pop(backward) for backward in self.backwards]] if self.reuses_first else []
        return lambda: self._total(at_hand.pop() if at_hand else self._run(inputs))

    def _run(self, inputs: dict[Node[Any], Any]) -> list[Any]:
        scope = self.update.scope
        outputs: dict[Node[Any], Any] = {}
        scope.replaying = True
        try:
            with torch.enable_grad():
                for zero in self.update.zeros:
                    zero.act_without_value()
                for backward, path in zip(self.backwards, self.paths):
                    value = inputs[path[0]]
                    for node in path:
                        if node not in outputs:
                            scope.node = node
                            outputs[node] = node.call(value)
                        value = outputs[node]
                    backward.differentiate(value)
            for member in self.update.members:
                if member.role is Role.GRADIENTS and not member.only_looks and member.number < self.optimize.number:
                    member.act_without_value()
        finally:
            scope.replaying = False
            self.inputs = {}
        return [outputs[path[-1]] for path in self.paths]

    def _total(self, losses: list[Any]) -> Any:
        scope = self.update.scope
        if scope.process_group.size == 1:
            return sum(losses[1:], losses[0]).detach()
        # A line search must see the same loss in every process.
        own = 0.0
        share = 1.0 if self.update.share is None else float(self.update.share)
        if self.update.size and share:
            for backward, loss in zip(self.backwards, losses):
                own += float(loss.detach()) * share / self.update.divisor(backward) / scope.process_group.size
        return torch.tensor(scope.process_group.total(self.optimize.number, own), dtype=losses[0].dtype).squeeze()
