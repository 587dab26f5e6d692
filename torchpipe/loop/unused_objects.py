"""Finding operators that hold another model or optimizer than the Loop trains, as after a skipped notebook cell."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torchpipe.core.node import Node, Role
from torchpipe.core.plan import Plan
from torchpipe.loop.epoch_node import EpochNode
from torchpipe.state import reach
from torchpipe.utils.devices import named_roots
from torchpipe.utils.gradients import parameters_of

_REPAIR = "Build it again from the {} in use. In a notebook, run its cell again."


class UnusedObjects:
    """Compares what each operator holds with what the Loop trains, or may change in any other way."""

    def __init__(self, plans: list[Plan], epochs: list[EpochNode]) -> None:
        self.nodes = [node for plan in plans for node in plan.nodes]
        self.epochs = epochs
        self.optimizers = [each for plan in plans for update in plan.updates for each in update.optimizers()]
        trained = [root for epoch in epochs if epoch.op.train for root in named_roots(epoch.op.module).values()]
        self.trained = set(parameters_of(*trained, *self.optimizers))

    def found(self) -> Iterator[tuple[Node[Any], str, str]]:
        """The node of each such operator, with the problem and its repair."""
        if not self.trained:
            return
        for node in self.nodes:
            module = _module_of(node)
            if module is not None and self._is_stray([module]):
                problem = f"{node} holds a {type(module).__name__} that nothing in this Loop trains."
                yield node, problem, _REPAIR.format("model")
            elif node.role is Role.POST_STEP and self._is_never_stepped(node.subject):
                problem = f"{node} sets the rate of an optimizer that nothing in this Loop steps."
                yield node, problem, _REPAIR.format("optimizer")
        # What is evaluated only once, in AtStart or AtEnd, is a baseline.
        evaluations = [epoch for epoch in self.epochs if not epoch.op.train and epoch.plan.steps and epoch.when is None]
        find_unused_objects = [
            epoch for epoch in evaluations if self._is_stray(list(named_roots(epoch.op.module).values()))
        ]
        # Beside an evaluation of the trained model, that of another is a baseline.
        if len(find_unused_objects) == len(evaluations):
            for epoch in find_unused_objects:
                problem = f"The Epoch {epoch.plan.scope.name!r} evaluates a model that nothing in this Loop trains."
                repair = _REPAIR.format("model") + " If it is a baseline, freeze it with requires_grad_(False)."
                yield epoch, problem, repair

    def _is_stray(self, modules: list[nn.Module]) -> bool:
        """A frozen model is a teacher, an average or a baseline."""
        parameters = parameters_of(*modules)
        if not any(parameter.requires_grad for parameter in parameters) or not self.trained.isdisjoint(parameters):
            return False
        return {each for each in self._reached if isinstance(each, Tensor)}.isdisjoint(parameters)

    def _is_never_stepped(self, optimizer: Any) -> bool:
        """A wrapper shares its groups with the optimizer inside it, or holds that one."""
        if not hasattr(optimizer, "param_groups") or any(optimizer is each for each in self.optimizers):
            return False
        others = [each for each in self._reached if not isinstance(each, type) and hasattr(type(each), "step")]
        groups = [group for each in others for group in getattr(each, "param_groups", ())]
        return not any(own is group for own in optimizer.param_groups for group in groups)

    @functools.cached_property
    def _reached(self) -> list[Any]:
        """All objects that the other operators can reach, and so may change."""
        roots = [epoch.op.module for epoch in self.epochs if epoch.op.train]
        for node in self.nodes:
            is_checked = node.role is Role.POST_STEP and node.subject is not None
            if is_checked or _module_of(node) is not None:
                roots.append(node.holds.get("ema"))
            elif node.role not in (Role.EPOCH, Role.ZERO_GRAD):
                roots += [value for name, value in vars(node.live).items() if name not in node.branch_names]
                roots.append(type(node.op))
        return [found for _, found in reach.reachable((("", root) for root in roots), set(map(id, self.nodes)))]


def _module_of(node: Node[Any]) -> nn.Module | None:
    """The module of an operator that is pointless unless something trains it."""
    return node.subject if isinstance(node.subject, nn.Module) and node.role is not Role.ZERO_GRAD else None
