"""The states of schedulers and optimizers, which hold functions, configurations and one another beside numbers."""

import collections
import contextlib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from torchpipe.utils.codec import encode
from torchpipe.utils.errors import CheckpointError, warn
from torchpipe.utils.nested import MAX_DEPTH, rebuild
from torchpipe.utils.rng_state import is_generator, set_state_of, state_of
from torchpipe.utils.state_dicts import has_state

_AS_BUILT = "__torchpipe_as_built__"  # stands for a value that the script provides again
_INNER = "__torchpipe_inner__"  # the key of a held object's own state
_FIRST_USES = "__torchpipe_first_uses__"  # for each group of a LambdaLR, the first that has the same function
_CONTAINERS = (dict, list, tuple, collections.OrderedDict, collections.Counter, collections.defaultdict)
_MISSING: Any = object()


def is_optimizer(value: Any) -> bool:
    return has_state(value) and hasattr(value, "param_groups")


def is_scheduler(value: Any) -> bool:
    return has_state(value) and hasattr(value, "step") and hasattr(value, "optimizer") and not is_optimizer(value)


def schedulers_in(scheduler: Any) -> list[Any]:
    """A scheduler and all that it holds, at any depth."""
    found = [scheduler]
    for outer in found:
        for value in getattr(outer, "__dict__", {}).values():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            found += [item for item in items if is_scheduler(item) and not any(item is known for known in found)]
    return found


def storable_state(holder: Any, _outer: tuple[Any, ...] = ()) -> Any:
    """``holder.state_dict()`` in types that a checkpoint can store."""
    state = _stored(holder.state_dict(), (*_outer, holder))
    if isinstance(functions := getattr(holder, "lr_lambdas", None), list) and isinstance(state, dict):
        state[_FIRST_USES] = list(map(functions.index, functions))
    return state


def provided_by_script(holder: Any) -> set[Any]:
    """Where a new scheduler or optimizer holds functions and other objects, which each launch builds again."""
    return set(_objects_in(storable_state(holder)))


def restorable_state(holder: Any, provided: set[Any]) -> Any:
    """``storable_state``, or an error if the run has added an object that a resume would not have."""
    state = storable_state(holder)
    for path in _objects_in(state):
        if path not in provided:
            what = f"a new function for group {path[-1]}" if _FIRST_USES in path else f"an object under {path[-1]!r}"
            raise CheckpointError(
                f"The run has given its {type(holder).__name__} {what}, which no checkpoint can store.",
                "Give it that from the start. A parameter group can wait there with its parameters frozen.",
            )
    return state


def _objects_in(state: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The path of each stand-in. The items of a list share one, since such lists grow with the parameter groups."""
    if type(state) is str and state == _AS_BUILT:
        yield path
    elif isinstance(state, dict):
        yield from [path] * (_INNER in state)
        yield from ((*path, _FIRST_USES, group) for group in set(state.get(_FIRST_USES, ())))
        for key, item in state.items():
            yield from _objects_in(item, (*path, key))
    elif type(state) in (list, tuple):
        for item in state:
            yield from _objects_in(item, path)


def _stored(value: Any, holders: tuple[Any, ...], depth: int = 0) -> Any:
    if isinstance(value, (Tensor, str, bytes, int, float, range)) or value is None or depth > MAX_DEPTH:
        return value
    if isinstance(value, nn.Module) or is_optimizer(value) or any(value is holder for holder in holders):
        return _AS_BUILT  # these are saved on their own
    if is_generator(value):
        return {_INNER: state_of(value)}
    if is_scheduler(value) or (has_state(value) and not is_optimizer(holders[0])):
        return {_INNER: storable_state(value, holders)}
    if isinstance(value, Mapping):
        content = {key: _stored(item, holders, depth + 1) for key, item in value.items()}
        return _like(value, content)
    if isinstance(value, Sequence) and not isinstance(value, collections.deque):
        items = [_stored(item, holders, depth + 1) for item in value]
        return rebuild(value, items) if type(value) is tuple or hasattr(value, "_fields") else items
    try:
        encode(value, "")
    except CheckpointError:
        # What an optimizer keeps for its parameters does not come back by building it, so that stays an error.
        return _AS_BUILT if callable(value) or not is_optimizer(holders[0]) else value
    return value


def _like(mapping: Mapping[Any, Any], content: dict[Any, Any]) -> Any:
    if type(mapping) is collections.defaultdict:
        return collections.defaultdict(mapping.default_factory, content)
    kind: Any = type(mapping)
    return kind(content) if kind in _CONTAINERS else content


def load_stored_state(holder: Any, state: Any) -> None:
    """Load what ``storable_state`` gave."""
    if isinstance(state, dict) and _FIRST_USES in state:
        state = dict(state)
        _follow_added_groups(holder.lr_lambdas, state.pop(_FIRST_USES))
    holder.load_state_dict(_revived(state, holder.state_dict(), holder))


def _follow_added_groups(functions: list[Any], first_uses: list[int]) -> None:
    """A run that added groups has given its LambdaLR a function for each, and a state holds no function."""
    del functions[len(first_uses) :]
    for first in first_uses[len(functions) :]:
        if first == len(functions):
            _lost(LambdaLR)
        functions.append(functions[min(first, len(functions) - 1)])


def _lost(kind: type) -> None:
    """Only a checkpoint of an earlier release, or an edited script, comes here."""
    warn(
        f"The {kind.__name__} held an object that is neither in the checkpoint nor in the script, and goes on without."
    )


def _revived(saved: Any, own: Any, holder: Any) -> Any:
    """``own`` is what stands at the same position in the holder's present state."""
    if type(saved) is str and saved == _AS_BUILT:
        if own is _MISSING:
            _lost(type(holder))
        return None if own is _MISSING else own
    if type(saved) is dict and _INNER in saved:
        return _revived_inner(saved[_INNER], own, holder)
    revived: Any
    if isinstance(saved, dict):
        known = own if isinstance(own, Mapping) else {}
        revived = _like(saved, {key: _revived(item, known.get(key, _MISSING), holder) for key, item in saved.items()})
    elif type(saved) in (list, tuple):
        revived = type(saved)(_revived(item, other, holder) for item, other in zip(saved, _padded(own)))
    else:
        return saved
    return _as_configured(revived, own)


def _revived_inner(state: Any, own: Any, holder: Any) -> Any:
    if is_generator(own):
        set_state_of(own, state)
    elif has_state(own):
        load_stored_state(own, state)
    else:
        return _revived(_AS_BUILT, _MISSING, holder)
    return own


def _padded(own: Any) -> Iterator[Any]:
    """A list's items, and then its last again, since such lists grow with the parameter groups."""
    last = _MISSING
    for last in own if isinstance(own, Sequence) and not isinstance(own, str) else ():
        yield last
    while True:
        yield last if isinstance(last, (dict, types.FunctionType)) else _MISSING


def _as_configured(content: Any, own: Any) -> Any:
    """A configuration is a mapping or a list of a type of its own, whose attributes the holder may go by."""
    if type(own) in _CONTAINERS or not isinstance(own, (Mapping, Sequence)) or isinstance(own, str):
        return content
    with contextlib.suppress(Exception):  # whatever that type raises, the plain content will do
        if isinstance(own, Mapping):
            if dict(own) == content:
                return own
            return rebuild(own, list(content.values())) if list(own) == list(content) else content
        return own if list(own) == list(content) else content
    return content
