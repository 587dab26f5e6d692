"""Finding the objects with state that no operator names: in closures, partials, containers and modules."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.core.held_objects import attributes_of
from torchpipe.core.node import Node
from torchpipe.core.operation import Operation
from torchpipe.data.feed import Feed
from torchpipe.state import reach
from torchpipe.state.entries import prefix_of
from torchpipe.state.epochs import is_pass
from torchpipe.state.scheduler_states import is_optimizer, is_scheduler
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_built_in, is_users

# A longer container is taken to hold data, and so is whatever lies beyond so many objects.
LONGEST_CONTAINER = 1000
MOST_OBJECTS = 200_000


def search(nodes: Sequence[Node[Any]]) -> Iterator[tuple[str, Any]]:
    """Each generator, parameter and object with a ``state_dict`` that the places reach, with a name for it."""
    return ((name, value) for name, value in everything(nodes, roots_of, opens) if _is_wanted(value))


def everything(
    nodes: Sequence[Node[Any]], roots: Callable[[Node[Any]], list[tuple[str, Any]]], is_opened: Callable[[Any], bool]
) -> Iterator[tuple[str, Any]]:
    """Each object that the places reach from their ``roots``, through objects that are opened, with a name for it."""
    seen = set(map(id, spared(nodes)))
    for node in nodes:
        name = name_of(node)
        found = reach.reachable(roots(node), seen, lambda value: reach.parts(value) if is_opened(value) else ())
        for path, value in itertools.islice(found, MOST_OBJECTS):
            yield name + path, value


def name_of(node: Node[Any]) -> str:
    return prefix_of(node) + type(node.op).__name__


def roots_of(node: Node[Any]) -> list[tuple[str, Any]]:
    """An operator's attributes, and its classes for the global variables that their methods use."""
    attributes = [(f".{name}", value) for name, value in attributes_of(node).items()]
    return [*attributes, *(("", base) for base in type(node.op).__mro__ if is_users(base))]


def spared(nodes: Sequence[Node[Any]]) -> list[Any]:
    """What a checkpoint holds in other ways: the operators, the data and the global generators."""
    operators = [op for node in nodes for op in (node.op, node.live)]
    data = [part for node in nodes if is_pass(node) for part in node.cursor.covered()]
    # `from random import random` leads to these.
    shared = [getattr(function, "__self__", None) for function in (random.random, np.random.rand)]
    return [*operators, *data, *shared, torch.default_generator]


def is_engine(value: Any) -> bool:
    """Whether it is one of torchpipe's own workings, such as a context or a Loop."""
    return is_built_in(type(value)) and not isinstance(value, (Operation, nn.Module))


def opens(value: Any) -> bool:
    """Whether state may lie inside an object, beyond what its own ``state_dict`` gives."""
    if isinstance(value, (dict, *reach.COLLECTIONS)):
        # A set has no order by which its members could be named.
        return 0 < len(value) <= (1 if isinstance(value, (set, frozenset)) else LONGEST_CONTAINER)
    if isinstance(value, Tensor) or is_engine(value):
        return False
    if not has_state(value) or isinstance(value, (Operation, nn.Module)):
        return True
    # A library's state_dict is trusted to be whole, and those of schedulers and optimizers are looked into elsewhere.
    return is_users(type(value)) and not (is_optimizer(value) or is_scheduler(value))


def _is_wanted(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_leaf and (value.requires_grad or isinstance(value, nn.Parameter))
    if isinstance(value, Operation):
        return not value.__make_node__().runs_copy and has_state(value)
    if isinstance(value, nn.Module):
        return not any(parameter.is_meta for parameter in value.parameters())  # torch.func's pattern, with no values
    return is_generator(value) or (has_state(value) and (isinstance(value, Feed) or not is_engine(value)))
