"""Looking inside the user's objects and functions without calling them.

Three walks use this. ``cache_key`` hashes every byte and all code, the same in every process.
``data_checksum`` is fast, and valid only within one process. ``digest`` samples rows, for a resume to compare.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchpipe.utils.user_code import is_users_module

_CHUNK_BYTES = 1 << 24


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes: first those in ``__slots__``, then those in ``__dict__``."""
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    in_slots = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return {**in_slots, **getattr(value, "__dict__", {})}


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


def named_globals(function: types.FunctionType) -> Iterator[Any]:
    """Yield the globals that a function names, and the attributes that it names in the user's own modules."""
    names = sorted(_names(function.__code__))
    for name in names:
        if name in function.__globals__:
            yield (found := function.__globals__[name])
            if isinstance(found, types.ModuleType) and not is_installed(found.__name__):
                yield from (vars(found)[inner] for inner in names if inner in vars(found))


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def is_installed(module: str) -> bool:
    """Whether a module belongs to Python or an installed package, and is not the user's own code."""
    if module.partition(".")[0] in ("torchpipe", *sys.builtin_module_names):
        return True
    return bool(getattr(sys.modules.get(module), "__file__", None)) and not is_users_module(module)


class AttributeUse(NamedTuple):
    """The names of the attributes that some code reads and changes. ``read`` also has the globals that it names."""

    read: set[str]
    changed: set[str]
    functions: list[types.FunctionType]  # the methods that hold this code


def attribute_use(kind: type, methods: Iterable[str]) -> AttributeUse:
    """Read the bytecode of these methods of a class, and of the methods and properties that they call."""
    use = AttributeUse(set(methods), set(), [])
    names = sorted(use.read)
    for name in names:
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if callable(function) and isinstance(function := inspect.unwrap(function), types.FunctionType):
                read, changed, _ = _use_in(function.__code__)
                use.functions.append(function)
                use.read.update(read)
                use.changed.update(changed)
        names += sorted(use.read.difference(names))
    return use


@functools.lru_cache(256)
def _use_in(code: types.CodeType) -> AttributeUse:
    use = AttributeUse(set(code.co_names), set(), [])
    steps = [(step, span) for step in dis.get_instructions(code) if (span := _span(step))]
    loads = [(step.argval, span) for step, span in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for (step, (start, end)), (following, _) in itertools.pairwise(steps):
        if step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            use.changed.add(step.argval)
        # A call whose result is dropped is made for its side effect: `self.seen.append(i)`, `shuffle(self.order)`.
        is_effect = step.opname.startswith("CALL") and following.opname == "POP_TOP"
        if is_effect or step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            for name, (first, last) in loads:
                is_argument = is_effect and start < first < end
                if first == start or (is_argument and not any(a == first and b > last for _, (a, b) in steps)):
                    use.changed.add(name)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            use.read.update(_use_in(constant).read)
            use.changed.update(_use_in(constant).changed)
    return use


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Where the instruction's expression begins and ends in the source."""
    at = step.positions
    if at is None or at.lineno is None:
        return None
    return (at.lineno, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)
