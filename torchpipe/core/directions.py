"""Whether a value improves by falling or by rising. A mapping has a direction for each entry."""

from collections.abc import Mapping
from typing import Literal

Direction = Literal["min", "max"]
Directions = Mapping[str, Direction]
"""The known directions of a value: its own under "", and those of its entries under paths such as "valid/accuracy"."""


def direction_of(known: Directions, name: str = "") -> Direction | None:
    """The direction of the entry ``name``. An entry has that of its mapping, and a name that ends in "loss" falls."""
    parts = name.split("/")
    for length in range(len(parts), -1, -1):
        if (direction := known.get("/".join(parts[:length]))) is not None:
            return direction
    return "min" if any(part.lower().endswith("loss") for part in parts) else None


def of_entry(known: Directions, name: str) -> Directions:
    """The directions of the entry ``name``, once it is picked from its mapping."""
    inner = {path.removeprefix(f"{name}/"): each for path, each in known.items() if path.startswith(f"{name}/")}
    own = direction_of(known, name)
    return inner if own is None else {"": own, **inner}


def under_name(known: Directions, name: str) -> Directions:
    """The directions of a mapping that holds the value under ``name``."""
    return {"/".join(filter(None, (name, path))): direction for path, direction in known.items()}


def declared_by(metric: object) -> Directions:
    """The direction in a metric's ``higher_is_better``. A subclass that overrides ``calculate`` does not inherit it."""
    for holder in (metric, *type(metric).__mro__):
        attributes = getattr(holder, "__dict__", {})
        if "higher_is_better" in attributes:
            higher = getattr(metric, "higher_is_better", None)
            return {} if higher is None else {"": "max" if higher else "min"}
        if "calculate" in attributes:
            break
    return {}
