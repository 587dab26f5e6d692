"""Storing state in the types that ``weights_only=True`` loads."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.nested import MAX_DEPTH

TAG = "__torchpipe__"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def encode(
    value: Any,
    owner: str,
    tensor: Callable[[Tensor], Any] = lambda t: t,
    numbered: Mapping[Tensor, int] | None = None,
    _depth: int = 0,
) -> Any:
    """``value`` in tensors and plain types. Other common types are tagged, so that ``decode`` gives them back.

    Args:
        value: The state.
        owner: Whose it is, for messages.
        tensor: Gives what is stored for a tensor.
        numbered: Tensors that are stored elsewhere. Only their numbers are stored here, in a form that can be a key.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        if numbered and value in numbered:
            return TAG, numbered[value]
        # The safe loader refuses a subclass, such as torchvision's BoundingBoxes. One that wraps others must stay.
        is_label = kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and type(value.detach()) is not Tensor
        return tensor(value.detach().as_subclass(Tensor) if is_label else value.detach())
    if _depth > MAX_DEPTH:
        raise CheckpointError(f"The state of {owner} contains itself. Leave the back reference out of it.")
    inner = functools.partial(encode, owner=owner, tensor=tensor, numbered=numbered, _depth=_depth + 1)

    def tagged(tag: str, content: Any, **more: Any) -> dict[str, Any]:
        return {TAG: tag, "value": content, **more}

    if kind in (np.float64, np.int64, np.bool_, np.str_):
        return value.item()
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject and value.dtype.names is None:
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = value.shape if isinstance(value, np.ndarray) else None
        return tagged("numpy", raw, dtype=value.dtype.str, shape=shape)
    if isinstance(value, Mapping):
        pairs = [(inner(key), inner(item)) for key, item in value.items()]
        try:
            content = dict(pairs)
        except TypeError:  # a key such as a path is tagged, and so is no longer hashable
            return tagged("pairs", pairs)
        factory = getattr(value, "default_factory", None)
        if factory is None:
            return kind(content) if kind in (collections.Counter, collections.OrderedDict) else content
        if factory in _FACTORIES.values():
            return tagged("defaultdict", content, factory=factory.__name__)
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        items = list(value) if _PLAIN.issuperset(map(type, value)) else [inner(item) for item in value]
        if hasattr(value, "_fields"):
            return tagged("namedtuple", items, name=kind.__name__, fields=list(value._fields))
        if isinstance(value, collections.deque):
            return tagged("deque", items, maxlen=value.maxlen)
        if isinstance(value, (set, frozenset)):
            return tagged("set" if isinstance(value, set) else "frozenset", items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, PurePath):
        return tagged("path", str(value))
    if kind is bytes:
        return tagged("bytes", value.hex())
    if kind is range:
        return tagged("range", (value.start, value.stop, value.step))
    if isinstance(value, str):
        return str.__str__(value)[:]
    problem = f"The state of {owner} holds a {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot store."
    if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)):
        raise CheckpointError(problem, "Make it once, in __init__ or reset, and change it in place from then on.")
    raise CheckpointError(
        problem,
        "Keep it to tensors, arrays, numbers, strings and containers of them, or convert it in state_dict and "
        "load_state_dict.",
    )


def storable_part(values: Mapping[str, Any]) -> dict[str, Any]:
    """Logged values without those, such as figures, that cannot be stored."""
    kept = {}
    for name, value in values.items():
        with contextlib.suppress(CheckpointError):
            encode(value, name)
            kept[name] = value
    return kept


def decode(value: Any, tensor: Callable[[dict[str, Any]], Any] | None = None, numbered: Sequence[Tensor] = ()) -> Any:
    """The inverse of ``encode``. ``tensor`` reads a tensor that is stored apart or belongs on a device."""
    inner = functools.partial(decode, tensor=tensor, numbered=numbered)
    kind = type(value)
    if kind is tuple and len(value) == 2 and type(value[0]) is str and value[0] == TAG:
        return numbered[value[1]]
    if kind in (list, tuple):
        return kind(value if _PLAIN.issuperset(map(type, value)) else map(inner, value))
    if not isinstance(value, dict):
        return value
    if TAG not in value:
        return kind({inner(key): inner(item) for key, item in value.items()})
    content = inner(value.get("value"))
    match value[TAG]:
        case "numpy":
            array = np.frombuffer(content.cpu().numpy().tobytes(), value["dtype"])
            return array[0] if value["shape"] is None else array.reshape(value["shape"]).copy()
        case "pairs":
            return dict(content)
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[value["factory"]], content)
        case "namedtuple":
            return named_tuple(value["name"], tuple(value["fields"]))(*content)
        case "deque":
            return collections.deque(content, value["maxlen"])
        case "set":
            return set(content)
        case "frozenset":
            return frozenset(content)
        case "path":
            return Path(content)
        case "bytes":
            return bytes.fromhex(content)
        case "range":
            return range(*content)
        case "shard" | "on device" if tensor is not None:
            return tensor(value)
    raise CheckpointError(f"This checkpoint holds a value of the unknown kind {value[TAG]!r}. Upgrade torchpipe.")


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A named tuple class, made at run time, whose instances still pickle."""
    make: Any = collections.namedtuple
    kind = make(name, fields, rename=True)
    kind.__reduce__ = lambda self: (_build_named_tuple, (name, fields, tuple(self)))
    return kind


def _build_named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return named_tuple(name, fields)(*items)
