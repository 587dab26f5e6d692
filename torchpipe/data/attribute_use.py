"""Which attributes the methods of a class read and change, from their bytecode. Nothing is called."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterable
from typing import NamedTuple


class Use(NamedTuple):
    """Names of attributes. ``read`` also has the globals that the code names."""

    read: set[str]
    changed: set[str]


def use_by(kind: type, methods: Iterable[str]) -> Use:
    """What these methods of a class do, with the methods and properties that they call."""
    use = Use(set(methods), set())
    names = list(use.read)
    for name in names:
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if callable(function) and isinstance(function := inspect.unwrap(function), types.FunctionType):
                read, changed = _use_in(function.__code__)
                use.read.update(read)
                use.changed.update(changed)
        names += use.read.difference(names)
    return use


@functools.lru_cache(256)
def _use_in(code: types.CodeType) -> Use:
    use = Use(set(code.co_names), set())
    steps = [(step, span) for step in dis.get_instructions(code) if (span := _span(step))]
    loads = [(step.argval, span) for step, span in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for (step, (start, end)), (following, _) in itertools.pairwise(steps):
        if step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            use.changed.add(step.argval)
        # A call whose result is dropped is made for its effect: `self.seen.append(i)`, `shuffle(self.order)`.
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
