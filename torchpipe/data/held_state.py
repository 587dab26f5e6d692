"""Finding and saving the state in datasets and transforms: their ``state_dict``, their RNGs and their counters."""

import collections
import contextlib
import functools
import inspect
import operator
import random
import types
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from torchpipe.data.cache_key import shallow_walk
from torchpipe.data.introspection import attribute_use
from torchpipe.data.seeding import StateGroup
from torchpipe.state import reach
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_users

T = TypeVar("T")
_Place = tuple[Any, Any]  # a container and a key, or an object and the name of an attribute

# The attributes in which torch, torchvision and most other libraries keep wrapped datasets and transforms.
_WRAPPED = ("dataset", "datasets", "transform", "transforms", "target_transform")
_CALLED = frozenset({"__getitem__", "__getitems__", "__call__", "forward"})
_NUMBERS = (int, float, np.number)
_LONGEST_CONTAINER = 32  # a longer one holds samples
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

    The code is searched once. Other values that it assigns are left out, since they describe open files and caches.
    """

    def __init__(self, **owners: Any) -> None:
        self._owners = owners
        self._rngs: dict[str, _Place] = {}
        self._counters: dict[str, _Place] = {}
        searched: dict[int, set[str]] = {}
        waiting = [(name, (owners, name), _CALLED, frozenset[str]()) for name in owners]
        for path, place, names, counters in waiting:
            if is_generator(value := _value_at(*place)):
                self._rngs[path] = place
            elif isinstance(value, _NUMBERS):
                if path.rpartition(".")[2] in counters:
                    self._counters[path] = place
            elif id(value) not in searched or not (inspect.isroutine(value) or names <= searched[id(value)]):
                searched.setdefault(id(value), set()).update(names)
                places, names, advanced = _named_in(value, names)
                waiting += [(path + step, inner, names, counters | advanced) for step, inner in places.items()]

    def parts(self) -> dict[str, Any]:
        """The objects whose state is to be saved, by name. The counters are one of them."""
        found = find(**self._owners)
        for name, place in self._rngs.items():
            if is_generator(rng := _value_at(*place)) and not any(
                rng is each for each in (*found.values(), *_GLOBAL_RNGS)
            ):
                found[name] = rng
        return found | ({f"counters of {', '.join(self._owners)}": self} if self._counters else {})

    def state_dict(self) -> dict[str, Any]:
        values = {name: _value_at(*place) for name, place in self._counters.items()}
        return {name: value for name, value in values.items() if isinstance(value, _NUMBERS)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._counters.keys():
            owner, key = self._counters[name]
            if _value_at(owner, key) != state[name]:
                (operator.setitem if isinstance(owner, (dict, list)) else setattr)(owner, key, state[name])


class ByName:
    """Several parts as one, for a group that saves its members by position. An edit may add or remove some."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        return states(self._parts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load(self._parts, state)


def _named_in(value: Any, names: frozenset[str]) -> tuple[dict[str, _Place], frozenset[str], frozenset[str]]:
    """Where code that reads ``names`` gets from ``value``; the names that are read from there; and the counters."""
    places: dict[str, _Place] = {}
    functions, counters = [], frozenset[str]()
    if isinstance(value, (dict, list, tuple)) and not is_users(type(value)):
        keys = value if isinstance(value, dict) else range(len(value))
        places = {
            f"[{key!r}]": (value, key)
            for key in (keys if len(keys) <= _LONGEST_CONTAINER else ())
            if type(key) in (str, int)
        }
    elif isinstance(value, types.FunctionType):
        functions, names = [value], _CALLED
    elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        places, names = {".self": (value, "__self__")}, frozenset([value.__name__])
    elif isinstance(value, functools.partial):
        functions = [value.func] if isinstance(value.func, types.FunctionType) else []
        places = {f".{name}": (value, name) for name in ("func", "args", "keywords")}
    elif reach.is_users_import(value) or not isinstance(value, types.ModuleType):
        own = reach.attributes(value)
        if is_users(type(value)):
            use = attribute_use(type(value), names)
            functions, names = use.functions, _CALLED | use.read
            own |= {name: None for name in sorted(names) if isinstance(getattr(type(value), name, None), _NUMBERS)}
        read = names.union(_WRAPPED, ["_modules", "_format_kwargs"])  # the last has Hugging Face's with_transform
        places = {
            f".{name}": (value, name) for name in own if name in read or (not functions and is_generator(own[name]))
        }
    for function in filter(is_users, functions):
        code, cells = function.__code__, reach.cells(function)
        names |= reach.names_in(code, "LOAD_ATTR", "LOAD_METHOD")
        counters |= reach.counters_in(code)
        places[f".{code.co_name}.defaults"] = function, "__defaults__"
        for name in reach.variables(function):
            places[f".().{name}"] = (cells[name], "cell_contents") if name in cells else (function.__globals__, name)
    return places, names, counters


def _value_at(owner: Any, key: Any) -> Any:
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        return owner[key] if isinstance(owner, (dict, list, tuple)) else getattr(owner, key)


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
