"""State that datasets and transforms hold: their ``state_dict``, and the random generators among their attributes."""

import collections
import contextlib
import functools
import inspect
import random
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from torchpipe.data.fingerprint import glance
from torchpipe.data.seeding import Generators
from torchpipe.utils.rng_state import is_generator
from torchpipe.utils.state_dicts import has_state

T = TypeVar("T")

# Where torch, torchvision and most others keep the datasets and transforms that one of them wraps.
_WRAPPED = ("dataset", "datasets", "transform", "transforms", "target_transform")


def parts(**owners: Any) -> dict[str, Any]:
    """The generators and objects with state in ``owners``, under names that are the same in each run."""
    seen: set[int] = set()
    return dict(pair for name, owner in owners.items() for pair in _parts_of(name, owner, seen))


def _parts_of(name: str, value: Any, seen: set[int], may_have_state: bool = True) -> Iterator[tuple[str, Any]]:
    if value is None or id(value) in seen:
        return
    seen.add(id(value))
    if is_generator(value):
        yield name, value
    elif inspect.ismethod(value):
        # The owner's own state_dict may well hold this Feed's.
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


def is_rewindable(part: Any) -> bool:
    """A module's state can be too large to copy for each batch."""
    return not isinstance(part, torch.nn.Module)


def rewindable(found: Mapping[str, Any]) -> Generators:
    return Generators(filter(is_rewindable, found.values()))


def generators_among(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in found.items() if is_generator(part)}


def own_generators(*owners: Any) -> Generators:
    """The generators that ``owners`` can reach by attributes, closures and globals, except the global generators."""
    shared = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return Generators(found for found in glance(owners).generators if not any(found is each for each in shared))


def comparable(found: Mapping[str, Any]) -> dict[str, Generators]:
    """The parts in whose state a change can be seen. One that holds a NaN, say, never equals its own copy."""
    each = {name: Generators([part]) for name, part in found.items() if is_rewindable(part)}
    return {name: part for name, part in each.items() if part.are_at(part.get())}


def states(found: Mapping[str, Any]) -> dict[str, Any]:
    """A module's state is not copied, as in torch."""
    return {
        name: Generators([part]).get()[0] if is_rewindable(part) else part.state_dict() for name, part in found.items()
    }


def load(found: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    names = [name for name in found if name in saved]
    Generators(found[name] for name in names).set([saved[name] for name in names])


def marked(items: Iterator[T], members: Generators, marks: collections.deque[list[Any]]) -> Generator[T, None, None]:
    """``items``, with the members' states from before each appended to ``marks``."""
    marks.append(members.get())
    for item in items:
        yield item
        marks.append(members.get())
    marks.pop()


def unseen(items: Generator[T, None, None], members: Generators) -> Generator[T, None, None]:
    """``items``, for which the members' states move on. Between two items they are as they were."""
    own = None
    with contextlib.closing(items):
        while True:
            with members.borrowed(own):
                item = next(items, None)
                own = members.get()
            if item is None:
                return
            yield item
