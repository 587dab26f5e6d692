"""Finding all that a chain could change: its operators, what they hold, and what the user's functions refer to."""

import collections
import contextlib
import dataclasses
import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from torchpipe.core.node import Node
from torchpipe.core.operation import Operation
from torchpipe.core.stateful import BranchCall
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.user_code import is_users

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_WITHOUT_STATE = ("builtins", "abc", "typing", "collections.abc")
# With the classes of `torchpipe.core`, these hold the state of a chain that is called by hand.
_DIRECT_CALL_STATE = (Node, BranchCall)


def reachable(
    roots: Iterable[tuple[str, Any]], seen: set[int], members: Callable[[Any], Iterable[tuple[str, Any]]] | None = None
) -> Iterator[tuple[str, Any]]:
    """Each object once, nearest first, with a path to it such as ``.fn.optimizers['critic']``.

    Args:
        roots: Where to begin, each with its path.
        seen: The ``id`` of each object that is passed over. Those that are found are added.
        members: Gives those of an object's ``parts`` that are followed. By default all are.
    """
    waiting = collections.deque(roots)
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            inner = (members or parts)(value)
            waiting.extend((path + step, part) for step, part in inner if type(part) not in _ATOMS)


def parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object refers to, each with its step of a path."""
    if isinstance(value, dict):
        for index, (key, part) in enumerate(list(value.items())):
            yield f"[{key if type(key) in (str, int) else index!r}]", part
    elif isinstance(value, COLLECTIONS):
        yield from ((f"[{index}]", part) for index, part in enumerate(list(value)))
    elif isinstance(value, Tensor):
        yield "", value.grad if value.is_leaf else None
    elif isinstance(value, types.MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, types.BuiltinMethodType):
        yield "", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.FunctionType) and is_users(value):
        yield from ((f".{name}", part) for name, part in variables(value).items())
        yield from ((".defaults", value.__defaults__), (".defaults", value.__kwdefaults__))
    elif isinstance(value, type) and is_users(value):
        for name, part in vars(value).items():
            yield "" if callable(part) else f".{name}", None if name == "__annotations__" else part
    if is_plain(value):
        if isinstance(value, nn.Module):
            for members in (value._modules, value._parameters, value._buffers):  # not dicts in a scripted module
                yield from ((f".{name}", member) for name, member in members.items())
        yield from ((f".{name}", part) for name, part in attributes(value).items())
        yield from (("", base) for base in type(value).__mro__ if is_users(base))


def is_plain(value: Any) -> bool:
    """Whether an object is no more than its attributes. A library's own, such as a writer, may own files or threads."""
    kind = type(value)
    if isinstance(value, (Operation, nn.Module, types.SimpleNamespace, collections.UserDict, collections.UserList)):
        return True
    if kind.__module__.startswith("torchpipe."):
        return isinstance(value, _DIRECT_CALL_STATE) or kind.__module__.startswith("torchpipe.core.")
    if has_state(value) or dataclasses.is_dataclass(kind):
        return True
    return _is_wholly_users(kind)


def _is_wholly_users(kind: type) -> bool:
    return is_users(kind) and all(is_users(base) or base.__module__ in _WITHOUT_STATE for base in kind.__mro__)


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, those in slots too."""
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def slots(kind: type) -> dict[str, Any]:
    declared = (vars(base) for base in kind.__mro__ if vars(base).get("__slots__"))
    return {name: part for own in declared for name, part in own.items() if type(part) is types.MemberDescriptorType}


def global_names(function: types.FunctionType) -> set[str]:
    """The global variables that a function, or one defined inside it, may use."""
    return function.__globals__.keys() & names_in(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL")


@functools.lru_cache(maxsize=4096)
def names_in(outer: types.CodeType, *opnames: str) -> frozenset[str]:
    """The names on which a function's code, or code defined inside it, uses these instructions."""
    names: set[str] = set()
    codes = [outer]
    for code in codes:
        names.update(step.argval for step in dis.get_instructions(code) if step.opname in opnames)
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(names)


def variables(function: types.FunctionType) -> dict[str, Any]:
    """What a function can reach outside itself, by name."""
    found = {name: function.__globals__[name] for name in sorted(global_names(function))}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            found[name] = cell.cell_contents
    return found
