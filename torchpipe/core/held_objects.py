"""The modules, optimizers and other objects with state that a node's operator holds."""

from typing import Any

from torch import nn

from torchpipe.core.node import Node, is_operator
from torchpipe.upgrade.pickles import NODE, RUNNER
from torchpipe.utils.state_dicts import has_state, objects_in


def objects_of(node: Node[Any]) -> dict[str, Any]:
    """The objects that a checkpoint saves for an operator, by name."""
    left_out = (NODE, RUNNER, *node.not_searched)
    attributes = {name: value for name, value in vars(node.live).items() if name not in left_out}
    if node.runs_copy:
        return node.holds | objects_in(attributes)
    if has_state(node.live):
        return dict(node.holds)
    found = node.holds | objects_in(attributes)
    for name, value in attributes.items():
        if is_operator(value):  # an operator that this one calls has no node to save it
            for part in value.__parts__():
                saves_itself = not part.__make_node__().runs_copy and has_state(part)
                inner = {type(part).__name__: part} if saves_itself else objects_in(vars(part))
                found |= {f"{name}.{role}": held for role, held in inner.items()}
    return found


def modules_of(node: Node[Any]) -> list[nn.Module]:
    """The modules that an operator holds. Evaluation puts them in eval mode, and all ranks start with rank 0's."""
    held = list(objects_of(node).values())
    if not node.runs_copy:
        held = [node.live, *held, *objects_in(vars(node.live)).values()]
    return [value for value in held if isinstance(value, nn.Module)]


def attributes_of(node: Node[Any]) -> dict[str, Any]:
    """The attributes in which more objects with state may lie, at any depth."""
    return dict(vars(node.live)) if node.given is None else node.given
