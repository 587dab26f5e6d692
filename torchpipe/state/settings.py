"""What a script says about a scheduler or an operator, as opposed to what the run has made of it."""

import collections
import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchpipe.state.scheduler_states import is_scheduler, schedulers_in
from torchpipe.utils.user_code import is_users

TYPE = "type"
_LONGEST = 100
_IN_FUNCTION = "()."
# These follow from the optimizer's rates, or count the ticks.
_DERIVED = ("base_lrs", "base_values", "last_epoch", "optimizer")


class Edit(NamedTuple):
    """One setting that differs between a checkpoint and the script."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}={_shown(self.new)} (was {_shown(self.old)})"


def _shown(value: Any) -> str:
    return re.sub(r"\d+\.\d{10,}(e-\d+)?", lambda number: f"{float(number[0]):.9g}", repr(value))


def edits_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Edit]:
    """Among the keys that both have. NaN equals NaN, and a list its tuple."""
    return [Edit(key, old[key], new[key]) for key in new if key in old and not _is_same(old[key], new[key])]


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return bool(first == second or (first != first and second != second))


def plain_among(values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the numbers, strings and Nones, and of short lists of them."""
    found = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError):
            found[name] = _plain(value)
    return found


def _plain(value: Any, depth: int = 0) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is collections.Counter:  # MultiStepLR's milestones
        value = sorted(value.elements())
    if not isinstance(value, Sequence) or isinstance(value, (str, bytes)) or len(value) > _LONGEST or depth > 1:
        raise TypeError
    items = [_plain(item, depth + 1) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def argument_names(kind: type) -> frozenset[str]:
    """The parameters of a class's ``__init__``, and of those of its bases."""
    functions = [vars(base)["__init__"] for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__"))]
    return frozenset().union(*map(_parameters_of, functions))


@functools.lru_cache(maxsize=1024)
def _parameters_of(function: types.FunctionType) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def scheduler_settings(scheduler: Any) -> dict[str, Any]:
    """The plain values in a scheduler or a rate function, and in the schedulers and functions that it holds."""
    if not hasattr(scheduler, "step"):
        return {TYPE: "rate=", **dict(in_function("rate", scheduler))}
    nested = schedulers_in(scheduler) if is_scheduler(scheduler) else [scheduler]
    found = {TYPE: "+".join(type(each).__name__ for each in nested)}
    for number, each in enumerate(nested):
        prefix = f"{type(each).__name__}#{number}." if number else ""
        own = {name: value for name, value in getattr(each, "__dict__", {}).items() if name not in _DERIVED}
        # Of the private ones, only those that keep an argument, as SequentialLR's `_milestones` does.
        arguments = argument_names(type(each))
        own = {prefix + name: value for name, value in own.items() if name[0] != "_" or name[1:] in arguments}
        found |= plain_among(own)
        for name, value in own.items():
            for function in dict.fromkeys(filter(_is_function, value if type(value) is list else [value])):
                found = dict(in_function(name, function)) | found
    return found


def arguments_in(state: Any, scheduler: Any) -> dict[str, Any]:
    """A scheduler's settings as far as its state shows them. Checkpoints of format 1 record no others."""
    names = argument_names(type(scheduler)).difference(_DERIVED)
    return plain_among({name: state[name] for name in names if name in state}) if isinstance(state, dict) else {}


def _is_function(value: Any) -> bool:
    return isinstance(value, (types.FunctionType, functools.partial))


def in_function(name: str, function: Any) -> Iterator[tuple[str, Any]]:
    """The numbers that a function is made of: ``0.9`` and ``total`` in ``lambda t: 0.9 ** (t / total)``."""
    values: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        values = {"args": function.args, **function.keywords}
        function = function.func
    if isinstance(function, types.FunctionType):
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # a cell that is still empty
                values[variable] = cell.cell_contents
        if is_users(function):
            values |= {each: function.__globals__[each] for each in code.co_names if each in function.__globals__}
            values["numbers"] = [constant for constant in code.co_consts if type(constant) in (int, float)]
            values["defaults"] = function.__defaults__
    for key, value in plain_among(values).items():
        if not isinstance(value, str):
            yield f"{name}{_IN_FUNCTION}{key}", value


class Settings:
    """The settings of one object, noted when it was built. A value that the run changes is state, and no setting.

    Args:
        read: Gives the object's plain values as they are now.
    """

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self.read = read
        self.built = read()

    def constant(self) -> dict[str, Any]:
        """What a checkpoint records."""
        now = self.read()
        changed = {edit.key for edit in edits_between(self.built, now)}
        return {key: value for key, value in self.built.items() if key in now and key not in changed}

    def edits(self, saved: Mapping[str, Any]) -> list[Edit]:
        found = edits_between(saved, self.built)
        return [edit for edit in found if edit.key == TYPE] or found

    def follow(self, saved: Mapping[str, Any]) -> None:
        """The object has been loaded. The settings that are now in force are those that a later script must have."""
        in_force = self.read().items()
        self.built = {key: value for key, value in in_force if key in saved or key == TYPE or _IN_FUNCTION in key}
