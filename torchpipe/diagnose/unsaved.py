"""Finding the values that a run changes and that no checkpoint would hold."""

import contextlib
import copy
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchpipe.core.node import Node
from torchpipe.data.cursor import data_parts
from torchpipe.diagnose.findings import Finding, listing, name_of, variable_in
from torchpipe.diagnose.rollback import LARGEST_COPY
from torchpipe.state import reach, search
from torchpipe.state.epochs import is_pass
from torchpipe.state.objects import Objects
from torchpipe.state.tracked import Tracked
from torchpipe.state.variables import Variables
from torchpipe.utils.checksums import checksum, is_plain
from torchpipe.utils.modules import pruning_methods
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_users

Members = list[tuple[str, Any]]

_OF_EVERY_LAYER = {f".{name}" for name in vars(nn.Module())}


class Unsaved:
    """Notes all values before a dry run. After it, what a checkpoint holds is loaded back, and the rest compared."""

    def __init__(self, nodes: Sequence[Node[Any]], objects: Objects, variables: Variables) -> None:
        self._nodes = nodes
        self._objects = objects
        layers = [layer for module in objects.modules().values() for layer in module.modules()]
        self._lazy = {id(layer) for layer in layers if isinstance(layer, LazyModuleMixin)}
        self._loads: list[Callable[[], Any]] = [functools.partial(variables.load_state_dict, {})]
        for node in nodes:
            if node.traits.is_opaque:
                self._note(node.state_dict, node.load_state_dict)
        for tracked in objects.named.values():
            if type(tracked) is Tracked and is_users(type(tracked.value)):
                self._note(tracked.state, tracked.load)
        for layer in layers:
            if type(layer).get_extra_state is not nn.Module.get_extra_state:
                self._note(layer.get_extra_state, layer.set_extra_state)
        self._before = self._picture()

    def _note(self, save: Callable[[], Any], load: Callable[[Any], Any]) -> None:
        # A faulty state_dict restores nothing, and its values are then named.
        with contextlib.suppress(Exception):
            weights = {id(parameter): parameter for parameter in self._objects.parameters()}
            self._loads.append(functools.partial(load, copy.deepcopy(save(), weights)))

    def findings(self) -> Iterator[Finding]:
        for load in self._loads:
            with contextlib.suppress(Exception):
                load()
        after = self._picture()
        collecting: dict[str, list[str]] = {}
        for (part, path), mark in after.items():
            if isinstance(mark, _Length) and mark > self._before.get((part, path), mark):
                collecting.setdefault(part, []).append(path)
        changed: dict[str, list[str]] = {}
        for part, path in self._before | after:
            only_collects = any(path == grown or _is_inside(path, grown) for grown in collecting.get(part, ()))
            if self._before.get((part, path)) != after.get((part, path)) and not only_collects:
                changed.setdefault(part, []).append(path)
        for part, paths in changed.items():
            outermost = [path for path in paths if not any(_is_inside(path, other) for other in paths)]
            names = dict.fromkeys(variable_in(path) or "its container" for path in outermost)
            yield Finding(
                "unsaved",
                part,
                f"The run changes {listing(map(repr, names), most=20)}, which no checkpoint would hold.",
                "If later batches depend on that, keep it in a tp.Stateful operator, a buffer or a state_dict.",
            )

    def _picture(self) -> dict[tuple[str, str], Any]:
        """For each operator and path, what stands for the value there."""
        modules = self._objects.modules().values()
        weights = [value for module in modules for value in module.state_dict(keep_vars=True).values()]
        saved = {id(value) for value in (*weights, *self._objects.parameters()) if isinstance(value, Tensor)}
        seen = set(map(id, search.spared(self._nodes)))
        picture = {}
        for node in self._nodes:
            roots = self._roots(node)
            found = itertools.islice(reach.reachable(roots, seen, self._members), search.MOST_OBJECTS)
            members = ((path + step, member) for path, value in found for step, member in self._members(value))
            for path, value in itertools.chain(roots, members):
                if id(value) not in saved and not isinstance(value, nn.Module) and (mark := _mark(value)) is not None:
                    picture[name_of(node), path] = mark
        return picture

    def _roots(self, node: Node[Any]) -> Members:
        if node.traits.is_opaque:
            own = self._members(node.live)
            return [(step, member) for step, member in own if not step.startswith(".__")]
        roots = [(step, member) for step, member in search.roots_of(node) if not step.startswith("._")]
        if is_pass(node):
            for part in data_parts(node.op.data):
                roots += [(f".{_title(part)}{step}", member) for step, member in _of_data(part)]
        return roots

    def _members(self, value: Any) -> Members:
        if not search.opens(value):
            return []
        members = list(reach.parts(value))
        if not isinstance(value, nn.Module):
            return members
        if id(value) in self._lazy:
            return [(step, member) for step, member in members if isinstance(member, nn.Module)]
        if not is_users(type(value)):
            # A library's tensors are mostly derived ones, such as a normalised weight or a table of positions.
            return [(step, member) for step, member in members if isinstance(member, nn.Module) or _is_number(member)]
        apart = _OF_EVERY_LAYER | {f".{name}" for name in pruning_methods(value)}
        return [(step, member) for step, member in members if step not in apart]


def _of_data(part: Any) -> Members:
    """A dataset's containers are its samples or a cache of them, and what ``set_epoch`` sets comes back with it."""
    if not is_users(part):
        return []
    if hasattr(part, "__code__"):
        return list(reach.parts(part))
    if has_state(part) or hasattr(part, "set_epoch"):
        return []
    return [(f".{name}", value) for name, value in reach.attributes(part).items() if _is_number(value)]


def _title(part: Any) -> str:
    return str(getattr(part, "__name__", type(part).__name__))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith((f"{outer}[", f"{outer}."))


def _mark(value: Any) -> Any:
    """Equal for equal values. None for an object that is no more than its members."""
    if value is None or isinstance(value, (bool, int, float, complex, str, bytes, np.generic)):
        return repr(value)
    if isinstance(value, Tensor):
        return checksum(value) if is_plain(value) and value.nbytes <= LARGEST_COPY else "a tensor"
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).digest() if value.nbytes <= LARGEST_COPY else "an array"
    return _Length(len(value)) if isinstance(value, (dict, *reach.COLLECTIONS)) else None


class _Length(int):
    """That of a container. One that grows only collects values."""
