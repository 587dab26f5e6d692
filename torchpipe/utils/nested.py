"""The one way to walk a batch, whatever its nesting."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchpipe.utils.devices import ASYNC_COPY_DEVICES, WITHOUT_FLOAT64
from torchpipe.utils.errors import PipelineError

MAX_DEPTH = 64
_ATOMS = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})
_ONLY_TENSORS = frozenset({Tensor})
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Padded(NamedTuple):
    """A padded batch, and the length of each of its samples."""

    batch: Any
    lengths: Tensor


# torch's recurrent layers and packing read these fields on the host, and refuse them on a device.
_STAYS_ON_HOST = {PackedSequence: "batch_sizes", Padded: "lengths"}


def map_leaves(fn: Callable[[Any], Any], value: Any, _depth: int = 0) -> Any:
    """Apply ``fn`` to all that is not a tuple, list, mapping or dataclass. Containers keep their types.

    A container in which nothing changed is returned itself, not a copy.
    """
    kind = type(value)
    if kind is Tensor or kind in _ATOMS:
        return fn(value)
    if _depth >= MAX_DEPTH:
        raise PipelineError(
            f"This batch is nested more than {MAX_DEPTH} deep, or contains itself. "
            "Flatten it, or drop the back reference, in the dataset or its collate function."
        )
    if kind in _STAYS_ON_HOST and hasattr(fn, "is_for_moving"):
        moving = {name: item for name, item in value._asdict().items() if name != _STAYS_ON_HOST[kind]}
        moved = map_leaves(fn, moving, _depth)
        return value if moved is moving else value._replace(**moved)
    items: Any
    if isinstance(value, (tuple, list)):
        items = value
    elif (parts := value if kind is dict else parts_of(value)) is not None:
        items = parts.values()
    else:
        return fn(value)
    mapped, changed = [], fn is _copy_leaf and isinstance(value, (list, dict))
    for item in items:
        new = fn(item) if type(item) is Tensor else map_leaves(fn, item, _depth + 1)
        mapped.append(new)
        if new is not item:
            changed = True
    return rebuild(value, mapped) if changed else value


def parts_of(value: Any) -> dict[Any, Any] | None:
    """The items of a tuple, list, mapping or dataclass, by their keys. None for any other value."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(type(value)):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return None


def rebuild(like: Any, items: list[Any]) -> Any:
    """A container of the type of ``like``, with the same keys or fields, that holds ``items``."""
    kind: Any = type(like)
    if isinstance(like, list) and kind is not list:  # its constructor may take anything
        same = copy.copy(like)
        same[:] = items
        return same
    if isinstance(like, (tuple, list)):
        return kind(*items) if hasattr(like, "_fields") else kind(items)
    if kind is dict:
        return dict(zip(like, items))
    if isinstance(like, Mapping):
        # Copying keeps attributes such as a tokenizer's encodings, but only these two kinds own their storage after it.
        if isinstance(like, MutableMapping) and (isinstance(like, dict) or hasattr(like, "__copy__")):
            twin = copy.copy(like)
            for key, item in zip(like, items):
                twin[key] = item
            return twin
        try:
            return kind(dict(zip(like, items)))
        except TypeError:
            return kind(**dict(zip(like, items)))
    twin = copy.copy(like)
    for name, item in zip(parts_of(like) or (), items):
        object.__setattr__(twin, name, item)  # frozen dataclasses too
    return twin


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply ``fn`` to every tensor in ``value``."""
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any, walk: Callable[[Callable[[Any], Any], Any], Any] = map_leaves) -> list[Any]:
    """Everything in ``value`` that is not a container, in order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    walk(note, value)
    return found


def tensors(value: Any) -> list[Tensor]:
    """Every tensor in ``value``, in order."""
    if type(value) is tuple and _ONLY_TENSORS.issuperset(map(type, value)):
        return list(value)  # nearly every batch
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_containers(fn: Callable[[Any], Any], value: Any, _depth: int = 0) -> Any:
    """Like ``map_leaves``, for an object's attribute: it opens only tuples, lists and dicts, and only a few deep."""
    if not isinstance(value, (tuple, list, dict)) or _depth > 3:
        return fn(value)
    items = list(value.values() if isinstance(value, dict) else value)
    mapped = [map_containers(fn, item, _depth + 1) for item in items]
    return value if all(map(operator.is_, mapped, items)) else rebuild(value, mapped)


def _detach_leaf(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf


def detach(value: Any) -> Any:
    """``value`` with no tensor attached to a graph."""
    return map_leaves(_detach_leaf, value)


def _copy_leaf(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def copied(value: Any) -> Any:
    """``value`` with copies of its tensors, arrays, lists and dicts, which later in-place changes do not reach."""
    return map_leaves(_copy_leaf, value)


def snapshot(value: Any) -> Any:
    """A copy with no tensor attached to a graph."""
    return copied(detach(value))


def for_moving(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Have ``map_leaves`` keep from ``fn`` the fields that must stay on the CPU."""
    vars(fn)["is_for_moving"] = True
    return fn


def mover(device: torch.device, on_pinned: Callable[[], None] | None = None) -> Callable[[Any], Any]:
    """The function that takes one leaf to ``device``. An object with a ``to`` method moves itself.

    A non-blocking copy reads pinned memory later, when its owner may have filled it again. So such a copy blocks,
    unless the caller passes ``on_pinned``, which is called after the copy is queued and has to see to the waiting.
    """
    # A non-blocking copy to the host could be read before it has arrived.
    non_blocking = device.type in ASYNC_COPY_DEVICES
    dtypes = _NARROWER if device.type in WITHOUT_FLOAT64 else {}  # Python's and NumPy's floats are float64

    @for_moving
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if leaf.device == device:
                return leaf
            if leaf.dtype in dtypes:
                leaf = leaf.to(dtypes[leaf.dtype])
            if not (non_blocking and leaf.is_cpu and leaf.is_pinned()):
                return leaf.to(device, non_blocking=non_blocking)
            copy = leaf.to(device, non_blocking=on_pinned is not None)
            if on_pinned is not None:
                on_pinned()
            return copy
        if type(leaf) not in _ATOMS and callable(getattr(leaf, "to", None)):
            moved = leaf.to(device)
            return leaf if moved is None else moved
        return leaf

    return move


def to_device(value: Any, device: torch.device) -> Any:
    """``value`` with all its tensors on ``device``."""
    return map_leaves(mover(device), value)


def dtype_holding(number: float, dtype: torch.dtype) -> torch.dtype:
    """``dtype``, or a wider one if padding with ``number`` would wrap or round it."""
    if dtype.is_floating_point or dtype.is_complex:
        return dtype
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.float32 if not float(number).is_integer() else dtype if low <= int(number) <= high else torch.int64
