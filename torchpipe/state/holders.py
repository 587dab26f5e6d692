"""Reading and writing the variables of a closure, an object, a container or an array, each in the same way."""

import ast
import collections
import contextlib
import itertools
import math
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchpipe.state import reach
from torchpipe.utils.modules import pruning_methods
from torchpipe.utils.nested import snapshot

OF_EVERY_LAYER = frozenset(vars(nn.Module()))
_SMALL = 1 << 16  # elements
_SAMPLED = 1 << 11
_ATOMS = (bool, int, float, complex, str, bytes, np.generic)


class Holder:
    """An object that has variables. It knows which of them a run has changed.

    Attributes:
        originals: For each variable that has changed, its earlier value, or ``ABSENT``.
    """

    ABSENT: Any = object()

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.originals: dict[Any, Any] = {}
        self._before: dict[Any, Any] = {}

    def read(self) -> dict[Any, Any]:
        """The variables, by name."""
        found = reach.attributes(self.owner)
        if isinstance(self.owner, type):
            return {name: value for name, value in found.items() if not name.startswith(("__", "_abc_"))}
        if not isinstance(self.owner, nn.Module):
            return {name: value for name, value in found.items() if not name.startswith("__")}
        found |= {name: self.owner._buffers.get(name) for name in self.owner._non_persistent_buffers_set}
        return {name: found[name] for name in found.keys() - OF_EVERY_LAYER - pruning_methods(self.owner).keys()}

    def write(self, values: Mapping[Any, Any]) -> None:
        """Set variables, and remove those whose value is ``ABSENT``."""
        for name, value in values.items():
            with contextlib.suppress(AttributeError):  # such as a frozen dataclass
                delattr(self.owner, name) if value is self.ABSENT else setattr(self.owner, name, value)

    def begin(self) -> None:
        """A run begins. What has changed since the last one was the script's doing."""
        self._before = self.read()

    def changes(self) -> dict[Any, Any]:
        """The present value of each variable that a run has changed."""
        now = self.read()
        for name in self._names(now):
            before, value = self._before.get(name, self.ABSENT), now.get(name, self.ABSENT)
            if before is not value and not (
                isinstance(value, _ATOMS) and type(value) is type(before) and value == before
            ):
                self.originals.setdefault(name, before)
        return {name: now.get(name, self.ABSENT) for name in self.originals}

    def _names(self, now: dict[Any, Any]) -> Any:
        return now  # an attribute that was deleted, as a lazy layer's hooks are, is deleted again

    def load(self, values: Mapping[Any, Any]) -> None:
        """Go to the state in which a run had changed just these variables."""
        now = self.read()
        self.write({**self.originals, **values})
        self.originals = {name: self.originals.get(name, now.get(name, self.ABSENT)) for name in values}
        self.begin()


class Variable(Holder):
    """One closure variable or global variable that a function assigns."""

    def __init__(self, function: types.FunctionType, name: str) -> None:
        super().__init__(function)
        self.name = name
        self.cell = dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name)

    def read(self) -> dict[Any, Any]:
        with contextlib.suppress(ValueError, KeyError):  # it has no value yet
            return {self.name: self.owner.__globals__[self.name] if self.cell is None else self.cell.cell_contents}
        return {}

    def write(self, values: Mapping[Any, Any]) -> None:
        if (value := values.get(self.name, self.ABSENT)) is self.ABSENT:
            return
        if self.cell is None:
            self.owner.__globals__[self.name] = value
        else:
            self.cell.cell_contents = value


class Container(Holder):
    """A dict, list, deque or set."""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, dict):
            return dict(self.owner)
        return dict.fromkeys(self.owner, True) if isinstance(self.owner, set) else dict(enumerate(self.owner))

    def write(self, values: Mapping[Any, Any]) -> None:
        kept = {key: value for key, value in {**self.read(), **values}.items() if value is not self.ABSENT}
        self.owner.clear()
        if isinstance(self.owner, (list, collections.deque)):
            self.owner.extend(kept[index] for index in sorted(kept))
        else:
            self.owner.update(kept)

    def _names(self, now: dict[Any, Any]) -> Any:
        return {**self._before, **now}


class Count(Holder):
    """An ``itertools.count``. Only its repr shows its position, and it can only be moved forward."""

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


class Array(Holder):
    """A tensor or a NumPy array, which a run may change in place."""

    def begin(self) -> None:
        self._mark = self._marked()
        self._copy = snapshot(self.owner) if math.prod(self.owner.shape) <= _SMALL else self.ABSENT

    def _marked(self) -> Any:
        """A value that differs after a write. NumPy counts none, so a large array is known by a sample."""
        if isinstance(self.owner, Tensor):
            return self.owner._version
        flat, size = self.owner.flat, self.owner.size
        return (
            self.owner.tobytes() if size <= _SMALL else flat[:_SAMPLED].tobytes() + flat[:: size // _SAMPLED].tobytes()
        )

    def read(self) -> dict[Any, Any]:
        return {"values": self.owner}

    def changes(self) -> dict[Any, Any]:
        if self._marked() != self._mark:
            self.originals.setdefault("values", self._copy)
        return self.read() if self.originals else {}

    def write(self, values: Mapping[Any, Any]) -> None:
        value: Any = values.get("values")
        if type(value) is type(self.owner) and value.shape == self.owner.shape:
            with torch.no_grad():
                self.owner[...] = value
