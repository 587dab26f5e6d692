"""Naming values as their author would recognise them."""

import os
import reprlib
from collections.abc import Mapping
from typing import Any


class Spelled:
    """The base of objects whose ``repr`` is the call that made them."""


def spell_call(name: str, /, *args: Any, **kwargs: Any) -> str:
    """A call as its author would recognise it."""
    return f"{name}({', '.join([*map(spell, args), *(f'{key}={spell(value)}' for key, value in kwargs.items())])})"


def spell(value: Any, _depth: int = 0) -> str:
    """A short, one-line name for an argument."""
    if isinstance(value, Spelled) or type(value).__name__ in ("dtype", "device", "timedelta"):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, str):
        return repr(value if len(value) <= 200 else value[:197] + "...")
    if value is None or isinstance(value, (int, float, slice)):
        return reprlib.repr(value)
    if type(value) in (tuple, list) and len(value) <= 4 and _depth < 2:
        inner = ", ".join(spell(item, _depth + 1) for item in value)
        return f"[{inner}]" if type(value) is list else f"({inner}{',' * (len(value) == 1)})"
    if type(value) is dict and len(value) <= 4 and _depth < 2:
        return "{" + ", ".join(f"{key!r}: {spell(item, _depth + 1)}" for key, item in value.items()) + "}"
    name = None if isinstance(value, Mapping) else getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__
