"""Finding and saving the state in datasets and transforms: their ``state_dict``, their RNGs and their counters."""

import collections
import contextlib
import copy
import functools
import inspect
import operator
import random
import types
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from torchpipe.data.cache_key import shallow_walk
from torchpipe.data.introspection import NameUse, methods_from, name_use
from torchpipe.data.seeding import StateGroup, is_same_state
from torchpipe.state import reach
from torchpipe.utils import nested
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_users

T = TypeVar("T")
_Place = tuple[Any, Any]  # a container and a key, or an object and the name of an attribute

# The attributes in which torch, torchvision and most other libraries keep wrapped datasets and transforms.
_WRAPPED = ("dataset", "datasets", "transform", "transforms", "target_transform")
_CALLED = frozenset({"__getitem__", "__getitems__", "__call__", "forward"})
_NUMBERS = (int, float, np.number)
_ARRAYS = (torch.Tensor, np.ndarray)
_CONTAINERS = (dict, list, set, collections.deque)
_LONGEST_CONTAINER = 32  # a longer one holds samples
_UNSET: Any = object()
_GLOBAL_RNGS = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]


def find(**owners: Any) -> dict[str, Any]:
    """Find the RNGs and the objects with a ``state_dict`` in ``owners``, under names that are the same in each run."""
    seen: set[int] = set()
    return dict(pair for name, owner in owners.items() for pair in _parts_of(name, owner, seen))


def _parts_of(name: str, value: Any, seen: set[int], may_have_state: bool = True) -> Iterator[tuple[str, Any]]:
    if value is None or id(value) in seen:
        return
    seen.add(id(value))
    if is_generator(value):
        yield name, value
    elif inspect.ismethod(value):
        # The owner's state_dict is left out, since it may contain this Feed's.
        yield from _parts_of(name, value.__self__, seen, may_have_state=False)
    elif isinstance(value, functools.partial):
        yield from _parts_of(name, value.func, seen)
        for key, item in [*enumerate(value.args), *value.keywords.items()]:
            if is_generator(item):
                yield from _parts_of(f"{name}.{key}", item, seen)
    else:
        if may_have_state and has_state(value) and (not isinstance(value, torch.nn.Module) or value.state_dict()):
            yield name, value
        for key, item in getattr(value, "__dict__", {}).items():
            if key in _WRAPPED and isinstance(item, (list, tuple)) and key.endswith("s"):
                for number, member in enumerate(item):
                    yield from _parts_of(f"{name}.{key}.{number}", member, seen)
            elif key in _WRAPPED or is_generator(item):
                yield from _parts_of(f"{name}.{key}", item, seen)


class LoadingState:
    """What ``find`` gives, and the RNGs and counters that the loading code names in globals, closures and attributes.

    The code is searched once. What else it changes is left out, since caches and open files are made again.
    But code that reads its counter may use it to tell whether they exist. All that such code changes is saved with
    the counter, and a checkpoint refuses what it cannot store. An object with a ``state_dict`` saves its own.
    """

    copies_its_state = True

    def __init__(self, **owners: Any) -> None:
        self._owners = owners
        self._rngs: dict[str, _Place] = {}
        self._variables: dict[str, _Variable] = {}
        found, reading = [], set()
        searched: dict[int, set[str]] = {}
        waiting: list[Any] = [(name, (owners, name), _CALLED, []) for name in owners]
        for path, place, names, uses in waiting:
            if is_generator(value := _value_at(*place)):
                self._rngs[path] = place
                continue
            name = path.rpartition(".")[2]
            found.append((path, place, name, value, uses))
            if isinstance(value, _NUMBERS) or value is _UNSET:
                if any(name in use.counters for use in uses):
                    self._variables[path] = _Variable(place, is_assigned=True, is_changed=False)
                    reading |= {use for use in uses if name.partition("[")[0] in use.read}
            elif id(value) not in searched or not (inspect.isroutine(value) or names <= searched[id(value)]):
                searched.setdefault(id(value), set()).update(names)
                places, names, use = _named_in(value, names)
                uses = [] if has_state(value) and not isinstance(value, torch.nn.Module) else [*uses, use]
                waiting += [(path + step, inner, names, uses) for step, inner in places.items()]
        self.reads_a_counter = bool(reading)
        for path, place, name, value, uses in found:
            for use in reading.intersection(uses):
                # An empty container is there to be filled, if only through an alias.
                is_changed = isinstance(value, (*_CONTAINERS, *_ARRAYS)) and name in use.changed
                is_changed |= isinstance(value, _CONTAINERS) and not value
                if is_changed or name in use.assigned:
                    self._variables[path] = _Variable(place, name in use.assigned, is_changed)

    def parts(self) -> dict[str, Any]:
        """The objects whose state is to be saved, by name. The variables are one of them."""
        found = find(**self._owners)
        for name, place in self._rngs.items():
            if is_generator(rng := _value_at(*place)) and not any(
                rng is each for each in (*found.values(), *_GLOBAL_RNGS)
            ):
                found[name] = rng
        return found | ({f"variables of {', '.join(self._owners)}": self} if self._variables else {})

    def state_dict(self) -> dict[str, Any]:
        return {path: variable.get() for path, variable in self._variables.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path in state.keys() & self._variables.keys():
            self._variables[path].set(state[path])


class _Variable(NamedTuple):
    """A place that loading assigns, or whose value it changes. Its state is ``[value]``, or ``[]`` if it is unset."""

    place: _Place
    is_assigned: bool
    is_changed: bool

    def get(self) -> list[Any]:
        value = _value_at(*self.place)
        return [] if value is _UNSET else [_copied(value) if self.is_changed else value]

    def set(self, state: list[Any]) -> None:
        owner, key = self.place
        now, value = _value_at(owner, key), state[0] if state else _UNSET
        if type(now) is type(value) and is_same_state(now, value):
            return
        value = _copied(value) if self.is_changed else value
        if value is _UNSET:
            (operator.delitem if isinstance(owner, dict) else delattr)(owner, key)
        elif self.is_assigned or getattr(now, "shape", None) != getattr(value, "shape", None):
            (operator.setitem if isinstance(owner, (dict, list)) else setattr)(owner, key, value)
        elif isinstance(now, _ARRAYS):
            now[...] = value
        else:
            now.clear()
            (now.update if isinstance(now, (dict, set)) else now.extend)(value)


def _copied(value: Any) -> Any:
    """Copy containers and arrays. The items of a long container are samples, which are shared."""
    fresh: Any = copy.copy(value) if isinstance(value, _CONTAINERS) else nested.snapshot(value)
    for key in _keys_of(fresh) if isinstance(fresh, (dict, list)) else ():
        fresh[key] = _copied(fresh[key])
    return fresh


def _keys_of(container: Any) -> list[Any]:
    """The keys of a short dict, list or tuple."""
    keys = container if isinstance(container, dict) else range(len(container))
    return list(keys) if len(keys) <= _LONGEST_CONTAINER else []


class ByName:
    """Several parts as one, for a group that saves its members by position. An edit may add or remove some."""

    copies_its_state = True

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        return states(self._parts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load(self._parts, state)


def _named_in(value: Any, names: frozenset[str]) -> tuple[dict[str, _Place], frozenset[str], NameUse]:
    """Where code that reads ``names`` gets from ``value``; the names that are read from there; and that code."""
    places: dict[str, _Place] = {}
    functions = []
    if isinstance(value, (dict, list, tuple)) and not is_users(type(value)):
        places = {f"[{key!r}]": (value, key) for key in _keys_of(value) if type(key) in (str, int)}
    elif isinstance(value, types.FunctionType):
        functions, names = [value], _CALLED
    elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        places, names = {".self": (value, "__self__")}, frozenset([value.__name__])
    elif isinstance(value, functools.partial):
        functions = [value.func] if isinstance(value.func, types.FunctionType) else []
        places = {f".{name}": (value, name) for name in ("func", "args", "keywords")}
    elif reach.is_users_import(value) or not isinstance(value, types.ModuleType):
        own, kind = reach.attributes(value), type(value)
        if is_users(kind):
            use = name_use(functions := methods_from(kind, names))
            names |= _CALLED | use.named
            shared = [name for name in sorted(names) if isinstance(getattr(kind, name, None), _NUMBERS + _CONTAINERS)]
            places = {f".class.{name}": (kind, name) for name in shared}
            own = dict.fromkeys(sorted(use.assigned)) | own
        read = names.union(_WRAPPED, ["_modules", "_format_kwargs"])  # the last has Hugging Face's with_transform
        has_dict = type(getattr(value, "__dict__", None)) is dict and not reach.slots(kind)
        for name in own:
            if name in read or (not functions and is_generator(own[name])):
                places[f".{name}"] = vars(value) if has_dict else value, name  # `getattr` would fall back on the class
    use = name_use(functions := list(filter(is_users, functions)))
    for function in functions:
        cells = reach.cells(function)
        places[f".{function.__code__.co_name}.defaults"] = function, "__defaults__"
        for name in reach.variables(function):
            places[f".().{name}"] = (cells[name], "cell_contents") if name in cells else (function.__globals__, name)
    return places, names | use.named, use


def _value_at(owner: Any, key: Any) -> Any:
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        return owner[key] if isinstance(owner, (dict, list, tuple)) else getattr(owner, key)
    return _UNSET


def _is_rewindable(part: Any) -> bool:
    """Whether the state may be copied before each batch. That of a module can be too large."""
    return not isinstance(part, torch.nn.Module)


def rewindable(found: Mapping[str, Any]) -> StateGroup:
    return StateGroup(filter(_is_rewindable, found.values()))


def only_rngs(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in found.items() if is_generator(part)}


def reachable_rngs(*owners: Any) -> StateGroup:
    """The RNGs that ``owners`` can reach through attributes, closures and globals, except the global RNGs."""
    return StateGroup(
        found for found in shallow_walk(owners).generators if not any(found is each for each in _GLOBAL_RNGS)
    )


def comparable(found: Mapping[str, Any]) -> dict[str, StateGroup]:
    """The parts in which a change can be detected. A state that holds a NaN, say, never equals its own copy."""
    each = {name: StateGroup([part]) for name, part in found.items() if _is_rewindable(part)}
    return {name: part for name, part in each.items() if part.are_at(part.get())}


def states(found: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the state of each part. As in torch, a module's tensors are not copied."""
    return {
        name: StateGroup([part]).get()[0] if _is_rewindable(part) else part.state_dict() for name, part in found.items()
    }


def load(found: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    names = [name for name in found if name in saved]
    StateGroup(found[name] for name in names).set([saved[name] for name in names])


def recording_states(
    items: Iterator[T], members: StateGroup, recorded: collections.deque[list[Any]]
) -> Generator[T, None, None]:
    """Yield ``items``, and append the members' states from before each item to ``recorded``."""
    recorded.append(members.get())
    for item in items:
        yield item
        recorded.append(members.get())
    recorded.pop()


def with_private_state(items: Generator[T, None, None], members: StateGroup) -> Generator[T, None, None]:
    """Yield ``items``, which are made with a private copy of the members' states. Other code sees no change."""
    own = None
    with contextlib.closing(items):
        while True:
            with members.borrowed(own):
                item = next(items, None)
                own = members.get()
            if item is None:
                return
            yield item
