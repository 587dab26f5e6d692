"""Which parts of a Step's output the chain reads. The others need not be kept."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchpipe.core.node import Node
from torchpipe.utils.nested import rebuild


def keys_read(step: Node[Any], nodes: Sequence[Node[Any]]) -> tuple[Any, ...] | None:
    """The keys that operators select from a Step's output. None if an operator may read all of it."""
    if step.segment.owner is not None and not step.segment.owner.traits.passes_input:
        return None
    keys: list[Any] = []
    for node in nodes:
        if node.source is step and node.traits.selects:
            keys += node.traits.selects
        elif node.source is step and (node.traits.is_opaque or not node.traits.passes_input or node.reads_input):
            return None
    return tuple(keys)


def only_keys(output: Any, keys: tuple[Any, ...], kept: tuple[str, ...] = ()) -> Any:
    """A tuple, list or mapping with None for each part that neither ``keys`` nor ``kept`` names."""
    if isinstance(output, Mapping):
        names = [(name,) for name in output]
    elif isinstance(output, (tuple, list)):
        fields = getattr(output, "_fields", range(len(output)))
        names = [(name, index, index - len(output)) for index, name in enumerate(fields)]
    else:
        return output
    if not all(any(key in own for own in names) for key in keys):
        return output  # such as a property, which may read any part
    values = output.values() if isinstance(output, Mapping) else output
    is_read = [any(name in keys or name in kept for name in own) for own in names]
    return rebuild(output, [value if read else None for value, read in zip(values, is_read)])
