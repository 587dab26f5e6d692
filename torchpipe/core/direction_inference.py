"""Working out for each node whether its input improves by falling or by rising, for ``mode="auto"``."""

import functools
from typing import Any

from torchpipe.core.context import Scope
from torchpipe.core.directions import Directions, direction_of, of_entry, under_name
from torchpipe.core.node import SKIP, Branch, Node, Role
from torchpipe.core.protocols import Call
from torchpipe.utils.errors import PipelineError


class DirectionInference:
    """Follows directions down one plan's chain. A stage starts with what the plans before it have logged.

    An opaque operator is assumed to pass its input on, until its first output shows otherwise.

    Attributes:
        unconfirmed: The nodes for which that is assumed, and that have not returned anything yet.
    """

    def __init__(self, root: Branch, scope: Scope, is_stage: bool) -> None:
        self._root = root
        self._scope = scope
        self._is_stage = is_stage
        self._passes_input: dict[Node[Any], bool] = {}
        self.unconfirmed: set[Node[Any]] = set()
        self.infer()

    def infer(self) -> None:
        """Set each node's ``direction``, and the directions of what the chain logs."""
        self._scope.directions.clear()
        self.unconfirmed.clear()
        self._through(self._root, dict(self._scope.run.directions) if self._is_stage else {})

    def _through(self, branch: Branch, known: Directions) -> Directions:
        for node in branch.nodes:
            node.direction = direction_of(known)
            if node.needs_direction and node.direction is None:
                raise PipelineError(
                    f"{node} cannot tell whether a higher value is better.", 'Write mode="max" or mode="min".'
                )
            known = self._of_output(node, known)
        return known

    def _of_output(self, node: Node[Any], known: Directions) -> Directions:
        traits = node.traits
        of_branches = [self._through(branch, {} if traits.is_opaque else known) for branch in node.branches]
        if node.output_directions is not None:
            return node.output_directions
        if node.role is Role.BACKWARD:
            return known or {"": "min"}  # whatever is backpropagated is a loss
        if traits.selects:
            return _selected(known, traits.selects, node.field_names)
        if node.logs is not None:
            logged = under_name(known, node.logs)
            self._scope.directions.update(logged)
            self._scope.run.directions.update(under_name(logged, self._scope.name))
            known = known or of_entry({}, node.logs)
        if traits.passes_input or traits.keeps_direction:
            return known
        if known and traits.is_opaque and self._passes_input.get(node, True):
            self.unconfirmed |= {node} - self._passes_input.keys()
            return known
        return of_branches[0] if traits.returns_branch_output and len(of_branches) == 1 else {}

    def confirming(self, node: Node[Any], call: Call) -> Call:
        """``call``, with a check of the assumption that the node passes its input on."""
        return functools.partial(self._confirm, node, call) if node in self.unconfirmed else call

    def _confirm(self, node: Node[Any], call: Call, data: Any) -> Any:
        output = call(data)
        if node in self.unconfirmed and output is not SKIP:
            self.unconfirmed.remove(node)
            self._passes_input[node] = output is data
            if output is not data:
                self._scope.run.directions.clear()
                for plan in self._scope.run.plans:
                    plan.directions.infer()
        return output


def _selected(known: Directions, keys: tuple[Any, ...], names: tuple[str, ...]) -> Directions:
    picked = [of_entry(known, str(key)) for key in keys]
    if len(picked) == 1:
        return picked[0] or of_entry({}, "".join(names))
    fields = [*zip(map(str, range(len(picked))), picked), *zip(names, picked)]
    return {path: direction for field, inner in fields for path, direction in under_name(inner, field).items()}
