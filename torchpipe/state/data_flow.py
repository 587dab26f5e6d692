"""Which variables and attributes a function's result is computed from. Others only serve logs, timers and the like."""

import ast
import contextlib
import functools
import inspect
import textwrap
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torchpipe.utils.user_code import is_users_file

Flow = tuple[set[str], set[str]]
"""The names that a statement changes, and those that it and the conditions around it read."""

_RESULT = "return"


def names_behind_results(members: Iterable[Any]) -> set[str]:
    """The names whose values can reach what these functions return. In a library, or without source, all names do."""
    functions = (getattr(each, "fget", each) for each in members if callable(each) or isinstance(each, property))
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in functions)
    flows = [flow for code in codes if isinstance(code, types.CodeType) for flow in _flows_of(code)]
    found = {_RESULT}
    while new := set().union(*(read for changed, read in flows if changed & found)) - found:
        found |= new
    return found


@functools.lru_cache(maxsize=4096)
def _flows_of(code: types.CodeType) -> list[Flow]:
    if is_users_file(code.co_filename):
        with contextlib.suppress(OSError, SyntaxError, IndexError):
            definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            if isinstance(definition, ast.FunctionDef) and definition.name == code.co_name:
                return list(_flows_in(definition, set(), {*code.co_varnames, *code.co_cellvars}))
    inner = [flow for each in code.co_consts if isinstance(each, types.CodeType) for flow in _flows_of(each)]
    return [({_RESULT}, {*code.co_names, *code.co_freevars}), *inner]


def _flows_in(statement: ast.AST, conditions: set[str], local_names: set[str]) -> Iterator[Flow]:
    children = list(ast.iter_child_nodes(statement))
    inner = [each for each in children if isinstance(each, (ast.stmt, ast.ExceptHandler, ast.match_case))]
    own = [node for each in children if each not in inner for node in ast.walk(each)]
    targets = [each for each in own if isinstance(getattr(each, "ctx", None), ast.Store)]
    changed = _names(node for each in targets for node in ast.walk(each))
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):  # as `terms.append(term)`
        receiver = list(ast.walk(getattr(call.func, "value", call.func)))
        if any(getattr(each, "id", None) in local_names for each in receiver):
            changed |= _names(receiver)
    if any(isinstance(each, (ast.Return, ast.Yield, ast.Break, ast.Continue)) for each in (statement, *own)):
        changed.add(_RESULT)
    yield changed, (read := conditions | _names(each for each in own if each not in targets))
    for each in inner:
        yield from _flows_in(each, read, local_names)


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "self") for each in nodes} - {"self"}
