"""The plain values that a run changes in the user's code: counters in closures, flags on layers, and the like."""

import collections
import dis
import functools
import itertools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchpipe.core.node import Node
from torchpipe.state import reach, search
from torchpipe.state.holders import OF_EVERY_LAYER, Array, Container, Count, Holder, Variable
from torchpipe.state.objects import Objects
from torchpipe.utils.checksums import is_plain
from torchpipe.utils.codec import encode
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import layers_of
from torchpipe.utils.nested import leaves, map_containers
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_built_in, is_users

_COLLECTING = ("append", "extend", "add")
_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR")


class Variables:
    """Notes the variables before a run, and saves those that change. An object with a ``state_dict`` saves its own.

    Args:
        places: The run's places.
        objects: Its modules, optimizers and other objects with state.
    """

    def __init__(self, nodes: Sequence[Node[Any]], objects: Objects) -> None:
        self._holders: dict[str, Holder] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        modules = objects.modules()
        found = list(
            search.everything(nodes, _roots_of, lambda value: not _saves_itself(value) and search.opens(value))
        )
        self._known = {id(value): value for _, value in found} | {
            id(each.value): each for each in objects.named.values()
        }
        functions = [value for _, value in found if isinstance(value, types.FunctionType) and is_users(value)]
        uses = [_uses(function.__code__) for function in functions]
        self._read = set().union(*(read for read, _ in uses))
        self._counters = set().union(*(counters for _, counters in uses))

        # A layer's name stays the same whichever operator reaches it first, and inside any wrapper.
        layers = [
            (f"{name}.{prefix}"[:-1], each) for name in modules for prefix, each in layers_of(modules[name]).items()
        ]
        operators = [(search.name_of(node), node.live) for node in nodes if _is_users_own_object(node)]
        done: set[Any] = {
            id(part) for _, value in (*layers, *found) if isinstance(value, nn.Module) for part in _saved_parts(value)
        }
        for name, value in (*layers, *operators, *found):
            if id(value) not in done:
                done.add(id(value))
                for own_name, holder in self._holders_of(name, value, done):
                    self._counts[own_name] += 1
                    self._holders[own_name + f"#{self._counts[own_name]}" * (self._counts[own_name] > 1)] = holder
        self.begin()

    def _holders_of(self, name: str, value: Any, done: set[Any]) -> Iterator[tuple[str, Holder]]:
        if isinstance(value, types.FunctionType):
            assigned = reach.names_in(value.__code__, "STORE_GLOBAL") if is_users(value) else frozenset()
            enclosed = reach.names_in(value.__code__, "STORE_DEREF") if is_users(value) else frozenset()
            for variable in sorted(assigned | enclosed.intersection(value.__code__.co_freevars)):
                holder = Variable(value, variable)
                if (key := (id(holder.cell or value.__globals__), variable)) not in done:
                    done.add(key)
                    yield f"{name}.{variable}", holder
        elif isinstance(value, Tensor):
            if is_plain(value) and not value.requires_grad and not value.is_inference():
                yield name, Array(value)
        elif type(value) is itertools.count:
            yield name, Count(value)
        elif isinstance(value, np.ndarray):
            if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc":
                yield name, Array(value)
        elif isinstance(value, (dict, list, set, collections.deque)):
            # A list that the code only adds to just collects values. One that it also reads is state.
            is_read = isinstance(value, dict) or name.endswith("]") or name.rpartition(".")[2] in self._read
            if is_read and len(value) <= search.LONGEST_CONTAINER:
                yield name, Container(value)
        elif isinstance(value, nn.Module) or (_has_own_variables(value) and not _saves_itself(value)):
            yield name, Holder(value)

    def begin(self) -> None:
        """A run begins."""
        for holder in self._holders.values():
            holder.begin()

    def end(self) -> None:
        """A run has ended. What changes from now on is the script's doing."""
        for holder in self._holders.values():
            holder.changes()

    def state_dict(self) -> dict[str, Any]:
        changes = {name: self._changes(holder) for name, holder in self._holders.items()}
        left_out = {name: self._unstorable(name, values) for name, values in changes.items()}
        incomplete = {id(self._holders[name].owner) for name, keys in left_out.items() if keys}
        state = {}
        for name, values in changes.items():
            holder = self._holders[name]
            if id(holder.owner) in incomplete:
                # A flag or a size may say that the object which is left out is there. Without them it is made again.
                values = {key: values[key] for key in values.keys() - left_out[name] if key in self._counters}
            if values:
                removed = [key for key, value in values.items() if value is Holder.ABSENT]
                state[name] = {"set": {key: values[key] for key in values if key not in removed}, "removed": removed}
        return state

    def _changes(self, holder: Holder) -> dict[Any, Any]:
        if isinstance(holder.owner, dict) and len(holder.owner) > search.LONGEST_CONTAINER:
            return {}  # it has become a cache
        changes = holder.changes()
        # An activation that is kept to be looked at afterwards is no state. A recurrent state is read again.
        unread = [key for key in changes if isinstance(key, str) and key not in self._read]
        activations = {key for key in unread if any(getattr(leaf, "grad_fn", None) for leaf in _leaves(changes[key]))}
        return {key: value for key, value in changes.items() if key not in activations}

    def _unstorable(self, name: str, values: Mapping[Any, Any]) -> set[Any]:
        """The keys of handles and caches, such as an open file. A module that the run has made is refused."""
        keys = set()
        for key, value in values.items():
            for leaf in _leaves(value):
                if (
                    (has_state(leaf) or is_generator(leaf))
                    and id(leaf) not in self._known
                    and not search.is_engine(leaf)
                ):
                    variable = name if name.endswith(f".{key}") else f"{name}.{key}"
                    raise CheckpointError(
                        f"The run has put a new {type(leaf).__name__} in {variable}, which a resume would lack.",
                        "Make it before the Loop, and change it in place, as with load_state_dict.",
                    )
                if isinstance(leaf, Tensor) and leaf.is_leaf and leaf.requires_grad:
                    keys.add(key)
            try:
                encode((key, None if value is Holder.ABSENT else value), name)
            except CheckpointError:
                keys.add(key)
        return keys

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, holder in self._holders.items():
            saved = state.get(name, {"set": {}, "removed": []})
            if holder.originals or name in state:
                holder.load({**dict.fromkeys(saved["removed"], Holder.ABSENT), **saved["set"]})


def _leaves(value: Any) -> list[Any]:
    return leaves(value, map_containers)


def _saves_itself(value: Any) -> bool:
    return has_state(value) and not isinstance(value, nn.Module)


def _roots_of(node: Node[Any]) -> list[tuple[str, Any]]:
    roots = search.roots_of(node)
    return [(path, value) for path, value in roots if callable(value)] if has_state(node.op) else roots


def _is_users_own_object(node: Node[Any]) -> bool:
    """A place that runs a copy of its operator saves what that assigns."""
    return not node.runs_copy and node.traits.is_opaque


def _has_own_variables(value: Any) -> bool:
    return is_users(value) if isinstance(value, type) else reach.is_plain(value) and not is_built_in(type(value))


def _saved_parts(layer: nn.Module) -> Iterator[Any]:
    """torch's own dicts in a layer, and the tensors that are among its weights."""
    yield from (vars(layer).get(name) for name in OF_EVERY_LAYER)
    yield from (each for _, each in layer._parameters.items())
    yield from (each for name, each in layer._buffers.items() if name not in layer._non_persistent_buffers_set)


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The names that code reads, other than for ``append`` or ``len``; and those that it changes with ``+=``."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    read, counters = set(), set()
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        before = steps[max(index - 2, 0) : index]
        is_counted = any(each.argval == "len" for each in before) and following.opname in ("PRECALL", "CALL")
        if step.opname in _LOADS and following.argval not in _COLLECTING and not is_counted:
            read.add(step.argval)
        if step.opname.startswith("STORE_") and any(each.argrepr in ("+=", "-=", "*=", "/=") for each in before):
            counters.add(step.argval)
    for inner in (_uses(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        read |= inner[0]
        counters |= inner[1]
    return read, counters
