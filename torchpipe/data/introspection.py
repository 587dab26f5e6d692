"""Looking inside the user's objects and functions without calling them.

Three walks use this. ``cache_key`` hashes every byte and all code, the same in every process.
``data_checksum`` is fast, and valid only within one process. ``digest`` samples rows, for a resume to compare.
"""

import contextlib
import dis
import functools
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchpipe.state import reach
from torchpipe.utils import rng_state
from torchpipe.utils.user_code import is_users_file, is_users_module

_CHUNK_BYTES = 1 << 24
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_TAKING_METHODS = ("pop", "popitem", "popleft", "setdefault")  # all that change a built-in container and give a result


def is_pandas(value: Any) -> bool:
    return type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy")


def byte_chunks(array: Any) -> Iterator[bytes]:
    """Yield the bytes of an array or a dense tensor in row-major order, without copying all of it at once."""
    rows = array if array.ndim else array.reshape(1)
    step = max(1, _CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        yield tensor_bytes(part) if isinstance(part, torch.Tensor) else part.tobytes()


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    """The bytes of a dense tensor of any dtype, device and strides."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def bound_parts(value: Any) -> list[Any]:
    """The function and the bound values of a method or a partial. Empty for anything else."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    return [value.func, value.args, value.keywords] if isinstance(value, functools.partial) else []


def closure_values(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            yield cell.cell_contents


def named_globals(function: types.FunctionType, *, load: bool = False) -> Iterator[Any]:
    """Yield the globals that a function names, and what it names in the user's own modules, to any depth.

    Those are also the modules in its closure, and those that it imports as it runs. ``load`` imports these now.
    """
    codes = list(_with_inner(function.__code__))
    names, seen = sorted({name for code in codes for name in code.co_names}), set()

    def inside(module: Any) -> Iterator[Any]:
        if isinstance(module, types.ModuleType) and module not in seen and not is_installed(module.__name__):
            seen.add(module)
            yield from named_in(vars(module))

    def named_in(variables: dict[str, Any]) -> Iterator[Any]:
        for value in [variables[name] for name in names if name in variables]:
            yield value
            yield from inside(value)

    statements = [statement for code in codes for statement in _imports(code)]
    imported = [module for statement in statements for module in _users_modules(function, *statement, load)]
    yield from named_in(function.__globals__)
    for value in (*closure_values(function), *(function.__defaults__ or ()), *imported):
        yield from inside(value)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(1024)
def _imports(code: types.CodeType) -> list[tuple[str, Any]]:
    """For each import statement: the module, with a relative one's dots, and the names that it takes from it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    triples = (each for each in zip(steps, steps[1:], steps[2:]) if each[2].opname == "IMPORT_NAME")
    return [("." * level.argval + module.argval, taken.argval) for level, taken, module in triples]


def _users_modules(function: types.FunctionType, name: str, taken: Any, load: bool) -> list[Any]:
    """The package and the module of an import statement. An installed package is never imported for this."""
    with contextlib.suppress(Exception, SystemExit):  # the statement may lie in a branch that never runs
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        package = name.partition(".")[0]
        if package not in sys.modules:
            spec: Any = importlib.util.find_spec(package) if load else None
            if spec is None or not is_users_file(spec.origin or next(iter(spec.submodule_search_locations))):
                return []
        elif is_installed(package):
            return []
        if load:
            with rng_state.preserved():
                __import__(name, fromlist=taken)
        return [sys.modules[package], sys.modules[name]]
    return []


def is_installed(module: str) -> bool:
    """Whether a module belongs to Python or an installed package, and is not the user's own code."""
    if module.partition(".")[0] in ("torchpipe", *sys.builtin_module_names):
        return True
    return bool(getattr(sys.modules.get(module), "__file__", None)) and not is_users_module(module)


class NameUse(NamedTuple):
    """What some code does with the names of attributes, closure variables and globals."""

    named: frozenset[str]
    read: frozenset[str]  # for more than to say where a value goes, as `n` does in `self.n += 1`
    assigned: frozenset[str]
    changed: frozenset[str]  # in place
    counters: frozenset[str]  # computed from their own earlier values


def name_use(functions: Iterable[types.FunctionType]) -> NameUse:
    uses = [_use_in(function.__code__) for function in functions]
    return NameUse(*(frozenset[str]().union(*(use[field] for use in uses)) for field in range(len(NameUse._fields))))


def methods_from(kind: type, methods: Iterable[str]) -> list[types.FunctionType]:
    """These methods of a class, and the methods and properties that they call."""
    names, found = sorted(methods), []
    for name in names:
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if callable(function) and isinstance(function := inspect.unwrap(function), types.FunctionType):
                found.append(function)
                names += sorted(_use_in(function.__code__).named.difference(names))
    return found


@functools.lru_cache(256)
def _use_in(code: types.CodeType) -> NameUse:
    steps = [(step, span) for step in reach.instructions(code) if (span := _span(step))]
    loads = [(step.argval, span) for step, span in steps if step.opname in _LOADS]
    assigned, changed, targets = set(), set(), set()
    for (step, (start, end)), (following, _) in itertools.pairwise(steps):
        if step.opname in _STORES:
            assigned.add(step.argval)
        if step.opname in (*_STORES, *_ITEM_STORES):
            targets.add(start)
        # A call whose result is dropped is made for its side effect: `self.seen.append(i)`, `shuffle(self.order)`.
        is_effect = step.opname.startswith("CALL") and following.opname == "POP_TOP"
        if is_effect or step.opname in _ITEM_STORES or (step.opname in _LOADS and step.argval in _TAKING_METHODS):
            for name, (first, last) in loads:
                is_argument = is_effect and start < first < end
                if first == start or (is_argument and not any(a == first and b > last for _, (a, b) in steps)):
                    changed.add(name)
    named = frozenset(name for name, _ in loads) | assigned
    read = frozenset(name for name, (first, _) in loads if first not in targets)
    return NameUse(named, read, frozenset(assigned), frozenset(changed), reach.counters_in(code))


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Where the instruction's expression begins and ends in the source."""
    at = step.positions
    if at is None or at.lineno is None:
        return None
    return (at.lineno, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)
