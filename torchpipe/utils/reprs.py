"""Short reprs for messages and for printing chains, without secrets."""

import contextlib
import os
import reprlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from torchpipe.utils.redaction import redact, redact_value

T = TypeVar("T")
Calls = dict[int, tuple[Any, tuple[Any, ...], dict[str, Any]]]  # by id: an object and its constructor's arguments
_calls: ContextVar[Calls | None] = ContextVar("calls", default=None)


@contextlib.contextmanager
def recorded_calls() -> Iterator[Calls]:
    """Collect the constructor calls that :func:`note_call` is given meanwhile."""
    calls: Calls = {}
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def note_call(made: T, /, *args: Any, **kwargs: Any) -> T:
    if (calls := _calls.get()) is not None:
        calls[id(made)] = made, args, kwargs
    return made


class HasCallRepr:
    """The base of objects whose ``repr`` is the call that made them."""


def call_repr(name: str, /, *args: Any, **kwargs: Any) -> str:
    """``name(args, key=value)``, with a short repr of each argument."""
    named = [f"{key}={short_repr(_unless_secret(key, value))}" for key, value in kwargs.items()]
    return f"{name}({', '.join([*map(short_repr, args), *named])})"


def _unless_secret(name: Any, value: Any) -> Any:
    return redact_value(str(name), value) if isinstance(value, str) else value


def short_repr(value: Any, _depth: int = 0) -> str:
    """A one-line repr without secrets. Functions appear by name, and large or unknown objects by their class name."""
    if isinstance(value, HasCallRepr) or type(value).__name__ in ("dtype", "device", "timedelta"):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(redact(os.fsdecode(value)))
    if isinstance(value, str):
        value = redact(value)  # first, since a truncated secret might not be recognized
        return repr(value if len(value) <= 200 else value[:197] + "...")
    if value is None or isinstance(value, (int, float, slice)):
        return reprlib.repr(value)
    if type(value) in (tuple, list) and len(value) <= 4 and _depth < 2:
        inner = ", ".join(short_repr(item, _depth + 1) for item in value)
        return f"[{inner}]" if type(value) is list else f"({inner}{',' * (len(value) == 1)})"
    if type(value) is dict and len(value) <= 4 and _depth < 2:
        items = (f"{key!r}: {short_repr(_unless_secret(key, item), _depth + 1)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    name = None if isinstance(value, Mapping) else getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__
