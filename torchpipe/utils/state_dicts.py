"""State dicts: recognising the objects that have one, and reading, comparing and encoding their states."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchpipe.utils.errors import CheckpointError
from torchpipe.utils.nested import MAX_DEPTH
from torchpipe.utils.reprs import HasCallRepr
from torchpipe.utils.rng_state import is_generator, set_state_of, state_of

TAG = "__torchpipe__"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class HasState(Protocol):
    """PyTorch's convention for state."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def has_state(value: object) -> TypeGuard[HasState]:
    """Whether ``value`` follows PyTorch's ``state_dict`` convention."""
    if isinstance(value, type):
        return False
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def is_optimizer(value: Any) -> bool:
    return has_state(value) and hasattr(value, "param_groups")


def is_scheduler(value: Any) -> bool:
    return has_state(value) and hasattr(value, "step") and hasattr(value, "optimizer") and not is_optimizer(value)


def is_sharded(value: Any) -> bool:
    """Whether ``value`` is a DTensor, which is sharded across processes."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _with_items(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each attribute, followed by its items if it is a tuple, list or dict, but for items that look like batches."""
    for name, value in attributes.items():
        yield name, value
        items = value.items() if type(value) is dict else enumerate(value) if type(value) in (tuple, list) else ()
        yield from (
            (f"{name}.{key}", item) for key, item in items if type(item) not in (tuple, list, dict, torch.Tensor)
        )


def objects_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that have state of their own, looking one level into tuples, lists and dicts."""
    found = {}
    for name, item in _with_items(attributes):
        if isinstance(item, HasCallRepr):
            continue  # an operator is saved where it runs
        if inspect.ismethod(item):
            item = item.__self__  # as in `... ** swa.update_parameters`
        if has_state(item) or is_generator(item):
            found[name.lstrip("_")] = item
    return found


def schedulers_in(scheduler: Any) -> list[Any]:
    """A scheduler and all schedulers inside it, at any depth."""
    found = [scheduler]
    for outer in found:
        for _, item in _with_items(getattr(outer, "__dict__", {})):
            if is_scheduler(item) and not any(item is known for known in found):
                found.append(item)
    return found


def read_state(holder: Any) -> Any:
    """An object's ``state_dict``, or a random generator's state."""
    return state_of(holder) if is_generator(holder) else holder.state_dict()


def write_state(holder: Any, state: Any) -> None:
    """Load what ``read_state`` returned."""
    if is_generator(holder):
        set_state_of(holder, state)
    else:
        holder.load_state_dict(state)


def is_same(first: Any, second: Any) -> bool:
    """Deep equality of numbers, tensors, arrays and containers. NaN equals NaN, and a list equals its tuple."""
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
    if not isinstance(first, (Tensor, np.ndarray)) and not isinstance(second, (Tensor, np.ndarray)):
        return bool(first == second or (first != first and second != second))
    try:
        if isinstance(first, Tensor) != isinstance(second, Tensor) or first.dtype != second.dtype:
            return False
        if isinstance(first, np.ndarray):
            return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
        first = first.to(second.device)
        if first.layout is not torch.strided:
            one, other = first.to_sparse().coalesce(), second.to_sparse().coalesce()
            return is_same([one.shape, one.indices(), one.values()], [other.shape, other.indices(), other.values()])
        if (is_equal := torch.equal(first, second)) or is_sharded(first) or first.shape != second.shape:
            return is_equal
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    except (AttributeError, RuntimeError, NotImplementedError):  # only one is an array, or it has no values to read
        return False


def encode(
    value: Any,
    owner: str,
    tensor: Callable[[Tensor], Any] = lambda t: t,
    numbered: Mapping[Tensor, int] | None = None,
    _depth: int = 0,
) -> Any:
    """``value`` in the types that ``weights_only=True`` loads. Other common types are tagged for ``decode``.

    Args:
        value: The state.
        owner: The name of its owner, for error messages.
        tensor: Returns what is stored for a tensor.
        numbered: Tensors that are stored elsewhere. Only their numbers are stored here, in a hashable form.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        if numbered and value in numbered:
            return TAG, numbered[value]
        # The safe loader refuses a subclass, such as torchvision's BoundingBoxes. A wrapper subclass has to stay.
        is_plain_subclass = kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and type(value.detach()) is not Tensor
        return tensor(value.detach().as_subclass(Tensor) if is_plain_subclass else value.detach())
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
    """The values that can be stored. Others, such as logged figures, are left out."""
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
