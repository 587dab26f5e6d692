"""Finding the values that a run changes and that no checkpoint would hold."""

import contextlib
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchpipe.core.node import Node
from torchpipe.data.cursor import data_parts
from torchpipe.diagnose.findings import Finding, listing, name_of, variable_in
from torchpipe.state import reach, search
from torchpipe.state.entries import is_pass
from torchpipe.state.rollback import LARGEST_COPY, Rollback
from torchpipe.state.snapshot import Snapshot
from torchpipe.state.tracked import Tracked
from torchpipe.state.variables import ATOMS, MODULE_ATTRIBUTES
from torchpipe.utils.checksums import checksum, is_plain
from torchpipe.utils.modules import pruning_methods
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_users


class UnsavedValues:
    """Records all values before a dry run. Afterwards it restores what a checkpoint holds, and compares the rest."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        objects = snapshot.objects
        layers = [layer for module in objects.modules().values() for layer in module.modules()]
        self._lazy = {id(layer) for layer in layers if isinstance(layer, LazyModuleMixin)}
        holders: list[Any] = [node for node in snapshot.nodes if node.traits.is_opaque]
        holders += [
            each.value for each in objects.named.values() if type(each) is Tracked and is_users(type(each.value))
        ]
        for layer in layers:
            if type(layer).get_extra_state is not nn.Module.get_extra_state:
                holders += [
                    types.SimpleNamespace(state_dict=layer.get_extra_state, load_state_dict=layer.set_extra_state)
                ]
        # A faulty state_dict restores nothing, and its values are then reported.
        self._saved = Rollback(objects.parameters(), ignore=(Exception,))
        for holder in reversed(holders):
            self._saved.snapshot_state(holder, any_type=True)
        self._before = self._checksums()

    def findings(self) -> Iterator[Finding]:
        with contextlib.suppress(Exception):
            self._snapshot.variables.load_state_dict({})
        self._saved.restore()
        before, after = self._before, self._checksums()
        grown = [key for key, value in after.items() if isinstance(value, _Length) and value > before.get(key, value)]
        changed: dict[str, list[str]] = {}
        for part, path in before | after:
            only_collects = any(part == owner and (path == outer or _is_inside(path, outer)) for owner, outer in grown)
            if before.get((part, path)) != after.get((part, path)) and not only_collects:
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

    def _checksums(self) -> dict[tuple[str, str], Any]:
        """A checksum of each value, by its operator and the path to it."""
        nodes, objects = self._snapshot.nodes, self._snapshot.objects
        weights = [
            value for module in objects.modules().values() for value in module.state_dict(keep_vars=True).values()
        ]
        saved = {id(value) for value in (*weights, *objects.parameters()) if isinstance(value, Tensor)}
        values = [(node, path, value) for node in nodes for path, value in self._roots(node)]
        for node, path, outer in search.walk(nodes, self._roots, self._parts):
            values += [(node, path + step, value) for step, value in self._parts(outer)]
        checksums = ((name_of(node), path, _checksum(value)) for node, path, value in values if id(value) not in saved)
        return {(part, path): each for part, path, each in checksums if each is not None}

    def _roots(self, node: Node[Any]) -> reach.Parts:
        if node.traits.is_opaque:
            return [(step, part) for step, part in self._parts(node.live) if not step.startswith(".__")]
        roots = [(step, part) for step, part in search.roots_of(node) if not step.startswith("._")]
        for data in data_parts(node.op.data) if is_pass(node) else ():
            name = getattr(data, "__name__", type(data).__name__)
            roots += [(f".{name}{step}", part) for step, part in _parts_of_data(data)]
        return roots

    def _parts(self, value: Any) -> reach.Parts:
        parts = search.parts_with_state(value)
        if not isinstance(value, nn.Module):
            return parts
        if id(value) in self._lazy:
            return [(step, part) for step, part in parts if isinstance(part, nn.Module)]
        if not is_users(type(value)):
            # A library's tensors are mostly derived ones, such as a normalised weight or a table of positions.
            return [(step, part) for step, part in parts if isinstance(part, nn.Module) or type(part) in (int, float)]
        left_out = {*MODULE_ATTRIBUTES, *pruning_methods(value)}
        return [(step, part) for step, part in parts if step[1:] not in left_out]


def _parts_of_data(data: Any) -> reach.Parts:
    """A dataset's containers are its samples or a cache, and a resumed run calls ``set_epoch`` again."""
    if is_users(data) and hasattr(data, "__code__"):
        return reach.parts(data)
    if not is_users(data) or has_state(data) or hasattr(data, "set_epoch"):
        return []
    return [(f".{name}", value) for name, value in reach.attributes(data).items() if type(value) in (int, float)]


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith((f"{outer}[", f"{outer}."))


def _checksum(value: Any) -> Any:
    """Equal for equal values. None for an object that is compared by its parts only."""
    if value is None or isinstance(value, ATOMS):
        return repr(value)
    if isinstance(value, Tensor):
        return checksum(value) if is_plain(value) and value.nbytes <= LARGEST_COPY else "a tensor"
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).digest() if value.nbytes <= LARGEST_COPY else "an array"
    return _Length(len(value)) if isinstance(value, (dict, *reach.COLLECTIONS)) else None


class _Length(int):
    """The length of a container. A container that grows only collects values."""
