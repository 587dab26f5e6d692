"""Walking the graph of Python objects: containers, attributes, and the closures and globals of the user's functions."""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from torchpipe.core.operation import Operation
from torchpipe.utils.state_dicts import has_state
from torchpipe.utils.torch_private import own_buffers, own_modules, own_parameters
from torchpipe.utils.user_code import is_built_in, is_users, is_users_module

COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
LONGEST_CONTAINER = 1000  # a longer one is taken to hold data
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_WITHOUT_STATE = ("builtins", "abc", "typing", "collections.abc", "argparse", "pydantic.main", "pydantic_settings.main")
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)

Parts = Iterable[tuple[str, Any]]
"""Objects, each with a path such as ``.fn.optimizers['critic']``, or with one step of a path."""


def reachable(roots: Parts, seen: set[int], follow: Callable[[Any], Parts] | None = None) -> Iterator[tuple[str, Any]]:
    """Each object once, breadth first, with the path to it.

    Args:
        roots: Where to begin.
        seen: The ``id`` of each object to skip. Objects that are found are added.
        follow: Returns the ``parts`` of an object that are to be followed. By default all are.
    """
    waiting = collections.deque(roots)
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            inner = (follow or parts)(value)
            waiting.extend((path + step, part) for step, part in inner if type(part) not in _ATOMS)


def parts(value: Any) -> Parts:
    """The objects that ``value`` refers to."""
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
        yield from _with_members(variables(value), names_in(value.__code__, "LOAD_ATTR", "LOAD_METHOD"))
        yield from ((".defaults", value.__defaults__), (".defaults", value.__kwdefaults__))
    elif isinstance(value, type) and is_users(value):
        for name, part in vars(value).items():
            yield "" if callable(part) else f".{name}", None if name[:2] == "__" and not callable(part) else part
    if is_transparent(value):
        if isinstance(value, nn.Module):
            for table in (own_modules(value), own_parameters(value), own_buffers(value)):
                yield from ((f".{name}", member) for name, member in table.items())
        yield from ((f".{name}", part) for name, part in attributes(value).items())
        yield from (("", base) for base in type(value).__mro__ if is_users(base))


def _with_members(values: dict[str, Any], names: frozenset[str]) -> Parts:
    """A function's variables, and what it ``names`` in those that are the user's imported modules."""
    for name, part in values.items():
        yield f".{name}", part
        if is_users_import(part):
            members = {f"{name}.{each}": vars(part)[each] for each in sorted(names & vars(part).keys())}
            yield from _with_members(members, names - {name.rpartition(".")[2]})  # modules may import each other


def is_users_import(value: Any) -> bool:
    return type(value) is types.ModuleType and is_users_module(value.__name__)


def is_transparent(value: Any) -> bool:
    """Whether an object's attributes are all its state. A library's object, such as a writer, may own files."""
    kind = type(value)
    if isinstance(value, (Operation, nn.Module, *_RECORDS)):
        return True
    if is_built_in(kind):
        # The engine, and whatever has traits, hold the state of a chain that is called directly.
        return kind.__module__.startswith("torchpipe.core.") or "traits" in getattr(value, "__dict__", ())
    if has_state(value) or dataclasses.is_dataclass(kind):
        return True
    return is_users(kind) and all(is_users(base) or base.__module__ in _WITHOUT_STATE for base in kind.__mro__)


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, including those in slots."""
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def slots(kind: type) -> dict[str, Any]:
    declared = (vars(base) for base in kind.__mro__ if vars(base).get("__slots__"))
    return {name: part for own in declared for name, part in own.items() if type(part) is types.MemberDescriptorType}


@functools.lru_cache(maxsize=4096)
def names_in(outer: types.CodeType, *opnames: str) -> frozenset[str]:
    """The names on which a function's code, or code defined inside it, uses these bytecode instructions."""
    return frozenset(step.argval for step in instructions(outer) if step.opname in opnames)


@functools.lru_cache(maxsize=4096)
def counters_in(code: types.CodeType, with_locals: bool = False) -> frozenset[str]:
    """What code computes from its own earlier value: ``n`` for ``self.n += 1`` or ``n = n + 1``, or ``count[0]``."""
    found = set()
    for _, group in itertools.groupby(instructions(code), line_of):
        steps = list(group)
        loaded = [(step.argval, "ATTR" in step.opname) for step in steps if step.opname.startswith("LOAD_")]
        stores = [step for step in steps if "STORE_" in step.opname and (with_locals or "FAST" not in step.opname)]
        if any(step.opname in ("BINARY_OP", "UNARY_NOT") for step in steps):
            found |= {step.argval for step in stores if (step.argval, "ATTR" in step.opname) in loaded}
            items = zip(steps, steps[1:], steps[2:])
            found |= {f"{name.argval}[{key.argval!r}]" for name, key, then in items if then.opname == "COPY"}
    return frozenset(found - {None})


def line_of(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, followed by that of the functions defined inside it."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


def cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def variables(function: types.FunctionType) -> dict[str, Any]:
    """The closure variables of a function and, if it is the user's, the global variables that it uses."""
    used = names_in(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL") if is_users(function) else ()
    found = {name: function.__globals__[name] for name in sorted(used) if name in function.__globals__}
    for name, cell in cells(function).items():
        with contextlib.suppress(ValueError):  # the cell is still empty
            found[name] = cell.cell_contents
    return found


def set_variables(function: types.FunctionType, values: dict[str, Any]) -> None:
    """Assign closure variables and global variables."""
    closure = cells(function)
    for name, value in values.items():
        if name in closure:
            closure[name].cell_contents = value
        else:
            function.__globals__[name] = value
