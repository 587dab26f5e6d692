"""The plain values that a run changes in the user's code: counters in closures, flags on layers, and the like."""

import ast
import collections
import contextlib
import functools
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.core.node import Node
from torchpipe.state import reach, search
from torchpipe.state.entries import full_name, numbered
from torchpipe.state.objects import Objects
from torchpipe.state.rollback import refill
from torchpipe.utils.checksums import is_plain
from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.modules import layers_of, pruning_methods
from torchpipe.utils.nested import leaves, map_containers, snapshot
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import encode, has_state
from torchpipe.utils.torch_private import non_persistent_buffers, own_buffers, own_parameters, tensor_version
from torchpipe.utils.user_code import is_built_in, is_users

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # torch's own
ATOMS = (bool, int, float, complex, str, bytes, np.generic)
_ABSENT: Any = object()  # the value of a variable that does not exist
_SMALL_ARRAY = 1 << 16  # elements
_SAMPLED = 1 << 11


class Variables:
    """Watches the variables that the nodes can reach, and saves those that a run changes.

    An object with a ``state_dict`` is not watched, since it saves its own.
    """

    def __init__(self, nodes: Sequence[Node[Any]], objects: Objects) -> None:
        walk = search.walk(
            nodes, _roots_of, lambda value: () if _saves_itself(value) else search.parts_with_state(value)
        )
        found = [(full_name(node) + search.without_hook_ids(path), value) for node, path, value in walk]
        self._known = {id(value): value for _, value in found}
        self._known |= {id(each.value): each.value for each in objects.named.values()}
        codes = [value.__code__ for _, value in found if isinstance(value, types.FunctionType) and is_users(value)]
        self._read = set().union(*map(_read_by, codes))
        self._counters = set().union(*map(reach.counters_in, codes))
        self._iterators = {name: value for name, value in found if _is_iterator(value)}

        # Layers come first, so that a layer's name does not depend on the operator or the wrapper that reaches it.
        modules = objects.modules()
        layers = [(f"{name}.{path}"[:-1], each) for name in modules for path, each in layers_of(modules[name]).items()]
        # A node that runs a copy of its operator saves the copy's attributes itself.
        operators = [(full_name(node), node.live) for node in nodes if not node.runs_copy and node.traits.is_opaque]
        all_layers = [value for _, value in (*layers, *found) if isinstance(value, nn.Module)]
        done: set[Any] = {id(part) for layer in all_layers for part in _saved_with_weights(layer)}
        counts: collections.Counter[str] = collections.Counter()
        self._watchers: dict[str, _Watcher] = {}
        self._changing: list[_Watcher] = []
        for path, value in (*layers, *operators, *found):
            if id(value) not in done:
                done.add(id(value))
                for name, watcher in self._watchers_of(path, value, done):
                    counts[name] += 1
                    self._watchers[numbered(name, counts[name])] = watcher
        self.begin()

    def _watchers_of(self, name: str, value: Any, done: set[Any]) -> Iterator[tuple[str, "_Watcher"]]:
        if isinstance(value, types.FunctionType):
            cells = reach.cells(value)
            for variable in sorted(_assigned_by(value)):
                if (key := (id(cells.get(variable, value.__globals__)), variable)) not in done:
                    done.add(key)
                    yield f"{name}.{variable}", _FunctionVariable(value, variable)
        elif isinstance(value, Tensor):
            if is_plain(value) and not value.requires_grad and not value.is_inference():
                yield name, _ArrayValues(value)
        elif isinstance(value, np.ndarray):
            if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc":
                yield name, _ArrayValues(value)
        elif type(value) is itertools.count:
            yield name, _CountPosition(value)
        elif isinstance(value, (dict, list, set, collections.deque)):
            # A list that the code only appends to just collects values. A list that the code also reads is state.
            if (isinstance(value, dict) or self._is_read(name)) and len(value) <= reach.LONGEST_CONTAINER:
                yield name, _Items(value)
        elif isinstance(value, nn.Module):
            yield name, _LayerAttributes(value)
        elif isinstance(value, getattr(sys.modules.get("omegaconf"), "DictConfig", ())):
            yield name, _ConfigValues(value)
        elif reach.is_users_import(value) or (_is_users_object(value) and not _saves_itself(value)):
            yield name, _Watcher(value)

    def _is_read(self, name: str) -> bool:
        return name.endswith("]") or name.rpartition(".")[2] in self._read

    def begin(self) -> None:
        """A run begins. What has changed since the last run was changed by the script, and is not saved."""
        for watcher in self._watchers.values():
            watcher.begin()

    def end(self) -> None:
        """A run has ended. Record what it has changed, before the script can change more."""
        for watcher in self._watchers.values():
            watcher.changes()

    def mark(self, searches: bool) -> Callable[[], None] | None:
        """The function that puts back the variables that are known to change, if any. ``searches``: look for more."""
        if searches:
            self.end()
            self._changing = [each for each in self._watchers.values() if each.originals and each.is_small]
        marked = [(watcher, watcher.copy_of_changes()) for watcher in self._changing]

        def restore() -> None:
            for watcher, values in marked:
                watcher.changes()
                watcher.load(values)

        return restore if marked else None

    def state_dict(self) -> dict[str, Any]:
        for name, iterator in self._iterators.items():
            self._check_iterator(name, iterator)
        changes = {name: self._changes(watcher) for name, watcher in self._watchers.items()}
        left_out = {name: self._unstorable(name, values) for name, values in changes.items()}
        incomplete = {id(self._watchers[name].owner) for name, keys in left_out.items() if keys}
        state = {}
        for name, values in changes.items():
            if id(self._watchers[name].owner) in incomplete:
                # A flag such as `is_open` may say that the left-out object exists. Without the flag it is made again.
                values = {key: values[key] for key in values.keys() - left_out[name] if key in self._counters}
            if values:
                removed = [key for key, value in values.items() if value is _ABSENT]
                state[name] = {"set": {key: values[key] for key in values if key not in removed}, "removed": removed}
        return state

    def _changes(self, watcher: "_Watcher") -> dict[Any, Any]:
        if isinstance(watcher.owner, dict) and len(watcher.owner) > reach.LONGEST_CONTAINER:
            return {}  # it has become a cache
        changes = watcher.changes()
        # An activation that is only kept for inspection is no state. A recurrent state is read again.
        for key in [key for key in changes if isinstance(key, str) and key not in self._read]:
            if any(getattr(leaf, "grad_fn", None) for leaf in leaves(changes[key], map_containers)):
                del changes[key]
        return changes

    def _unstorable(self, name: str, values: Mapping[Any, Any]) -> set[Any]:
        """The keys of handles and caches, such as an open file. Raises for a module that the run has made."""
        keys = set()
        for key, value in values.items():
            variable = name if name.endswith(f".{key}") else f"{name}.{key}"
            for leaf in leaves(value, map_containers):
                if _is_iterator(leaf):
                    self._check_iterator(variable, leaf)
                is_new = (has_state(leaf) or is_generator(leaf)) and id(leaf) not in self._known
                if is_new and not search.is_engine(leaf):
                    raise CheckpointError(
                        f"The run has put a new {type(leaf).__name__} in {variable}, which a resume would lack.",
                        "Make it before the Loop, and change it in place, as with load_state_dict.",
                    )
                if isinstance(leaf, Tensor) and leaf.is_leaf and leaf.requires_grad:
                    keys.add(key)
            try:
                encode((key, None if value is _ABSENT else value), name)
            except CheckpointError:
                keys.add(key)
        return keys

    def _check_iterator(self, name: str, iterator: Any) -> None:
        """Raise for an iterator that the code reads, unless it has no position or takes it from a saved object."""
        if isinstance(iterator, types.GeneratorType):
            if (frame := iterator.gi_frame) is None:
                return
            code = frame.f_code
            held = [*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
            if any(has_state(each) and isinstance(each, Iterable) and id(each) in self._known for each in held):
                return
            loops = reach.names_in(code, "FOR_ITER", "SEND") or reach.counters_in(code, with_locals=True)
            if not loops and not any(_is_iterator(each) or is_generator(each) for each in held):
                return
        if self._is_read(name):
            raise CheckpointError(
                f"{name} is an iterator ({type(iterator).__name__}), which a resume would start over.",
                'Give the Epoch all its data, as tp.Feed({"first": feed, "second": other}), or index a list by '
                "tp.context().step, or keep the iterator in an object with a state_dict.",
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, watcher in self._watchers.items():
            if name in state:
                watcher.load(dict.fromkeys(state[name]["removed"], _ABSENT) | state[name]["set"])
            elif watcher.originals:
                watcher.load({})


class _Watcher:
    """Finds which variables of ``owner`` a run has changed. This base class watches its attributes.

    Attributes:
        originals: The earlier value of each variable that has changed.
    """

    is_small = True  # it can be copied before each batch
    by_value: tuple[type, ...] = ATOMS  # other values have changed if they are other objects
    sees_removals = False  # a deleted attribute, such as a lazy layer's hook, is deleted again after a resume

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.originals: dict[Any, Any] = {}
        self._before: dict[Any, Any] = {}
        self._has_slots = bool(reach.slots(type(owner)))

    def _attributes(self) -> dict[str, Any]:
        return reach.attributes(self.owner) if self._has_slots else dict(getattr(self.owner, "__dict__", {}))

    def read(self) -> dict[Any, Any]:
        """The variables, by name."""
        hidden = ("__", "_abc_") if isinstance(self.owner, type) else "__"
        return {name: value for name, value in self._attributes().items() if not name.startswith(hidden)}

    def write(self, values: Mapping[Any, Any]) -> None:
        """Set variables, and remove those whose value is ``_ABSENT``."""
        for name, value in values.items():
            with contextlib.suppress(AttributeError):  # such as a frozen dataclass
                delattr(self.owner, name) if value is _ABSENT else setattr(self.owner, name, value)

    def begin(self) -> None:
        self._before = self.read()

    def changes(self) -> dict[Any, Any]:
        """The present value of each variable that a run has changed."""
        now = self.read()
        for name in self._before | now if self.sees_removals else now:
            before, value = self._before.get(name, _ABSENT), now.get(name, _ABSENT)
            if not (
                before is value
                or (isinstance(value, self.by_value) and type(value) is type(before) and value == before)
            ):
                self.originals.setdefault(name, before)
        return {name: now.get(name, _ABSENT) for name in self.originals}

    def copy_of_changes(self) -> dict[Any, Any]:
        return self.changes()

    def load(self, values: Mapping[Any, Any]) -> None:
        """Set these variables, and give all others their original values."""
        now = self.read()
        self.write({**self.originals, **values})
        self.originals = {name: self.originals.get(name, now.get(name, _ABSENT)) for name in values}
        self.begin()


class _LayerAttributes(_Watcher):
    """A layer's own attributes, and the buffers that its ``state_dict`` leaves out."""

    def read(self) -> dict[Any, Any]:
        layer = self.owner
        found = self._attributes() | {name: own_buffers(layer).get(name) for name in non_persistent_buffers(layer)}
        return {name: found[name] for name in found.keys() - MODULE_ATTRIBUTES - pruning_methods(layer).keys()}


class _FunctionVariable(_Watcher):
    """One closure variable or global variable that a function assigns."""

    def __init__(self, function: types.FunctionType, name: str) -> None:
        super().__init__(function)
        self.name = name

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in reach.variables(self.owner).items() if name == self.name}

    def write(self, values: Mapping[Any, Any]) -> None:
        reach.set_variables(self.owner, {name: value for name, value in values.items() if value is not _ABSENT})


class _Items(_Watcher):
    """The items of a dict, list, deque or set."""

    sees_removals = True

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, dict):
            return dict(self.owner)
        return dict.fromkeys(self.owner, True) if isinstance(self.owner, set) else dict(enumerate(self.owner))

    def write(self, values: Mapping[Any, Any]) -> None:
        items = {key: value for key, value in {**self.read(), **values}.items() if value is not _ABSENT}
        if isinstance(self.owner, (list, collections.deque)):
            refill(self.owner, [items[index] for index in sorted(items)])
        else:
            refill(self.owner, list(items) if isinstance(self.owner, set) else items)


class _ConfigValues(_Watcher):
    """The values of an OmegaConf, by their keys from the top. Interpolations stay unresolved."""

    by_value = (*ATOMS, list)

    def read(self) -> dict[Any, Any]:
        found, waiting = {}, [((), self.owner)]
        for keys, node in waiting:
            own = vars(node)  # `to_container` is too slow to be called before each batch
            if isinstance(content := own.get("_content", own.get("_val")), dict):
                waiting += [((*keys, key), inner) for key, inner in content.items()]  # type: ignore[misc]
            else:
                found[keys] = (
                    sys.modules["omegaconf"].OmegaConf.to_container(node) if type(content) is list else content
                )
        return found

    def write(self, values: Mapping[Any, Any]) -> None:
        library = sys.modules["omegaconf"]
        with library.open_dict(self.owner), library.read_write(self.owner):
            for keys, value in values.items():
                if value is not _ABSENT:
                    self.owner.merge_with(functools.reduce(lambda inner, key: {key: inner}, reversed(keys), value))


class _CountPosition(_Watcher):
    """The position of an ``itertools.count``. Only its repr shows that, and it can only be moved forward."""

    def read(self) -> dict[Any, Any]:
        return {"next": self._next_and_step()[0]}

    def write(self, values: Mapping[Any, Any]) -> None:
        now, step = self._next_and_step()
        distance = round((values.get("next", now) - now) / step) if step else 0
        collections.deque(itertools.islice(self.owner, max(distance, 0)), maxlen=0)

    def _next_and_step(self) -> list[Any]:
        with contextlib.suppress(ValueError, SyntaxError):  # it counts in another type, such as Fraction
            return [*ast.literal_eval(f"[{repr(self.owner).removeprefix('count(')[:-1]}]"), 1][:2]
        return [0, 0]


class _ArrayValues(_Watcher):
    """The values of a tensor or a NumPy array, which a run may change in place."""

    def begin(self) -> None:
        self._version = self._present_version()
        self.is_small = math.prod(self.owner.shape) <= _SMALL_ARRAY
        self._copy = snapshot(self.owner) if self.is_small else _ABSENT

    def copy_of_changes(self) -> dict[Any, Any]:
        return dict(snapshot(self.changes()))

    def _present_version(self) -> Any:
        """A value that differs after a write. NumPy does not count writes, so its bytes are compared, or a sample."""
        array = self.owner
        if isinstance(array, Tensor):
            return tensor_version(array)
        if array.size <= _SMALL_ARRAY:
            return array.tobytes()
        return array.flat[:_SAMPLED].tobytes() + array.flat[:: array.size // _SAMPLED].tobytes()

    def read(self) -> dict[Any, Any]:
        return {"values": self.owner}

    def changes(self) -> dict[Any, Any]:
        if self._present_version() != self._version:
            self.originals.setdefault("values", self._copy)
        return self.read() if self.originals else {}

    def write(self, values: Mapping[Any, Any]) -> None:
        value: Any = values.get("values")
        if type(value) is type(self.owner) and value.shape == self.owner.shape:
            with torch.no_grad():
                self.owner[...] = value


def _saves_itself(value: Any) -> bool:
    return has_state(value) and not isinstance(value, nn.Module)


def _is_iterator(value: Any) -> bool:
    """Whether it is one of Python's or a DataLoader's iterators, with a position that is not watched."""
    is_opaque = type(value).__module__ in ("builtins", "itertools", "torch.utils.data.dataloader")
    return is_opaque and isinstance(value, Iterator) and type(value) not in (itertools.count, itertools.repeat)


def _roots_of(node: Node[Any]) -> reach.Parts:
    roots = search.roots_of(node)
    return [(path, value) for path, value in roots if callable(value)] if has_state(node.op) else roots


def _is_users_object(value: Any) -> bool:
    return is_users(value) if isinstance(value, type) else reach.is_transparent(value) and not is_built_in(type(value))


def _saved_with_weights(layer: nn.Module) -> Iterator[Any]:
    """torch's own dicts in a layer, and the tensors in its ``state_dict``."""
    yield from (vars(layer).get(name) for name in MODULE_ATTRIBUTES)
    yield from own_parameters(layer).values()
    yield from (each for name, each in own_buffers(layer).items() if name not in non_persistent_buffers(layer))


def _assigned_by(function: types.FunctionType) -> frozenset[str]:
    """The global variables and closure variables that a function of the user's assigns."""
    if not is_users(function):
        return frozenset()
    code = function.__code__
    return reach.names_in(code, "STORE_GLOBAL") | reach.names_in(code, "STORE_DEREF").intersection(code.co_freevars)


@functools.lru_cache(maxsize=4096)
def _read_by(code: types.CodeType) -> set[str]:
    """The names that code reads, other than for ``append`` or ``len``."""
    steps = list(reach.instructions(code))
    read = set()
    for index, (step, following) in enumerate(itertools.pairwise(steps)):
        before = steps[max(index - 2, 0) : index]
        is_for_len = any(each.argval == "len" for each in before) and following.opname in ("PRECALL", "CALL")
        is_for_append = following.argval in ("append", "extend", "add")
        if step.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR") and not is_for_append and not is_for_len:
            read.add(step.argval)
    return read
