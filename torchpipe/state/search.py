"""Finding objects with state that no operator holds directly: in closures, partials, containers and modules."""

import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.core.held_objects import attributes_of
from torchpipe.core.node import Node
from torchpipe.core.operation import Operation
from torchpipe.state import reach
from torchpipe.state.entries import full_name, is_pass
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state, is_optimizer, is_scheduler
from torchpipe.utils.user_code import is_built_in, is_users

MOST_OBJECTS = 200_000  # whatever lies beyond them is taken to be data


def objects_with_state(nodes: Sequence[Node[Any]]) -> Iterator[tuple[str, Any]]:
    """Each random generator, parameter and object with a ``state_dict`` that the nodes reach, with a name for it."""
    feeds = tuple(node.feed_class for node in nodes if is_pass(node))
    for node, path, value in walk(nodes):
        if isinstance(value, feeds) or _is_saved(value):
            yield full_name(node) + path, value


def roots_of(node: Node[Any]) -> reach.Parts:
    """An operator's attributes, and its classes for the global variables that their methods use."""
    attributes = [(f".{name}", value) for name, value in attributes_of(node).items()]
    return [*attributes, *(("", base) for base in type(node.op).__mro__ if is_users(base))]


def without_hook_ids(path: str) -> str:
    """torch numbers the hooks of the whole process, so a hook's number depends on what has run before."""
    return re.sub(r"_hooks\[\d+\]", "_hooks", path)


def is_engine(value: Any) -> bool:
    """Whether an object is part of torchpipe's machinery, such as a context or a Loop."""
    return is_built_in(type(value)) and not isinstance(value, (Operation, nn.Module))


def parts_with_state(value: Any) -> reach.Parts:
    """An object's parts, if they may hold state that its own ``state_dict`` lacks."""
    if isinstance(value, (dict, *reach.COLLECTIONS)):
        # A set has no order by which its members could be named.
        is_searched = 0 < len(value) <= (1 if isinstance(value, (set, frozenset)) else reach.LONGEST_CONTAINER)
    elif isinstance(value, Tensor) or is_engine(value):
        is_searched = False
    elif has_state(value) and not isinstance(value, (Operation, nn.Module)):
        # A library's state_dict is trusted to be complete. `storable_state` looks into schedulers and optimizers.
        is_searched = is_users(type(value)) and not (is_optimizer(value) or is_scheduler(value))
    else:
        is_searched = True
    return reach.parts(value) if is_searched else ()


def walk(
    nodes: Sequence[Node[Any]],
    roots: Callable[[Node[Any]], reach.Parts] = roots_of,
    follow: Callable[[Any], reach.Parts] = parts_with_state,
) -> Iterator[tuple[Node[Any], str, Any]]:
    """Each object that is reachable from the nodes' ``roots``, with the first node that reaches it and the path.

    What a checkpoint saves in other ways is skipped: the operators, the data and the global random generators.
    """
    operators = [op for node in nodes for op in (node.op, node.live)]
    data = [part for node in nodes if is_pass(node) for part in node.cursor.covered()]
    # `from random import random` leads to these.
    generators = [getattr(function, "__self__", None) for function in (random.random, np.random.rand)]
    seen = set(map(id, [*operators, *data, *generators, torch.default_generator]))
    for node in nodes:
        for path, value in itertools.islice(reach.reachable(roots(node), seen, follow), MOST_OBJECTS):
            yield node, path, value


def _is_saved(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_leaf and (value.requires_grad or isinstance(value, nn.Parameter))
    if isinstance(value, Operation):
        return not value.__make_node__().runs_copy and has_state(value)
    if isinstance(value, nn.Module):
        return not any(parameter.is_meta for parameter in value.parameters())  # a meta module, as for torch.func
    return is_generator(value) or (has_state(value) and not is_engine(value))
