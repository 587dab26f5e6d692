"""Finding and saving the state in datasets and transforms: their ``state_dict``, and the RNGs that they hold."""

import collections
import contextlib
import functools
import inspect
import random
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from torchpipe.data.cache_key import shallow_walk
from torchpipe.data.seeding import StateGroup
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state

T = TypeVar("T")

# The attributes in which torch, torchvision and most other libraries keep wrapped datasets and transforms.
_WRAPPED = ("dataset", "datasets", "transform", "transforms", "target_transform")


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


def _is_rewindable(part: Any) -> bool:
    """Whether the state may be copied before each batch. That of a module can be too large."""
    return not isinstance(part, torch.nn.Module)


def rewindable(found: Mapping[str, Any]) -> StateGroup:
    return StateGroup(filter(_is_rewindable, found.values()))


def only_rngs(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in found.items() if is_generator(part)}


def reachable_rngs(*owners: Any) -> StateGroup:
    """The RNGs that ``owners`` can reach through attributes, closures and globals, except the global RNGs."""
    shared = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return StateGroup(found for found in shallow_walk(owners).generators if not any(found is each for each in shared))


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
